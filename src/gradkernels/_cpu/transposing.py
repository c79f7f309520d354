"""Transposing an activation between channels-first and channels-last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.plan import Setting
from gradkernels._core.problem import Problem
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._cpu.view import View

_TASK_ELEMENTS = 1 << 14
"""The elements in a task, so few that its source and its result stay in the second-level cache."""

_MOST_CHANNELS = 64
"""The most channels in a task, unless positions are few. Each is a stream to prefetch."""


@dataclass(frozen=True)
class Transpose(Kernel):
    """y = x, in another layout. A task is a block of one sample's positions and channels."""

    x: View  # (samples, 1, 1, positions, channels)
    y: View  # The same shape.
    positions: int
    channels: int
    position_step: int
    channel_step: int

    def run(self, task: int) -> None:
        position_blocks = ceil_div(self.positions, self.position_step)
        blocks = position_blocks, ceil_div(self.channels, self.channel_step)
        sample, position_block, channel_block = unravel(task, blocks)
        position, channel = position_block * self.position_step, channel_block * self.channel_step
        corner = sample, 0, 0, position, channel
        width = minimum(self.position_step, self.positions - position)
        sizes = 1, 1, 1, width, minimum(self.channel_step, self.channels - channel)
        move(self.x.at(corner), self.y.at(corner), sizes)


def transposing_step(
    x: tuple[Pointer, bool], y: tuple[Pointer, bool], sizes: Sequence[int]
) -> Step:
    """The step that copies x to y. Each comes with whether it is channels-last.

    `sizes` are the numbers of samples, channels and positions.
    """
    samples, channels, positions = sizes
    source, result = (
        View(memory, (channels * positions, 0, 0, *((channels, 1) if is_last else (1, positions))))
        for memory, is_last in (x, y)
    )
    channel_step = even_step(channels, max(_TASK_ELEMENTS // positions, _MOST_CHANNELS), 16)
    position_step = even_step(positions, _TASK_ELEMENTS // channel_step, 16)
    kernel = Transpose(source, result, positions, channels, position_step, channel_step)
    tasks = samples * ceil_div(positions, position_step) * ceil_div(channels, channel_step)
    return Step(kernel, tasks, samples * channels * positions)


def plan(problem: Problem, setting: Setting) -> Program:
    """Plan the copy of a problem's one input x, in either layout, to a channels-first y."""
    memory, (samples, channels, *spatial) = Memory(setting), problem.inputs[0].shape
    x, y = (memory.array("x"), setting.buffers["x"].channels_last), (memory.array("y"), False)
    step = transposing_step(x, y, (samples, channels, math.prod(spatial)))
    return Program(f"{step.tasks} tasks", memory, [step])
