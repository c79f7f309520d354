"""The GroupNorm+Swish references, against PyTorch's float64 autograd."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.checks import assert_all_accurate
from tests.support.data import FLOAT64, LAYOUTS, activation_axes, with_value
from tests.support.layers import Norm


@pytest.mark.parametrize("seed", range(40))
def test_matches_pytorch(seed):
    layer = Norm.random(seed)
    case = layer.gradient(FLOAT64)
    x, gamma, beta = (torch.tensor(case[n], requires_grad=True) for n in ("x", "gamma", "beta"))
    z = functional.group_norm(x, layer.groups, gamma, beta)
    y = z * torch.sigmoid(layer.swish_scale * z) if layer.activate else z
    y.backward(torch.tensor(case["dy"]))
    variance, mean = torch.var_mean(x.reshape(len(x), layer.groups, -1), 2, correction=0)
    for layout in LAYOUTS:
        axes = activation_axes(x.ndim, layout)
        forward = y.permute(axes), mean, (variance + 1e-5).rsqrt()
        assert_all_accurate(layer.forward(FLOAT64, layout).reference(), forward)
        gradients = x.grad.permute(axes), gamma.grad, beta.grad
        assert_all_accurate(layer.gradient(FLOAT64, layout).reference(), gradients)


def test_absent_parameters_are_ones_and_zeros(direction):
    case = direction(Norm((2, 6, 5), 3), FLOAT64)
    absent = case.but(gamma=None, beta=None).reference()
    assert_all_accurate(absent[:1], case.but(gamma=np.ones(6), beta=np.zeros(6)).reference()[:1])


def test_a_nan_gradient_reaches_exactly_its_group_and_its_channels_parameters():
    dx, dgamma, dbeta = Norm((2, 6, 5), 3).gradient(dy=with_value((1, 3, 0), np.nan)).reference()
    assert np.isnan(dx[1, 2:4]).all()
    assert np.isnan(dx).sum() == 10
    assert np.flatnonzero(np.isnan(dgamma)).tolist() == [3]
    assert np.flatnonzero(np.isnan(dbeta)).tolist() == [3]
