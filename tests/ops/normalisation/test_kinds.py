"""`norm` and `norm_grad`, for each kind of statistics and each activation, against float64."""

import itertools

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._ops.activations import FUNCTIONS
from tests.support.case import Case
from tests.support.checks import assert_refused, check, same_bits, threads
from tests.support.data import (
    EDGES,
    FLOAT32,
    LAYOUTS,
    TYPES,
    activation_axes,
    constant,
    make,
    normal,
    with_value,
)

KINDS = "group", "instance", "batch", "running", "rms", "clamped_rms", "layer"
ACTIVATIONS = None, *FUNCTIONS
every_kind = pytest.mark.parametrize("kind", KINDS)


def forward(shape, kind, activation=None, dtype=FLOAT32, layout="first", **fills):
    usual = {"x": normal(2, 1.5), "gamma": normal(1, 0.5), "running_variance": constant(0.7)}
    names = ["gamma", "beta", *["slopes"] * (activation == "prelu")]
    names += ["running_mean", "running_variance"] * (kind == "running")
    arguments = {name: make(name, shape[1:2], dtype, usual | fills) for name in names} | {
        "x": make("x", shape, dtype, usual | fills, activation_axes(len(shape), layout, 1)),
        "kind": "batch" if kind == "running" else kind,
        "data_format": "NHWC" if layout == "last" else "NCHW",
        "activation": activation,
        "num_groups": 3 if kind == "group" else None,
    }
    return Case(gk.norm, arguments)


def gradient(case, dy=None):
    """Given the true statistics, rounded to float32."""
    mean, rstd = (None if it is None else it.astype(FLOAT32) for it in case.reference()[1:3])
    dy = make("dy", case["x"].shape, case["x"].dtype, {"dy": dy or normal()})
    return Case(gk.norm_grad, case.arguments | {"dy": dy, "mean": mean, "rstd": rstd})


def check_both(case):
    check(case)
    check(gradient(case))


@every_kind
def test_every_activation_type_and_layout(kind):
    """Each pair of the four choices occurs, though not each combination."""
    for index, activation in enumerate(ACTIVATIONS):
        turn = index + KINDS.index(kind)
        check_both(forward((3, 21, 5, 7), kind, activation, TYPES[turn % 3], LAYOUTS[turn % 2]))


@pytest.mark.parametrize("kind", ["batch", "rms", "layer"])
def test_sizes_around_every_vector_edge(kind, variant):
    for size, other in zip(EDGES[::2], np.roll(EDGES, 9).tolist(), strict=False):
        check_both(forward((3, 2 + other, 1 + size), kind, "prelu", **variant))


SHAPES = [(2, 6, 70_001), (3, 4101, 9), (700, 6, 5), (9000, 33), (40, 3, 30, 50), (2, 6, *[2] * 6)]


@every_kind
def test_more_than_one_tile_on_any_number_of_threads(kind, layout):
    for shape in SHAPES:
        if len(shape) > 2 or kind != "instance":
            case = forward(shape, kind, "swish", layout=layout)
            for each in case, gradient(case):
                check(each)
                with threads(1):
                    alone = each.run()
                with threads(3):
                    assert same_bits(each.run(), alone)


@every_kind
def test_without_parameters(kind, layout):
    case = forward((3, 6, 37), kind, layout=layout)
    check_both(case.but(gamma=None, beta=None))
    check_both(case.but(gamma=None))


@every_kind
def test_extreme_values(kind, layout):
    for fill in normal(10_000, 1), normal(0, 1e19), constant(0), constant(3e7):
        check(forward((3, 6, 300), kind, "swish", layout=layout, x=fill))


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_tanh", "hardswish", "sigmoid"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_numbers_are_activated(activation, sign, variant):
    """A mask of `finfo.min` reaches the activation through running statistics, or as beta."""
    huge = sign * float(np.finfo(FLOAT32).max)
    layout, slope = variant["layout"], 1.7 if activation == "swish" else None
    masked = with_value((1, 4, 2), huge, normal(2, 1))
    for kind, fills in [
        ("running", {"x": masked, "gamma": constant(0.8)}),
        ("group", {"beta": with_value((4,), huge)}),
        ("rms", {"beta": with_value((4,), huge)}),
    ]:
        case = forward((3, 6, 9), kind, activation, layout=layout, **fills).but(slope=slope)
        for each in case, gradient(case, dy=normal(0, 0.1)):
            for result, expected in zip(each.run(), each.reference(), strict=True):
                if expected is not None:
                    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


@every_kind
@pytest.mark.parametrize("eps", [1e-50, 1e-300])
def test_an_eps_too_small_for_float32_still_keeps_zeros_finite(kind, eps):
    zeros = dict.fromkeys(["x", "running_mean", "running_variance"], constant(0))
    case = forward((2, 6, 9), kind, gamma=constant(1), **zeros).but(eps=eps)
    np.testing.assert_array_equal(case.run()[0], case.reference()[0])


@pytest.mark.parametrize("activation", ["relu", "swish"])
@every_kind
def test_a_nan_reaches_the_values_that_share_its_statistics_and_no_other(kind, activation):
    for value, layout in itertools.product([np.nan, np.inf], LAYOUTS):
        fill, shape = with_value((1, 4, 2), value, normal(2, 1)), (3, 6, 9)
        check(forward(shape, kind, activation, layout=layout, x=fill))
        check(gradient(forward(shape, kind, activation, layout=layout), dy=fill))


def test_below_the_floor_an_rms_norm_is_linear(layout):
    fill = with_value((0, slice(None), slice(5)), 1e-3)
    case = forward((2, 6, 9), "clamped_rms", layout=layout, x=fill).but(eps=0.01)
    check_both(case)
    assert case.run()[2][0, :5].tolist() == [10] * 5


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_every_activation_keeps_a_nan(activation):
    case = forward((3, 6, 9), "running", activation, x=with_value((1, 4, 2), np.nan))
    assert np.argwhere(np.isnan(case.run()[0])).tolist() == [[1, 4, 2]]
    check_both(case)


ONES = np.ones(6, FLOAT32)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("kind", {"kind": "weight"}),
        ("kind", {"running_mean": ONES, "running_variance": ONES}),
        ("running_variance", {"kind": "batch", "running_mean": ONES}),
        ("num_groups", {"num_groups": 2}),
        ("num_groups", {"kind": "group"}),
        ("num_groups", {"kind": "group", "num_groups": 4}),
        ("activation", {"activation": "tanh"}),
        ("slopes", {"activation": "prelu"}),
        ("slopes", {"slopes": ONES}),
        ("slopes", {"activation": "prelu", "slopes": ONES[:1]}),
        ("slope", {"activation": "relu", "slope": 0.1}),
        ("slope", {"activation": "swish", "slope": 1e30}),
        ("eps", {"eps": -1}),
    ],
)
def test_mistakes_are_refused_by_name(name, changes):
    case = forward((2, 6, 5), "instance")
    assert_refused(case.but(**changes), name)
    assert_refused(gradient(case).but(**changes), name)


def test_the_gradient_takes_just_the_statistics_that_the_forward_gave():
    assert_refused(gradient(forward((2, 6, 5), "batch")).but(mean=None), "mean")
    assert_refused(gradient(forward((2, 6, 5), "running")).but(rstd=ONES), "rstd")
