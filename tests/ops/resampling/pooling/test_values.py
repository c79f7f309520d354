"""Average pooling and its gradient, against float64."""

import numpy as np
import pytest

from tests.support.checks import assert_adjoint, assert_equal_values, check
from tests.support.data import (
    EDGES,
    LAYOUTS,
    TYPES,
    constant,
    rectified,
    small_integers,
    with_value,
)
from tests.support.layers import Pool

LAYERS = {
    "2/2": Pool((2, 10, 4, 6, 36), (2, 2, 2)),
    "2/2 with a remainder": Pool((2, 3, 5, 7, 19), (2, 2, 2)),
    "2/2, ceil_mode": Pool((1, 9, 5, 7, 19), (2, 2, 2), ceil_mode=True),
    "1x2x2": Pool((1, 17, 3, 6, 34), (1, 2, 2)),
    "3/3": Pool((2, 5, 9, 51), (3, 3)),
    "4/4": Pool((2, 4, 8, 68), (4, 4)),
    "3/2": Pool((2, 9, 5, 8, 37), (3, 3, 3), (2, 2, 2), 1),
    "3/1, padding not counted": Pool((1, 3, 4, 5, 21), (3, 3, 3), (1, 1, 1), 1, False, False),
    "overhanging": Pool((2, 6, 8, 20), (4, 5), (3, 3), (1, 2), ceil_mode=True),
    "gaps": Pool((2, 6, 7, 9, 40), (1, 2, 2), (3, 3, 5)),
    "global": Pool((3, 37, 4, 7, 7), (4, 7, 7), (1, 1, 1)),
    "global, in chunks": Pool((2, 150, 33, 35), (33, 35)),
    "global, with a divisor": Pool((2, 20, 4, 8), (4, 8), divisor_override=-7),
    "one position under unlike windows": Pool((2, 20, 1, 1), (4, 4), (1, 1), 2, True),
    "whole rows": Pool((2, 5, 6, 45), (1, 45)),
    "identity": Pool((2, 5, 3, 4, 9), (1, 1, 1)),
    "divisor": Pool((2, 5, 6, 18), (2, 3), (2, 1), divisor_override=-7),
    "kernel past the input": Pool((2, 9, 2, 3, 4), (5, 4, 9), (1, 2, 1), (2, 2, 4)),
    "unbatched": Pool((9, 5, 6, 17), (2, 3, 2), (1, 2, 2)),
    "unbatched 2D": Pool((3, 6, 17), (3, 3), (2, 2), 1),
    "long windows": Pool((1, 1, 1, 3001), (1, 160), (1, 100), (0, 7)),
    "long runs": Pool((1, 2, 1, 3001), (1, 160)),
    "one channel": Pool((2, 1, 9, 35), (3, 3), (2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(direction(LAYERS[name], dtype, layout))


def test_every_vector_width(direction, variant):
    for layer in LAYERS.values():
        check(direction(layer, **variant))


def test_sizes_around_every_vector_and_tile_edge(direction, variant):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        check(direction(Pool((2, other, 4, 2 * size), (2, 2)), **variant))
        check(direction(Pool((2, other, 3, size), (3, 3), (1, 1), 1), **variant))
        check(direction(Pool((2, 3, other, size), (3, 3), (2, 2), 1), **variant))
        check(direction(Pool((4, other, 1, size), (1, size)), **variant))


@pytest.mark.parametrize(
    "x", [(1, 3, 2, 3, 9001), (1, 3, 2, 3001, 3), (1, 2, 1001, 3, 4), (1, 1030, 4, 5, 6)], ids=str
)
def test_more_than_one_tile(x, direction, layout):
    check(direction(Pool(x, (2, 2, 2)), layout=layout))
    check(direction(Pool(x, (3, 3, 3), (2, 2, 2), 1), layout=layout))


@pytest.mark.parametrize("seed", range(90))
def test_random_layers(seed, direction):
    check(direction(Pool.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2]))


@pytest.mark.parametrize("seed", range(40))
def test_whole_numbers_are_added_exactly_and_then_divided(seed):
    case = Pool.random(seed).forward(layout=LAYOUTS[seed % 2], all=small_integers)
    for planned in case.plans():
        assert_equal_values(*planned.run(), case.reference()[0].astype(np.float32))


@pytest.mark.parametrize("seed", range(100, 140))
def test_the_gradient_is_adjoint_to_the_forward(seed):
    layer, layout = Pool.random(seed), LAYOUTS[seed % 2]
    forward, gradient = layer.forward(layout=layout), layer.gradient(layout=layout)
    assert_adjoint(forward["x"], *forward.run(), gradient["grad_output"], *gradient.run())


@pytest.mark.parametrize("fill", [rectified, constant(0.1)], ids=["non-negative", "constant"])
@pytest.mark.parametrize("window", [(100, 100, 100), (1, 1, 500_000), (1, 100_000, 2)], ids=str)
def test_accurate_over_huge_windows(window, fill, layout):
    check(Pool((1, 2, *window), window).forward(layout=layout, x=fill))


def test_the_gradient_is_accurate_where_thousands_of_windows_overlap(layout):
    layer = Pool((1, 2, 1, 4000), (1, 4001), (1, 1), (0, 2000))
    check(layer.gradient(layout=layout, grad_output=constant(0.1)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", LAYERS)
def test_non_finite_values_reach_their_windows_and_no_others(name, value, direction, layout):
    layer = LAYERS[name]
    shape = layer.x if direction is Pool.forward else layer.y
    for index in [(0,) * len(shape), (-1,) * len(shape), tuple(size // 2 for size in shape)]:
        check(direction(layer, layout=layout, all=with_value(index, value)))
