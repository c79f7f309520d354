"""Other processors and operating systems, as far as this machine can stand in for them."""

import os
import re
from typing import NamedTuple

import pytest

_COMPILING_FOR = """
import llvmlite.binding as llvm
from gradkernels._core import replay
from gradkernels._cpu import program, target
from gradkernels._cpu.jit import compiler

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.get_process_triple, llvm.get_host_cpu_name = (lambda: TRIPLE), (lambda: "generic")
llvm.get_host_cpu_features = lambda: dict.fromkeys(FEATURES, True)
listings = []

def assemble(written):
    listings.append(compiler.object_code(str(written), written.target).decode())
    return len(listings)

llvm.TargetMachine.emit_object = lambda machine, ir: machine.emit_assembly(ir).encode()
compiler.load, replay.compile_recall = assemble, None
program.NativePlan.run = lambda plan, *arguments: plan._own_table
from tests.safety import standalone

def call_unchecked(name, *arguments, **options):
    results = getattr(gk, name)(*arguments, **options)
    return results if isinstance(results, tuple) else [results]

standalone.check = call_unchecked
"""

_LIBRARY_CALL = r"^\s+(?:bl|b|callq?|jmp)\s+(?!\.?L|\*)(\S+)$"


class Processor(NamedTuple):
    triple: str
    features: tuple[str, ...]
    lanes: int
    multiplication: str
    """The pattern of one at the full width."""
    special: tuple[str, ...] = ()
    """Patterns of the instructions that the kernels have a path of their own for."""


_ARM_MULTIPLY = r"fm(?:ul|la).*\.4s"
_X86_MULTIPLY = r"v(?:mul|fmadd\d+)ps.*%"
_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "avx", "avx2", "fma", "f16c"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"

_MASKED_FLOATS = r"vmaskmovps\s+\S*\(.*%ymm"
_MASKED_PAIRS = r"vpmaskmovd\s+\S*\(.*%xmm"
_MASKED_HALVES = r"vmovdqu16\s+\S*\(.*\{%k\d\}"
_SIGMOID = r"vdivps.*%zmm"
_BFLOAT16_DOT = r"vdpbf16ps.*%zmm"
_BFLOAT16_ROUNDING = r"vcvtneps2bf16\s+%zmm"
_HIFLOAT8_TABLE = r"vperm[it]2b.*%zmm"

PROCESSORS = {
    "Arm Linux": Processor("aarch64-unknown-linux-gnu", ("neon", "fp-armv8"), 4, _ARM_MULTIPLY),
    "Apple silicon": Processor("arm64-apple-darwin23", (), 4, _ARM_MULTIPLY, ("fcvt",)),
    "Windows": Processor("x86_64-pc-windows-msvc", _AVX2, 8, f"{_X86_MULTIPLY}ymm"),
    "baseline x86": Processor(_X86, (), 4, "mulps"),
    "AVX2": Processor(_X86, _AVX2, 8, f"{_X86_MULTIPLY}ymm", (_MASKED_FLOATS, _MASKED_PAIRS)),
    "AVX-512": Processor(_X86, _AVX512, 16, f"{_X86_MULTIPLY}zmm", (_MASKED_HALVES, _SIGMOID)),
    "AVX-512 with bfloat16": Processor(
        _X86,
        (*_AVX512, "avx512vbmi", "avx512bf16"),
        16,
        f"{_X86_MULTIPLY}zmm",
        (_MASKED_HALVES, _SIGMOID, _BFLOAT16_DOT, _BFLOAT16_ROUNDING, _HIFLOAT8_TABLE),
    ),
}


def assert_compiles(python, name, calls, instructions=()):
    """The kernels of `calls` are vector code that has `instructions` and needs no library.

    A call to a helper such as `__extendhfsf2` would kill a process that lacks it. Windows requires
    `__chkstk` before a stack frame larger than a page, and every process there has it in ntdll.
    """
    processor = PROCESSORS[name]
    given = f"TRIPLE, FEATURES = {processor.triple!r}, {processor.features!r}"
    report = "print(target.current().lanes, *listings, sep='\\n')"
    settings = {"GRADKERNELS_ISA": "", "GRADKERNELS_VECTOR_WIDTH": ""}
    done = python(f"{given}{_COMPILING_FOR}\n{calls}\n{report}", **settings)
    lanes, _, code = done.stdout.partition("\n")
    missing = [
        text for text in (processor.multiplication, *instructions) if not re.search(text, code)
    ]
    called = set(re.findall(_LIBRARY_CALL, code, re.MULTILINE))
    assert int(lanes) == processor.lanes
    assert not missing
    assert called <= ({"__chkstk"} if name == "Windows" else set())
    return code


@pytest.mark.parametrize(
    "processor",
    [pytest.param(n, marks=() if n == "Arm Linux" else pytest.mark.stress) for n in PROCESSORS],
)
def test_pooling_compiles_to_vector_code_that_needs_no_library(python, processor):
    assert_compiles(python, processor, "gk.avg_pool2d(normal(1, 5, 6, 7, dtype=np.float16), 2)")


def test_the_sigmoid_and_the_bfloat16_dot_product_compile_for_avx512(python):
    calls = """
x = normal(1, 16, 2, 4, 4, dtype=TYPES["bfloat16"], last=True)
gk.group_norm_swish(x, None, None, 2)
window = (1,) * 5, (0,) * 6, (1,) * 5, 1, "NCDHW"
gk.conv3d_backprop_filter(x, (16, 16, 1, 1, 1), x, *window, implementation="direct")
"""
    assert_compiles(python, "AVX-512 with bfloat16", calls, [_SIGMOID, _BFLOAT16_DOT])


@pytest.mark.parametrize("processor", ["Arm Linux", "AVX2", "AVX-512"])
def test_the_products_sums_stay_in_registers(python, processor):
    calls = """
window = (1,) * 4, (0,) * 4, (1,) * 4
gk.conv2d(normal(1, 8, 8, 16), normal(16, 1, 1, 16), *window, implementation="direct")
listings[:] = [listing for listing in listings if "multiply_panel:" in listing]
"""
    code = assert_compiles(python, processor, calls)
    blocks = re.split(r"^(?:\.LBB\w+:|\t(?:j|b\.|cbn?z)\w*\s.*)$", code, flags=re.MULTILINE)
    products = [body for body in blocks if re.search("fmla|vfmadd", body)]
    spills = r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+|\bq\d+, \[sp"
    assert len(products) > 10
    assert not [
        body
        for body in products
        if len(re.findall("fmla|vfmadd", body)) > 8 and re.search(spills, body)
    ]


@pytest.mark.stress
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_operator_compiles_to_vector_code_that_needs_no_library(python, processor):
    calls = "for t in TYPES.values(): check_every_operator(t, t is np.float16)"
    assert_compiles(python, processor, calls, PROCESSORS[processor].special)


@pytest.mark.stress
def test_every_operator_without_avx_fma_or_f16c(python):
    code = """
    from gradkernels._cpu import target
    for dtype in TYPES.values():
        for last in False, True:
            check_every_operator(dtype, last)
    print(target.current().lanes, len(target.current().features))
    """
    assert python(code, GRADKERNELS_ISA="generic", GRADKERNELS_VECTOR_WIDTH="").stdout == "4 0"


def test_a_system_with_none_of_linuxs_interfaces(python):
    prelude = """
import mmap, os, sys
import numpy as np, llvmlite.binding as llvm, concurrent.futures, logging, tempfile

def no_such_file(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])

def cannot_list():
    raise RuntimeError("failed to get host cpu features.")

sys.addaudithook(no_such_file)
for name in "sched_getaffinity", "register_at_fork", "sysconf", "fork", "MADV_HUGEPAGE":
    vars(os).pop(name, None), vars(mmap).pop(name, None)
sys.modules["resource"] = sys.modules["torch"] = None
llvm.get_host_cpu_features = cannot_list
"""
    code = """
    from tests.safety.standalone import *
    from gradkernels._cli.command import main
    check_pooling(400)
    check("avg_pool2d", normal(1, 5, 6, 7, dtype=np.float16), 2)
    sys.exit(main(["info"]))
    """
    report = python(code, prelude=prelude, GRADKERNELS_VECTOR_WIDTH="").stdout
    assert "instructions  baseline\nvector width  4 × float32" in report
    assert f"threads       {os.cpu_count()} (own pool)" in report


def test_without_torch_its_front_end_says_how_to_install_it(python):
    code = """
    sys.modules["torch"] = None
    check_pooling()
    try:
        import gradkernels.torch
    except ModuleNotFoundError as error:
        print(error)
    """
    assert 'pip install ".[torch]"' in python(code).stdout
