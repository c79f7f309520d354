"""GroupNorm+Swish's Triton kernels, on the shared suite's layers."""

import pytest

from gradkernels._ops.normalisation.gpu import plans
from tests.gpu.sampling import variants
from tests.ops.normalisation import test_hard_cases as hard_cases
from tests.ops.normalisation import test_values as values
from tests.support.checks import check
from tests.support.data import LAYOUTS, TYPES, normal, with_value
from tests.support.layers import Norm

pytestmark = pytest.mark.usefixtures("cases_on_device")


@pytest.fixture(params=[Norm.gradient, Norm.forward])
def direction(request):
    return request.param


@pytest.fixture(params=["fused", "split"])
def schedule(request, retune):
    """Small tiles, so that a small group takes several; and if split, several programs."""
    fused_bytes = {"fused": plans._FUSED_BYTES, "split": 0}[request.param]
    retune(plans, _TILE_BYTES=1024, _LEAST_STEPS=2, _FUSED_BYTES=fused_bytes)
    return request.param


def test_each_schedule_in_every_type_and_layout(schedule, direction, dtype, layout):
    layer = Norm((1, 4, 1030) if layout == "first" else (2, 6, 150), 2)
    case = direction(layer, dtype, layout)
    assert schedule in case.explain().tiling
    check(case)


@variants(values.LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(direction(values.LAYERS[name], dtype, layout))


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed, schedule, direction):
    check(direction(Norm.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2]))


def test_groups_wider_than_a_tile(schedule, direction, layout):
    check(direction(Norm((1, 2 * 70, 9), 2), layout=layout))


def test_more_partial_sums_than_one_step_of_the_reduction(direction, retune):
    retune(plans, _FUSED_BYTES=0)
    check(direction(Norm((1, 1100, 3), 1), x=normal(10_000, 1)))


def test_the_variance_does_not_lean_on_the_first_element(layout):
    outlier = with_value((0, 0, 0, 0), 0, normal(10_000, 1))
    check(Norm((1, 4, 100, 100), 1).forward(layout=layout, x=outlier))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_values_reach_their_group_and_no_other(value, schedule, layout):
    layer, fill = Norm((2, 6, 5), 2), with_value((1, 2, 4), value, normal(2, 1))
    check(layer.forward(layout=layout, x=fill))
    check(layer.gradient(layout=layout, dy=fill))
    check(layer.gradient(layout=layout).but(x=layer.forward(layout=layout, x=fill)["x"]))


def test_constant_data_has_no_variance(layout):
    values.test_constant_data_has_no_variance(10_000.1, TYPES[0], layout)


def test_a_large_mean(layout):
    hard_cases.test_a_large_mean(10_000, 16, layout)


def test_a_saturated_sigmoid_stays_finite(layout):
    hard_cases.test_a_saturated_sigmoid_stays_finite(1e6, layout)


test_eps = values.test_eps
test_statistics_are_used_as_given = values.test_statistics_are_used_as_given
test_a_nan_parameter_is_not_swallowed = values.test_a_nan_parameter_is_not_swallowed
test_parameter_gradients_wanted_or_not = hard_cases.test_parameter_gradients_wanted_or_not
test_no_parameters = hard_cases.test_no_parameters
test_beta_alone = hard_cases.test_beta_alone
test_one_element_a_group = hard_cases.test_one_element_a_group_has_exactly_no_gradient
test_swish_at_minus_infinity = hard_cases.test_swish_at_minus_infinity_is_nan_or_its_limit
test_a_variance_beyond_float32s_range = hard_cases.test_a_variance_beyond_float32s_range
test_bfloat16_statistics = hard_cases.test_bfloat16_keeps_its_statistics_in_float32
test_x_and_dy_in_different_layouts = hard_cases.test_x_and_dy_in_different_layouts
test_other_swish_scales = hard_cases.test_other_swish_scales
test_no_elements = hard_cases.test_no_elements_give_zero_parameter_gradients
