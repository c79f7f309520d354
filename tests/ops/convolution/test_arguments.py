"""Convolution's ranges, at and just past their edges, and its other argument rules."""

import itertools
import math

import numpy as np
import pytest

import gradkernels as gk
from tests.support.checks import assert_refused, check, refuses
from tests.support.layers import Conv

LAYER = Conv((2, 4, 5, 6, 7), 6)


def along(axis, value, others=1):
    return tuple(value if i == axis else others for i in range(3))


def with_filter(axis, taps):
    return Conv((1, 2, *along(axis, taps + 2, 2)), 3, along(axis, taps))


def with_stride(axis, stride):
    return Conv((1, 2, *along(axis, 2 * stride + 3, 3)), 3, (2, 2, 2), along(axis, stride))


def with_dilation(axis, dilation):
    x = (1, 2, *along(axis, dilation + 3, 3))
    return Conv(x, 3, (2, 2, 2), dilations=along(axis, dilation))


def with_pad(side, pad):
    return Conv((1, 2, 3, 3, 3), 3, (2, 2, 2), pads=tuple(pad * (i == side) for i in range(6)))


def with_groups(_, groups):
    return Conv((1, groups, 1, 1, 3), groups, (1, 1, 2), groups=groups)


LIMITS = [
    *(("filter_size", with_filter, axis, 511) for axis in (1, 2)),
    *(("strides", with_stride, axis, limit) for axis, limit in enumerate((255, 63, 63))),
    *(("dilations", with_dilation, axis, 255) for axis in range(3)),
    *(("pads", with_pad, side, 255) for side in range(6)),
    ("groups", with_groups, None, 65535),
]


@pytest.mark.parametrize(("name", "make", "axis", "limit"), LIMITS)
def test_the_filter_gradient_runs_at_each_limit_and_not_past_it(name, make, axis, limit, layout):
    check(make(axis, limit).filter_gradient(layout=layout))
    with refuses(name, limit, limit + 1):
        make(axis, limit + 1).filter_gradient(layout=layout).run()


@pytest.mark.parametrize(("name", "make", "axis", "limit"), LIMITS)
def test_the_limits_bind_nothing_else(name, make, axis, limit, layout):
    layer = make(axis, limit + 1)
    check(layer.forward(layout=layout))
    check(layer.input_gradient(layout=layout))
    layer.filter_gradient(layout=layout).reference()


@pytest.mark.parametrize("filter_format", ["NCDHW", "NDHWC", "DHWCN"])
def test_only_the_filters_height_and_width_are_limited(filter_format):
    for layer in (
        Conv((1, 2, 514, 1, 1), 3, (512, 1, 1), filter_format=filter_format),
        Conv((1, 512, 1, 1, 2), 512, (1, 1, 1), filter_format=filter_format),
    ):
        check(layer.filter_gradient())
    with refuses("filter_size", 511):
        Conv((1, 1, 1, 512, 1), 1, (1, 512, 1), filter_format=filter_format).filter_gradient().run()


@pytest.mark.parametrize("name", ["strides", "dilations"])
def test_steps_are_positive_and_one_along_batch_and_channels(name, direction, layout):
    case = direction(LAYER, layout=layout)
    for axis, letter in enumerate(case["data_format"]):
        for step in (0, 2) if letter in "NC" else (0,):
            steps = tuple(step if i == axis else 1 for i in range(5))
            assert_refused(case.but(**{name: steps}), name, step)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pads", (0, 0, 0, 0, 0, -1)),
        ("pads", (0, 0, 0)),
        ("pads", "SAME"),
        ("strides", (1, 1, 1)),
        ("strides", 1),
        ("groups", 0),
        ("groups", 3),
        ("groups", 4),
        ("groups", 1.0),
        ("data_format", "DHWCN"),
        ("data_format", None),
        ("filter_format", "OIDHW"),
    ],
)
def test_bad_attributes(name, value, direction):
    assert_refused(direction(LAYER).but(**{name: value}), name)


@pytest.mark.parametrize(
    "size", [(6, 2, 3, 3, 3), (6, 4, 6, 3, 3), (6, 4, 3, 0, 3), (0, 4, 3, 3, 3)]
)
def test_the_filter_must_fit_the_input(size):
    assert_refused(LAYER.filter_gradient().but(filter_size=size), "filter_size")
    for case in (LAYER.forward(), LAYER.input_gradient()):
        assert_refused(case.but(filter=np.ones(size, np.float32)), "filter", size)


@pytest.mark.parametrize("axis", range(5))
@pytest.mark.parametrize("change", [-1, 1])
def test_the_gradient_must_have_the_forwards_shape(axis, change):
    shape = tuple(size + change * (i == axis) for i, size in enumerate(LAYER.y))
    for case in (LAYER.filter_gradient(), LAYER.input_gradient()):
        wrong = case.but(out_backprop=np.ones(shape, np.float32))
        assert_refused(wrong, "out_backprop", shape, LAYER.y)


def test_ranks_and_the_bias_length():
    case = LAYER.forward()
    for name in ("x", "filter", "bias"):
        assert_refused(case.map(lambda array: array[np.newaxis], [name]), name)
    assert_refused(case.but(bias=case["bias"][1:]), "bias", (5,), (6,))


def test_winograd_declines_a_filter_that_it_cannot_speed_up(direction):
    case = direction(Conv((1, 16, 9, 9, 9), 16, (1, 1, 1), (2, 2, 2)))
    with refuses("implementation", "winograd", "declines"):
        case.but(implementation="winograd").run()


def test_a_wide_3x3x3_layer_uses_winograd_unless_direct_is_asked_for(direction, layout):
    case = direction(Conv((1, 64, 12, 24, 24), 64, pads=(1,) * 6), layout=layout)
    assert case.explain().implementation == "winograd"
    assert case.but(implementation="direct").explain().implementation == "direct"


def test_same_pads_are_the_fewest_that_give_ceil_outputs_with_the_odd_one_last():
    for size, taps, stride, dilation in itertools.product(range(1, 9), *[range(1, 5)] * 3):
        for axis in range(3):
            pads = gk.same_pads(*(along(axis, v) for v in (size, taps, stride, dilation)))
            before, after = pads[2 * axis : 2 * axis + 2]
            slack = size + before + after - dilation * (taps - 1) - 1
            assert slack // stride + 1 == math.ceil(size / stride)
            assert before + after == 0 or slack % stride == 0
            assert after - before in (0, 1)
            assert sum(pads) == before + after


@pytest.mark.parametrize("name", ["input_dhw", "filter_dhw", "strides_dhw", "dilations_dhw"])
@pytest.mark.parametrize("value", [(1, 1), (1, 0, 1), 1])
def test_same_pads_refuses(name, value):
    ones = dict.fromkeys(["input_dhw", "filter_dhw", "strides_dhw", "dilations_dhw"], (1, 1, 1))
    with refuses(name):
        gk.same_pads(**ones | {name: value})
