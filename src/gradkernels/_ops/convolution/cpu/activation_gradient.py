"""The gradient of a fused convolution's activation."""

import math
from dataclasses import dataclass

from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div, vectors
from gradkernels._cpu.jit import Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.activating import Activator
from gradkernels._ops.convolution.problem import ActivationGradient

_TASK_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Differentiate(Kernel):
    """dz = dy · activation′(z). A task is a range of elements, since all three have one layout."""

    dy: Pointer
    z: Pointer
    dz: Pointer
    activator: Activator
    size: int

    def run(self, task: int) -> None:
        first = task * _TASK_ELEMENTS
        for activation in self.activator.chosen():
            for offset, count in vectors(minimum(first + _TASK_ELEMENTS, self.size), first):
                dy, z = self.dy.load(offset, count), self.z.load(offset, count)
                self.dz.store(offset, activation.gradient(dy, z), count)


def plan(problem: ActivationGradient, setting: Setting) -> Program:
    """Plan one pass over the three arrays."""
    memory, size = Memory(setting), math.prod(problem.shape)
    dy, z, dz = map(memory.array, ("dy", "z", "dz"))
    kernel = Differentiate(dy, z, dz, Activator.of(problem.activation), size)
    tasks = ceil_div(size, _TASK_ELEMENTS)
    return Program(f"{tasks} tasks", memory, [Step(kernel, tasks, size / 2)])
