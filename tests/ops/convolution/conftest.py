"""Fixtures for the convolution's tests."""

import pytest

from tests.support.layers import Conv


@pytest.fixture(params=[Conv.filter_gradient, Conv.forward, Conv.input_gradient])
def direction(request):
    """Each of the three operators, as a function from a layer to a case."""
    return request.param


@pytest.fixture(params=[False, True], ids=["filter at the points", "activations at the points"])
def is_stored(request):
    """Which of Winograd's two designs to give to `offering`."""
    return request.param
