"""The Triton kernels of pooling and resizing, on the shared suite's layers."""

import numpy as np
import pytest

from tests.core import test_conversions as conversions
from tests.gpu.sampling import seeds, variants
from tests.ops.resampling import test_any_rank as any_rank
from tests.ops.resampling.pooling import test_hard_cases as hard_pooling
from tests.ops.resampling.pooling import test_values as pooling
from tests.ops.resampling.resizing import test_hard_cases as hard_resizing
from tests.ops.resampling.resizing import test_values as resizing
from tests.support import storage
from tests.support.checks import assert_accurate, assert_equal_values, check
from tests.support.data import (
    HALF_TYPES,
    LAYOUTS,
    TYPES,
    constant,
    rectified,
    small_integers,
    with_value,
)
from tests.support.layers import Pool, Resize
from tests.support.resampling import Resampled

pytestmark = pytest.mark.usefixtures("cases_on_device")

LAYERS = pooling.LAYERS | resizing.LAYERS
HARD_LAYERS = hard_pooling.LAYERS | hard_resizing.LAYERS
ANY_RANK = {
    "nearest x2": Resampled((1, 8, 2, 3, 8), (2, 6, 16), "nearest"),
    "nearest, down": Resampled((1, 3, 9, 75), (4, 31), "nearest-exact"),
    "trilinear x2": Resampled((1, 8, 2, 3, 4), (4, 6, 8), "linear"),
    "linear, antialiased": Resampled((2, 9, 50), (8,), "linear", antialias=True),
    "bilinear, aligned": Resampled((2, 5, 3, 9), (7, 33), "linear", True),
    "tricubic": Resampled((1, 2, 3, 2, 5), (4, 3, 9), "cubic"),
    "from one cell": Resampled((2, 9, 1, 1, 1), (2, 2, 5), "linear"),
    "adaptive": Resampled((1, 9, 3, 5, 10), (2, 3, 7)),
    "adaptive, up": Resampled((1, 5, 3, 20), (5, 47)),
    "adaptive, global": Resampled((3, 37, 2, 3, 7), (1, 1, 1)),
}
both_directions = pytest.mark.parametrize("direction", ["forward", "gradient"])

BY_IMPLEMENTATION = {
    "spread": Pool((1, 8, 4, 4, 16), (2, 2, 2)).gradient,
    "whole": Pool((2, 8, 2, 4, 5), (2, 4, 5)).forward,
    "matrix": Resize((1, 8, 3, 8), (6, 16)).gradient,
    "direct": Pool((1, 8, 3, 4, 9), (2, 2, 2), ceil_mode=True).gradient,
}


@pytest.mark.parametrize("implementation", BY_IMPLEMENTATION)
def test_each_kernel_in_every_type_and_layout(implementation, dtype, layout):
    case = BY_IMPLEMENTATION[implementation](dtype, layout)
    assert case.explain().implementation == implementation
    check(case)


@both_directions
@variants(LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(getattr(LAYERS[name], direction)(dtype, layout))


@both_directions
@variants(HARD_LAYERS)
def test_hard_layers(name, direction, dtype, layout):
    check(getattr(HARD_LAYERS[name], direction)(dtype).stored(layout))


@both_directions
@pytest.mark.parametrize("kind", [Pool, Resize])
@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed, kind, direction):
    check(getattr(kind.random(seed), direction)(TYPES[seed % 3], LAYOUTS[seed % 2]))


@both_directions
@variants(ANY_RANK)
def test_every_mode_and_rank(name, direction, dtype, layout):
    check(getattr(ANY_RANK[name], direction)(dtype, layout))


@both_directions
@seeds(0, 60)
def test_random_modes_and_ranks(seed, direction):
    check(getattr(any_rank.drawn(seed), direction)(TYPES[seed % 3], LAYOUTS[seed % 2]))


@both_directions
def test_the_result_may_have_the_other_layout(direction, layout):
    case = getattr(Resampled((2, 9, 3, 4), (5, 6), "linear"), direction)(layout=layout)
    (expected,), (port,) = case.reference(), case.describe().problem.results
    out = storage.in_order(np.zeros(expected.shape, np.float32), port.order(layout == "first"))
    assert_accurate(*case.but(out=out).run(), expected)


@pytest.mark.parametrize(
    "layer",
    [
        Pool((1, 9, 5, 9), (3, 3), (1, 2), 1, count_include_pad=False),
        Pool((1, 2, 2, 41), (1, 41)),
        Pool((2, 3, 7, 7), (7, 7)),
        Pool((1, 2, 1, 1), (1, 1), divisor_override=7),
        Resampled((1, 3, 5, 23), (2, 3)),
    ],
    ids=["overlapping", "41 taps", "global", "one tap", "adaptive"],
)
def test_whole_numbers_are_added_exactly_and_then_divided(layer, layout):
    """So a mask's inside pools to exactly 1, though 41 times its reciprocal is less in float32."""
    for fill in small_integers, constant(1):
        case = layer.forward(layout=layout, all=fill)
        for planned in case.plans():
            assert_equal_values(*planned.run(), case.reference()[0].astype(np.float32))


@pytest.mark.parametrize("window", [(1, 1, 4), (3, 1, 8), (2, 3, 3), (2, 2, 1)], ids=str)
def test_windows_that_tile_the_input(window, layout):
    case = Pool((2, 9, *np.multiply(window, (2, 3, 5)).tolist()), window).gradient(layout=layout)
    check(case.but(implementation="spread"))


@both_directions
def test_more_channels_and_columns_than_one_tile(direction):
    check(getattr(Resize((1, 72, 1, 70), (2, 75)), direction)(layout="last"))


@both_directions
@pytest.mark.parametrize(("value", "layout"), [(np.nan, "first"), (np.inf, "last")])
@pytest.mark.parametrize(
    "layer",
    [Pool((1, 8, 3, 5, 21), (3, 3, 3), (2, 2, 2), 1), Resize((1, 3, 5, 11), (10, 44))],
    ids=["pooling", "resizing"],
)
def test_non_finite_values_reach_their_windows_and_no_others(layer, value, layout, direction):
    shape = layer.x if direction == "forward" else layer.y
    for index in [(-1,) * len(shape), tuple(size // 2 for size in shape)]:
        check(getattr(layer, direction)(layout=layout, all=with_value(index, value)))


@pytest.mark.parametrize("fill", [rectified, constant(0.1)], ids=["non-negative", "constant"])
def test_accurate_over_a_huge_whole_window(fill):
    case = Pool((1, 1, 530, 530), (530, 530)).forward(x=fill)
    assert case.explain().implementation == "whole"
    (result,), (expected,) = case.run_guarded(), case.reference()
    assert result == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("window", [(1, 1500), (1500, 1)], ids=str)
def test_accurate_over_a_long_gather(window):
    check(Pool((1, 1, window[0] + 1, window[1] + 1), window, (1, 1)).forward(x=constant(0.1)))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_pattern_survives_a_round_trip(dtype):
    values = conversions.patterns(dtype)
    case = Pool((1, 1, 64, 1024), (1, 1)).forward(dtype).but(x=values.reshape(1, 1, 64, 1024))
    assert_equal_values(case.run()[0].ravel(), values)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_results_round_to_nearest_even(dtype):
    values = conversions.around_ties(dtype)[::5]
    x = values.reshape(1, 1, 1, -1)
    (result,) = Pool(x.shape, (1, 1)).forward().but(x=x, out=np.zeros(x.shape, dtype)).run()
    with np.errstate(all="ignore"):
        assert_equal_values(result.ravel(), values.astype(dtype))


test_an_overhanging_window = hard_pooling.test_an_overhanging_window_divides_by_what_it_covers
test_infinity_stays_inside_its_window = hard_pooling.test_infinity_stays_inside_its_window
test_skipped_pixels_get_zero = hard_resizing.test_pixels_that_a_strong_reduction_skips_get_zero


def test_a_window_sum_beyond_float16s_range(layout):
    hard_pooling.test_a_window_sum_beyond_float16s_range(Pool.forward, layout)


@pytest.mark.parametrize("direction", [Resize.forward, Resize.gradient])
def test_infinity_at_an_unchanged_size_stays_within_four_taps(direction):
    hard_resizing.test_infinity_at_an_unchanged_size_stays_within_four_taps(direction)
