"""Copying an activation x, in either layout, to a channels-first y."""

import math
from dataclasses import dataclass

from gradkernels._core.plan import Setting
from gradkernels._core.problem import Problem
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._cpu.view import View

_TASK_ELEMENTS = 1 << 14
"""Both sides of a task stay in the second-level cache."""

_MOST_CHANNELS = 64
"""In one task, unless positions are few: y is written in that many streams at once."""


@dataclass(frozen=True)
class Turn(Kernel):
    """A task is a block of one sample's positions and channels."""

    x: View
    y: View
    positions: int
    channels: int
    position_step: int
    channel_step: int

    def run(self, task: int) -> None:
        blocks = (
            ceil_div(self.positions, self.position_step),
            ceil_div(self.channels, self.channel_step),
        )
        sample, position_block, channel_block = unravel(task, blocks)
        position, channel = position_block * self.position_step, channel_block * self.channel_step
        corner = sample, 0, 0, position, channel
        width = minimum(self.position_step, self.positions - position)
        sizes = 1, 1, 1, width, minimum(self.channel_step, self.channels - channel)
        move(self.x.at(corner), self.y.at(corner), sizes)


def plan(problem: Problem, setting: Setting) -> Program:
    """For a problem whose one input is x, and whose one result is y."""
    memory, (samples, channels, *spatial) = Memory(setting), problem.inputs[0].shape
    positions = math.prod(spatial)
    first, last = (
        (channels * positions, 0, 0, *inner) for inner in ((1, positions), (channels, 1))
    )
    x = View(memory.array("x"), last if setting.buffers["x"].channels_last else first)
    channel_step = even_step(channels, max(_TASK_ELEMENTS // positions, _MOST_CHANNELS), 16)
    position_step = even_step(positions, _TASK_ELEMENTS // channel_step, 16)
    kernel = Turn(
        x, View(memory.array("y"), first), positions, channels, position_step, channel_step
    )
    tasks = samples * ceil_div(positions, position_step) * ceil_div(channels, channel_step)
    return Program(f"{tasks} tasks", memory, [Step(kernel, tasks, samples * channels * positions)])
