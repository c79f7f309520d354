"""Every implementation of the three convolution operators, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.checks import (
    assert_accurate,
    assert_adjoint,
    assert_equal_values,
    check,
    summary,
)
from tests.support.data import (
    BFLOAT16,
    EDGES,
    FLOAT32,
    LAYOUTS,
    TYPES,
    constant,
    normal,
    rectified,
    small_integers,
)
from tests.support.layers import Conv

SAME = (1,) * 6
LAYERS = {
    "3x3x3": Conv((2, 20, 5, 6, 11), 18, pads=SAME),
    "unpadded": Conv((1, 17, 6, 7, 9), 33),
    "uneven pads": Conv((2, 9, 3, 4, 5), 12, pads=(2, 0, 0, 1, 4, 3)),
    "spatial": Conv((2, 16, 3, 9, 10), 16, (1, 3, 3), pads=(0, 0, 1, 1, 1, 1)),
    "temporal": Conv((2, 16, 7, 3, 5), 24, (3, 1, 1), pads=(1, 1, 0, 0, 0, 0)),
    "pointwise": Conv((2, 35, 3, 5, 7), 19, (1, 1, 1)),
    "strided": Conv((2, 12, 7, 8, 19), 20, strides=(2, 2, 2), pads=SAME),
    "dilated": Conv((1, 10, 7, 8, 12), 17, dilations=(2, 2, 3), pads=(2,) * 6),
    "stem": Conv((1, 3, 4, 14, 22), 16, (3, 7, 7), (1, 2, 2), (1, 1, 3, 3, 3, 3)),
    "strided, wide": Conv((1, 37, 5, 9, 11), 20, (3, 4, 5), (1, 2, 3), (1, 0, 2, 1, 0, 3)),
    "patches": Conv((2, 3, 4, 8, 13), 10, (2, 4, 4), (2, 4, 4)),
    "one input channel": Conv((2, 1, 5, 6, 21), 18, pads=SAME),
    "three output channels": Conv((2, 20, 4, 5, 18), 3, pads=SAME),
    "depthwise": Conv((2, 19, 4, 6, 18), 19, pads=SAME, groups=19),
    "depthwise, strided": Conv((1, 9, 5, 9, 21), 9, (3, 5, 5), (1, 2, 2), SAME, groups=9),
    "channel multiplier": Conv((2, 5, 4, 5, 9), 15, pads=SAME, groups=5),
    "narrow groups": Conv((1, 24, 4, 5, 10), 24, pads=SAME, groups=6),
    "wide groups": Conv((1, 34, 4, 5, 6), 38, pads=SAME, groups=2),
    "one position": Conv((3, 9, 3, 3, 3), 10),
    "filter as large as the input": Conv((3, 20, 5, 6, 7), 18, (5, 6, 7)),
    "filter nearly as large": Conv((2, 35, 8, 9, 12), 40, (7, 6, 3), (1, 2, 1), (0, 1, 1, 0, 1, 1)),
    "one voxel": Conv((3, 9, 1, 1, 1), 10, pads=SAME),
}


def check_exact(case):
    """On small integers only a forced Winograd may round before the result does."""
    (expected,) = case.reference()
    for planned in case.plans():
        (result,) = planned.run_guarded()
        if planned.arguments.get("implementation") == "winograd":
            assert_accurate(result, expected, context=summary(planned))
        elif not np.array_equal(result, expected.astype(result.dtype)):
            assert_equal_values(result, expected.astype(result.dtype), summary(planned))


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, direction, dtype, layout):
    check(direction(LAYERS[name], dtype, layout))


def test_the_input_gradient_of_a_filter_as_large_as_its_input_multiplies_no_padding(layout):
    case = LAYERS["filter as large as the input"].input_gradient(layout=layout)
    assert f"{5 * 6 * 7} runs" in case.but(implementation="direct").explain().tiling


def test_exact_on_small_integers_at_every_vector_width(direction, variant):
    for layer in LAYERS.values():
        check_exact(direction(layer, all=small_integers, **variant))


def test_sizes_around_every_vector_and_tile_edge(direction, variant):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        for layer in (
            Conv((1, size, 2, 3, 4), other, pads=SAME),
            Conv((1, 5, 2, 2, size), 7, pads=SAME),
            Conv((1, size, 2, 3, other), size, pads=SAME, groups=size),
        ):
            check_exact(direction(layer, all=small_integers, **variant))


@pytest.mark.parametrize("axis", range(3))
def test_every_remainder_of_a_winograd_tile(axis, direction, layout):
    for size in range(1, 14):
        volume = np.roll([size, 3, 4], axis).tolist()
        check(direction(Conv((1, 8, *volume), 9, pads=SAME), layout=layout))


@pytest.mark.parametrize("channels", [(127, 129), (257, 95), (193, 260), (520, 7)], ids=str)
def test_more_channels_than_one_block(channels, direction, layout):
    layer = Conv((1, channels[0], 3, 4, 5), channels[1], pads=SAME)
    check_exact(direction(layer, layout=layout, all=small_integers))


@pytest.mark.parametrize("volume", [(2, 2, 1031), (2, 530, 3), (270, 3, 2), (9, 33, 65)], ids=str)
def test_more_positions_than_one_block(volume, direction, layout):
    layer = Conv((2, 9, *volume), 17, pads=SAME)
    check_exact(direction(layer, layout=layout, all=small_integers))


@pytest.mark.parametrize("filter_format", ["NCDHW", "NDHWC", "DHWCN", "dhwcn"])
def test_every_filter_format(filter_format, direction, layout):
    for name in ("3x3x3", "stem", "channel multiplier"):
        layer = replace(LAYERS[name], filter_format=filter_format.upper())
        case = direction(layer, layout=layout, all=small_integers)
        check_exact(case.but(filter_format=filter_format))


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed, direction):
    layer, dtype, layout = Conv.random(seed), TYPES[seed // 6 % 3], LAYOUTS[seed % 2]
    check_exact(direction(layer, dtype, layout, all=small_integers))


@pytest.mark.parametrize("seed", range(100, 120))
def test_both_gradients_are_adjoint_to_the_forward(seed):
    layer, layout = Conv.random(seed), LAYOUTS[seed % 2]
    forward = layer.forward(layout=layout).but(bias=None)
    for gradient, name in [(layer.input_gradient, "x"), (layer.filter_gradient, "filter")]:
        case = gradient(layout=layout)
        assert_adjoint(forward[name], *forward.run(), case["out_backprop"], *case.run())


@pytest.mark.parametrize("name", ["3x3x3", "strided", "depthwise"])
def test_bias_may_be_absent_or_float32(name, layout):
    case = LAYERS[name].forward(BFLOAT16, layout)
    check(case.but(bias=None))
    check(case.but(bias=LAYERS[name].forward(FLOAT32)["bias"]))


@pytest.mark.parametrize("gradient", [normal(), rectified], ids=["signed", "non-negative"])
def test_accurate_on_non_negative_activations(gradient, direction, layout):
    layer = Conv((2, 64, 8, 20, 20), 48, pads=SAME)
    check(direction(layer, layout=layout, x=rectified, out_backprop=gradient))


def test_accurate_on_sums_over_many_channels(layout):
    layer = Conv((1, 2048, 4, 4, 4), 8, pads=SAME)
    check(layer.forward(layout=layout, all=rectified))
    check(Conv((1, 8, 4, 4, 4), 2048, pads=SAME).input_gradient(layout=layout, all=rectified))


@pytest.mark.parametrize(
    ("layout", "fills"),
    [
        ("first", {"x": rectified}),
        ("last", {"all": rectified}),
        ("first", {"x": constant(0.1), "out_backprop": constant(0.7)}),
    ],
    ids=["signed gradient", "non-negative", "constant"],
)
def test_accurate_on_sums_over_millions_of_voxels(layout, fills):
    check(Conv((2, 2, 66, 128, 128), 2).filter_gradient(layout=layout, **fills))
