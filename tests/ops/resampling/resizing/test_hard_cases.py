"""Resizing of kinds that other libraries have got wrong."""

import numpy as np
import pytest

from tests.support import storage
from tests.support.checks import assert_accurate, assert_refused, check, threads
from tests.support.data import FLOAT16, constant, with_value
from tests.support.layers import Resize

LAYERS = {
    "a scale that keeps the size": Resize((2, 3, 8, 8), (8, 8), scales=(1.1, 1.1)),
    "a scale that keeps one axis": Resize((2, 3, 8, 8), (8, 16), scales=(1.1, 2.0)),
    "the same, antialiased": Resize((2, 3, 8, 8), (8, 16), scales=(1.1, 2.0), antialias=True),
    "the same size, in a batch": Resize((3, 2, 4, 5), (4, 5)),
    "scales unlike the sizes' ratio": Resize((2, 3, 7, 5), (9, 3), scales=(1.3, 0.7)),
    "sizes rounded down": Resize((1, 2, 11, 13), (14, 14), scales=(15 / 11, 15 / 13)),
    "one aligned pixel": Resize((2, 3, 6, 5), (1, 1), align_corners=True),
    "coordinates past float32's precision": Resize((1, 2, 2, 2000), (3, 3001)),
    "empty batch": Resize((0, 3, 4, 4), (6, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, layout):
    check(direction(LAYERS[name]).stored(layout))


def test_pixels_that_a_strong_reduction_skips_get_zero():
    layer = Resize((1, 2, 50, 41), (3, 4))
    forward = layer.forward().stored("last")
    case = layer.gradient().map(storage.sliced).but(original_image=forward["image"])
    check(forward)
    check(case)
    assert np.array_equal(case.run_guarded()[0] == 0, case.reference()[0] == 0)


def test_float16_sums_over_a_large_fan_in():
    case = Resize((1, 2, 2, 2), (160, 160)).gradient(FLOAT16, grads=constant(1))
    (dx,) = case.map(storage.expanded).run_guarded()
    assert (dx == 6400).all()


def test_infinity_at_an_unchanged_size_stays_within_four_taps(direction):
    """Its neighbours hold it with a weight of zero, so they may be either NaN or unchanged."""
    case = direction(Resize((1, 1, 6, 6), (6, 6)), all=with_value((0, 0, 2, 2), np.inf))
    (result,), (expected,) = case.run_guarded(), case.reference()
    assert not np.isfinite(result[0, 0, 2, 2])
    assert_accurate(result[np.isfinite(expected)], expected[np.isfinite(expected)])


def test_a_size_that_rounds_down_to_nothing(direction):
    case = direction(Resize((1, 2, 4, 4), (0, 0), scales=(0.2, 0.2)))
    assert_refused(case, "size" if direction is Resize.forward else "grads")


@pytest.mark.parametrize("count", [1, 8, 64])
def test_tiles_that_no_window_reaches(count, layout):
    for layer in Resize((1, 3, 1, 224), (4, 1)), Resize((2, 3, 1, 700), (7, 2)):
        with threads(count):
            check(layer.gradient(layout=layout))
