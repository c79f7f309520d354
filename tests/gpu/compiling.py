"""Compiles the catalogue for chips that need not be present, and reports what came out.

    python -m tests.gpu.compiling sm_90 [--sample] [--match TEXT]

It goes through Triton's launch path up to the launch itself, so the compiler is told of the
arguments exactly what a real call would tell it.
"""

import argparse
import json
import linecache
import re
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch  # noqa: F401 (`RawPointer` finds it among the loaded modules.)
import triton
from triton.backends.compiler import GPUTarget

import gradkernels
from gradkernels._gpu.queue import RawPointer
from gradkernels._gpu.tables import Table
from tests.gpu.catalogue import CHIPS, configurations

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _AbsentDriver(NamedTuple):
    """What Triton asks of a driver before it launches. It keeps compiled kernels by device."""

    chip: str

    def get_current_device(self):
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.chip]


def _pointer(place):
    if isinstance(place, Table):
        return RawPointer(0x10000, len(place.bytes), place.dtype)
    return RawPointer(0x10000 + place.offset, place.size, place.dtype)


def compiled(launch, chip, tf32=False):
    triton.runtime.driver.set_active(_AbsentDriver(chip))
    keywords = launch.keywords(CHIPS[chip], _pointer, tf32)
    return launch.kernel.warmup(grid=(launch.programs,), **keywords)


class Report(NamedTuple):
    registers: int
    spills: int
    shared_bytes: int
    matrix_instructions: int
    atomics: int
    load_bytes: int
    """The widest load of an activation by one thread. Loads of tables do not count."""
    store_bytes: int
    float64s: int
    is_pipelined: bool = False
    """Whether one of Hopper's matrix products is under way while the next is set up."""


_ACTIVATION_LOAD = re.compile(r"tl\.load\((source|x|dy|elements)_ptr")


def _with_one_location(block):
    before, first, rest = block[0].partition(".loc")
    return before + first + re.sub(r"\.loc\s.*", "", rest)


def _in_this_checkout(path):
    """Triton's cache may hold a kernel that another checkout compiled."""
    return str(Path(gradkernels.__file__).parent / path.rpartition("/gradkernels/")[2])


def _activation_loads(assembly):
    """The instructions that the line table traces to a load of an activation."""
    files = {
        number: _in_this_checkout("/".join(re.findall('"(.*?)"', path)))
        for number, path in re.findall(r'\.file\s+(\d+)\s+(".*")', assembly)
    }
    # LLVM counts the further lines of an inline block as if they were the source's next lines.
    assembly = re.sub(r"(?s)(?<=begin inline asm).*?end inline asm", _with_one_location, assembly)
    _, *parts = re.split(r"\.loc\s+(\d+)\s+(\d+)", assembly)
    return "".join(
        code
        for file, line, code in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        if _ACTIVATION_LOAD.search(linecache.getline(files[file], int(line)))
    )


def _widest(pattern, code, size):
    return max((size(*found) for found in re.findall(pattern, code)), default=0)


def _cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _nvidia_report(kernel):
    usage = _cuobjdump(kernel, "-res-usage")
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    # ptxas sometimes reserves a frame that no instruction touches.
    has_frame = used["STACK"] or used["LOCAL"]
    spills = len(re.findall(r"\bSTL\b", _cuobjdump(kernel, "-sass"))) if has_frame else 0
    ptx, access = kernel.asm["ptx"], r"\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s"

    def size(count, bits):
        return int(count or 1) * int(bits) // 8

    loads = _activation_loads(ptx)
    copies = _widest(
        r"cp\.async\.c(.)\.shared\.global.*?\], (\w+), ", loads, lambda _, n: int(n, 0)
    )
    return Report(
        used["REG"],
        spills,
        kernel.metadata.shared,
        len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)),
        len(re.findall(r"\b(?:atom|red)\.", ptx)),
        max(_widest("ld" + access, loads, size), copies),
        _widest("st" + access, ptx, size),
        len(re.findall(r"\.f64\b", ptx)),
        bool(re.search(r"wgmma\.wait_group\.sync\.aligned [1-9]", ptx)),
    )


def _amd_report(kernel):
    code = kernel.asm["amdgcn"]
    access = r"_[us]?(byte|short|dword)(?:x(\d))?"

    def field(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", code)[1])

    def size(unit, count):
        return {"byte": 1, "short": 2, "dword": 4}[unit] * int(count or 1)

    return Report(
        field("vgpr_count"),
        field("private_segment_fixed_size") + field("vgpr_spill_count"),
        kernel.metadata.shared,
        code.count("v_mfma"),
        len(re.findall(r"(?:global|buffer|flat)_atomic", code)),
        _widest("(?:global|buffer)_load" + access, _activation_loads(code), size),
        _widest("(?:global|buffer)_store" + access, code, size),
        len(re.findall(r"\bv_\w+_f64", code)),
    )


def report(launch, chip, tf32):
    kernel = compiled(launch, chip, tf32)
    return _nvidia_report(kernel) if TARGETS[chip].backend == "cuda" else _amd_report(kernel)


def in_sample(configuration, chip):
    """A layer's types take the chips in rotation, and sm_90 also takes all that is bfloat16."""
    layer, _, dtype = configuration.name.rpartition(", ")
    types = ["float32", "float16", "bfloat16", "hifloat8"]
    if dtype not in types or (chip, dtype) == ("sm_90", "bfloat16"):
        return True
    return (zlib.crc32(layer.encode()) + types.index(dtype)) % 3 == list(TARGETS).index(chip)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chip", choices=TARGETS)
    parser.add_argument("--sample", action="store_true", help=in_sample.__doc__)
    parser.add_argument("--match", default="", help="a regular expression for 'kernel: call'")
    options = parser.parse_args()
    for number, configuration in enumerate(configurations(options.chip)):
        wanted = not options.sample or in_sample(configuration, options.chip)
        if wanted and re.search(options.match, configuration.title):
            has_both = configuration.launch.takes_tf32 and options.chip != "gfx942"
            for tf32 in [False, True][: 1 + (has_both and "matrix" in configuration.kernel)]:
                found = report(configuration.launch, options.chip, tf32)._asdict()
                named = {"number": number, "title": configuration.title, "tf32": tf32}
                print(json.dumps(named | found), flush=True)


if __name__ == "__main__":
    main()
