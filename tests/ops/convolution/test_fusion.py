"""Padding modes, residuals and activations, against PyTorch's separate steps in float64."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import gradkernels as gk
from gradkernels._core import dispatch
from gradkernels._ops.convolution.cpu import choice
from gradkernels._ops.convolution.cpu.winograd import designs
from tests.support.case import Case
from tests.support.checks import (
    assert_accurate,
    assert_equal_values,
    assert_refused,
    refuses,
    same_bits,
    summary,
    threads,
)
from tests.support.data import (
    FLOAT32,
    LAYOUTS,
    activation_axes,
    constant,
    make,
    small_integers,
    widened,
    with_value,
)
from tests.support.examples import DECLARED
from tests.support.fused import fused_forward, with_epilogue
from tests.support.layers import Conv

MODES = "replicate", "reflect", "circular"
ACTIVATIONS = {
    (None, None): lambda z: z,
    ("relu", None): functional.relu,
    ("leaky_relu", None): functional.leaky_relu,
    ("leaky_relu", -0.3): lambda z: functional.leaky_relu(z, -0.3),
    ("swish", None): functional.silu,
    ("swish", 1.7): lambda z: z * torch.sigmoid(1.7 * z),
    ("gelu", None): functional.gelu,
    ("gelu_tanh", None): lambda z: functional.gelu(z, approximate="tanh"),
    ("relu6", None): functional.relu6,
    ("hardswish", None): functional.hardswish,
    ("sigmoid", None): torch.sigmoid,
}
SAME = Conv((2, 19, 5, 6, 21), 18, pads=(1,) * 6)
LARGE = Conv((1, 24, 12, 22, 26), 40, pads=(1,) * 6)


def padded(direction, layer, modes, dtype=FLOAT32, layout="first", **fills):
    """One of the three operators, with `modes`."""
    case = direction(layer, dtype, layout, **fills)
    _, _, suffix = case.function.__name__.partition("_backprop")
    function = DECLARED[f"_convolution{'_backprop' * bool(suffix)}{suffix}"]
    return Case(function, case.arguments | {"padding_modes": modes})


def fused(layer, activation, dtype=FLOAT32, layout="first", modes=None, **fills):
    case = layer.forward(dtype, layout, **fills)
    residual = make("residual", layer.y, dtype, fills, activation_axes(len(layer.y), layout))
    further = {"residual": residual, "activation": activation[0], "slope": activation[1]}
    return with_epilogue(case, padding_modes=modes, **further)


def by_pytorch(layer, case):
    """The case's result from `functional.pad`, a convolution and autograd."""
    given, rank = case.arguments, len(layer.kernel)
    layout = "last" if given["data_format"].endswith("C") else "first"
    axes, filter_axes = activation_axes(rank + 2, layout), layer.filter_axes(layout)

    def tensor(name, shape, order):
        if given.get(name) is None:
            return torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        return torch.tensor(widened(given[name]).transpose(np.argsort(order)), requires_grad=True)

    z = x = tensor("x", layer.x, axes)
    for axis, mode in enumerate(given["padding_modes"] or ["zeros"] * rank):
        pads = [0, 0] * (rank - 1 - axis) + [*layer.pads[2 * axis : 2 * axis + 2]] + [0, 0] * axis
        z = functional.pad(z, pads, mode.replace("zeros", "constant"))
    w, bias = tensor("filter", layer.filter, filter_axes), tensor("bias", layer.out_channels, [0])
    convolve = getattr(functional, f"conv{rank}d")
    z = convolve(z, w, bias, layer.strides, 0, layer.dilations, layer.groups)
    activate = ACTIVATIONS[given.get("activation"), given.get("slope")]
    y = activate(z + tensor("residual", layer.y, axes))
    if "out_backprop" not in given:
        return y.detach().permute(axes).numpy()
    dx, dw = torch.autograd.grad(y, [x, w], tensor("out_backprop", layer.y, axes))
    return (dw.permute(filter_axes) if "x" in given else dx.permute(axes)).numpy()


def check(layer, case):
    expected = by_pytorch(layer, case)
    assert_accurate(*case.reference(), expected)
    for planned in case.plans():
        assert_accurate(*planned.run_guarded(), expected, context=summary(planned))


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(mode, direction, dtype, layout):
    check(SAME, padded(direction, SAME, [mode] * 3, dtype, layout))


@pytest.mark.parametrize("seed", range(36))
def test_random_layers_with_a_mode_for_each_axis(seed, direction):
    layer, rng = Conv.random(seed).of_rank(3 - seed // 2 % 9 // 3), np.random.default_rng(seed)
    modes = [
        str(rng.choice(["zeros", *MODES] if pad < size else ["replicate", "circular"]))
        for size, pad in zip(layer.x[2:], np.reshape(layer.pads, (-1, 2)).max(1), strict=True)
    ]
    check(layer, padded(direction, layer, modes, layout=LAYOUTS[seed % 2]))


CAUSAL = Conv((1, 16, 3, 9, 10), 20, pads=(2, 0, 1, 1, 1, 1))
DEPTHWISE = Conv((2, 21, 4, 7, 9), 21, pads=(1, 1, 2, 0, 0, 2), groups=21)
HARD = {
    "causal zeros": (CAUSAL, ["zeros", "reflect", "reflect"]),
    "causal copies": (CAUSAL, ["replicate", "zeros", "zeros"]),
    "taps that meet only padding": (replace(CAUSAL, x=(1, 16, 1, 1, 2)), ["replicate"] * 3),
    "more padding than input": (Conv((1, 3, 2, 3, 4), 5, pads=(5, 7) * 3), ["replicate"] * 3),
    "the longest reflection": (Conv((1, 3, 2, 3, 4), 5, pads=(1, 1, 2, 2, 3, 3)), ["reflect"] * 3),
    "a whole turn": (Conv((1, 3, 2, 3, 4), 5, pads=(2, 2, 3, 3, 4, 4)), ["circular"] * 3),
    "a causal ring": (
        replace(CAUSAL, pads=(2, 0, 0, 4, 1, 1), dilations=(1, 2, 1)),
        ["circular"] * 3,
    ),
    "depthwise": (DEPTHWISE, MODES),
    "phases without taps": (Conv((1, 4, 7, 8, 9), 6, (1, 2, 2), (2, 3, 4), (2,) * 6), MODES),
    "scattered": (Conv((1, 16, 6, 7, 8), 32, (7, 7, 7), (2, 2, 3), (1, 1, 1, 2, 2, 2)), MODES),
    "more channels than a task folds": (
        Conv((1, 4100, 1, 2, 3), 2, pads=(1,) * 6),
        ["replicate"] * 3,
    ),
    "several bricks": (LARGE, MODES),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_padding(name, direction, layout):
    layer, modes = HARD[name]
    check(layer, padded(direction, layer, modes, layout=layout))


@pytest.fixture(params=["Stored", "Winograd"])
def winograd_design(request, monkeypatch):
    """Winograd offers only the designs whose names start so."""

    def offered(*arguments):
        every = designs.winograd_designs(*arguments)
        return (design for design in every if type(design).__name__.startswith(request.param))

    def forget():
        dispatch.forget_plans()

    monkeypatch.setattr(choice, "winograd_designs", offered)
    forget()
    yield request.param
    forget()


def test_each_of_winograds_designs(winograd_design, direction, layout):
    cases = (
        padded(direction, SAME, MODES, layout=layout),
        fused(SAME, ("gelu", None), layout=layout, modes=MODES),
    )
    for case in cases:
        case = case.but(implementation="winograd")
        assert ("stored" in case.explain().tiling) == (winograd_design == "Stored")
        assert_accurate(*case.run_guarded(), by_pytorch(SAME, case))


def test_other_vector_widths(variant):
    for case in (
        padded(Conv.input_gradient, SAME, MODES, **variant),
        fused(SAME, ("gelu", None), modes=MODES, **variant),
    ):
        assert_accurate(*case.run_guarded(), by_pytorch(SAME, case))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_each_activation(activation, dtype, layout):
    check(SAME, fused(SAME, activation, dtype, layout, MODES))


@pytest.mark.parametrize("layer", [DEPTHWISE, LARGE, *map(Conv.random, range(1, 5))])
def test_the_epilogue_of_other_layers(layer, layout):
    check(layer, fused(layer, ("swish", None), layout=layout))


@pytest.mark.parametrize("absent", ["bias", "residual"])
def test_a_term_may_be_absent(absent):
    layer = SAME.of_rank(1)
    check(layer, fused(layer, ("relu", None)).but(**{absent: None}))


def test_a_residual_may_have_another_layout():
    check(SAME, fused(SAME, (None, None)).stored("last", ["residual"]))


RANGE = np.r_[np.linspace(-12, 12, 4001), -1e30, 1e30, -100, 100].astype(np.float32)[None, None]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_over_its_range(activation):
    one, (name, slope) = np.ones((1, 1, 1), np.float32), activation
    ours = fused_forward(RANGE, one, (1, 1, 1), (0, 0), (1, 1, 1), activation=name, slope=slope)
    expected = ACTIVATIONS[activation](torch.tensor(widened(RANGE)))
    np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("activation", [it for it in ACTIVATIONS if it[0] != "gelu_tanh"], ids=str)
def test_a_derivative_over_its_range(activation):
    """It is the gradient of a batch norm that changes nothing.

    GELU's tanh form multiplies the rounding of its sigmoid by about 30, so it is held to
    the norms' tolerance in their tests.
    """
    one, (name, slope) = np.ones(1, np.float32), activation
    options = {"running_mean": 0 * one, "running_variance": one, "activation": name, "slope": slope}
    dz = gk.norm_grad(np.ones_like(RANGE), None, None, RANGE, None, None, "batch", eps=0, **options)
    y = ACTIVATIONS[activation](exact := torch.tensor(widened(RANGE), requires_grad=True))
    np.testing.assert_allclose(dz[0], *torch.autograd.grad(y.sum(), exact), rtol=1e-6, atol=1e-6)


def test_whole_numbers_are_exact_and_rounded_once(direction, dtype):
    fills = {"all": small_integers}
    for case in (
        padded(direction, LARGE, MODES, dtype, **fills),
        fused(LARGE, ("relu", None), dtype, modes=MODES, **fills),
    ):
        (result,) = case.run()
        assert_equal_values(result, by_pytorch(LARGE, case).astype(result.dtype))


@pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient])
def test_windows_of_zeros_give_zero(direction):
    corner = with_value((..., slice(5), slice(9), slice(9)), 0)
    case = padded(direction, LARGE, MODES, x=corner, out_backprop=corner, bias=constant(0))
    case = case.but(implementation="winograd")
    assert_equal_values(case.run()[0] == 0, by_pytorch(LARGE, case) == 0)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_nan_reaches_only_its_own_results_under_winograd(activation):
    case = fused(LARGE, activation, modes=MODES, x=with_value((0, 3, 11, 20, 25), np.nan))
    assert case.explain().implementation == "winograd"
    assert_accurate(*case.run_guarded(), by_pytorch(LARGE, case))


def test_a_nan_in_a_gradient_is_folded_under_winograd():
    case = padded(Conv.input_gradient, LARGE, MODES, out_backprop=with_value((0,) * 5, np.nan))
    assert_accurate(*case.run_guarded(), by_pytorch(LARGE, case))


def test_the_same_bits_on_any_threads(direction, layout):
    def on(count, case):
        with threads(count):
            return case.run()

    for case in padded(direction, LARGE, MODES, layout=layout), fused(LARGE, ("gelu", None)):
        run = functools.partial(on, case=case)
        assert all(same_bits(run(1), run(count)) for count in (2, 5))


def test_a_mode_without_pads_is_the_plain_problem(direction):
    layer = replace(SAME, pads=(0,) * 6)
    assert padded(direction, layer, MODES).describe().problem == direction(layer).describe().problem


@pytest.mark.parametrize(
    ("changes", "name", "mention"),
    [
        ({"pads": (0, 0, 0, 6, 0, 0)}, "pads", "smaller than the 6 elements along H for reflect"),
        ({"pads": (0, 0, 0, 0, 22, 0)}, "pads", "at most the 21 elements along W for circular"),
        ({"padding_modes": "reflect"}, "padding_modes", "3 names"),
        ({"padding_modes": ["mirror"] * 3}, "padding_modes", "REFLECT"),
        ({"activation": "tanh"}, "activation", "gelu"),
        ({"slope": 0.5}, "slope", "relu has none"),
        ({"activation": "swish", "slope": np.nan}, "slope", "finite"),
        ({"residual": np.ones((2, 18, 1, 1, 1), np.float32)}, "residual", SAME.y),
    ],
)
def test_errors_name_the_cause(changes, name, mention):
    assert_refused(fused(SAME, ("relu", None), modes=MODES).but(**changes), name, mention)


def test_out_must_not_be_the_residual():
    case = fused(SAME, ("relu", None))
    with refuses("out", "overlap residual"):
        case.but(out=case["residual"]).run()


def test_a_transposed_convolution_pads_only_with_zeros():
    case = padded(Conv.input_gradient, SAME, MODES).but(bias=np.ones(19, np.float32))
    assert_refused(case, "bias", "zeros")


@pytest.mark.parametrize("rank", [1, 2])
def test_a_residual_where_a_brick_has_several_samples(rank, layout):
    layer = Conv((24, 64, 1, 6, 6), 64, pads=(1,) * 6).of_rank(rank)
    case = fused(layer, ("relu", None), layout=layout)
    with threads(1):
        assert "bricks of 1×" not in case.but(implementation="winograd").explain().tiling
        check(layer, case)
