"""What a direct sum gets exactly, the library's own choice of kernel gets exactly too.

A norm of the error cannot see these faults, so every element is compared.
"""

import numpy as np
import pytest

from gradkernels._core import settings
from tests.support.checks import assert_accurate, assert_equal_values, refuses, same_bits, summary
from tests.support.data import (
    FLOAT32,
    LAYOUTS,
    TYPES,
    constant,
    normal,
    rectified,
    small_integers,
    with_value,
)
from tests.support.layers import Conv

SEEDS = range(9)


def winograd_layer(seed):
    """A layer on which Winograd is far cheaper than the direct sum, whatever the processor."""
    rng = np.random.default_rng(seed)
    kernel = [(3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 4, 5)][seed % 4]
    inputs, outputs = rng.integers(40, 66, 2).tolist()
    x = (2, inputs, *rng.integers([9, 13, 13], [12, 18, 18]).tolist())
    dilation = 2 if seed % 8 == 1 else 1
    pads = tuple(rng.integers(dilation - 1, 3, 6).tolist())
    return Conv(x, outputs, kernel, pads=pads, dilations=(1, 1, dilation))


def winograd_case(direction, seed, dtype=None, **fills):
    case = direction(winograd_layer(seed), dtype or TYPES[seed % 3], LAYOUTS[seed % 2], **fills)
    assert case.explain().implementation == "winograd", summary(case)
    return case


def assert_exact(case):
    (result,), (expected,) = case.run_guarded(), case.reference()
    assert_equal_values(result, expected.astype(result.dtype), summary(case))


def patchy(rng, shape):
    """Zero but for a few boxes, as a scan is around its organ."""
    values = np.zeros(shape, np.float32)
    for _ in range(3):
        corner = rng.integers(0, shape[2:])
        box = rng.integers(shape[0]), slice(None), *(slice(i, i + 4) for i in corner)
        values[box] = rng.standard_normal(values[box].shape)
    return values


@pytest.mark.parametrize("seed", SEEDS)
def test_whole_numbers_give_the_exact_result(direction, seed):
    assert_exact(winograd_case(direction, seed, all=small_integers))


def test_so_do_ones_and_multiples_of_a_small_power_of_two(direction):
    assert_exact(winograd_case(direction, 0, FLOAT32, all=constant(1)))
    assert_exact(winograd_case(direction, 1, FLOAT32, all=lambda *a: small_integers(*a) / 16))


def test_one_channel_of_whole_numbers_among_learned_ones():
    def filter(rng, shape):
        return with_value(17, small_integers(rng, shape[1:]))(rng, shape)

    case = winograd_case(Conv.forward, 0, FLOAT32, all=small_integers, filter=filter)
    assert_equal_values(case.run()[0][:, 17], case.reference()[0][:, 17])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_operands_of_one_sign_keep_it(direction, seed, sign):
    def heavy_tailed(rng, shape):
        return np.abs(patchy(rng, shape)) * 10 ** rng.uniform(-9, 0, shape)

    fills = {"x": heavy_tailed, "out_backprop": lambda *a: sign * heavy_tailed(*a)}
    case = winograd_case(direction, seed, FLOAT32, filter=rectified, bias=constant(0), **fills)
    assert_equal_values(np.sign(*case.run_guarded()), np.sign(*case.reference()), summary(case))


@pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_of_zeros_gives_zero_or_the_bias(direction, seed):
    case = winograd_case(direction, seed, x=patchy, out_backprop=patchy)
    (result,), (expected,) = case.run_guarded(), case.reference()
    is_blank = (case.but(bias=None) if "bias" in case.arguments else case).reference()[0] == 0
    assert 0.5 < is_blank.mean() < 1
    assert_equal_values(result[is_blank], expected[is_blank], summary(case))
    assert not np.signbit(result[expected == 0].astype(np.float32)).any()
    assert_accurate(result, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_taps_that_meet_only_zeros_get_no_gradient(seed):
    def in_plane(plane):
        return lambda rng, shape: normal()(rng, shape) * (np.arange(shape[3]) == plane)[:, None]

    top = winograd_layer(seed).pads[2]
    case = winograd_case(Conv.filter_gradient, seed, x=in_plane(5), out_backprop=in_plane(4 + top))
    (result,), (expected,) = case.run_guarded(), case.reference()
    assert 0.5 < (expected == 0).mean() < 1
    assert np.array_equal(result == 0, expected == 0), summary(case)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_non_finite_value_reaches_only_what_depends_on_it(direction, seed, value):
    fill = with_value((1, 3, 4, 5, 6), value)
    name = "out_backprop" if direction is Conv.input_gradient else "x"
    case = winograd_case(direction, seed, **{name: fill})
    (result,), (expected,) = case.run_guarded(), case.reference()
    reached = ~np.isfinite(expected)
    assert 0 < reached.mean() < 0.5
    assert_equal_values(result[reached], expected[reached], summary(case))
    assert_accurate(result, expected)


@pytest.mark.parametrize("seed", range(40))
def test_so_it_does_under_every_other_kernel(direction, seed):
    layer = Conv.random(seed)
    name, shape = ("out_backprop", layer.y) if direction is Conv.input_gradient else ("x", layer.x)
    index = tuple(np.random.default_rng(seed).integers(0, shape))
    case = direction(layer, layout=LAYOUTS[seed % 2], **{name: with_value(index, np.inf)})
    (result,), (expected,) = case.run_guarded(), case.reference()
    reached = ~np.isfinite(expected)
    assert np.array_equal(~np.isfinite(result), reached), summary(case)
    assert_equal_values(result[reached], expected[reached], summary(case))


def test_values_that_overflow_only_in_the_transforms(direction):
    huge, tiny = normal(0, 5e37), normal(0, 1e-6)
    other = tiny if direction is Conv.filter_gradient else huge
    case = winograd_case(direction, 0, FLOAT32, x=huge, out_backprop=other, filter=tiny)
    assert_accurate(*case.run_guarded(), *case.reference())


def test_learned_values_stay_with_winograd(direction, layout):
    case = direction(winograd_layer(0), layout=layout, x=rectified)
    assert same_bits(case.run(), case.but(implementation="winograd").run())


@pytest.mark.parametrize("switch", ["variable", "setting"])
def test_without_winograd_no_bit_depends_on_later_frames(monkeypatch, switch):
    case = winograd_case(Conv.forward, 0, FLOAT32)

    def leak():
        changes = []
        for frame in range(3, 7):
            x, earlier = case["x"].copy(), np.s_[:, :, : frame - 2 + case["pads"][0]]
            x[:, :, frame:] *= 1000
            changes.append(np.abs(case.run()[0] - case.but(x=x).run()[0])[earlier].max())
        return max(changes)

    assert leak() > 0
    if switch == "variable":
        monkeypatch.setenv("GRADKERNELS_WINOGRAD", "0")
    else:
        monkeypatch.setitem(settings.chosen, "winograd", False)
    assert leak() == 0
    assert case.explain().declined["winograd"] == "it is switched off"


def test_the_variable_is_0_or_1(monkeypatch):
    monkeypatch.setenv("GRADKERNELS_WINOGRAD", "off")
    with refuses("GRADKERNELS_WINOGRAD", "0 or 1", "'off'"):
        winograd_layer(0).forward().run()
