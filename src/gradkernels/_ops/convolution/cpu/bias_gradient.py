"""The gradient of a bias: float64 partial sums of pieces, added in order."""

import math
from dataclasses import dataclass
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import blocks, ceil_div, unravel, vectors
from gradkernels._cpu.jit import Pointer, Var, convert, loop, minimum, select, splat, vector_lanes
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import total
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.convolution.problem import BiasGradient

_TASK_ELEMENTS = 1 << 15
"""The elements that a task adds up, unless that would make too many pieces."""

_MOST_PIECES = 128
"""The limit on the partial sums of a channel, which bounds the workspace."""

_SHORT_SUM = 16
"""Additions into one float32 lane before it goes to float64."""


@dataclass(frozen=True)
class SumPieces(Kernel):
    """partial[piece][channel] = Σ dy over a *piece*, which is a range of all samples' positions.

    Each lane adds `_SHORT_SUM` positions in order in float32, and those sums in float64.
    """

    dy: Pointer
    partial: Pointer
    channels: int
    positions: int
    """The positions of one sample."""
    all_positions: int
    piece_positions: int
    channels_last: bool

    def run(self, task: int) -> None:
        piece, channel = (task, 0) if self.channels_last else unravel(task, [self.channels])
        first = piece * self.piece_positions
        end = minimum(first + self.piece_positions, self.all_positions)
        sums = self.partial + piece * self.channels
        if self.channels_last:
            self._add_points(self.dy + first * self.channels, end - first, sums)
        else:
            sums[channel] = self._add_lines(channel, first, end)

    def _add_points(self, points: Pointer, count: int, sums: Pointer) -> None:
        for start, size in blocks(count, _SHORT_SUM):
            for channel, width in vectors(self.channels):
                short = Var(splat(0.0))
                for point in loop(start, start + size):
                    short.value += points.load(point * self.channels + channel, width)
                before = select(start > 0, sums.load(channel, width), 0.0)
                sums.store(channel, before + convert(short.value, "double"), width)

    def _add_lines(self, channel: int, first: int, end: int) -> Any:
        long = Var(convert(splat(0.0), "double"))
        for sample in loop(first // self.positions, ceil_div(end, self.positions)):
            begins = sample * self.positions
            low = select(first > begins, first - begins, 0)
            line = self.dy + ((sample * self.channels + channel) * self.positions + low)
            length = minimum(end - begins, self.positions) - low
            for start, size in blocks(length, _SHORT_SUM * vector_lanes()):
                short = Var(splat(0.0))
                for offset, width in vectors(start + size, start):
                    short.value += line.load(offset, width)
                long.value += convert(short.value, "double")
        return total(long.value)


def plan(problem: BiasGradient, setting: Setting) -> Program:
    """Plan the sum. The pieces depend on the problem alone, so the threads change no bits."""
    memory, channels = Memory(setting), problem.shape[problem.channel_axis]
    positions = math.prod(problem.inputs[0].spatial)
    last = positions == 1 or (channels > 1 and setting.buffers["dy"].channels_last)
    everywhere = problem.shape[0] * positions
    step = max(_TASK_ELEMENTS // (channels if last else 1), ceil_div(everywhere, _MOST_PIECES))
    pieces = ceil_div(everywhere, step)
    partial = memory.shared(pieces * channels, DType.FLOAT64)
    kernel = SumPieces(memory.array("dy"), partial, channels, positions, everywhere, step, last)
    steps = [
        Step(kernel, pieces if last else pieces * channels, everywhere * channels / 4),
        adding_step(pieces, channels, channels, (partial, memory.array("db"))),
    ]
    return Program(f"{pieces} pieces of {step} positions", memory, steps)
