"""Other processors and operating systems, as far as this machine can stand in for them."""

import os

import pytest

_COMPILING_FOR = """
import re
import llvmlite.binding as llvm
from gradkernels._cpu import kernel, target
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
compiler.load, kernel.Launch.__call__ = assemble, lambda *arguments: None
from tests.safety import standalone

def call_unchecked(name, *arguments, **options):
    results = getattr(gk, name)(*arguments, **options)
    return results if isinstance(results, tuple) else [results]

standalone.check = call_unchecked

def report():
    code = "".join(listings)
    print(target.current().lanes, len(listings), len(re.findall(MULTIPLY, code)))
    print(*set(re.findall(r"^\\s+(?:bl|b|callq?|jmp)\\s+(?!\\.?L|\\*)(\\S+)$", code, re.MULTILINE)))
"""

PROCESSORS = {
    "Arm Linux": ("aarch64-unknown-linux-gnu", ["neon", "fp-armv8"], r"fm(?:ul|la).*\.4s"),
    "Apple silicon": ("arm64-apple-darwin23", [], r"fm(?:ul|la).*\.4s"),
    "baseline x86": ("x86_64-unknown-linux-gnu", [], "mulps"),
}


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param("gk.avg_pool2d(normal(1, 5, 6, 7, dtype=np.float16), 2)", id="pooling"),
        pytest.param(
            "for t in TYPES.values(): check_every_operator(t, t is np.float16)",
            id="everything",
            marks=pytest.mark.stress,
        ),
    ],
)
@pytest.mark.parametrize(
    "processor",
    [
        "Arm Linux",
        *(
            pytest.param(name, marks=pytest.mark.stress)
            for name in ("Apple silicon", "baseline x86")
        ),
    ],
)
def test_kernels_compile_to_vector_code_that_needs_no_library(python, processor, calls):
    """A call to a helper such as `__extendhfsf2` would kill a process that lacks it."""
    given = f"TRIPLE, FEATURES, MULTIPLY = {PROCESSORS[processor]!r}"
    settings = {"GRADKERNELS_ISA": "", "GRADKERNELS_VECTOR_WIDTH": ""}
    done = python(f"{given}{_COMPILING_FOR}\n{calls}\nreport()", **settings)
    lanes, functions, multiplications, *called = done.stdout.split()
    assert lanes == "4"
    assert int(functions) > 0
    assert int(multiplications) > 0
    assert not called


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
    from gradkernels._cli import main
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
