"""In a process that may not compile, or has other threads, the library adapts or says so."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's restrictions")

_FORBID_EXECUTABLE_MEMORY = """
import ctypes
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
    sys.exit(print("unsupported"))
"""

_SPARE = """
import resource
def spare(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))
"""

_ATTEMPT = """
try:
    check_pooling()
    print("right")
except (RuntimeError, MemoryError) as error:
    print(error)
"""

_UNDER_ENABLE = """
with gkt.enable():
    y = model(x)
print(torch.allclose(y, expected, atol=1e-5), *{row.reason for row in gkt.report().rows})
"""

_MODEL = """
import torch, gradkernels.torch as gkt
from torch import nn
model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool3d(2))
expected = model(x := torch.randn(2, 8, 32, 32, 32))
gkt.fuse(model)
"""


def test_forbidden_executable_memory_is_an_error_or_goes_to_pytorch(python):
    said = python(_MODEL + _FORBID_EXECUTABLE_MEMORY + _ATTEMPT + _UNDER_ENABLE).stdout
    if said == "unsupported":
        pytest.skip("this kernel cannot forbid executable memory")
    error, handed_over = said.splitlines()
    assert "MemoryDenyWriteExecute" in error
    assert handed_over == "True executable memory is forbidden"


def test_so_is_too_little_address_space(python):
    said = python(_MODEL + _SPARE + "spare(220)" + _ATTEMPT + _UNDER_ENABLE).stdout
    error, handed_over = said.splitlines()
    assert "ulimit -v" in error
    assert handed_over == "True too little memory for the compiler"


@pytest.mark.parametrize(
    "mebibytes",
    [300, 380, *(pytest.param(m, marks=pytest.mark.stress) for m in range(30, 600, 15))],
)
def test_no_amount_of_address_space_kills_the_process(python, tmp_path, mebibytes):
    said = python(f"{_SPARE}spare({mebibytes}){_ATTEMPT}", GRADKERNELS_CACHE_DIR=tmp_path).stdout
    assert said == "right" or "memory" in said or "allocate" in said


def test_we_borrow_the_openmp_runtime_that_is_preloaded(python, tmp_path):
    import torch

    with open("/proc/self/maps") as maps:  # noqa: PTH123
        (shipped,) = {line.split()[-1] for line in maps if "libgomp" in line and "torch" in line}
    assert torch.backends.openmp.is_available()
    with open(shipped, "rb") as library:  # noqa: PTH123
        (tmp_path / "other.so").write_bytes(library.read().replace(b"libgomp", b"libGOMP"))
    code = """
    import torch
    torch.ones(1 << 20).exp()
    before = len(os.listdir("/proc/self/task"))
    check_pooling()
    print(len(os.listdir("/proc/self/task")) - before)
    """
    assert python(code, LD_PRELOAD=tmp_path / "other.so", OMP_NUM_THREADS=2).stdout == "0"


def test_helpers_do_not_inherit_a_pinned_callers_cpu(python):
    code = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    def pinned():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        check_pooling()

    ThreadPoolExecutor(1).submit(pinned).result()
    (helper,) = [thread for thread in threading.enumerate() if thread.name == "gradkernels"]
    print(sorted(os.sched_getaffinity(helper.native_id)))
    """
    assert python(code, GRADKERNELS_NUM_THREADS=2).stdout == str(sorted(os.sched_getaffinity(0)))


def test_a_pinned_caller_does_not_change_the_default_count(python):
    code = """
    from concurrent.futures import ThreadPoolExecutor

    def pinned():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        return gk.get_num_threads()

    usual = gk.get_num_threads()
    print(ThreadPoolExecutor(1).submit(pinned).result() == pinned() == usual, flush=True)
    if os.fork() == 0:
        print(gk.get_num_threads())
    """
    assert python(code).stdout.split() == ["True", "1"]
