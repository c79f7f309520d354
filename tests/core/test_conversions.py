"""Every pattern of each half type, through the operators' loads and stores."""

import numpy as np
import pytest

import gradkernels as gk
from tests.support.case import Case
from tests.support.checks import assert_equal_values
from tests.support.data import FLOAT32, HALF_TYPES, widened

half_types = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


def patterns(dtype):
    return np.arange(65536, dtype=np.uint16).view(dtype)


def around_ties(dtype):
    """In float32: every value of `dtype`, each tie between two, and each tie's neighbours."""
    values = widened(patterns(dtype))
    steps = np.unique(values[np.isfinite(values)])
    overflow = steps[-1] + (steps[-1] - steps[-2]) / 2
    ties = np.array([-overflow, *(steps[:-1] + steps[1:]) / 2, overflow], FLOAT32)
    low_nans = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(FLOAT32)
    nearby = np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)
    return np.concatenate([patterns(dtype).astype(FLOAT32), ties, *nearby, low_nans])


def copies(values, layout):
    """Calls whose result is `values`, each element passing through the arithmetic on its own."""
    shape = (1, 1, 1, 1, -1) if layout == "first" else (1, 1, 1, -1, 1)
    x, one = values.reshape(shape), np.ones((1,) * 5, values.dtype)
    data_format = "NCDHW" if layout == "first" else "NDHWC"
    conv = {"strides": (1,) * 5, "pads": (0,) * 6, "data_format": data_format}
    pool = {"kernel_size": 1, "data_format": data_format}
    channels = values.reshape((1, -1, 1, 1, 1) if layout == "first" else (1, 1, 1, 1, -1))
    filter_gradient = {"x": channels, "filter_size": channels.shape, "out_backprop": one}
    return [
        Case(gk.avg_pool3d, {"x": x} | pool),
        Case(gk.avg_pool3d_grad, {"grad_output": channels, "x": channels.shape} | pool),
        Case(gk.conv3d, {"x": x, "filter": one} | conv),
        Case(gk.conv3d_backprop_filter, filter_gradient | conv),
    ]


def check_conversion(values, out_type, layout):
    with np.errstate(all="ignore"):
        expected = values.astype(out_type)
    for case in copies(values, layout):
        shape = case.describe().problem.results[0].shape
        for forced in case.implementations():
            (result,) = forced.but(out=np.zeros(shape, out_type)).run()
            context = f"{case.function.__name__}, {forced['implementation']}"
            assert_equal_values(result.ravel(), expected, context)


@half_types
def test_every_pattern_survives_a_round_trip(dtype, layout):
    check_conversion(patterns(dtype), dtype, layout)


@half_types
def test_every_pattern_widens_exactly(dtype):
    check_conversion(patterns(dtype), FLOAT32, "first")


@half_types
def test_results_round_to_nearest_even(dtype):
    check_conversion(around_ties(dtype), dtype, "last")
