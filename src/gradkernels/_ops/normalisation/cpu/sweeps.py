"""The two passes over a region of the activations, in each layout.

Both read memory in order. They first write the coefficients into a table by channel:
channels-first broadcasts an entry along a channel, channels-last walks the table beside the data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._cpu.indexing import blocks, ceil_div, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    convert,
    loop,
    maximum,
    minimum,
    on_stack,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.jit.conversions import STORED_AS
from gradkernels._cpu.lanes import fold, totals
from gradkernels._ops.normalisation.cpu.elements import IN_FLIGHT, Span, spans
from gradkernels._ops.normalisation.cpu.groups import Channels, Groups, Singles, Wide
from gradkernels._ops.normalisation.cpu.passes import Passes, Sums

_SHORT_SUM = 64
"""Additions into one lane before it is added to a float64 sum."""

_LONGEST_PERIOD = 2048
"""Keeps the tables of channels-last in the first-level cache."""


class Extent(NamedTuple):
    """The activations' sizes. A pool is the samples that share statistics: one, or the batch."""

    pools: int
    samples: int
    """In each pool."""
    channels: int
    positions: int
    group_channels: int


class Region(NamedTuple):
    """Ranges of one pool's samples, channels and positions."""

    pool: int
    first_sample: int
    end_sample: int
    first_channel: int
    end_channel: int
    first_position: int
    end_position: int


@dataclass(frozen=True)
class Sweep(ABC):
    """The walk through a tensor, with scratch for the coefficients: a row of `pitch` for each."""

    extent: Extent
    has_singles: bool
    """Whether each channel is a group."""
    ahead: int
    table: Pointer
    pitch: int

    @abstractmethod
    def element(self, pool: int, sample: int, channel: int, position: int) -> int:
        """An element's offset."""

    @abstractmethod
    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        """The first pass: store the sums of each of the region's channels."""

    @abstractmethod
    def write(self, passes: Passes, region: Region) -> None:
        """The second pass."""

    def groups(self, pool: int, first_channel: int, end_channel: int) -> Iterator[Groups]:
        """A run-time loop over a pool's groups, each cut down to the range of channels."""
        channels, size = self.extent.channels, self.extent.group_channels
        if self.has_singles:
            for first, count in vectors(end_channel, first_channel):
                start, pitch = self.element(pool, 0, first, 0), self.element(0, 0, 1, 0)
                yield Singles(pool * channels + first, start, Channels(first, count), pitch)
            return
        for index in loop(first_channel // size, ceil_div(end_channel, size)):
            first = index * size
            reach = maximum(first, first_channel), minimum(first + size, end_channel)
            yield Wide(pool * (channels // size) + index, self.element(pool, 0, first, 0), *reach)

    def _tabulate(
        self, coefficients: Callable[[Groups, Channels], Sequence[Any]], region: Region
    ) -> list[Pointer]:
        """Fill the table, and return its rows. Stores run over into what is written next."""
        for groups in self.groups(region.pool, region.first_channel, region.end_channel):
            for channels in groups.channels():
                values = coefficients(groups, channels)
                for row, value in enumerate(values):
                    place = row * self.pitch + channels.first - region.first_channel
                    self.table.store(place, value if value.lanes else splat(value))
        return [self.table + row * self.pitch for row in range(len(values))]


@dataclass(frozen=True)
class ChannelsFirst(Sweep):
    """A channel's positions are contiguous, and its sums stay in registers."""

    def element(self, pool: int, sample: int, channel: int, position: int) -> int:
        _, samples, channels, positions, _ = self.extent
        return ((pool * samples + sample) * channels + channel) * positions + position

    def _line(
        self, region: Region, rows: list[Pointer], sample: int, index: int, first: int, size: int
    ) -> Iterator[tuple[Span, list[Vector]]]:
        """Each span of `size` positions of one of a region's channels, and its coefficients."""
        channel, position = region.first_channel + index, region.first_position + first
        start = self.element(region.pool, sample, channel, position)
        scalars = [row[index] for row in rows]
        for at, _ in spans(start, size, self.ahead):
            yield at, [splat(scalar, at.lanes) for scalar in scalars]

    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        rows = self._tabulate(passes.first_coefficients, region)
        lanes, length = vector_lanes(), region.end_position - region.first_position
        zeros = convert(splat(0.0), STORED_AS[passes.sum_type])
        stacks = [on_stack(lanes * lanes, passes.sum_type) for _ in sums]
        for sample in loop(region.first_sample, region.end_sample):
            for offset, count in blocks(region.end_channel - region.first_channel, lanes):
                channels = Channels(region.first_channel + offset, count)
                for first, size in blocks(length, _SHORT_SUM * IN_FLIGHT * lanes):
                    for index in loop(count):
                        short_sums = [Var(zeros) for _ in sums]
                        for at, known in self._line(
                            region, rows, sample, offset + index, first, size
                        ):
                            summands = at.masked(passes.summands(at, known))
                            for short, summand in zip(short_sums, summands, strict=True):
                                short.value += fold(summand, lanes)
                        for stack, short in zip(stacks, short_sums, strict=True):
                            stack.store(index * lanes, short.value)
                    # Lanes add up apart from the sigmoids: both chains of instructions stay short.
                    has_begun = (first > 0) | (sample > region.first_sample)
                    for stack, long in zip(stacks, sums, strict=True):
                        lines = [stack.load(minimum(i, count - 1) * lanes) for i in range(lanes)]
                        before = select(has_begun, channels.load(long), 0.0)
                        channels.store(long, before + convert(totals(lines), "double"))

    def write(self, passes: Passes, region: Region) -> None:
        rows = self._tabulate(passes.second_coefficients, region)
        length = region.end_position - region.first_position
        for sample in loop(region.first_sample, region.end_sample):
            for index in loop(region.end_channel - region.first_channel):
                for at, coefficients in self._line(region, rows, sample, index, 0, length):
                    passes.write(at, coefficients)


def period(channels: int, lanes: int) -> int:
    """Whole positions that fill whole vectors, or failing that, enough to dwarf the last one."""
    exact = math.lcm(channels, IN_FLIGHT * lanes)
    return (
        exact if exact <= _LONGEST_PERIOD else max(_LONGEST_PERIOD // 2 // channels, 1) * channels
    )


@dataclass(frozen=True)
class ChannelsLast(Sweep):
    """A position's channels are contiguous. A pool is one sample, and a region has all channels.

    A region is cut into lines of `period` elements, so that every lane is busy however few channels
    there are. The coefficients and the short sums have that length too.
    """

    period: int
    short_sums: Pointer

    def element(self, pool: int, sample: int, channel: int, position: int) -> int:
        return (pool * self.extent.positions + position) * self.extent.channels + channel

    def _repeated(self, rows: list[Pointer]) -> list[Pointer]:
        for index in loop(self.extent.channels, self.period):
            for row in rows:
                row[index] = row[index - self.extent.channels]
        return rows

    def _walk(
        self, start: int, size: int, rows: list[Pointer]
    ) -> Iterator[tuple[Span, int, list[Vector]]]:
        """Each span of `size` elements from `start`, its place in the period, its coefficients."""
        for line, length in blocks(size, self.period):
            for at, place in spans(start + line, length, self.ahead):
                yield at, place, [row.load(place, lanes=at.lanes) for row in rows]

    def _range(self, region: Region) -> tuple[int, int]:
        size = (region.end_position - region.first_position) * self.extent.channels
        return self.element(region.pool, 0, 0, region.first_position), size

    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        rows = self._repeated(self._tabulate(passes.first_coefficients, region))
        short_sums = [self.short_sums + index * self.pitch for index in range(len(sums))]
        start, size = self._range(region)
        for first, length in blocks(size, _SHORT_SUM * self.period):
            for place in loop(0, self.period, vector_lanes()):
                for short in short_sums:
                    short.store(place, splat(0.0))
            for at, place, coefficients in self._walk(start + first, length, rows):
                summands = at.masked(passes.summands(at, coefficients))
                for short, summand in zip(short_sums, summands, strict=True):
                    short.store(place, short.load(place, lanes=at.lanes) + summand)
            for channel, count in vectors(self.extent.channels):
                for long, short in zip(sums, short_sums, strict=True):
                    running = Var(select(first > 0, long.load(channel, count), 0.0))
                    for place in loop(channel, self.period, self.extent.channels):
                        running.value += convert(short.load(place), "double")
                    long.store(channel, running.value, count)

    def write(self, passes: Passes, region: Region) -> None:
        rows = self._repeated(self._tabulate(passes.second_coefficients, region))
        for at, _, coefficients in self._walk(*self._range(region), rows):
            passes.write(at, coefficients)
