"""The kernels of group, instance and batch norm: two passes, in cache or streamed in pieces.

A pool is the samples that share statistics: one sample, or for batch norm all of them.
"""

from dataclasses import dataclass, replace

from gradkernels._cpu.indexing import ceil_div, unravel
from gradkernels._cpu.jit import Pointer, loop, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import add_rows
from gradkernels._ops.normalisation.cpu.passes import GradientPasses, Passes, Sums, shifted
from gradkernels._ops.normalisation.cpu.sweeps import Region, Sweep


@dataclass(frozen=True)
class NormKernel(Kernel):
    """The base of these kernels. A task has at most `channel_step` channels."""

    passes: Passes
    sweep: Sweep
    sums: Sums
    parameter_sums: Sums
    """Partial sums of the parameters' gradients: a row of channels for each block of pools."""
    channel_step: int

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
            sweep.add_up(passes, region, sums)
            self._reduce(pool, channels, sums, block, fresh=pool == first_pool)
            sweep.write(passes, region)


@dataclass(frozen=True)
class Streaming(NormKernel):
    """The base of the passes over groups cut into pieces. `sums` is [pool, piece, channel]."""

    sample_step: int
    position_step: int
    pieces: int

    def _piece(self, task: int) -> tuple[Region, Sums]:
        _, samples, channels, positions, _ = self.sweep.extent
        sample_blocks = ceil_div(samples, self.sample_step)
        stretches = self.pieces // sample_blocks
        counts = sample_blocks, self._channel_blocks, stretches
        pool, block, channel_block, stretch = unravel(task, counts)
        sample, position = block * self.sample_step, stretch * self.position_step
        region = Region(
            pool,
            *(sample, minimum(sample + self.sample_step, samples)),
            *self._channels(channel_block),
            *(position, minimum(position + self.position_step, positions)),
        )
        piece = block * stretches + stretch
        return region, shifted(self.sums, (pool * self.pieces + piece) * channels)


@dataclass(frozen=True)
class AddUpPieces(Streaming):
    """The first pass over one piece."""

    def run(self, task: int) -> None:
        self.sweep.add_up(self.passes, *self._piece(task))


@dataclass(frozen=True)
class ReducePieces(NormKernel):
    """Add up the pieces of a block of whole groups in order, and reduce those."""

    pieces: int

    def run(self, task: int) -> None:
        pool, block = unravel(task, [self._channel_blocks])
        (first, end), pitch = self._channels(block), self.sweep.extent.channels
        sums = shifted(self.sums, pool * self.pieces * pitch)
        for rows in shifted(sums, first):
            add_rows(rows, self.pieces, pitch, end - first, rows)
        self._reduce(pool, (first, end), sums, pool, fresh=True)


@dataclass(frozen=True)
class WritePieces(Streaming):
    """The second pass over one piece."""

    backwards = True

    def run(self, task: int) -> None:
        region, _ = self._piece(task)
        self.sweep.write(self.passes, region)
