"""GroupNorm+Swish and its gradients, against float64."""

import numpy as np
import pytest

from tests.support.checks import assert_accurate, assert_all_accurate, check
from tests.support.data import (
    EDGES,
    FLOAT32,
    FLOAT64,
    LAYOUTS,
    TYPES,
    constant,
    normal,
    rectified,
    widened,
    with_value,
)
from tests.support.layers import Norm

LAYERS = {
    "2 channels a group": Norm((2, 16, 5, 6, 7), 8),
    "7 channels a group": Norm((2, 28, 9, 11), 4),
    "10 channels a group": Norm((2, 320, 5, 5), 32),
    "8x8": Norm((3, 80, 8, 8), 2),
    "one group": Norm((2, 5, 37), 1),
    "a group for each channel": Norm((2, 19, 6, 7), 19),
    "one channel": Norm((3, 1, 9, 9), 1),
    "no spatial axes": Norm((5, 36), 3),
    "eight axes": Norm((2, 6, 2, 1, 3, 2, 1, 3), 2),
    "scaled": Norm((2, 12, 35), 3, 1.702),
    "negative scale": Norm((2, 12, 35), 3, -2.0),
    "plain": Norm((2, 12, 5, 7), 4, activate=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(direction(LAYERS[name], dtype, layout))


def test_sizes_around_every_vector_and_tile_edge(direction, variant):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        check(direction(Norm((2, 3 * other, size), 3), **variant))
        check(direction(Norm((2, size, 5 + other), size), **variant))


@pytest.mark.parametrize(
    "layer",
    [
        Norm((2, 6, 70_001), 2),
        Norm((2, 4100, 9), 2),
        Norm((2, 4100, 9), 2050),
        Norm((700, 6, 5), 2),
    ],
    ids=["long rows", "wide groups", "many groups", "many samples"],
)
def test_more_than_one_tile(layer, direction, layout):
    check(direction(layer, layout=layout))


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed, direction):
    check(direction(Norm.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2]))


def test_accurate_over_a_group_of_millions(direction, layout):
    check(direction(Norm((1, 2, 1100, 1000), 1), layout=layout, dy=rectified))


def test_parameter_gradients_are_accurate_over_a_huge_batch(layout):
    check(Norm((50_000, 8), 1).gradient(layout=layout, dy=constant(0.1)))


@pytest.mark.parametrize("seed", range(100, 112))
def test_the_gradients_match_finite_differences(seed):
    """Of the float64 forward, along a random direction in each of x, gamma and beta."""
    layer, layout, step = Norm.random(seed), LAYOUTS[seed % 2], 1e-5
    forward, case = layer.forward(FLOAT64, layout), layer.gradient(FLOAT32, layout)
    rng = np.random.default_rng(seed)
    for name, gradient in zip(("x", "gamma", "beta"), case.run(), strict=True):
        change = rng.standard_normal(gradient.shape)
        ahead, behind = (
            forward.but(**{name: forward[name] + signed * change}).reference()[0]
            for signed in (step, -step)
        )
        slope = np.vdot(ahead - behind, widened(case["dy"])) / (2 * step)
        terms = widened(gradient) * change
        assert abs(terms.sum() - slope) <= 1e-5 * np.linalg.norm(terms)


@pytest.mark.parametrize("x", [(2, 8, 16, 16), (1, 6, 300, 300)], ids=str)
def test_data_of_mean_10000(x, direction, layout):
    check(direction(Norm(x, 2), layout=layout, x=normal(10_000, 1)))


def test_the_variance_does_not_lean_on_the_first_element(layout):
    outlier = with_value((0, 0, 0, 0), 0, normal(10_000, 1))
    check(Norm((1, 4, 500, 500), 1).forward(layout=layout, x=outlier))


@pytest.mark.parametrize("value", [0, 0.1, -37.3, 10_000.1])
def test_constant_data_has_no_variance(value, dtype, layout):
    case = Norm((2, 6, 33, 35), 2).forward(dtype, layout, x=constant(value))
    check(case)
    assert_accurate(case.run()[2], np.full((2, 2), 1e-5**-0.5))


@pytest.mark.parametrize("eps", [0, 1e-12, 0.5])
def test_eps(eps, layout):
    check(LAYERS["8x8"].forward(layout=layout, x=normal(2e-3, 1e-3)).but(eps=eps))


def test_statistics_are_used_as_given(layout):
    case = LAYERS["8x8"].gradient(layout=layout)
    check(case.but(mean=case["mean"] + 0.7, rstd=case["rstd"] * 1.5))


def test_pairs_whose_dx_cancels_are_accurate_against_its_terms(layout):
    case = Norm((9, 10), 5).gradient(layout=layout)
    (dx, *parameters), (expected, *expected_parameters) = case.run_guarded(), case.reference()
    terms = case["dy"] * case["gamma"] * np.repeat(case["rstd"], 2, axis=1)
    assert_accurate(dx, expected, terms=terms)
    assert_all_accurate(parameters, expected_parameters)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [(0, 0, 0, 0), (1, 7, 4, 5), (-1, -1, -1, -1)], ids=str)
def test_non_finite_values_reach_their_group_and_no_other(index, value, layout):
    layer, fill = LAYERS["7 channels a group"], with_value(index, value, normal(2, 1))
    check(layer.forward(layout=layout, x=fill))
    check(layer.gradient(layout=layout, dy=fill))
    check(layer.gradient(layout=layout).but(x=layer.forward(layout=layout, x=fill)["x"]))


@pytest.mark.parametrize("name", ["gamma", "beta"])
def test_a_nan_parameter_is_not_swallowed(name, direction, layout):
    check(direction(LAYERS["7 channels a group"], layout=layout, **{name: with_value(9, np.nan)}))
