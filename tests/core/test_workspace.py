"""Scratch memory stays far below the size of real tensors. `explain` touches none of them."""

import numpy as np
import pytest

import gradkernels as gk
from tests.support import storage
from tests.support.case import Case
from tests.support.checks import refuses, threads
from tests.support.data import FLOAT32, activation_axes

MIB = 2**20
PARTIAL_SUMS = 64 * MIB
"""The allowance for the filter gradient's partial sums, whatever the thread count."""


def arranged(sizes, layout):
    return tuple(sizes[axis] for axis in activation_axes(len(sizes), layout))


def wide_convolution(function, volume, dtype, layout):
    """3×3×3 from 128 channels to 128, as in a video VAE."""
    x = storage.untouched(arranged((1, 128, *volume), layout), dtype, writable=False)
    filter = storage.untouched(arranged((128, 128, 3, 3, 3), layout), dtype)
    arguments = {
        gk.conv3d: {"x": x, "filter": filter},
        gk.conv3d_backprop_filter: {"x": x, "filter_size": filter.shape, "out_backprop": x},
        gk.conv3d_backprop_input: {"input_size": x.shape, "filter": filter, "out_backprop": x},
    }[function]
    data_format = "NCDHW" if layout == "first" else "NDHWC"
    attributes = {"strides": (1,) * 5, "pads": (1,) * 6, "data_format": data_format}
    return Case(function, arguments | attributes)


@pytest.mark.parametrize("count", [1, 2, 16])
@pytest.mark.parametrize(
    "function", [gk.conv3d, gk.conv3d_backprop_filter, gk.conv3d_backprop_input]
)
def test_convolution_needs_64_mib_a_thread_at_any_volume(function, count, dtype, layout):
    bound = count * 64 * MIB + (PARTIAL_SUMS if function is gk.conv3d_backprop_filter else 0)
    with threads(count):
        for volume in [(11, 256, 256), (44, 256, 256), (3, 1024, 1024), (3, 3, 200_000)]:
            for case in wide_convolution(function, volume, dtype, layout).plans():
                assert case.explain().workspace_bytes < bound, (volume, case.explain())


def test_convolution_workspace_does_not_follow_the_volume(layout):
    def workspaces(depth):
        case = wide_convolution(gk.conv3d_backprop_filter, (depth, 256, 256), FLOAT32, layout)
        return np.array([forced.explain().workspace_bytes for forced in case.implementations()])

    # At these depths the partial sums have reached their cap.
    assert (workspaces(65536) <= workspaces(4096) + MIB).all()


def test_the_other_operators_make_no_copy_of_a_tensor(dtype, layout):
    """Their largest array has 14 million elements, which GroupNorm takes as one group."""
    large = storage.untouched(arranged((1, 14, 1000, 1000), layout), dtype)
    small = storage.untouched(arranged((1, 14, 500, 500), layout), dtype)
    statistic, parameter = np.ones((1, 1), FLOAT32), np.ones(14, dtype)
    calls = [
        (gk.avg_pool2d, large, 3, 2, 1),
        (gk.avg_pool2d_grad, small, large, 3, 2, 1),
        (gk.resize_bicubic, small, (1000, 1000)),
        (gk.resize_bicubic_grad, large, small),
        (gk.group_norm_swish, large, parameter, parameter, 1),
        (gk.group_norm_swish_grad, large, statistic, statistic, large, parameter, parameter, 1),
    ]
    with threads(2):
        for call in calls:
            explanation = gk.explain(*call, data_format="NCHW" if layout == "first" else "NHWC")
            assert explanation.workspace_bytes < small.size * 2, (call[0].__name__, explanation)


def test_a_result_larger_than_the_machine_is_refused():
    with refuses("the resized image", "memory"):
        gk.resize_bicubic(np.ones((1, 1, 2, 2), FLOAT32), (2**30, 2**30))


@pytest.mark.parametrize("dilation", [4, 8, 16])
def test_dilation_does_not_lift_the_bound(dilation, layout):
    case = wide_convolution(gk.conv3d_backprop_filter, (64, 64, 64), FLOAT32, layout)
    case = case.but(dilations=arranged((1, 1, *[dilation] * 3), layout), pads=(dilation,) * 6)
    with threads(1):
        for planned in case.plans():
            assert planned.explain().workspace_bytes < 64 * MIB + PARTIAL_SUMS
