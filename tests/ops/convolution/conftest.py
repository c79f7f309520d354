"""Fixtures for the convolution's tests."""

import pytest

from tests.support.layers import Conv


@pytest.fixture(params=[Conv.filter_gradient, Conv.forward, Conv.input_gradient])
def direction(request):
    """Each of the three operators, as a function from a layer to a case."""
    return request.param
