"""The resizing references, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from tests.support.checks import assert_accurate, assert_adjoint
from tests.support.data import FLOAT64, LAYOUTS, activation_axes, with_value
from tests.support.layers import Resize

SINGLE_PIXELS = [
    Resize(x, size, align_corners, antialias=antialias)
    for x, size in [((2, 3, 6, 5), (1, 1)), ((2, 3, 1, 1), (4, 5))]
    for align_corners in (False, True)
    for antialias in (False, True)
]


def keeps_a_size_under_a_scale(layer):
    """There PyTorch copies along that axis in one direction or both, in spite of the scale."""
    return layer.scales and (layer.x[2] == layer.size[0] or layer.x[3] == layer.size[1])


def pytorch_forward(layer, image):
    aten = torch.ops.aten
    resize = aten._upsample_bicubic2d_aa if layer.antialias else aten.upsample_bicubic2d
    return resize(image, layer.size, layer.align_corners, *(layer.scales or (None, None)))


RANDOM = [layer for layer in map(Resize.random, range(80)) if not keeps_a_size_under_a_scale(layer)]


@pytest.mark.parametrize("layer", RANDOM + SINGLE_PIXELS)
def test_matches_pytorch(layer):
    image = torch.tensor(layer.forward(FLOAT64)["image"], requires_grad=True)
    y = pytorch_forward(layer, image)
    y.backward(torch.tensor(layer.gradient(FLOAT64)["grads"]))
    for layout in LAYOUTS:
        axes = activation_axes(4, layout)
        assert_accurate(*layer.forward(FLOAT64, layout).reference(), y.permute(axes))
        assert_accurate(*layer.gradient(FLOAT64, layout).reference(), image.grad.permute(axes))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("size", "scales"), [((8, 8), (1.1, 1.1)), ((8, 16), (1.1, 2.0))])
def test_a_scale_counts_even_where_the_size_is_unchanged(size, scales, antialias):
    layer = Resize((2, 3, 8, 8), size, scales=scales, antialias=antialias)
    forward, gradient = layer.forward(FLOAT64), layer.gradient(FLOAT64)
    larger = Resize(layer.x, (9, 17), scales=scales, antialias=antialias)
    expected = pytorch_forward(larger, torch.tensor(forward["image"]))[..., : size[0], : size[1]]
    assert_accurate(*forward.reference(), expected)
    assert_adjoint(forward["image"], *forward.reference(), gradient["grads"], *gradient.reference())


def test_a_nan_reaches_exactly_its_windows():
    layer = Resize((1, 2, 12, 12), (24, 6))
    nan = with_value((0, 1, 5, 3), np.nan)
    for case, reached in [
        (layer.forward(image=nan), np.s_[0, 1, 7:15, 1:3]),
        (layer.gradient(grads=nan), np.s_[0, 1, 1:5, 5:9]),
    ]:
        (result,) = case.reference()
        assert np.isnan(result[reached]).all()
        assert np.isnan(result).sum() == result[reached].size
