"""A source and a result in different layouts: the smaller one passes through a transposed copy."""

import math
from dataclasses import dataclass, replace

from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory, Step
from gradkernels._cpu.view import View
from gradkernels._ops.resampling.problem import Resampling

_TASK_ELEMENTS = 1 << 15
_FEWEST_POSITIONS = 256
"""In a task, so that the channels-first side is met in runs that are worth fetching."""


@dataclass(frozen=True)
class Turn(Kernel):
    """A task copies a range of one sample's positions, which lie along the views' width."""

    source: View
    result: View
    positions: int
    channels: int
    task_positions: int

    def run(self, task: int) -> None:
        sample, part = unravel(task, [ceil_div(self.positions, self.task_positions)])
        first = part * self.task_positions
        corner, count = (sample, 0, 0, first), minimum(self.positions - first, self.task_positions)
        move(self.source.at(corner), self.result.at(corner), (1, 1, 1, count, self.channels))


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
        channels, positions = self._problem.channels, math.prod(self._smaller.spatial)

        def view(memory: Pointer, is_last: bool) -> View:
            inner = (channels, 1) if is_last else (1, positions)
            return View(memory, (positions * channels, 0, 0, *inner))

        given = view(super().array(self._smaller.name), not self._is_last)
        copy = view(self._copy, self._is_last)
        is_source = self._smaller.name == self._problem.names.source
        most = max(_TASK_ELEMENTS // channels, _FEWEST_POSITIONS)
        part = even_step(positions, most, target.current().lanes)
        kernel = Turn(*((given, copy) if is_source else (copy, given)), positions, channels, part)
        tasks = math.prod(self._problem.batch) * ceil_div(positions, part)
        turn = Step(kernel, tasks, math.prod(self._smaller.shape))
        return [turn, step] if is_source else [step, turn]
