"""Running a two-phase call with every output, and the workspace, between guard bands."""

import numpy as np
import pytest

from gradkernels import aclnn
from tests.support.storage import Fenced


class Guarded:
    """Hands out outputs full of NaN, and checks their guard bands after each call."""

    def __init__(self):
        self._fences = []

    def output(self, shape, dtype):
        dtype = np.dtype(dtype)
        self._fences.append(Fenced(int(np.prod(shape)) * dtype.itemsize, dtype.itemsize))
        return self._fences[-1].array(shape, dtype, None)

    def workspace(self, size):
        """One byte into a cache line, which leaves the least room."""
        self._fences.append(Fenced(size, 1))
        return self._fences[-1].array((size,), np.uint8, None)

    def run(self, name, *arguments):
        size, executor = getattr(aclnn, f"aclnn{name}GetWorkspaceSize")(*arguments)
        getattr(aclnn, f"aclnn{name}")(self.workspace(size), size, executor)
        assert all(fence.intact() for fence in self._fences)


@pytest.fixture
def guarded():
    return Guarded()
