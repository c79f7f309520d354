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
        """A copy of aligned elements in whole vectors, if it transposes a batch of matrices.

        The matrices' shorter side counts as the channels.
        """
        first, second, outer, *rest = copy.axes
        steps = {first[1], second[2]}, {first[2], second[1]}
        if dtype not in KERNEL_TYPES or {dtype.size} not in steps or rest[0][0] > 1:
            return None
        channels, positions = sorted((first, second))

        def view(memory: Pointer, side: int) -> View:
            sample, *inner = (axis[side] // dtype.size for axis in (outer, positions, channels))
            return View(Pointer(dtype, memory.address), (sample, 0, 0, *inner))

        x, y = view(copy.source, 1), view(copy.result, 2)
        most = max(_TASK_ELEMENTS // positions[0], _MOST_CHANNELS)
        channel_step = even_step(channels[0], most, 16)
        position_step = even_step(positions[0], _TASK_ELEMENTS // channel_step, 16)
        return Transpose(x, y, outer[0], positions[0], channels[0], position_step, channel_step)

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
