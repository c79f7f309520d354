"""Pooling's argument rules."""

import numpy as np
import pytest

from tests.support.checks import assert_refused, check, refuses, same_bits
from tests.support.data import FLOAT16, FLOAT32, to_torch
from tests.support.layers import Pool

LAYER = Pool((2, 3, 6, 7, 8), (3, 3, 3), (3, 3, 3), (1, 1, 1))


@pytest.mark.parametrize(
    "spelling",
    [
        {"kernel_size": 3, "stride": 3, "padding": 1},
        {"kernel_size": [3], "stride": (3,), "padding": np.array([1])},
        {"kernel_size": np.int32(3)},
        {"stride": None},
        {"stride": ()},
        {"stride": np.array([], np.int64)},
        {"divisor_override": 0},
        {"ceil_mode": 0, "count_include_pad": np.True_},
    ],
    ids=str,
)
def test_spellings_of_one_window(spelling, direction):
    case = direction(LAYER)
    assert same_bits(case.but(**spelling).run(), case.run())


def test_x_may_be_an_array_whose_values_are_not_read(layout):
    case = LAYER.gradient(layout=layout)
    given = case.but(x=np.full(case["x"], np.nan, FLOAT32))
    assert same_bits(given.run(), case.run())
    assert same_bits(given.map(to_torch).run(), case.run())
    with refuses("x", "float16", "float32"):
        case.but(x=np.zeros(case["x"], FLOAT16)).run()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kernel_size", 0),
        ("kernel_size", (3, 3)),
        ("kernel_size", ()),
        ("kernel_size", 3.0),
        ("kernel_size", None),
        ("stride", 0),
        ("stride", (1, -1, 1)),
        ("stride", (1, 1)),
        ("padding", -1),
        ("padding", (1, 1, 2)),
        ("padding", ()),
        ("ceil_mode", "yes"),
        ("count_include_pad", None),
        ("divisor_override", 1.5),
        ("data_format", "NCHW"),
    ],
)
def test_bad_attributes(name, value, direction):
    assert_refused(direction(LAYER).but(**{name: value}), name)


@pytest.mark.parametrize("kernel", range(1, 7))
def test_padding_goes_up_to_half_the_kernel(kernel, direction):
    case = direction(Pool((2, 3, 6, 7), (kernel, kernel), (1, 2), kernel // 2))
    check(case)
    assert_refused(case.but(padding=kernel // 2 + 1), "padding", kernel // 2 + 1)


def test_there_must_be_a_window(direction):
    case = direction(Pool((2, 3, 4, 4), (6, 6), (2, 2), 1))
    check(case)
    assert_refused(case.but(kernel_size=7), "kernel_size", 7)
    check(case.but(kernel_size=7, ceil_mode=True))
    assert_refused(case.but(kernel_size=8, ceil_mode=True), "kernel_size", 8)


def test_a_kernel_or_stride_of_any_size(direction, layout):
    largest = 2**31 - 1
    check(direction(Pool((2, 3, 4, 5), (2, 2), (largest, largest)), layout=layout))
    check(direction(Pool((2, 3, 4, 5), (largest,) * 2, (1, 2), largest // 2), layout=layout))


@pytest.mark.parametrize("shape", [(6, 7, 8), (1, 2, 3, 6, 7, 8), (2, 3, 6, 0, 8)], ids=str)
def test_x_must_have_the_right_axes(shape):
    assert_refused(LAYER.forward().but(x=np.ones(shape, FLOAT32)), "x", shape)
    assert_refused(LAYER.gradient().but(x=shape), "x", shape)


@pytest.mark.parametrize("axis", range(5))
def test_the_gradient_must_have_the_forwards_shape(axis):
    shape = tuple(size + (i == axis) for i, size in enumerate(LAYER.y))
    case = LAYER.gradient().but(grad_output=np.ones(shape, FLOAT32))
    assert_refused(case, "grad_output", shape, LAYER.y)


def test_both_or_neither_have_a_batch_axis():
    assert_refused(LAYER.gradient().but(x=LAYER.x[1:]), "grad_output")
