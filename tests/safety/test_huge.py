"""More than 2^31 elements through each gradient operator. These need about 5 GiB of memory.

Inputs are untouched zero pages but for small blocks at both ends, so the reference has only to
compute those. One sample holds everything, so that offsets within a sample pass 2^31 too.
"""

import numpy as np
import pytest

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_accurate
from tests.support.data import BFLOAT16, FLOAT32, activation_axes, make, normal

pytestmark = pytest.mark.stress

FIRST, LAST = 0, -1


def zeros(shape, layout):
    """With channels-first axes, and dense in `layout`."""
    order = activation_axes(len(shape), layout)
    return storage.untouched([shape[axis] for axis in order], BFLOAT16).transpose(np.argsort(order))


def corner(array, end, side):
    """A view of all channels at the first or last `side` positions of each axis."""
    part = slice(side) if end == FIRST else slice(-side, None)
    return array[(slice(None), slice(None), *[part] * (array.ndim - 2))]


def with_corners(name, shape, layout, side):
    array = zeros(shape, layout)
    for end in FIRST, LAST:
        block = corner(array, end, side)
        block[...] = make(f"{name}{end}", block.shape, BFLOAT16, {})
    return array


def assert_only_corners(result, side, expected):
    """`expected(end)` is the block at that end. Everything else is zero."""
    assert result.size > 2**31
    for end in FIRST, LAST:
        assert_accurate(corner(result, end, side), expected(end))
        corner(result, end, side)[...] = 0
    assert np.bitwise_or.reduce(result.view(np.uint16), axis=None) & 0x7FFF == 0


VOLUME = (1, 16, 516, 512, 512)
WINDOW = {"strides": (1,) * 5, "pads": (0, 0, 0, 0, 1, 1), "data_format": "NCDHW"}


@pytest.mark.parametrize("implementation", ["winograd", "thin", "direct"])
def test_filter_gradient(implementation, layout):
    x, dy = with_corners("x", VOLUME, layout, 4), with_corners("dy", VOLUME, layout, 4)
    assert x.size > 2**31
    size = (16, 16, 1, 1, 3)
    dw = gk.conv3d_backprop_filter(x, size, dy, **WINDOW, implementation=implementation)
    parts = [
        gk.reference.conv3d_backprop_filter(corner(x, end, 4), size, corner(dy, end, 4), **WINDOW)
        for end in (FIRST, LAST)
    ]
    assert_accurate(dw, sum(parts))


def test_input_gradient(layout):
    dy, w = with_corners("dy", VOLUME, layout, 4), make("w", (16, 16, 1, 1, 3), BFLOAT16, {})
    assert_only_corners(
        gk.conv3d_backprop_input(VOLUME, w, dy, **WINDOW, implementation="direct"),
        8,
        lambda end: gk.reference.conv3d_backprop_input(
            (1, 16, 8, 8, 8), w, corner(dy, end, 8), **WINDOW
        ),
    )


@pytest.mark.parametrize("window", [(1, 1, 0), (3, 1, 1)], ids=["spread", "direct"])
def test_pooling_gradient(window, layout):
    dy = with_corners("dy", VOLUME, layout, 4)
    assert_only_corners(
        gk.avg_pool3d_grad(dy, VOLUME, *window),
        8,
        lambda end: gk.reference.avg_pool3d_grad(corner(dy, end, 8), (1, 16, 8, 8, 8), *window),
    )


def test_resizing_gradient(layout):
    """The first axis is halved and the second doubled, so both arrays are that large."""
    grads = with_corners("grads", (1, 3, 13_400, 53_600), layout, 4)

    def expected(end):
        small = np.zeros((1, 3, 8, 32))
        corner(small, end, 4)[...] = corner(grads, end, 4)
        return gk.reference.resize_bicubic_grad(small, (1, 3, 16, 16))

    assert_only_corners(gk.resize_bicubic_grad(grads, (1, 3, 26_800, 26_800)), 16, expected)


def test_group_norm_gradient(layout):
    """One group. Given a mean of 0, every position outside the corners has the same dx."""
    x, dy = with_corners("x", VOLUME, layout, 4), with_corners("dy", VOLUME, layout, 4)
    gamma, beta = (make(name, (16,), FLOAT32, {name: normal(1, 0.5)}) for name in ("gamma", "beta"))
    mean, rstd = np.zeros((1, 1), FLOAT32), np.ones((1, 1), FLOAT32)
    dx, dgamma, dbeta = gk.group_norm_swish_grad(dy, mean, rstd, x, gamma, beta, 1)
    assert dx.size > 2**31

    def both_corners(array):
        return np.concatenate([corner(array, end, 4) for end in (FIRST, LAST)], 2).astype(float)

    small_x, small_dy = both_corners(x), both_corners(dy)
    _, *expected = gk.reference.group_norm_swish_grad(small_dy, mean, rstd, small_x, gamma, beta, 1)
    assert_accurate(dgamma, expected[0])
    assert_accurate(dbeta, expected[1])
    z = gamma.reshape(-1, 1, 1, 1) * small_x + beta.reshape(-1, 1, 1, 1)
    sigmoid = 1 / (1 + np.exp(-z))
    scaled = gamma.reshape(-1, 1, 1, 1) * small_dy * sigmoid * (1 + z * (1 - sigmoid))
    elsewhere = -scaled.sum() / dx.size
    wanted = scaled + elsewhere - small_x * (scaled * small_x).sum() / dx.size
    assert_accurate(both_corners(dx).astype(BFLOAT16), wanted)
    usual = dx[:, :1, 9, 9, 9].copy()
    assert_accurate(usual, np.full((1, 1), elsewhere))
    for end in FIRST, LAST:
        corner(dx, end, 4)[...] = usual.item()
    bits = dx.view(np.uint16)
    assert bits.min() == bits.max()
