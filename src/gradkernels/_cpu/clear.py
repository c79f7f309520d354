"""A step that zeroes an array, for results that the other steps write only in part."""

from dataclasses import dataclass

from gradkernels._cpu.indexing import ceil_div, fill_zeros
from gradkernels._cpu.jit import Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Step

_TASK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Clear(Kernel):
    """memory[i] = 0 for `size` contiguous elements. A task is a range of them."""

    memory: Pointer
    size: int

    def run(self, task: int) -> None:
        first = task * _TASK_ELEMENTS
        fill_zeros(self.memory + first, minimum(self.size - first, _TASK_ELEMENTS))


def clearing_step(memory: Pointer, size: int) -> Step:
    """The step that zeroes `size` elements."""
    return Step(Clear(memory, size), ceil_div(size, _TASK_ELEMENTS), size / 4)
