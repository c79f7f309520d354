"""The convolution references, against PyTorch's float64 autograd."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.checks import assert_accurate
from tests.support.data import FLOAT64, LAYOUTS, activation_axes, with_value
from tests.support.layers import Conv


@pytest.mark.parametrize("seed", range(40))
def test_matches_pytorch(seed):
    layer = Conv.random(seed)
    plain = Conv(layer.x, layer.out_channels, layer.kernel, groups=layer.groups).forward(FLOAT64)
    x, w, bias = (torch.tensor(plain[name], requires_grad=True) for name in ("x", "filter", "bias"))
    padded = functional.pad(x, (*layer.pads[4:], *layer.pads[2:4], *layer.pads[:2]))
    y = functional.conv3d(padded, w, bias, layer.strides, 0, layer.dilations, layer.groups)
    y.backward(torch.tensor(layer.input_gradient(FLOAT64)["out_backprop"]))
    for layout in LAYOUTS:
        axes, filter_axes = activation_axes(5, layout), layer.filter_axes(layout)
        assert_accurate(*layer.forward(FLOAT64, layout).reference(), y.permute(axes))
        assert_accurate(*layer.input_gradient(FLOAT64, layout).reference(), x.grad.permute(axes))
        (dw,) = layer.filter_gradient(FLOAT64, layout).reference()
        assert_accurate(dw, w.grad.permute(filter_axes))


def test_a_nan_reaches_exactly_the_sums_that_it_is_in():
    layer = Conv((2, 4, 5, 5, 5), 6, groups=2)
    nan = with_value((1, 3, 0, 0, 0), np.nan)
    for case, reached in [
        (layer.forward(x=nan), np.s_[1, 3:, 0, 0, 0]),
        (layer.filter_gradient(x=nan), np.s_[3:, 1, 0, 0, 0]),
        (layer.filter_gradient(out_backprop=nan), np.s_[3]),
        (layer.input_gradient(out_backprop=nan), np.s_[1, 2:, :3, :3, :3]),
    ]:
        (result,) = case.reference()
        assert np.isnan(result[reached]).all()
        assert np.isnan(result).sum() == result[reached].size


def test_padding_does_not_swallow_a_nan():
    layer = Conv((1, 1, 2, 2, 2), 1, (1, 1, 1), pads=(1,) * 6)
    (dw,) = layer.filter_gradient(out_backprop=with_value((0,) * 5, np.nan)).reference()
    assert np.isnan(dw).all()
