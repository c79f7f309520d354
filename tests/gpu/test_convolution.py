"""The filter gradient's Triton kernels, on the shared suite's layers."""

from dataclasses import replace

import numpy as np
import pytest

from gradkernels._ops.convolution.gpu import plans
from tests.gpu import catalogue
from tests.gpu.sampling import variants
from tests.ops.convolution import test_hard_cases as hard_cases
from tests.ops.convolution import test_hifloat8, test_non_finite
from tests.ops.convolution.test_values import LAYERS, SAME
from tests.support.checks import assert_all_accurate, assert_equal_values, summary
from tests.support.data import (
    BFLOAT16,
    FLOAT16,
    HIFLOAT8,
    LAYOUTS,
    TYPES,
    constant,
    rectified,
    small_integers,
    with_value,
)
from tests.support.layers import Conv

pytestmark = pytest.mark.usefixtures("cases_on_device")

WIDE = Conv((2, 16, 2, 3, 8), 24, (2, 2, 3), pads=(0, 1, 1, 0, 1, 1))
DEPTHWISE = Conv((2, 8, 2, 3, 8), 8, (2, 2, 3), pads=(0, 1, 1, 0, 1, 1), groups=8)


def check_planned(case):
    """The implementation that the case gets. Each takes every layer, but slowly if forced."""
    assert_all_accurate(case.run_guarded(), case.reference(), context=summary(case))


def check_exact(case):
    assert_equal_values(*case.run_guarded(), *case.reference(), summary(case))


@pytest.mark.parametrize(("layer", "implementation"), [(WIDE, "direct"), (DEPTHWISE, "thin")])
def test_each_kernel_in_every_type_and_layout(layer, implementation, dtype, layout):
    case = layer.filter_gradient(dtype, layout)
    assert case.explain().implementation == implementation
    check_planned(case)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("layer", [WIDE, DEPTHWISE], ids=["wide", "depthwise"])
def test_fewer_axes(layer, rank, layout):
    check_exact(layer.of_rank(rank).filter_gradient(layout=layout, all=small_integers))


@variants(LAYERS)
def test_exact_on_small_integers(name, dtype, layout):
    check_exact(LAYERS[name].filter_gradient(dtype, layout, all=small_integers))


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed):
    layer = Conv.random(seed)
    layer = replace(layer, x=(1, *layer.x[1:]))
    check_exact(layer.filter_gradient(TYPES[seed % 3], LAYOUTS[seed % 2], all=small_integers))


@pytest.mark.parametrize("implementation", ["thin", "direct"])
@pytest.mark.parametrize("filter_format", ["NCDHW", "NDHWC", "DHWCN"])
def test_either_kernel_takes_groups_in_every_filter_format(filter_format, implementation):
    layer = Conv((1, 6, 2, 3, 5), 4, (2, 1, 3), pads=SAME, groups=2, filter_format=filter_format)
    case = layer.filter_gradient(layout="last", all=small_integers)
    check_exact(case.but(implementation=implementation))


@pytest.mark.parametrize("layer", [WIDE, DEPTHWISE], ids=["direct", "thin"])
@pytest.mark.parametrize("name", ["x", "out_backprop"])
def test_inputs_in_different_layouts_run_in_place(layer, name):
    case = layer.filter_gradient(FLOAT16, all=small_integers).stored("last", [name])
    assert case.explain().copied == ()
    check_exact(case)


def test_more_channels_than_one_tile(layout):
    layer = Conv((1, 136, 1, 2, 8), 144, (1, 1, 2))
    check_exact(layer.filter_gradient(BFLOAT16, layout, all=small_integers))


def test_the_narrower_array_slides_whatever_the_pads_and_dilations(layout):
    layer = Conv((2, 9, 4, 3, 7), 2, (2, 3, 2), pads=(3, 0, 1, 2, 0, 4), dilations=(2, 1, 3))
    case = layer.filter_gradient(layout=layout, all=small_integers)
    assert "out_backprop sliding" in case.explain().tiling
    check_exact(case)


@pytest.mark.parametrize("groups", [1, 4], ids=["direct", "thin"])
def test_a_sum_too_long_for_its_splits_takes_several_launches(groups, retune):
    """Two splits' partial sums fit, and each adds up two chains of two boxes in a launch."""
    retune(plans, _MOST_PARTIAL_BYTES=2 * 4 * 2 * 16 // groups, SHORT_SUM=2, _CHAIN_TERMS=64)
    layer = Conv((3, 4, 3, 7, 17 if groups == 1 else 67), 4, (1, 1, 2), groups=groups)
    case = layer.filter_gradient(FLOAT16, "last", all=small_integers)
    launches = catalogue.launches(case.describe())
    assert len(launches) > 2
    assert launches[-1].arguments["splits"] == 2
    check_exact(case)


@pytest.mark.parametrize("fill", [rectified, constant(0.1)], ids=["non-negative", "constant"])
def test_float32_products_are_not_cut_to_tf32(fill):
    check_planned(Conv((2, 2, 4, 8, 17), 2, (1, 1, 2)).filter_gradient(layout="last", all=fill))


@pytest.mark.parametrize("name", ["x", "out_backprop"])
def test_every_hifloat8_code(name, layout):
    channels = (256, 1) if name == "x" else (1, 256)
    fills = {"all": constant(1), name: test_hifloat8.holding(test_hifloat8.VALUES)}
    layer = Conv((1, channels[0], 1, 1, 1), channels[1], (1, 1, 1))
    (dw,) = layer.filter_gradient(HIFLOAT8, layout, **fills).run_guarded()
    assert_equal_values(dw.ravel(), test_hifloat8.VALUES)


@pytest.mark.parametrize("layer", [WIDE, test_hifloat8.LAYERS["thin"]], ids=["direct", "thin"])
def test_hifloat8_matches_float64(layer, layout):
    check_planned(layer.filter_gradient(HIFLOAT8, layout))


@pytest.mark.parametrize("name", ["x", "out_backprop"])
@pytest.mark.parametrize("groups", [1, 2, 6], ids=["dense", "bundled", "depthwise"])
@pytest.mark.parametrize(
    ("value", "corner", "layout"), [(np.nan, 0, "first"), (np.inf, -1, "last")]
)
def test_a_non_finite_value_reaches_its_channel_pairs_and_no_others(
    value, corner, layout, groups, name
):
    layer = Conv((2, 6, 2, 3, 5), 6, (2, 2, 2), pads=SAME, groups=groups)
    case = layer.filter_gradient(layout=layout, **{name: with_value((corner,) * 5, value)})
    dw, expected = (
        test_non_finite.channels_first(*results, layout)
        for results in (case.run_guarded(), case.reference())
    )
    reached = ~np.isfinite(expected)
    spared = ~reached.any(axis=(2, 3, 4))
    assert reached.any()
    assert not np.isfinite(dw[reached]).any()
    assert_all_accurate([dw[spared]], [expected[spared]])


@pytest.fixture
def direction():
    return Conv.filter_gradient


test_padding_larger_than_the_filter = hard_cases.test_padding_larger_than_the_filter
test_an_empty_batch_gives_zeros = hard_cases.test_an_empty_batch_gives_zeros
test_a_batch_stride_beyond_int32 = hard_cases.test_a_batch_stride_beyond_int32
test_bfloat16_counts_past_256 = hard_cases.test_bfloat16_counts_past_256_over_the_batch
