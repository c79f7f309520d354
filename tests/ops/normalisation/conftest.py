"""Fixtures for GroupNorm+Swish's tests."""

import pytest

from tests.support.layers import Norm


@pytest.fixture(params=[Norm.gradient, Norm.forward])
def direction(request):
    """The gradient and the forward, as functions from a layer to a case."""
    return request.param
