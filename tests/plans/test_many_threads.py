"""Large layers keep many threads busy, and give the same bits on them as on one."""

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import dispatch, workspace
from gradkernels._core.operator import describer
from gradkernels._cpu import target
from tests.plans.test_snapshots import PROCESSORS
from tests.support.checks import same_bits, threads

COUNTS = 16, 64, 128


def convolutions(make, shape, outputs, taps, groups=1):
    x, dy = make(shape), make((shape[0], outputs, *shape[2:]))
    w = make((outputs, shape[1] // groups, taps, taps))
    window = (1,) * 4, (taps // 2,) * 4
    options = {"groups": groups, "data_format": "NCHW", "filter_format": "NCHW"}
    yield gk.conv2d, (x, w, *window), options
    yield gk.conv2d_backprop_input, (shape, w, dy, *window), options
    yield gk.conv2d_backprop_filter, (x, w.shape, dy, *window), options


def norms(make, shape, groups):
    x, vector, statistic = make(shape), make(shape[1:2]), make((shape[0], groups))
    yield gk.group_norm_swish, (x, vector, vector, groups), {}
    yield (
        gk.group_norm_swish_grad,
        (make(shape), statistic, statistic, x, vector, vector, groups),
        {},
    )


def resamplings(make, shape):
    yield gk.avg_pool2d, (make(shape), 2), {}
    yield gk.max_pool, (make(shape), 3, 2, 1), {}
    yield gk.resize_bicubic_grad, (make(shape), (*shape[:2], 50, 50)), {}


def unused(shape):
    return np.empty(shape, np.float32)  # Its pages are never touched.


LARGE = {
    "wide": lambda: convolutions(unused, (4, 128, 256, 256), 128, 3),
    "narrow": lambda: convolutions(unused, (16, 32, 384, 384), 32, 3),
    "pointwise": lambda: convolutions(unused, (64, 256, 56, 56), 512, 1),
    "depthwise": lambda: convolutions(unused, (64, 192, 56, 56), 192, 7, 192),
    "few groups": lambda: norms(unused, (1, 512, 128, 128), 32),
    "few channels": lambda: norms(unused, (1, 32, 720, 720), 32),
    "resampling": lambda: resamplings(unused, (4, 64, 256, 256)),
}


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", LARGE)
def test_a_large_layer_has_several_tasks_for_each_thread_and_keeps_its_workspace(kind, count):
    with target.use(**PROCESSORS["avx512"]), threads(count):
        for function, given, options in LARGE[kind]():
            plan = describer(function)(*given, **options).bind().plan
            words, starts, *_ = plan._launches
            tasks = max(words[start + 1] for start in starts if words[start + 2] == count)
            each = 2 if function is gk.conv2d_backprop_filter else 3  # Its tasks cost the most.
            assert tasks >= each * min(count, 64), (function.__name__, plan.tiling)
            assert workspace.borrow(plan.workspace_bytes).is_kept


@pytest.mark.parametrize("is_last", [False, True], ids=["first", "last"])
def test_many_threads_give_the_same_bits_as_one(is_last):
    draw = np.random.default_rng(0)

    def make(shape):
        values = draw.standard_normal(shape, np.float32)
        if is_last and len(shape) == 4:
            return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
        return values

    calls = [
        *convolutions(make, (2, 48, 56, 56), 64, 3),
        *convolutions(make, (2, 96, 28, 28), 80, 1),
        *norms(make, (1, 64, 110, 110), 8),
        *norms(make, (2, 2, 250, 250), 1),
        *resamplings(make, (2, 24, 100, 100)),
        (gk.avg_pool2d, (make((2, 24, 100, 200))[..., ::2], 2), {}),
    ]
    found = []
    for count in 1, *COUNTS:
        with threads(count):
            results = [function(*given, **options) for function, given, options in calls]
        found.append([it for each in results for it in (each if type(each) is tuple else [each])])
    assert all(same_bits(it, found[0]) for it in found[1:])
    dispatch.forget_plans()


def test_a_copy_of_a_strided_array_is_shared_among_the_threads():
    x = unused((4, 128, 128, 128))[:, :64]
    with threads(64):
        copy, *_ = describer(gk.avg_pool2d)(x, 2).bind().plan._links
    assert copy.plan.workers == 64
