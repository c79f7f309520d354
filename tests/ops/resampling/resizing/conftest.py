"""Fixtures for resizing's tests."""

import pytest

from tests.support.layers import Resize


@pytest.fixture(params=[Resize.gradient, Resize.forward])
def direction(request):
    """The gradient and the forward, as functions from a layer to a case."""
    return request.param
