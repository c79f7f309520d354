"""Pooling of kinds that other libraries have got wrong."""

import numpy as np
import pytest

from tests.support import storage
from tests.support.checks import assert_refused, check
from tests.support.data import BFLOAT16, FLOAT16, HALF_TYPES, constant, with_value
from tests.support.layers import Pool

LAYERS = {
    "ceil_mode overhangs": Pool((2, 3, 6, 8), (3, 3), (2, 2), ceil_mode=True),
    "ceil_mode drops a window in the padding": Pool(
        (1, 2, 5, 3, 7), (2, 2, 2), (2, 2, 2), 1, ceil_mode=True, count_include_pad=False
    ),
    "the divisor overrides the count": Pool(
        (2, 3, 5, 6, 7), (3, 3, 3), (2, 2, 2), 1, count_include_pad=False, divisor_override=5
    ),
    "negative divisor": Pool((1, 2, 4, 4, 4), (2, 2, 2), divisor_override=-3),
    "zero divisor": Pool((1, 2, 4, 4, 4), (2, 2, 2), divisor_override=0),
    "padded, unequal axes": Pool((2, 5, 5, 7), (3, 2), (2, 1), 1),
    "kernel past the input, 2D": Pool((1, 2, 2, 5), (3, 3), (1, 1), 1),
    "kernel past the input, 3D": Pool((1, 2, 2, 5, 5), (3, 3, 3), (1, 1, 1), 1),
    "empty batch": Pool((0, 3, 4, 4, 4), (2, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, layout):
    check(direction(LAYERS[name]).stored(layout))


def test_an_overhanging_window_divides_by_what_it_covers():
    (dx,) = LAYERS["ceil_mode overhangs"].gradient(grad_output=constant(1)).run()
    assert dx[0, 0, -1, -1] == pytest.approx(0.25, rel=1e-5)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_three_axes_in_half_types(dtype, direction):
    check(direction(Pool((2, 3, 4, 6, 6), (2, 2, 2)), dtype))


@pytest.mark.parametrize(("x", "kernel"), [((1, 16, 40, 40), 31), ((1, 2, 16, 16), 7)])
def test_bfloat16_sums_over_overlapping_windows(x, kernel, layout):
    layer = Pool(x, (kernel, kernel), (1, 1), kernel // 2)
    case = layer.gradient(BFLOAT16, grad_output=constant(1)).stored(layout)
    check(case)
    check(layer.forward(BFLOAT16).stored(layout))
    assert case.run()[0][0, 0, x[2] // 2, x[3] // 2] == 1


def test_a_window_sum_beyond_float16s_range(direction, layout):
    check(direction(Pool((1, 2, 8, 8), (8, 8)), FLOAT16, layout, x=constant(30000)))


def test_infinity_stays_inside_its_window(layout):
    layer = Pool((1, 1, 6, 6, 6), (3, 3, 3), (1, 1, 1))
    (dx,) = layer.gradient(layout=layout, grad_output=with_value((0,) * 5, np.inf)).run()
    assert np.isposinf(dx).sum() == 27
    assert np.isfinite(dx).sum() == dx.size - 27


def test_sliced_without_a_batch_axis(direction):
    check(direction(Pool((3, 4, 5, 6), (2, 2, 2), (1, 1, 1))).map(storage.sliced))


def test_padding_past_half_the_kernel(direction):
    assert_refused(direction(Pool((1, 2, 6, 6, 6), (3, 3, 3), padding=2)), "padding")
