"""The kernels of group, instance and batch norm: two passes, in cache or streamed in pieces.

A pool is the samples that share statistics: one sample, or for batch norm all of them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gradkernels._cpu.indexing import ceil_div, unravel
from gradkernels._cpu.jit import Pointer, loop, minimum, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import add_rows
from gradkernels._ops.normalisation.cpu.passes import GradientPasses, Passes, Sums, shifted
from gradkernels._ops.normalisation.cpu.sweeps import Extent, Region, Sweep


class Pieces(NamedTuple):
    """How a pool's samples and positions are cut into pieces, each with sums of its own.

    Every kernel adds those up in order, so a task may have one piece or all, for the same bits.
    """

    sample_step: int
    position_step: int
    stretches: int
    """The pieces along the positions."""
    number: int

    def region(self, extent: Extent, pool: int, channels: tuple[int, int], piece: int) -> Region:
        block, stretch = unravel(piece, [self.stretches])
        sample, position = block * self.sample_step, stretch * self.position_step
        samples = sample, minimum(sample + self.sample_step, extent.samples)
        positions = position, minimum(position + self.position_step, extent.positions)
        return Region(pool, *samples, *channels, *positions)


@dataclass(frozen=True)
class NormKernel(Kernel):
    """The base of these kernels. A task has at most `channel_step` channels."""

    passes: Passes
    sweep: Sweep
    sums: Sums
    parameter_sums: Sums
    """Partial sums of the parameters' gradients: a row of channels for each block of pools."""
    channel_step: int
    pieces: Pieces

    def _reduce(
        self, pool: int, channels: tuple[int, int], sums: Sums, row: int, fresh: bool
    ) -> None:
        for groups in self.sweep.groups(pool, *channels):
            self.passes.reduce(groups, sums)
            if isinstance(self.passes, GradientPasses) and self.parameter_sums:
                into = shifted(self.parameter_sums, row * self.sweep.extent.channels)
                self.passes.add_to_parameters(groups, sums, into, fresh)

    @property
    def _channel_blocks(self) -> int:
        return ceil_div(self.sweep.extent.channels, self.channel_step)

    def _channels(self, block: int) -> tuple[int, int]:
        first = block * self.channel_step
        return first, minimum(first + self.channel_step, self.sweep.extent.channels)


@dataclass(frozen=True)
class Resident(NormKernel):
    """Both passes over whole groups while they are in cache, for a block of pools in turn."""

    pool_step: int
    kept: Pointer | None
    """Scratch that carries the activation's gradient from the first pass to the second."""

    def run(self, task: int) -> None:
        sweep, passes, extent = self.sweep, self.passes, self.sweep.extent
        block, channel_block = unravel(task, [self._channel_blocks])
        first_pool, channels = block * self.pool_step, self._channels(channel_block)
        for pool in loop(first_pool, minimum(first_pool + self.pool_step, extent.pools)):
            region = Region(pool, 0, extent.samples, *channels, 0, extent.positions)
            if isinstance(passes, GradientPasses) and self.kept:
                origin = sweep.element(pool, 0, region.first_channel, 0)
                passes = replace(passes, kept=self.kept + -origin)
            sums = shifted(self.sums, -region.first_channel)
            for piece in loop(self.pieces.number):
                part = self.pieces.region(extent, pool, channels, piece)
                sweep.add_up(passes, part, shifted(sums, piece * self.channel_step))
            with when(self.pieces.number > 1):
                for rows in self.sums:
                    count = channels[1] - channels[0]
                    add_rows(rows, self.pieces.number, self.channel_step, count, rows)
            self._reduce(pool, channels, sums, block, fresh=pool == first_pool)
            sweep.write(passes, region)


@dataclass(frozen=True)
class Streaming(NormKernel):
    """The base of the passes over groups cut into pieces. `sums` is [pool, piece, channel]."""

    def _piece(self, task: int) -> tuple[Region, Sums]:
        extent, (*_, stretches, number) = self.sweep.extent, self.pieces
        counts = number // stretches, self._channel_blocks, stretches
        pool, block, channel_block, stretch = unravel(task, counts)
        piece = block * stretches + stretch
        region = self.pieces.region(extent, pool, self._channels(channel_block), piece)
        return region, shifted(self.sums, (pool * number + piece) * extent.channels)


@dataclass(frozen=True)
class AddUpPieces(Streaming):
    """The first pass over one piece."""

    def run(self, task: int) -> None:
        self.sweep.add_up(self.passes, *self._piece(task))


@dataclass(frozen=True)
class ReducePieces(NormKernel):
    """Add up the pieces of a block of whole groups in order, and reduce those."""

    def run(self, task: int) -> None:
        pool, block = unravel(task, [self._channel_blocks])
        (first, end), pitch = self._channels(block), self.sweep.extent.channels
        sums = shifted(self.sums, pool * self.pieces.number * pitch)
        for rows in shifted(sums, first):
            add_rows(rows, self.pieces.number, pitch, end - first, rows)
        self._reduce(pool, (first, end), sums, pool, fresh=True)


@dataclass(frozen=True)
class WritePieces(Streaming):
    """The second pass over one piece."""

    backwards = True

    def run(self, task: int) -> None:
        region, _ = self._piece(task)
        self.sweep.write(self.passes, region)
