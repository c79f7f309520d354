"""The Triton kernels of `norm` and its gradient, for each kind of statistics, against float64."""

import numpy as np
import pytest

from gradkernels._ops.normalisation.gpu import plans
from gradkernels._ops.normalisation.residual import _residual_norm, _residual_norm_grad
from gradkernels._ops.normalisation.running import blend
from tests.gpu import catalogue, device
from tests.gpu.sampling import seeds
from tests.ops.normalisation import test_kinds as kinds
from tests.ops.normalisation.test_kinds import ACTIVATIONS, KINDS, check_both, every_kind, forward
from tests.support.case import Case
from tests.support.checks import assert_accurate, check
from tests.support.data import FLOAT32, LAYOUTS, TYPES, constant, make, normal, with_value

pytestmark = pytest.mark.usefixtures("cases_on_device")


@pytest.fixture
def small_tiles(retune):
    """Small layers then take several tiles and programs, and a launch for each phase."""
    retune(plans, _TILE_BYTES=1024, _WHOLE_CHANNELS=256, _LEAST_STEPS=2, _FUSED_BYTES=0)


def kernels_of(case):
    return [launch.kernel.fn.__name__ for launch in catalogue.launches(case.describe())]


@every_kind
def test_several_tiles_and_programs(kind, layout, small_tiles):
    check_both(forward((2, 6, 150), kind, "prelu", layout=layout))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_more_channels_than_a_tile_holds(kind, layout, small_tiles):
    case = forward((2, 260, 3), kind, "prelu", layout=layout, x=normal(100, 1))
    assert "sum_positions" in kernels_of(kinds.gradient(case))
    check_both(case)


def test_a_batch_norms_tiles_run_through_the_samples(layout):
    case = forward((300, 3, 2), "batch", "relu", layout=layout)
    (launch,) = catalogue.launches(case.describe())
    assert launch.arguments["share_positions"] == 600
    check_both(case)


@seeds(7, 70)
def test_random_layers(seed, retune):
    rng = np.random.default_rng(seed)
    retune(plans, _TILE_BYTES=2 ** int(rng.integers(10, 14)), _FUSED_BYTES=(seed % 5 < 2) << 16)
    shape = rng.integers([1, 2, 3, 2], [4, 12, 9, 12]) * [1, 3, 1, 1]
    activation, dtype = ACTIVATIONS[rng.integers(len(ACTIVATIONS))], TYPES[seed % 3]
    check_both(
        forward(tuple(shape.tolist()), KINDS[seed % 7], activation, dtype, LAYOUTS[seed % 2])
    )


@pytest.mark.parametrize("kind", ["instance", "batch", "layer"])
def test_pivots_that_are_all_outliers(kind, layout):
    """The three elements that a pivot is chosen from lie at sevenths of their line."""
    at = [1000, 3000, 5000]
    shape, index = ((1, 7000, 2), (0, at)) if kind == "layer" else ((1, 2, 7000), (0, ..., at))
    fill = with_value(index, 0, normal(10_000, 1))
    check(forward(shape, kind, layout=layout, x=fill))


@pytest.mark.parametrize("kind", ["group", "batch", "rms", "layer"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_beyond_float32s_range(kind, scale):
    case = forward((2, 6, 40), kind, x=normal(scale, scale)).but(eps=0)
    for result, expected in zip(case.run_guarded()[:3], case.reference()[:3], strict=True):
        if expected is not None:
            assert_accurate(result, expected)


@pytest.mark.parametrize("activation", ["relu", "prelu"])
@pytest.mark.parametrize("kind", ["group", "batch", "running"])
def test_a_residual(kind, activation, layout):
    plain = forward((2, 6, 9), kind, activation, layout=layout)
    other = make("residual", plain["x"].shape, FLOAT32, {})
    check(Case(_residual_norm, plain.arguments | {"residual": other}))
    check(Case(_residual_norm_grad, kinds.gradient(plain).arguments | {"z": other}))


@pytest.mark.parametrize("kept", [None, 0.9])
def test_running_statistics_are_blended_in_place(kept, dtype):
    found, before = make("found", (300,), FLOAT32, {}), make("running", (300,), dtype, {})
    running = device.to_device(before)
    blend(device.to_device(found), 0.1, running, kept).run()
    assert_accurate(running.cpu(), 0.1 * found.astype(float) + (kept or 0) * before.astype(float))


@every_kind
def test_constant_data_gives_exactly_beta(kind, layout):
    fills = dict.fromkeys(["x", "running_mean"], constant(0 if "rms" in kind else 10_000.1))
    case = forward((3, 6, 37), kind, layout=layout, **fills)
    (y, *_), (expected, *_) = case.run(), case.reference()
    np.testing.assert_array_equal(y, expected.astype(FLOAT32))


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_tanh", "hardswish", "sigmoid"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_numbers_are_activated(activation, sign):
    kinds.test_the_largest_numbers_are_activated(activation, sign, {"layout": LAYOUTS[sign > 0]})


test_every_activation_type_and_layout = kinds.test_every_activation_type_and_layout
test_without_parameters = kinds.test_without_parameters
test_extreme_values = kinds.test_extreme_values
test_a_tiny_eps = kinds.test_an_eps_too_small_for_float32_still_keeps_zeros_finite
test_a_nan = kinds.test_a_nan_reaches_the_values_that_share_its_statistics_and_no_other
test_below_the_floor_an_rms_norm_is_linear = kinds.test_below_the_floor_an_rms_norm_is_linear
test_every_activation_keeps_a_nan = kinds.test_every_activation_keeps_a_nan
