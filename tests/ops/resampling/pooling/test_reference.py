"""The pooling references, against PyTorch's float64 autograd."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.checks import assert_accurate
from tests.support.data import FLOAT64, LAYOUTS, activation_axes, with_value
from tests.support.layers import Pool

KERNEL_PAST_INPUT = [
    Pool((1, 2, 2, 5), (3, 3), (1, 1), 1),
    Pool((1, 2, 2, 5), (3, 7), (2, 3), 0, ceil_mode=True),
]


@pytest.mark.parametrize("layer", [*map(Pool.random, range(80)), *KERNEL_PAST_INPUT])
def test_matches_pytorch(layer):
    x = torch.tensor(layer.forward(FLOAT64)["x"], requires_grad=True)
    pool = functional.avg_pool2d if len(layer.kernel) == 2 else functional.avg_pool3d
    options = layer.ceil_mode, layer.count_include_pad, layer.divisor_override
    y = pool(x, layer.kernel, layer.stride, layer.padding, *options)
    y.backward(torch.tensor(layer.gradient(FLOAT64)["grad_output"]))
    for layout in LAYOUTS:
        axes = activation_axes(x.ndim, layout, x.ndim - len(layer.kernel) - 1)
        assert_accurate(*layer.forward(FLOAT64, layout).reference(), y.permute(axes))
        assert_accurate(*layer.gradient(FLOAT64, layout).reference(), x.grad.permute(axes))


def test_a_nan_reaches_exactly_its_windows():
    layer = Pool((1, 2, 9, 9), (3, 3), (2, 2))
    nan = with_value((0, 1, 2, 3), np.nan)
    for case, reached in [
        (layer.forward(x=nan), np.s_[0, 1, :2, 1]),
        (layer.gradient(grad_output=nan), np.s_[0, 1, 4:7, 6:9]),
    ]:
        (result,) = case.reference()
        assert np.isnan(result[reached]).all()
        assert np.isnan(result).sum() == result[reached].size
