"""The pooling, resizing and GroupNorm calls against ATen's operators in float64."""

import numpy as np
import pytest
import torch

from gradkernels import aclnn
from tests.support.checks import assert_accurate, assert_all_accurate, refuses
from tests.support.data import FLOAT32, make, widened

aten = torch.ops.aten


def exact(*arrays):
    return [torch.from_numpy(widened(array)) for array in arrays]


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 3, 9, 11), ([3, 2], [2, 2], [1, 0], True, False, 0)),
        ((3, 8, 8), ([2], [], [0], False, True, -3)),
        ((2, 3, 6, 7, 9), ([2, 3, 3], [2, 2, 1], [0, 1, 1], True, True, 0)),
        ((3, 4, 4, 6), ([2, 2, 2], [], [0], False, True, 5)),
    ],
)
def test_pooling(guarded, dtype, shape, window):
    axes = 3 if len(window[0]) == 3 else 2
    aten_window = *window[:5], window[5] or None
    x = make("x", shape, dtype, {})
    pooled = getattr(aten, f"avg_pool{axes}d")(*exact(x), *aten_window)
    dy, dx = make("dy", tuple(pooled.shape), dtype, {}), guarded.output(shape, dtype)
    cube_math_type = [1] if axes == 2 else []
    guarded.run(f"AvgPool{axes}dBackward", dy, x, *window, *cube_math_type, dx)
    assert_accurate(dx, getattr(aten, f"avg_pool{axes}d_backward")(*exact(dy, x), *aten_window))


@pytest.mark.parametrize(
    ("size", "align_corners", "scales"),
    [((13, 10), False, (0, 0)), ((4, 5), True, (0, 0)), ((11, 20), False, (1.6, 2.25))],
)
def test_resizing(guarded, dtype, size, align_corners, scales):
    shape = (2, 3, 7, 9)
    dy, dx = make("dy", (2, 3, *size), dtype, {}), guarded.output(shape, dtype)
    guarded.run("UpsampleBicubic2dBackward", dy, size, shape, align_corners, *scales, dx)
    sampling = size, shape, align_corners, *(scale or None for scale in scales)
    assert_accurate(dx, aten.upsample_bicubic2d_backward(*exact(dy), *sampling))


def norm_arrays(dtype):
    shapes = {"dy": (2, 6, 5, 7), "x": (2, 6, 5, 7), "gamma": (6,), "beta": (6,)}
    return [make(name, shape, dtype, {}) for name, shape in shapes.items()]


@pytest.mark.parametrize("activate", [True, False])
def test_group_norm_swish(guarded, dtype, activate):
    _, x, *parameters = norm_arrays(dtype)
    outputs = guarded.output(x.shape, dtype), *(guarded.output((2, 3), t) for t in (FLOAT32, dtype))
    guarded.run("GroupNormSwish", x, *parameters, 3, "NCHW", 1e-3, activate, 1.5, *outputs)
    z, mean, rstd = aten.native_group_norm(*exact(x, *parameters), 2, 6, 35, 3, 1e-3)
    assert_all_accurate(outputs, (z * torch.sigmoid(1.5 * z) if activate else z, mean, rstd))


@pytest.mark.parametrize("required", [(True, True), (False, True), (False, False)], ids=str)
def test_group_norm_swish_gradient(guarded, dtype, required):
    dy, *inputs = norm_arrays(dtype)
    leaves = [tensor.requires_grad_() for tensor in exact(*inputs)]
    z, *statistics = aten.native_group_norm(*leaves, 2, 6, 35, 3, 1e-5)
    expected = torch.autograd.grad(z * torch.sigmoid(1.5 * z), leaves, exact(dy))
    mean, rstd = (tensor.detach().float().numpy() for tensor in statistics)
    outputs = [guarded.output(array.shape, dtype) for array in inputs]
    guarded.run("GroupNormSwishGrad", dy, mean, rstd, *inputs, 3, "NCHW", 1.5, *required, *outputs)
    for output, asked, wanted in zip(outputs, (True, *required), expected, strict=True):
        if asked:
            assert_accurate(output, wanted)
        else:
            assert np.isnan(widened(output)).all()


def test_errors_speak_of_aclnns_arguments():
    dy, x = np.ones((1, 2, 2, 2), FLOAT32), np.ones((1, 2, 4, 4), FLOAT32)
    dx, statistic = np.empty_like(x), np.ones((1, 1), FLOAT32)
    pool = aclnn.aclnnAvgPool2dBackwardGetWorkspaceSize
    with refuses("gradOutput", "kernelSize", "ceilMode"):
        pool(dy, x, [3], [], [0], False, True, 0, 0, dx)
    with refuses("gradInput", "self"):
        pool(dy, x, [2], [], [0], False, True, 0, 0, x)
    with refuses("gradInput", "None"):
        pool(dy, x, [2], [], [0], False, True, 0, 0, None)
    with refuses("cubeMathType"):
        pool(dy, x, [2], [], [0], False, True, 0, -1, dx)
    resize = aclnn.aclnnUpsampleBicubic2dBackwardGetWorkspaceSize
    with refuses("outputSize", (2, 2)):
        resize(dy, [2, 3], x.shape, False, 0, 0, dx)
    with refuses("scalesW"):
        resize(dy, [2, 2], x.shape, False, 0, float("nan"), dx)
    with refuses("numGroups"):
        aclnn.aclnnGroupNormSwishGetWorkspaceSize(x, None, None, 3, None, 0, 1, 1, dx, None, None)
    with refuses("dbeta", "None"):
        aclnn.aclnnGroupNormSwishGradGetWorkspaceSize(
            x, statistic, statistic, x, None, np.ones(2, FLOAT32), 1, None, 1, 0, 1, dx, None, None
        )
