"""Winograd keeps a large value's rounding error away from the results that have no term with it.

Every element is compared with float64, each against a bound that only its own terms set.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from gradkernels._cpu import target
from gradkernels._ops.activations import activation_of
from gradkernels._ops.convolution import calls, graphed
from tests.support.checks import TOLERANCE, assert_accurate, same_bits, summary, threads
from tests.support.data import (
    BFLOAT16,
    FLOAT32,
    LAYOUTS,
    activation_axes,
    constant,
    make,
    normal,
    rectified,
    widened,
)
from tests.support.layers import Conv
from tests.support.winograd import CHOICES, offering

RULE = 3e-5
SIZES = 10, -30, 100, -9999, 1e6, 1e20, -3e38


# Masks over [sample][channel][positions...]. They broadcast where they treat channels alike.


def positions(shape):
    return (shape[0], 1, *shape[2:])


def coordinate(shape, axis):
    return np.indices(shape, sparse=True)[axis]


def blobs(rng, shape):
    waves = (rng.uniform(0.2, 0.6) * coordinate(shape, axis) for axis in range(2, len(shape)))
    return sum(np.sin(wave + rng.uniform(0, 7)) for wave in waves) > 0.4


MASKS = {
    "cells": lambda rng, shape: rng.random(shape) < 8 / math.prod(shape),
    "positions": lambda rng, shape: rng.random(positions(shape)) < 0.004,
    "blobs": blobs,
    "blobs in one channel": lambda rng, shape: blobs(rng, shape) & (coordinate(shape, 1) == 3),
    "all but blobs": lambda rng, shape: ~blobs(rng, shape),
    "stripes": lambda rng, shape: coordinate(shape, -1) % 11 == 4,
    "border": lambda rng, shape: coordinate(shape, -1) % (shape[-1] - 1) == 0,
    "later frames": lambda rng, shape: coordinate(shape, 2) > shape[2] // 2,
    "one sample": lambda rng, shape: coordinate(shape, 0) == 0,
}


def filled(mask, size):
    return lambda rng, shape: np.where(MASKS[mask](rng, shape), size, normal()(rng, shape))


def scaled(mask, size):
    """Bounded, so that the largest size stays finite."""
    return lambda rng, shape: rng.uniform(-1, 1, shape) * np.where(MASKS[mask](rng, shape), size, 1)


def ramp(rng, shape):
    return normal()(rng, shape) * 3.0 ** (coordinate(shape, -1) % 40 - 20)


SPREADS = {
    "ramp": ramp,
    "log-normal": lambda rng, shape: normal()(rng, shape) * rng.lognormal(0, 3, positions(shape)),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "sparse": lambda rng, shape: normal()(rng, shape) * (rng.random(shape) < 0.2 / shape[1]),
    "quiet": scaled("blobs", 1e-6),
    "tiny": lambda rng, shape: 1e-25 * filled("blobs", 300)(rng, shape),
    "equal channels": lambda rng, shape: np.broadcast_to(ramp(rng, positions(shape)), shape),
    "signs": lambda rng, shape: 0.9 * np.sign(normal()(rng, shape)),
}


def nearly_identity(rng, shape):
    weights = 1e-4 * normal()(rng, shape).reshape(shape[0], -1)
    weights[range(shape[0]), rng.integers(weights.shape[1], size=shape[0])] = 0.7
    return weights.reshape(shape)


def centred(rng, shape):
    """Its terms cancel on channels that are equal, in either direction."""
    weights = normal()(rng, shape)
    weights -= weights.mean(0, keepdims=True)
    return weights - weights.mean(1, keepdims=True)


def opposed(rng, shape):
    """The difference of two channels."""
    weights = 1e-4 * normal()(rng, shape)
    weights[:, 0] = normal()(rng, weights[:, 0].shape)
    weights[:, -1] = -weights[:, 0]
    return weights


FILTERS = {
    "opposed": opposed,
    "normal": normal(),
    "nearly identity": nearly_identity,
    "nearly positive": normal(1, 0.5),
    "alike in all channels": lambda rng, shape: (
        normal()(rng, (1, 1, *shape[2:])) * normal(1, 0.1)(rng, shape)
    ),
    "centred": centred,
    "heavy-tailed": lambda rng, shape: rng.standard_t(1.5, shape),
    "decayed": normal(0, 1e-8),
}

LAYERS = [
    Conv((2, 24, 27, 31), 20, (3, 3), (1, 1), (1,) * 4, (1, 1)),
    Conv((2, 17, 9, 10, 13), 33, pads=(2, 0, 1, 1, 1, 1)),
    Conv((2, 140, 15, 14), 72, (3, 3), (1, 1), (2, 0, 2, 2), (1, 1)),
    Conv((2, 36, 25, 33), 42, (3, 2), (1, 1), (2,) * 4, (2, 3), groups=2),
    Conv((3, 40, 301), 24, (5,), (1,), (2, 2), (1,)),
    Conv((2, 32, 14, 5, 7), 16, (3, 1, 1), pads=(1, 1, 0, 0, 0, 0)),
]
STRIDED = Conv((2, 9, 41, 53), 40, (4, 7), (2, 2), (1, 1, 3, 3), (1, 1))


def forced(case):
    return case.but(implementation="winograd")


def window_maxima(layer, direction, source):
    """For each result, the largest magnitude among its terms' factors in the source."""
    rank, is_forward = len(layer.kernel), direction is Conv.forward
    magnitudes = np.abs(source).reshape(len(source), layer.groups, -1, *source.shape[2:]).max(2)
    reach = np.repeat(np.multiply(layer.dilations, np.subtract(layer.kernel, 1)), 2)
    pads = np.reshape(layer.pads if is_forward else reach - layer.pads, (-1, 2))
    padded = functional.pad(torch.tensor(magnitudes), pads[::-1].ravel().tolist())
    maxima = getattr(functional, f"max_pool{rank}d")(padded, layer.kernel, 1, 0, layer.dilations)
    channels = layer.out_channels if is_forward else layer.x[1]
    return np.repeat(maxima.numpy(), channels // layer.groups, 1)


def share_of_the_rule(layer, direction, source, filter, dtype=FLOAT32, layout="first"):
    """The worst error of a forward or an input gradient, over what the rule allows."""
    fills = {"x": source, "out_backprop": source, "filter": filter, "bias": constant(0)}
    first, case = (forced(direction(layer, dtype, each, **fills)) for each in ("first", layout))
    (result,), (expected,) = case.run_guarded(), first.reference()
    result = widened(result).transpose(np.argsort(activation_axes(result.ndim, layout)))
    weights = np.abs(widened(first["filter"])).sum(tuple(range(2, result.ndim)))
    weights = weights.reshape(layer.groups, -1, weights.shape[1])
    norms = weights.sum(2 if direction is Conv.forward else 1).reshape(-1, *[1] * len(layer.kernel))
    values = widened(first["x" if direction is Conv.forward else "out_backprop"])
    most = window_maxima(layer, direction, values) * norms
    allowed = RULE * most + (dtype != FLOAT32) * TOLERANCE[dtype] * np.abs(expected)
    with np.errstate(all="ignore"):  # Where nothing is allowed, any error is infinitely much.
        error = np.abs(result - expected)
        return np.where(error == 0, 0, error / allowed)[most < 3e38].max(initial=0)


def sources():
    kinds = itertools.product([filled, scaled], MASKS, SIZES)
    return {f"{fill.__name__} {mask} {size}": fill(mask, size) for fill, mask, size in kinds}


SOURCES = sources() | SPREADS
both_forwards = pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient])


@both_forwards
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: str(layer.x))
def test_a_result_is_accurate_whatever_lies_outside_its_window(layer, direction, is_stored):
    rng = np.random.default_rng([*layer.x, is_stored, direction is Conv.forward])
    with offering(is_stored):
        for number, source in enumerate([*rng.choice(list(SOURCES), 10), *SPREADS]):
            filter = rng.choice(list(FILTERS)) if number % 2 and source != "tiny" else "normal"
            fills = SOURCES[source], FILTERS[filter]
            share = share_of_the_rule(layer, direction, *fills, layout=rng.choice(LAYOUTS))
            assert share <= 1, (source, filter)


def layer_for(chosen, inputs):
    """A few tiles along each axis that has them."""
    counts = {1: 60, 2: 6, 3: 2}[sum(tile.taps > 1 for tile in chosen)]
    sizes = [(tile.results * counts + tile.taps - 1) if tile.taps > 1 else 2 for tile in chosen]
    return Conv((2, inputs, *sizes), 16, tuple(tile.taps for tile in chosen))


every_tile = pytest.mark.parametrize(
    "chosen", CHOICES, ids=lambda chosen: "×".join(f"F{tuple(tile)}" for tile in chosen)
)


@every_tile
def test_so_it_is_with_every_tile(chosen):
    pairs = [("signs", "nearly identity"), ("ramp", "normal"), ("filled blobs 100", "centred")]
    with offering(False, chosen):
        for source, filter in pairs:
            fills = SOURCES[source], FILTERS[filter]
            assert share_of_the_rule(layer_for(chosen, 20), Conv.forward, *fills) <= 1, source


@pytest.mark.stress
@every_tile
@pytest.mark.parametrize("inputs", [4, 32, 160])
def test_so_it_is_with_every_tile_filter_and_source(chosen, inputs, is_stored):
    names = [name for name in SOURCES if not name.endswith(("1000000.0", "e+20", "e+38"))]
    rng, layer = np.random.default_rng(inputs), layer_for(chosen, inputs)
    with offering(is_stored, chosen):
        for filter in FILTERS:
            for source in [*rng.choice(names, 8), "signs", "ramp", "equal channels"]:
                if (source, filter) != ("tiny", "decayed"):
                    fills = SOURCES[source], FILTERS[filter]
                    assert share_of_the_rule(layer, Conv.forward, *fills) <= 1, (source, filter)


# The filter gradient. Each scene gives x and dy, channels first.


def reaching(layer, mask):
    """The positions of dy whose window has some of a mask over x."""
    rank, pads = len(layer.kernel), np.reshape(layer.pads, (-1, 2))[::-1].ravel().tolist()
    padded = functional.pad(
        torch.tensor(np.broadcast_to(mask, layer.x).any(1, keepdims=True)), pads
    )
    pool = getattr(functional, f"max_pool{rank}d")
    return pool(padded.double(), layer.kernel, layer.strides, 0, layer.dilations).numpy() > 0


def ordinary(layer, rng):
    return normal()(rng, layer.x), normal()(rng, layer.y)


def masked_loss(layer, rng, mask, size):
    (x, dy), mask = ordinary(layer, rng), MASKS[mask](rng, layer.x)
    return np.where(mask, size, x), dy * ~reaching(layer, mask)


def masked_for_some_outputs(layer, rng, mask, size):
    (x, dy), mask = ordinary(layer, rng), MASKS[mask](rng, layer.x)
    return np.where(mask, size, x), dy * ~(
        reaching(layer, mask) & (coordinate(layer.y, 1) % 7 == 2)
    )


def fill_under_a_rectifier(layer, rng, mask, size):
    return filled(mask, size)(rng, layer.x), rectified(rng, layer.y) * normal()(rng, layer.y)


def huge_gradient_over_zeros(layer, rng, mask, size):
    (x, dy), mask = ordinary(layer, rng), MASKS[mask](rng, layer.x).any(1, keepdims=True)
    return x * ~mask, np.where(reaching(layer, ~mask), dy, size)


def huge_gradient_over_zeros_in_one_channel(layer, rng, mask, size):
    (x, dy), mask = ordinary(layer, rng), MASKS[mask](rng, layer.x).any(1, keepdims=True)
    return x * ~(mask & (coordinate(layer.x, 1) == 5)), np.where(reaching(layer, ~mask), dy, size)


def huge_gradient_over_a_rectifier(layer, rng, mask, size):
    return rectified(rng, layer.x), filled(mask, size)(rng, layer.y)


SCENES = {
    masked_loss: TOLERANCE[FLOAT32],
    masked_for_some_outputs: TOLERANCE[FLOAT32],
    fill_under_a_rectifier: TOLERANCE[FLOAT32],
    huge_gradient_over_zeros: TOLERANCE[FLOAT32],
    huge_gradient_over_zeros_in_one_channel: 2e-4,
    huge_gradient_over_a_rectifier: 2e-4,
}
"""With the bounds of docs/accuracy.md, for zeros at whole positions and in single channels."""


def gradient_case(layer, x, dy, dtype=FLOAT32, layout="first"):
    fills = {"x": lambda *_: np.asarray(x), "out_backprop": lambda *_: np.asarray(dy)}
    return forced(layer.filter_gradient(dtype, layout, **fills))


def assert_no_effect(layer, x, dy, size, bound, dtype=FLOAT32, layout="first", context=""):
    """The taps that have no term with `size` are accurate by their own norm, or exactly zero."""
    case = gradient_case(layer, x, dy, dtype, layout)
    (result,), (expected,) = case.run_guarded(), case.reference()
    pairs = (x == size, dy != 0), (x != 0, dy == size)
    meetings = [
        gradient_case(layer, a, b, layout=layout).reference()[0] for a, b in pairs if b.any()
    ]
    is_spared = sum(meetings, np.zeros(result.shape)) == 0
    error = np.linalg.norm((widened(result) - expected)[is_spared])
    assert error <= bound * np.linalg.norm(expected[is_spared]), context
    assert not result[expected == 0].any(), context


every_gradient = pytest.mark.parametrize("layer", [*LAYERS, STRIDED], ids=lambda it: str(it.x))


@every_gradient
def test_a_value_that_meets_only_zeros_has_no_effect(layer, is_stored):
    rng = np.random.default_rng([*layer.x, is_stored])
    with offering(is_stored):
        for scene, bound in SCENES.items():
            mask, size, layout = map(rng.choice, (list(MASKS), SIZES, LAYOUTS))
            arrays, context = scene(layer, rng, mask, size), (scene.__name__, mask, size)
            assert_no_effect(layer, *arrays, size, bound, layout=layout, context=context)


@pytest.mark.stress
@every_gradient
@pytest.mark.parametrize("scene", SCENES)
def test_no_such_value_has_an_effect_in_any_scene(layer, scene, is_stored):
    rng = np.random.default_rng(layer.x)
    with offering(is_stored):
        for mask, size in itertools.product(MASKS, SIZES):
            arrays = scene(layer, rng, mask, size)
            assert_no_effect(layer, *arrays, size, SCENES[scene], context=(mask, size))


@pytest.mark.parametrize("size", SIZES)
def test_nor_has_a_fill_value_of_any_size_under_a_masked_loss(size, is_stored):
    x, dy = masked_loss(LAYERS[0], np.random.default_rng(0), "blobs", size)
    with offering(is_stored):
        assert_no_effect(LAYERS[0], x, dy, size, TOLERANCE[FLOAT32])


@pytest.mark.parametrize("size", [300, 3000, -9999])
def test_nor_has_one_that_is_in_every_window_of_its_tile(size, is_stored):
    layer = LAYERS[4]  # It has more taps than a tile has results.
    with offering(is_stored):
        for seed in range(4):
            arrays = fill_under_a_rectifier(layer, np.random.default_rng(seed), "positions", size)
            assert_no_effect(layer, *arrays, size, TOLERANCE[FLOAT32], context=seed)


@pytest.mark.parametrize("size", [300, 1000, 3000])
def test_nor_has_a_gradient_of_middling_size_over_zeros_in_one_channel(size, is_stored):
    layer, rng = LAYERS[1], np.random.default_rng(0)
    arrays = huge_gradient_over_zeros_in_one_channel(layer, rng, "blobs", size)
    with offering(is_stored):
        assert_no_effect(layer, *arrays, size, 5e-5)


def seldom_firing(layer, rng):
    """A third of the channels on either side fire a few times, and one input only at its edge."""
    x, dy = (
        values * ((coordinate(values.shape, 1) % 3 > 0) | (rng.random(values.shape) < 0.01))
        for values in ordinary(layer, rng)
    )
    x[:, 1, 1:] = 0
    return x, dy


@every_gradient
def test_a_tap_without_terms_gets_zero(layer, is_stored, layout):
    case = gradient_case(layer, *seldom_firing(layer, np.random.default_rng(0)), layout=layout)
    with offering(is_stored):
        (result,), (expected,) = case.run_guarded(), case.reference()
    assert 0.02 < (expected == 0).mean() < 0.5
    assert np.array_equal(result == 0, expected == 0), summary(case)
    assert_accurate(result, expected)


def test_so_it_does_among_subnormal_sums(is_stored):
    x, dy = seldom_firing(LAYERS[0], np.random.default_rng(0))
    case = gradient_case(LAYERS[0], x * 1e-12, dy * 1e-30)
    with offering(is_stored):
        (result,), (terms,) = case.run(), gradient_case(LAYERS[0], x != 0, dy != 0).reference()
    assert not result[terms == 0].any()


# All three directions.


def hostile_cases(layer, layout="first"):
    rng, fills = np.random.default_rng(0), {"filter": FILTERS["heavy-tailed"]}
    for direction in Conv.forward, Conv.input_gradient:
        yield forced(
            direction(layer, layout=layout, all=SPREADS["log-normal"], bias=normal(), **fills)
        )
    yield gradient_case(layer, *seldom_firing(layer, rng), layout=layout)
    for scene, mask in (
        (masked_loss, "blobs in one channel"),
        (huge_gradient_over_a_rectifier, "cells"),
    ):
        yield gradient_case(layer, *scene(layer, rng, mask, 1e5), layout=layout)


@pytest.mark.parametrize(
    "layer", [*LAYERS[:4], replace(LAYERS[1], x=(1, 96, 9, 10, 13))], ids=lambda it: str(it.x)
)
def test_the_bits_depend_neither_on_the_threads_nor_on_the_workspace(layer, is_stored):
    with offering(is_stored):
        for case in hostile_cases(layer):
            results = case.run_guarded()
            for count in 1, 3, 64:
                with threads(count):
                    assert same_bits(case.run(), results), summary(case)


def assert_both_rules(dtype, layout):
    layer, source = LAYERS[0], filled("blobs", -9999)
    assert share_of_the_rule(layer, Conv.forward, source, normal(0, 0.05), dtype, layout) <= 1
    x, dy = masked_for_some_outputs(layer, np.random.default_rng(0), "blobs", -9999)
    assert_no_effect(layer, x, dy / 100, -9999, TOLERANCE[dtype], dtype, layout)


def test_every_type(dtype, is_stored):
    with offering(is_stored):
        assert_both_rules(dtype, "last" if dtype == BFLOAT16 else "first")


def test_avx2(is_stored):
    if "avx2" not in target.current().features:
        pytest.skip("the processor lacks it")
    with target.use("avx2"), offering(is_stored):
        assert_both_rules(FLOAT32, "first")


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_with_a_concatenation_a_padding_mode_and_an_epilogue(mode, axis, is_stored):
    layer = LAYERS[0]
    x, w, dy, vectors = (
        torch.tensor(make("", shape, FLOAT32, {}))
        for shape in (layer.x, layer.filter, layer.y, (3, layer.out_channels))
    )
    hole = torch.zeros(layer.x, dtype=torch.bool)
    hole[..., 1:9, 20:] = True
    parts = list(x.masked_fill(hole, 1e20).tensor_split([7], axis))
    if mode != "zeros":
        parts = [torch.cat(parts, axis)]

    def convolve(x, w):
        return functional.conv2d(functional.pad(x, (1,) * 4, mode.replace("zeros", "constant")), w)

    is_clean = convolve(hole.float(), torch.ones_like(w)) == 0
    wide = w.double().requires_grad_()
    y, (bias, scale, shift) = convolve(x.double(), wide), vectors[..., None, None]
    given = calls.attributes(2, (1,) * 4, (1,) * 4, (1,) * 4, 1, "NCHW", None, (mode,) * 2)
    swish = activation_of("swish", None)
    forward = graphed.forward(parts, axis, w, given, swish, vectors[0], dy, *vectors[1:])
    gradient = graphed.filter_gradient(parts, axis, layer.filter, dy * is_clean, given)
    forward.implementation = gradient.implementation = "winograd"
    with offering(is_stored):
        expected = functional.silu((y + bias) * scale + shift + dy).detach()
        assert_accurate(forward.run()[is_clean], expected[is_clean])
        assert_accurate(gradient.run(), *torch.autograd.grad(y, wide, (dy * is_clean).double()))


@pytest.mark.parametrize("size", [1e20, math.nan])
def test_outliers_leave_the_rest_of_a_call_to_winograd(size):
    layer = Conv((2, 48, 12, 16, 16), 48, pads=(1,) * 6)
    clean = layer.forward()
    x = clean["x"].copy()
    x[0, :, 5, 6, 7] = size
    assert clean.explain().implementation == "winograd"
    assert same_bits([clean.but(x=x).run()[0][1]], [clean.run()[0][1]])
