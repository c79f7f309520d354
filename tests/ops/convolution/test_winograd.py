"""Each of Winograd's designs and tiles, whether or not the cost model would choose it."""

import contextlib
import itertools
import math
from unittest import mock

import numpy as np
import pytest

from gradkernels._core import dispatch
from gradkernels._ops.convolution.cpu import choice
from gradkernels._ops.convolution.cpu.winograd import designs, tiles
from tests.support.checks import assert_accurate, same_bits, threads
from tests.support.data import normal, rectified
from tests.support.layers import Conv

LAYERS = {
    "3D": Conv((2, 40, 5, 7, 9), 70, pads=(1,) * 6),
    "2D": Conv((3, 150, 9, 13), 136, (3, 3), (1, 1), (1, 0, 2, 1), (1, 1)),
    "dilated, in groups": Conv((1, 38, 11, 14), 42, (3, 2), (1, 1), (2,) * 4, (2, 3), groups=2),
    "1D": Conv((2, 33, 301), 20, (7,), (1,), (3, 3), (1,)),
}


@contextlib.contextmanager
def offering(is_stored, chosen=None):
    """Only the designs that store the activations, or only the others; with the `chosen` tiles."""

    def offered(geometry, of_filter):
        every = designs.winograd_designs(geometry, of_filter)
        return (it for it in every if ("stored" in it.label) == is_stored)

    def tilings(geometry):
        along = zip(map(tiles._axis_tilings, geometry.axes), chosen, strict=True)
        return [tuple(next(t for t in axis if t.tile == tile) for axis, tile in along)]

    def forget():
        dispatch.forget_plans()
        choice._contest.cache_clear()

    with (
        mock.patch.object(choice, "winograd_designs", offered),
        mock.patch.object(designs, "tilings", tilings if chosen else tiles.tilings),
    ):
        forget()
        try:
            yield
        finally:
            forget()


@pytest.fixture(params=[False, True], ids=["filter at the points", "activations at the points"])
def is_stored(request):
    return request.param


@pytest.mark.parametrize("name", LAYERS)
def test_a_design_is_accurate_and_the_same_on_any_thread_count(name, is_stored, direction, layout):
    case = direction(LAYERS[name], layout=layout).but(implementation="winograd")
    with offering(is_stored):
        assert ("stored" in case.explain().tiling) == is_stored
        results = case.run_guarded()
        for count in 1, 7:
            with threads(count):
                assert same_bits(case.run(), results)
    assert_accurate(*results, *case.reference())


def test_a_strided_filter_gradient_has_its_phases_for_channels(is_stored, layout):
    layer = Conv((2, 21, 9, 12, 15), 70, (3, 4, 7), (1, 2, 3), (1, 1, 2, 0, 3, 3))
    case = layer.filter_gradient(layout=layout).but(implementation="winograd")
    with offering(is_stored):
        assert_accurate(*case.run_guarded(), *case.reference())


def test_a_window_of_zeros_gives_the_bias_wherever_the_other_values_are(is_stored, layout):
    def two_islands(rng, shape):
        values = np.zeros(shape)
        values[0, 3, 2, 2], values[1, -1, 6, 9] = normal()(rng, 2)
        return values

    case = LAYERS["2D"].forward(layout=layout, x=two_islands).but(implementation="winograd")
    with offering(is_stored):
        (result,), (expected,) = case.run(), case.reference()
    bias = np.broadcast_to(
        case["bias"][:, None, None] if layout == "first" else case["bias"], result.shape
    )
    assert ((result == bias) == (expected == bias)).all()


def _roughest(taps):
    """The tiles for a filter that amplify errors the most, of those that are allowed."""
    choices = itertools.product(*([t for t in tiles.TILES if t.taps == count] for count in taps))
    factors = {chosen: math.prod(map(tiles.amplification, chosen)) for chosen in choices}
    allowed = [chosen for chosen, factor in factors.items() if factor <= tiles._MOST_AMPLIFICATION]
    return max(allowed, key=factors.get)


ONE_TAP = tiles.Tile(1, 1)
CHOICES = [(ONE_TAP, ONE_TAP, tile) for tile in tiles.TILES[1:]] + [
    _roughest(taps)
    for taps in [(3, 3, 3), (1, 3, 3), (2, 2, 2), (4, 4, 4), (5, 5, 5), (1, 5, 5), (3, 1, 7)]
]


@pytest.mark.parametrize("chosen", CHOICES, ids=lambda c: "×".join(f"F{tuple(t)}" for t in c))
def test_the_tiles_keep_the_error_bound_on_non_negative_activations(chosen, direction):
    sizes, kernel = [2 * tile.points - 1 for tile in chosen], tuple(tile.taps for tile in chosen)
    layer = Conv((2, 130, *sizes), 16, kernel)
    case = direction(layer, x=rectified).but(implementation="winograd")
    with offering(False, chosen):
        assert_accurate(*case.run(), *case.reference())
