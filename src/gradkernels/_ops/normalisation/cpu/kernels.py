"""The two schedules of GroupNorm+Swish."""

from dataclasses import dataclass, replace

from gradkernels._cpu.indexing import ceil_div, unravel
from gradkernels._cpu.jit import Pointer, loop, minimum, outlined
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import add_rows
from gradkernels._ops.normalisation.cpu.passes import GradientPasses, Group, Kept, Passes, Sums
from gradkernels._ops.normalisation.cpu.sweeps import Region, Sweep


@dataclass(frozen=True)
class NormKernel(Kernel):
    """What the kernels of both schedules have."""

    passes: Passes
    sweep: Sweep
    sums: Sums
    parameter_sums: Sums | None
    """Partial sums of dbeta and dgamma: a row of channels for each block of samples."""
    channel_step: int

    def _reduce(self, group: Group, sums: Sums, block: int, fresh: bool) -> None:
        self.passes.reduce(group, sums)
        if isinstance(self.passes, GradientPasses) and self.parameter_sums:
            row = self.parameter_sums.shifted(block * self.sweep.channels)
            self.passes.add_to_parameters(group, sums, row, fresh)

    def _channels(self, block: int) -> tuple[int, int]:
        first = block * self.channel_step
        return first, minimum(first + self.channel_step, self.sweep.channels)


@outlined
def _first_pass(sweep: Sweep, passes: Passes, region: Region, sums: Sums) -> None:
    sweep.add_up(passes, region, sums)


@outlined
def _second_pass(sweep: Sweep, passes: Passes, region: Region) -> None:
    sweep.write(passes, region)


@dataclass(frozen=True)
class Resident(NormKernel):
    """Both passes over whole groups while they are in cache, for a block of samples in turn."""

    batch: int
    sample_step: int
    kept: Pointer | None

    def run(self, task: int) -> None:
        sweep, passes = self.sweep, self.passes
        block, channel_block = unravel(task, [ceil_div(sweep.channels, self.channel_step)])
        first_sample = block * self.sample_step
        for sample in loop(first_sample, minimum(first_sample + self.sample_step, self.batch)):
            region = Region(sample, *self._channels(channel_block), 0, sweep.positions)
            if isinstance(passes, GradientPasses) and self.kept:
                origin = sweep.element(sample, region.first_channel, 0)
                passes = replace(passes, kept=Kept(self.kept, origin))
            sums = self.sums.shifted(-region.first_channel)
            _first_pass(sweep, passes, region, sums)
            for group in sweep.groups(region):
                self._reduce(group, sums, block, fresh=sample == first_sample)
            _second_pass(sweep, passes, region)


@dataclass(frozen=True)
class Streaming(NormKernel):
    """A stage for groups that are cut into pieces. `sums` has a row for each sample and piece."""

    position_step: int
    pieces: int

    def _piece(self, task: int) -> tuple[Region, Sums]:
        channel_blocks = ceil_div(self.sweep.channels, self.channel_step)
        sample, channel_block, piece = unravel(task, [channel_blocks, self.pieces])
        first = piece * self.position_step
        end = minimum(first + self.position_step, self.sweep.positions)
        row = self.sums.shifted((sample * self.pieces + piece) * self.sweep.channels)
        return Region(sample, *self._channels(channel_block), first, end), row


@dataclass(frozen=True)
class AddUpPieces(Streaming):
    """The first pass over one piece."""

    def run(self, task: int) -> None:
        _first_pass(self.sweep, self.passes, *self._piece(task))


@dataclass(frozen=True)
class ReducePieces(Streaming):
    """Add up one group's pieces in order, and reduce it."""

    def run(self, task: int) -> None:
        channels, size = self.sweep.channels, self.sweep.group_channels
        sample, index = unravel(task, [channels // size])
        group = self.sweep.group(sample, index)
        sums = self.sums.shifted(sample * self.pieces * channels)
        for rows in sums:
            add_rows(rows + group.first_channel, self.pieces, channels, size, rows + index * size)
        self._reduce(group, sums, sample, fresh=True)


@dataclass(frozen=True)
class WritePieces(Streaming):
    """The second pass over one piece."""

    backwards = True

    def run(self, task: int) -> None:
        region, _ = self._piece(task)
        _second_pass(self.sweep, self.passes, region)
