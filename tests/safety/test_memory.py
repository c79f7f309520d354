"""What cannot fit is refused at once. What a call takes, and what it keeps, is bounded."""

import os
import sys
import tracemalloc

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import dispatch, limits
from tests.safety.layers import DECLARED, plans, takes
from tests.safety.stretched import CALLS, LAYERS, Stretched
from tests.support import storage
from tests.support.checks import refuses, summary, threads
from tests.support.data import FLOAT32

MIB, GIB = 1 << 20, 1 << 30
ONE = np.ones((1, 1, 1, 1), np.float32)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Sets up a mock of the cgroup file system."""

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        dispatch.forget_plans()

    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    return write


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/jobs/7", {"jobs/7/memory.max": GIB, "jobs/memory.max": 2 * GIB}),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": GIB}),
        ("0::/outside/the:container", {"memory.max": GIB}),
        (
            "5:cpu:/other\n4:memory:/job\n0::/",
            {
                "memory/job/memory.limit_in_bytes": GIB,
                "memory/other/memory.limit_in_bytes": 1,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
    ],
)
def test_the_tightest_cgroup_sets_the_limit(cgroups, membership, files):
    cgroups(membership, files)
    with refuses("the resized image", "1.0 GiB", "cgroup", "1.5 GiB"):
        gk.resize_bicubic(ONE, (3 << 13, 1 << 14))
    assert gk.explain(gk.resize_bicubic, ONE, (1 << 13, 1 << 14)).implementation == "direct"


@pytest.mark.parametrize("membership", ["", "nonsense", "0::/", "4:memory:/gone"])
def test_without_a_cgroup_limit_the_machine_sets_it(cgroups, membership):
    cgroups(membership, {"memory.max": "max"})
    assert limits.memory().source == "this machine has"


def test_a_system_that_tells_nothing_still_has_a_limit(cgroups, monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setitem(sys.modules, "resource", None)
    with refuses("the resized image", "a process can address"):
        gk.resize_bicubic(ONE, (2**30, 2**30))


def test_results_copies_and_tables_are_all_refused(cgroups):
    cgroups("0::/", {"memory.max": GIB})
    huge = np.broadcast_to(ONE, (1, 1, 1 << 15, 1 << 15))
    with refuses("dx", "memory"):
        gk.avg_pool2d_grad(ONE, huge.shape, 1 << 15)
    with refuses("the workspace for x", "memory"):
        gk.avg_pool2d(huge, 1 << 15)
    with refuses("the tables for image", "memory"):
        gk.resize_bicubic(ONE, (1, 1 << 26))
    with refuses("y", "memory"):
        gk.conv3d(ONE[None], ONE[None], (1,) * 5, (2**31 - 1,) * 6)
    with refuses("dw", "memory"):
        x = storage.untouched((1, 1, 1, 1, 1 << 16), np.float32)
        gk.conv3d_backprop_filter(x, (1 << 16, 1, 1, 1, 1 << 16), x, (1,) * 5, (0,) * 6)
    for function in gk.resize, gk.adaptive_avg_pool:
        with refuses("y", "memory"):
            function(ONE, huge.shape[2:])
        with refuses("the tables for x", "memory"):
            function(ONE, (1, 1 << 26))
    for function in gk.resize_grad, gk.adaptive_avg_pool_grad:
        with refuses("dx", "memory"):
            function(ONE, huge.shape)
    with refuses("the workspace for x", "memory"):
        gk.max_pool(huge, 1 << 15)
    with refuses("dx", "memory"):
        gk.max_pool_grad(ONE, np.zeros(ONE.shape, np.int64), huge.shape, 1 << 15)
    with refuses("y", "memory"):
        gk.norm(storage.untouched(huge.shape, FLOAT32, writable=False), None, None, "batch")
    with refuses("the tables for pads", "memory"):
        far, dy = 1 << 25, np.ones((1, 1, 3), np.float32)
        window = (1, 1, far), (far, far), (1, 1, 1)
        DECLARED["_convolution_backprop_input"](
            (1, 1, 1), ONE[0], dy, *window, padding_modes=["replicate"]
        )
    with refuses("x", "memory"):
        gk.reference.avg_pool2d(huge, 1 << 15)
    with refuses("converting values", "memory"):
        gk.hifloat8.encode(huge)
    with refuses("converting array", "memory"):
        gk.hifloat8.decode(gk.hifloat8.from_bits(np.broadcast_to(np.uint8(1), huge.shape)))


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("RLIMIT_AS", "-v"), pytest.param("RLIMIT_DATA", "-d", marks=pytest.mark.stress)],
)
def test_under_a_real_cap(python, kind, flag):
    code = f"""
    import resource
    resource.setrlimit(resource.{kind}, (2 << 30, 2 << 30))
    for rows in 1 << 16, (1 << 15) - 1:  # Over the cap, then over what is left of it.
        try:
            gk.resize_bicubic(np.ones((1, 1, 1, 1), np.float32), (rows, 1 << 14))
        except (gk.InvalidArgumentError, MemoryError) as error:
            print(error)
    print(len(check_pooling()))
    """
    done = python(code, GRADKERNELS_NUM_THREADS=2)
    over_the_cap, over_the_rest, afterwards = done.stdout.splitlines()
    assert f"2.0 GiB of memory that `ulimit {flag}` allows, but would take 4 GiB" in over_the_cap
    assert "allocate" in over_the_rest
    assert afterwards == "1"


USUAL = {1: (1, 16, 252_000), 2: (1, 16, 504, 504), 3: (1, 16, 48, 72, 72)}
"""By the number of spatial axes. Each takes about 15 MiB."""


def traced_peak(case):
    """The most that Python and NumPy hold while `case` is planned and run, but for its results."""
    case.run()  # Compiled kernels and the kept workspace are not this call's.
    dispatch.forget_plans()
    tracemalloc.start()
    try:
        results = case.run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return peak - (0 if takes(case, "out") else results[0].nbytes), results


@pytest.mark.stress
@pytest.mark.parametrize("axis", [0, 2], ids=["samples", "length"])
@pytest.mark.parametrize(("name", "direction"), CALLS)
def test_ten_times_the_usual_size(name, direction, axis, layout):
    """A copy of x would take 150 MiB. Only the rim of a padding mode's gradient may grow."""
    usual = USUAL[LAYERS[name][0]]
    tenfold = (*usual[:axis], 10 * usual[axis], *usual[axis + 1 :])
    small, large = (Stretched(name, direction, x, FLOAT32, layout) for x in (usual, tenfold))
    with threads(2):
        most = 16 * MIB
        if large.case.arguments.get("padding_modes") and direction == "input_gradient":
            most = max(most, 10 * small.case.explain().workspace_bytes)
        for planned in plans(large.case):
            assert planned.explain().workspace_bytes <= most, summary(planned)
        peak, results = traced_peak(large.with_outs(large.case))
    assert peak <= 8 * MIB, summary(large.case)
    large.check(large.case, results)


_GROWTH = """
import resource

def growth(call, settling, calls):
    '''The MiB by which `calls` more calls raise the peak of resident memory.'''
    peaks = []
    for numbers in range(settling), range(settling, settling + calls):
        for number in numbers:
            call(number)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[1] - peaks[0]) >> (20 if sys.platform == "darwin" else 10)
"""


@pytest.mark.stress
def test_memory_stays_flat_over_changing_shapes(python):
    code = """
def call(number):
    sizes = np.unravel_index(number * 7919 % 20**4, (20,) * 4)
    x = np.ones((1, 8, *(int(size) + 4 for size in sizes[:3])), np.float32)
    if number % 8 == 0:
        gk.conv3d_backprop_filter(x, (8, 8, 3, 3, 3), x, (1,) * 5, (1,) * 6, data_format="NCDHW")
    elif number % 8 == 1:
        gk.avg_pool3d_grad(x, x.shape, 3, 1, 1)
    elif number % 8 == 2:
        gk.resize_bicubic_grad(x[0], (*x.shape[1:3], 30, int(sizes[3]) + 30))
    elif number % 8 == 3:
        gk.norm(x, None, None, ("instance", "batch", "rms")[number % 3], activation="relu")
    elif number % 8 == 4:
        gk.resize_grad(x, (1, 8, 9, 9, int(sizes[3]) + 4), ("nearest", "linear")[number % 3 > 0])
    elif number % 8 == 5:
        gk.adaptive_avg_pool(x, (3, 3, int(sizes[3]) + 1))
    elif number % 8 == 6:
        gk.max_pool_grad(*gk.max_pool(x, 2, return_indices=True), x.shape, 2)
    else:
        statistic = np.ones((1, 2), np.float32)
        gk.group_norm_swish_grad(x, statistic, statistic, x, None, None, 2)

print(growth(call, 2000, 20_000))
"""
    assert int(python(_GROWTH + code).stdout) < 16


def test_plans_with_long_tables_do_not_pile_up(python):
    """Signals of ever-changing length, for each of which a plan owns several MiB of tables."""
    code = """
def call(number):
    gk.avg_pool2d(np.ones((1, 1, 300_000 + number), np.float32), (1, 3), 1)

print(growth(call, 40, 40))
"""
    assert int(python(_GROWTH + code).stdout) < 64
