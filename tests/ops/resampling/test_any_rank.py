"""`resize`, `adaptive_avg_pool` and their gradients, against float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gradkernels as gk
from tests.support import storage
from tests.support.checks import (
    assert_accurate,
    assert_adjoint,
    assert_equal_values,
    assert_refused,
    check,
    same_bits,
    threads,
)
from tests.support.data import (
    BFLOAT16,
    EDGES,
    FLOAT64,
    LAYOUTS,
    TYPES,
    constant,
    small_integers,
    with_value,
)
from tests.support.resampling import DIRECTIONS, MODES, Resampled

# In these no tap has a weight of exactly zero, so it is clear which windows hold a value.
BETWEEN_CELLS = {
    "nearest x2": Resampled((2, 17, 3, 5, 19), (3, 10, 38), "nearest"),
    "nearest, down": Resampled((1, 3, 9, 75), (4, 31), "nearest-exact"),
    "linear": Resampled((2, 40, 50), (8,), "linear", antialias=True),
    "bilinear, down": Resampled((1, 64, 12, 38), (6, 19), "linear"),
    "tricubic": Resampled((1, 3, 3, 4, 9), (6, 8, 18), "cubic"),
    "adaptive": Resampled((2, 21, 5, 7, 30), (2, 3, 7)),
    "adaptive, up": Resampled((1, 5, 3, 20), (5, 47)),
}
LAYERS = BETWEEN_CELLS | {
    "trilinear x2": Resampled((1, 32, 2, 3, 33), (4, 6, 66), "linear"),
    "aligned corners": Resampled((2, 5, 5, 9), (17, 33), "linear", True),
    "scales past the border": Resampled((2, 4, 6, 9), (12, 20), "linear", scales=(0.5, 0.25)),
    "scales short of the border": Resampled((2, 4, 12, 40), (6, 9), "nearest", scales=(3.0, 40.0)),
    "same size": Resampled((2, 5, 6, 19), (6, 19), "linear"),
    "from one cell": Resampled((2, 9, 1, 1, 1), (2, 5, 18), "linear"),
    "adaptive, even": Resampled((2, 6, 6, 36), (2, 12)),
    "adaptive, global": Resampled((3, 37, 4, 7, 7), (1, 1, 1)),
    "adaptive, long windows": Resampled((1, 2, 3001), (7,)),
}

both_directions = pytest.mark.parametrize("direction", DIRECTIONS, ids=["forward", "gradient"])


def drawn(seed):
    return Resampled.random(seed, (*MODES, None))


@both_directions
def test_matches_float64(direction, dtype, layout):
    for layer in LAYERS.values():
        check(direction(layer, dtype, layout))


def test_every_vector_width(variant):
    for name in "nearest x2", "bilinear, down", "adaptive":
        for direction in DIRECTIONS:
            check(direction(LAYERS[name], **variant))


@both_directions
def test_sizes_around_every_vector_edge(direction, layout):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        check(direction(Resampled((1, other, 2, size), (4, 2 * size), "nearest"), layout=layout))
        check(direction(Resampled((1, 3, 2, size), (3, other), "linear"), layout=layout))


@both_directions
@pytest.mark.parametrize("seeds", [range(first, 60, 3) for first in range(3)], ids=map(str, TYPES))
def test_random_layers(seeds, direction):
    for seed in seeds:
        check(direction(drawn(seed), TYPES[seed % 3], LAYOUTS[seed % 2]))


@both_directions
@pytest.mark.parametrize(
    "layer",
    [
        Resampled((1, 3, 2, 3000), (3, 5003), "linear"),
        Resampled((1, 70, 3, 300), (6, 600), "nearest"),
        Resampled((2, 17, 9, 30, 31), (4, 13, 7)),
    ],
    ids=["wide", "many channels", "adaptive"],
)
def test_many_tasks_give_the_same_bits_on_any_threads(layer, direction, layout):
    case = direction(layer, layout=layout)
    check(case)
    for planned in case.plans():
        with threads(1):
            alone = planned.run()
        with threads(3):
            assert same_bits(planned.run(), alone)


def test_the_gradient_is_adjoint_to_the_forward():
    for seed in range(100, 160):
        layer, layout = drawn(seed), LAYOUTS[seed % 2]
        forward, gradient = layer.forward(layout=layout), layer.gradient(layout=layout)
        assert_adjoint(forward["x"], *forward.run(), gradient["grad_output"], *gradient.run())


@both_directions
@pytest.mark.parametrize("channels", [2, 19])
def test_between_two_layouts_only_the_smaller_array_is_copied(direction, channels, layout):
    case = direction(Resampled((2, channels, 3, 40, 21), (3, 80, 42), "nearest"), layout=layout)
    (expected,), (port,) = case.run(), case.describe().problem.results
    out = storage.in_order(np.zeros_like(expected), port.order(layout == "first"))
    (stage,) = case.but(out=out).describe().bind().stages
    assert sorted(stage.form.shape) == sorted((2, channels, 3, 40, 21))
    assert same_bits(case.but(out=out).run(), [expected])


@both_directions
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_values_reach_their_windows_and_no_others(value, direction, layout):
    for layer in BETWEEN_CELLS.values():
        shape = layer.x if direction is Resampled.forward else layer.y
        for index in (-1,) * len(shape), tuple(size // 2 for size in shape):
            check(direction(layer, layout=layout, all=with_value(index, value)))


def test_whole_numbers_stay_exact():
    for seed in range(30):
        layer, layout = Resampled.random(seed, ("nearest", None)), LAYOUTS[seed % 2]
        for direction in DIRECTIONS if layer.mode else [Resampled.forward]:
            case = direction(layer, layout=layout, all=small_integers)
            for planned in case.plans():
                assert_equal_values(*planned.run(), case.reference()[0].astype(np.float32))


def test_half_types_are_summed_in_float32(layout):
    case = Resampled((1, 2, 32, 32, 32), (2, 2, 2)).forward(BFLOAT16, layout, x=constant(3))
    assert (case.run()[0] == 3).all()


def test_the_gradient_is_accurate_over_a_huge_fan_in(layout):
    layer = Resampled((1, 2, 1, 2), (300, 1000), "nearest")
    check(layer.gradient(layout=layout, grad_output=constant(0.1)))


def test_the_reference_is_pytorchs_forward_and_its_transpose():
    """Without scales, where PyTorch's kernels agree with each other. It has no cubic but in 2D."""
    for seed in range(150):
        layer = drawn(seed)
        rank, mode = len(layer.size), layer.mode
        if (mode == "cubic" or layer.antialias) and rank != 2:
            continue
        layer = Resampled(layer.x, layer.size, mode, layer.align_corners, None, layer.antialias)
        forward, gradient = layer.forward(FLOAT64), layer.gradient(FLOAT64)
        x, dy = torch.from_numpy(forward["x"]), torch.from_numpy(gradient["grad_output"])
        options = {"mode": mode or "area"}
        if mode in ("linear", "cubic"):
            options = {"mode": ("", "bi", "tri")[rank - 1] + mode, "antialias": layer.antialias}
            options["align_corners"] = layer.align_corners
        elif mode == "nearest-exact" and any(a % 2 == 0 for a in layer.x[2:]):
            continue  # A centre may lie on the border between two cells, and rounding decides.
        y = functional.interpolate(x.requires_grad_(), layer.size, **options)
        assert_accurate(*forward.reference(), y, context=layer)
        assert_accurate(*gradient.reference(), *torch.autograd.grad(y, x, dy), context=layer)


def test_the_batch_axis_may_be_absent():
    x = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
    for function in gk.resize, gk.adaptive_avg_pool:
        expected = function(x[None], (2, 5), data_format="NHWC")[0]
        assert same_bits([function(x, (2, 5), data_format="NHWC")], [expected])


RESIZE = Resampled((2, 3, 4, 5), (6, 7), "nearest")
POOL = Resampled((2, 3, 4, 5), (2, 3))


@both_directions
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "bilinear"),
        ("mode", None),
        ("align_corners", True),
        ("antialias", True),
        ("antialias", "no"),
        ("scales", (2.0,)),
        ("scales", 2.0),
        ("data_format", "CHWN"),
    ],
)
def test_bad_attributes_are_refused(direction, name, value):
    assert_refused(direction(RESIZE).but(**{name: value}), name)


@pytest.mark.parametrize("layer", [RESIZE, POOL], ids=["resize", "pool"])
def test_bad_shapes_are_refused(layer):
    forward, gradient = layer.forward(), layer.gradient()
    for size in (3,), (3, 0), (3, 2.5), None:
        assert_refused(forward.but(size=size), "size")
    for shape in (2, 3), (2, 3, 0, 5), (1, 1, 2, 3, 4, 5):
        assert_refused(forward.but(x=np.ones(shape, np.float32), data_format=None), "x")
    assert_refused(forward.but(data_format="NCL"), "x")
    for shape in (2, 4, 4, 5), (1, 3, 4, 5), (3, 4, 5):
        assert_refused(gradient.but(x=shape), "grad_output")


@pytest.mark.parametrize("channels", [16, 17, 18, 34, 64])
def test_nearest_resizing_keeps_the_bits_of_half_types(channels):
    bits = np.random.default_rng(0).integers(0, 0x7C00, (2, 3, 5, channels), np.uint16)
    for dtype in TYPES[1:]:
        y = gk.resize(bits.view(dtype), (6, 10), "nearest", data_format="NHWC")
        assert (y.view(np.uint16) == bits.repeat(2, 1).repeat(2, 2)).all()
