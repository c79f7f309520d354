"""Fixtures for pooling's tests."""

import pytest

from tests.support.layers import Pool


@pytest.fixture(params=[Pool.gradient, Pool.forward])
def direction(request):
    """The gradient and the forward, as functions from a layer to a case."""
    return request.param
