"""A source and a result in different layouts: the smaller one passes through a transposed copy."""

import math
from dataclasses import replace

from gradkernels._core.plan import Setting
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.program import Memory, Step
from gradkernels._cpu.transposing import transposing_step
from gradkernels._ops.resampling.problem import Resampling


class OneLayout(Memory):
    """Memory in which both arrays have the layout of the larger."""

    def __init__(self, problem: Resampling, setting: Setting) -> None:
        ports = problem.inputs[0], problem.results[0]
        self._smaller, larger = sorted(ports, key=lambda port: math.prod(port.shape))
        given, name = setting.buffers[self._smaller.name], self._smaller.name
        self._is_last = setting.buffers[larger.name].channels_last
        buffers = setting.buffers | {name: given._replace(channels_last=self._is_last)}
        super().__init__(replace(setting, buffers=buffers))
        self._problem, self._copy = problem, None
        if given.channels_last != self._is_last:
            self._copy = self.shared(math.prod(self._smaller.shape), given.dtype)

    def array(self, name: str) -> Pointer:
        return self._copy if self._copy and name == self._smaller.name else super().array(name)

    def around(self, step: Step) -> list[Step]:
        """`step`, with the transposition that it needs, if any."""
        if self._copy is None:
            return [step]
        problem, smaller = self._problem, self._smaller
        sizes = math.prod(problem.x.batch), problem.x.channels, math.prod(smaller.spatial)
        given, copy = (super().array(smaller.name), not self._is_last), (self._copy, self._is_last)
        if smaller is problem.inputs[0]:
            return [transposing_step(given, copy, sizes), step]
        return [step, transposing_step(copy, given, sizes)]
