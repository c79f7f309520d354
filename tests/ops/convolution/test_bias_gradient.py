"""The sum over samples and positions, which is the gradient of a convolution's bias."""

import numpy as np
import pytest

from gradkernels._ops.convolution.bias import _channel_sum
from tests.support import storage
from tests.support.case import Case
from tests.support.checks import assert_accurate, assert_equal_values, refuses, same_bits, threads
from tests.support.data import (
    BFLOAT16,
    EDGES,
    FLOAT32,
    activation_axes,
    constant,
    make,
    rectified,
    small_integers,
    widened,
    with_value,
)


def summing(shape, dtype=FLOAT32, layout="first", fill=small_integers):
    """The case for a channels-first `shape`, and its sums in float64."""
    dy = make("dy", shape, dtype, {"dy": fill}, activation_axes(len(shape), layout))
    channels = np.moveaxis(widened(dy), -1 if layout == "last" else 1, 0)
    case = Case(_channel_sum, {"dy": dy, "data_format": "NDHWC" if layout == "last" else "NCDHW"})
    return case, channels.sum(axis=tuple(range(1, len(shape))))


def check_exact_at_every_edge(dtype, layout):
    for size in EDGES:
        for shape in (2, size, 19), (3, 5, size), (size, size), (2, 1, 3, 16 * size + 1):
            case, expected = summing(shape, dtype, layout)
            assert_equal_values(*case.run_guarded(), expected, str(shape))


def test_exact_on_small_integers(dtype, layout):
    check_exact_at_every_edge(dtype, layout)


def test_exact_on_other_targets(variant):
    check_exact_at_every_edge(**variant)


@pytest.mark.parametrize("shape", [(3, 2, 700_001), (70_001, 3, 3), (5, 40, 21, 331), (9, 1100)])
def test_long_sums_are_accurate_and_the_same_on_any_threads(shape, layout):
    case, expected = summing(shape, FLOAT32, layout, rectified)
    with threads(1):
        serial = case.run_guarded()
    assert_accurate(*serial, expected)
    for count in 2, 7:
        with threads(count):
            assert same_bits(case.run_guarded(), serial)


def test_half_types_are_summed_in_float32(layout):
    case, _ = summing((601, 2, 1), BFLOAT16, layout, constant(1))
    (sums,) = case.run()
    assert (sums.dtype, sums.tolist()) == (FLOAT32, [601, 601])
    assert case.but(out=np.zeros(2, BFLOAT16)).run()[0].tolist() == [600, 600]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_reaches_only_its_channel(value, layout):
    case, expected = summing((2, 19, 21), FLOAT32, layout, with_value((1, 17, 20), value))
    assert np.isfinite(expected).sum() == 18
    assert_accurate(*case.run_guarded(), expected)


@pytest.mark.parametrize("stored", storage.WRITABLE)
def test_any_storage(stored, layout):
    case, expected = summing((2, 6, 5, 7), FLOAT32, layout)
    assert_equal_values(*case.map(storage.WRITABLE[stored]).run(), expected)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)])
def test_a_sum_of_nothing_is_zero(shape, layout):
    assert summing(shape, FLOAT32, layout)[0].run_guarded()[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("rank", [1, 9])
def test_other_ranks_are_refused(rank):
    with refuses("dy", "2 to 8"):
        _channel_sum(np.ones((1,) * rank, FLOAT32))
