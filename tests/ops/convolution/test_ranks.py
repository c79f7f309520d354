"""Convolutions over one and two axes, on the engine of three."""

import numpy as np
import pytest

import gradkernels as gk
from tests.support.checks import assert_equal_values, assert_refused, check, same_bits
from tests.support.data import HIFLOAT8, LAYOUTS, small_integers
from tests.support.layers import Conv

DIRECTIONS = "forward", "input_gradient", "filter_gradient"
LAYER = Conv((2, 4, 1, 6, 7), 6, (1, 2, 3), (1, 2, 1), (0, 0, 1, 0, 2, 1), (1, 1, 2), 2)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed, rank, direction):
    check(getattr(Conv.random(seed).of_rank(rank), direction)(layout=LAYOUTS[seed % 2]))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_two_axes_are_three_with_a_depth_of_one(direction, layout):
    flat, deep = (getattr(layer, direction)(layout=layout) for layer in (LAYER.of_rank(2), LAYER))
    deep = deep.but(**{name: it.reshape(deep[name].shape) for name, it in flat.arrays.items()})
    assert same_bits(flat.run(), deep.run())
    assert same_bits(flat.reference(), deep.reference())


def test_hifloat8(layout):
    layer = Conv((2, 4, 1, 6, 7), 6).of_rank(2)
    case = layer.filter_gradient(HIFLOAT8, layout, all=small_integers)
    assert_equal_values(*case.run(), *case.reference())


def test_the_filter_gradient_has_no_upper_limits():
    x, dy = np.ones((1, 1, 200, 1), np.float32), np.ones((1, 1, 3, 1), np.float32)
    assert gk.conv2d_backprop_filter(x, [1] * 4, dy, [1, 1, 70, 1], [0] * 4).item() == 3


@pytest.mark.parametrize(
    ("name", "value", "mention"),
    [
        ("x", np.ones((2, 4, 1, 6, 7), np.float32), "4 axes NCHW"),
        ("filter", np.ones((6, 2, 9, 3), np.float32), "along H"),
        ("strides", (1,) * 5, "4 integers"),
        ("strides", (1, 2, 1, 1), "N and C of NCHW"),
        ("pads", (0,) * 6, "4 integers"),
        ("pads", "SAME", "four zeros"),
        ("dilations", (1, 1), "4 integers"),
        ("data_format", "NCDHW", "NHWC, NCHW"),
        ("filter_format", "DHWCN", "NHWC, NCHW, HWCN"),
    ],
)
def test_errors_speak_of_four_axes(name, value, mention):
    assert_refused(LAYER.of_rank(2).forward().but(**{name: value}), name, mention)


def test_same_pads_in_2d():
    in_3d = gk.same_pads((1, 8, 9), (1, 4, 3), (1, 1, 2), (1, 1, 3))
    assert gk.same_pads((8, 9), (4, 3), (1, 2), (1, 3)) == in_3d[2:]
