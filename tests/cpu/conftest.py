"""Running a few lines of the kernel language on NumPy arrays, at each vector width."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.jit import Pointer, trees
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step


@dataclass(frozen=True)
class Body(Kernel):
    function: Callable
    arguments: tuple

    def run(self, task):
        self.function(*self.arguments)


def _pointer(leaf):
    if not isinstance(leaf, np.ndarray):
        return leaf
    return Pointer(DType[leaf.dtype.name.upper()], leaf)


@pytest.fixture(params=[4, 8, 16])
def lanes(request):
    with target.use(lanes=request.param):
        yield request.param


@pytest.fixture
def launch():
    """Runs a kernel's tasks. Arrays among its fields, at any depth, become pointers."""

    def run(kernel, tasks=1, workers=1):
        kernel = trees.replace_leaves(kernel, _pointer)
        Program("", Memory(Setting({}, workers, False)), [Step(kernel, tasks, 1e9)]).run([], 0)

    return run


@pytest.fixture
def run(launch):
    """Traces `function(*arguments)`, and runs it once."""
    return lambda function, *arguments: launch(Body(function, arguments))
