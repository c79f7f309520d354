"""Transposing an activation between channels-first and channels-last."""

import math
from dataclasses import dataclass

from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._cpu.copying import CopyStrided
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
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
    samples: int
    positions: int
    channels: int
    position_step: int
    channel_step: int

    @staticmethod
    def instead_of(copy: CopyStrided, dtype: DType) -> "Transpose | None":
        """A copy of aligned floats in whole vectors; None unless it transposes matrices.

        Their shorter side counts as the channels. Values are kept exactly, but not a NaN's bits.
        """
        a, b, samples, further, *_ = copy.axes
        crosses = a.source == b.result == dtype.size or a.result == b.source == dtype.size
        if dtype not in KERNEL_TYPES or not crosses or further.length > 1:
            return None
        channels, positions = sorted((a, b))

        def view(memory: Pointer, *strides: int) -> View:
            sample, position, channel = (stride // dtype.size for stride in strides)
            return View(Pointer(dtype, memory.address), (sample, 0, 0, position, channel))

        x = view(copy.source, samples.source, positions.source, channels.source)
        y = view(copy.result, samples.result, positions.result, channels.result)
        most = max(_TASK_ELEMENTS // positions.length, _MOST_CHANNELS)
        channel_step = even_step(channels.length, most, 16)
        position_step = even_step(positions.length, _TASK_ELEMENTS // channel_step, 16)
        sizes = samples.length, positions.length, channels.length
        return Transpose(x, y, *sizes, position_step, channel_step)

    @property
    def _blocks(self) -> tuple[int, int]:
        along_positions = ceil_div(self.positions, self.position_step)
        return along_positions, ceil_div(self.channels, self.channel_step)

    @property
    def tasks(self) -> int:
        return self.samples * math.prod(self._blocks)

    def run(self, task: int) -> None:
        sample, position_block, channel_block = unravel(task, self._blocks)
        position, channel = position_block * self.position_step, channel_block * self.channel_step
        corner = sample, 0, 0, position, channel
        width = minimum(self.position_step, self.positions - position)
        sizes = 1, 1, 1, width, minimum(self.channel_step, self.channels - channel)
        move(self.x.at(corner), self.y.at(corner), sizes)
