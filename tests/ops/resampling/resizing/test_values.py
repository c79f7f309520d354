"""Bicubic resizing and its gradient, against float64."""

import numpy as np
import pytest

from tests.support.checks import assert_adjoint, check
from tests.support.data import EDGES, LAYOUTS, TYPES, constant, with_value
from tests.support.layers import Resize

# In these no tap has a weight of exactly zero, so it is clear which windows hold a value.
BETWEEN_PIXELS = {
    "x2": Resize((2, 9, 7, 18), (14, 36)),
    "x2, rows of several vectors": Resize((1, 3, 9, 70), (18, 140)),
    "x4, RGB": Resize((2, 3, 5, 11), (20, 44)),
    "half": Resize((2, 17, 12, 38), (6, 19)),
    "an eighth": Resize((1, 5, 24, 80), (3, 10)),
    "up and down": Resize((2, 6, 7, 37), (12, 16)),
    "antialiased half": Resize((2, 5, 20, 38), (10, 19), antialias=True),
    "antialiased x2": Resize((1, 9, 6, 17), (12, 34), antialias=True),
    "one channel": Resize((2, 1, 9, 21), (14, 50)),
}
LAYERS = BETWEEN_PIXELS | {
    "same size": Resize((2, 5, 6, 19), (6, 19)),
    "x3": Resize((1, 4, 5, 11), (15, 33)),
    "aligned corners": Resize((2, 10, 5, 9), (13, 33), True),
    "aligned corners, down": Resize((2, 3, 13, 33), (4, 10), True),
    "scales": Resize((2, 4, 7, 25), (9, 17), scales=(1.3, 0.7)),
    "scales past the border": Resize((2, 4, 6, 9), (12, 20), scales=(0.5, 0.25)),
    "scales short of the border": Resize((2, 4, 12, 20), (6, 9), scales=(3.0, 40.0)),
    "antialiased strongly": Resize((1, 3, 50, 130), (3, 7), antialias=True),
    "antialiased, aligned": Resize((2, 4, 17, 9), (5, 20), True, antialias=True),
    "antialiased, scales": Resize((2, 4, 9, 25), (11, 10), scales=(1.3, 0.41), antialias=True),
    "from one pixel": Resize((2, 9, 1, 1), (5, 18)),
    "to one pixel": Resize((2, 9, 5, 18), (1, 1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(direction(LAYERS[name], dtype, layout))


def test_every_vector_width(direction, variant):
    for layer in LAYERS.values():
        check(direction(layer, **variant))


def test_sizes_around_every_vector_and_tile_edge(direction, variant):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        check(direction(Resize((2, other, 3, size), (6, 2 * size)), **variant))
        check(direction(Resize((2, 3, other, size), (size, other)), **variant))


@pytest.mark.parametrize(
    "layer",
    [
        Resize((1, 3, 3, 4100), (5, 6007)),
        Resize((1, 3, 2050, 3), (1203, 5)),
        Resize((1, 1030, 7, 6), (4, 9)),
        Resize((1, 3, 300, 320), (130, 141), antialias=True),
    ],
    ids=["wide", "tall", "many channels", "antialiased"],
)
def test_more_than_one_tile(layer, direction, layout):
    check(direction(layer, layout=layout))


@pytest.mark.parametrize("seed", range(90))
def test_random_layers(seed, direction):
    check(direction(Resize.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2]))


@pytest.mark.parametrize("seed", range(100, 140))
def test_the_gradient_is_adjoint_to_the_forward(seed):
    layer, layout = Resize.random(seed), LAYOUTS[seed % 2]
    forward, gradient = layer.forward(layout=layout), layer.gradient(layout=layout)
    assert_adjoint(forward["image"], *forward.run(), gradient["grads"], *gradient.run())


@pytest.mark.parametrize("size", [(700, 700), (2, 20_000), (20_000, 2)], ids=str)
def test_the_gradient_is_accurate_over_a_huge_fan_in(size, layout):
    check(Resize((1, 2, 1, 2), size).gradient(layout=layout, grads=constant(0.1)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", BETWEEN_PIXELS)
def test_non_finite_values_reach_their_windows_and_no_others(name, value, direction, layout):
    layer = BETWEEN_PIXELS[name]
    shape = layer.x if direction is Resize.forward else layer.y
    for index in [(0,) * 4, (-1,) * 4, tuple(size // 2 for size in shape)]:
        check(direction(layer, layout=layout, all=with_value(index, value)))
