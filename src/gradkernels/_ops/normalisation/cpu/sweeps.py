"""The two passes over a region of one sample, in each layout.

Both read memory in order. They first write the coefficients into a table by channel:
channels-first broadcasts an entry along a channel, channels-last walks the table beside the data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
    when,
)
from gradkernels._cpu.jit.conversions import STORED_AS
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.lanes import fold, totals
from gradkernels._ops.normalisation.cpu.passes import Channels, Group, Passes, Span, Sums

IN_FLIGHT = 4
"""Vectors worked on together: one sigmoid's chain of dependent instructions would idle the core."""

_SHORT_SUM = 64
"""Additions into one lane before it is added to a float64 sum."""

_LONGEST_PERIOD = 2048
"""Keeps the tables of channels-last in the first-level cache."""


class Region(NamedTuple):
    """Ranges of one sample's channels and positions."""

    sample: int
    first_channel: int
    end_channel: int
    first_position: int
    end_position: int


def _spans(start: int, size: int) -> Iterator[Span]:
    lanes = vector_lanes()
    wide = size - size % (IN_FLIGHT * lanes)
    for offset in loop(0, wide, IN_FLIGHT * lanes):
        yield Span(start + offset, IN_FLIGHT * lanes, None)
    with when(wide < size):
        for offset, count in vectors(size, wide):
            yield Span(start + offset, lanes, count)


def _summands(passes: Passes, at: Span, coefficients: Sequence[Vector]) -> Sequence[Vector]:
    pair = passes.summands(at, coefficients)
    if at.used is None:
        return pair
    return [select(first_lanes(at.used, at.lanes), summand, 0.0) for summand in pair]


@dataclass(frozen=True)
class Sweep(ABC):
    """The tensor's sizes, and scratch for the coefficients: a row of `pitch` for each."""

    channels: int
    positions: int
    group_channels: int
    table: Pointer
    pitch: int

    @abstractmethod
    def element(self, sample: int, channel: int, position: int) -> int:
        """An element's offset."""

    @abstractmethod
    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        """The first pass: store the two sums of each of the region's channels."""

    @abstractmethod
    def write(self, passes: Passes, region: Region) -> None:
        """The second pass."""

    def group(self, sample: int, index: int) -> Group:
        """Group `index` of a sample."""
        first = index * self.group_channels
        number = sample * (self.channels // self.group_channels) + index
        return Group(number, first, self.element(sample, first, 0))

    def groups(self, region: Region) -> Iterator[Group]:
        """A run-time loop over the groups that reach into a region."""
        size = self.group_channels
        for index in loop(region.first_channel // size, ceil_div(region.end_channel, size)):
            yield self.group(region.sample, index)

    def _tabulate(
        self, coefficients: Callable[[Channels], Sequence[Vector]], region: Region
    ) -> list[Pointer]:
        """Fill the table, and return its rows. Stores run over into what is written next."""
        for group in self.groups(region):
            start = maximum(group.first_channel, region.first_channel)
            stop = minimum(group.first_channel + self.group_channels, region.end_channel)
            for first, count in vectors(stop, start):
                values = coefficients(Channels(group, first, count))
                for row, value in enumerate(values):
                    self.table.store(row * self.pitch + first - region.first_channel, value)
        return [self.table + row * self.pitch for row in range(len(values))]


@dataclass(frozen=True)
class ChannelsFirst(Sweep):
    """A channel's positions are contiguous, and its sums stay in registers."""

    def element(self, sample: int, channel: int, position: int) -> int:
        return (sample * self.channels + channel) * self.positions + position

    def _line(self, region: Region, rows: list[Pointer], index: int) -> tuple[int, list[float]]:
        """The first element of one of a region's channels, and its coefficients."""
        start = self.element(region.sample, region.first_channel + index, region.first_position)
        return start, [row[index] for row in rows]

    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        rows = self._tabulate(passes.first_coefficients, region)
        lanes, length = vector_lanes(), region.end_position - region.first_position
        zeros = convert(splat(0.0), STORED_AS[passes.sum_type])
        stacks = [on_stack(lanes * lanes, passes.sum_type) for _ in sums]
        for offset, count in blocks(region.end_channel - region.first_channel, lanes):
            channel = region.first_channel + offset
            for first, size in blocks(length, _SHORT_SUM * IN_FLIGHT * lanes):
                for index in loop(count):
                    start, scalars = self._line(region, rows, offset + index)
                    short_sums = [Var(zeros) for _ in sums]
                    for at in _spans(start + first, size):
                        pair = _summands(passes, at, [splat(s, at.lanes) for s in scalars])
                        for short, summand in zip(short_sums, pair, strict=True):
                            short.value += fold(summand, lanes)
                    for stack, short in zip(stacks, short_sums, strict=True):
                        stack.store(index * lanes, short.value)
                # Adding up lanes apart from the sigmoids keeps both chains of instructions short.
                for stack, long in zip(stacks, sums, strict=True):
                    lines = [stack.load(minimum(i, count - 1) * lanes) for i in range(lanes)]
                    before = select(first > 0, long.load(channel, count), 0.0)
                    long.store(channel, before + convert(totals(lines), "double"), count)

    def write(self, passes: Passes, region: Region) -> None:
        rows = self._tabulate(passes.second_coefficients, region)
        for index in loop(region.end_channel - region.first_channel):
            start, scalars = self._line(region, rows, index)
            for at in _spans(start, region.end_position - region.first_position):
                passes.write(at, [splat(scalar, at.lanes) for scalar in scalars])


def period(channels: int, lanes: int) -> int:
    """Whole positions that fill whole vectors, or failing that, enough to dwarf the last one."""
    exact = math.lcm(channels, IN_FLIGHT * lanes)
    return (
        exact if exact <= _LONGEST_PERIOD else max(_LONGEST_PERIOD // 2 // channels, 1) * channels
    )


@dataclass(frozen=True)
class ChannelsLast(Sweep):
    """A region has all channels. It is cut into lines of `period` elements, so that every lane is
    busy however few channels there are; the coefficients and short sums have that length too."""

    period: int
    short_sums: Pointer

    def element(self, sample: int, channel: int, position: int) -> int:
        return (sample * self.positions + position) * self.channels + channel

    def _repeated(self, rows: list[Pointer]) -> list[Pointer]:
        for index in loop(self.channels, self.period):
            for row in rows:
                row[index] = row[index - self.channels]
        return rows

    def _walk(
        self, start: int, size: int, rows: list[Pointer]
    ) -> Iterator[tuple[Span, int, list[Vector]]]:
        """Each span of `size` elements from `start`, its place in the period, its coefficients."""
        for line, length in blocks(size, self.period):
            for place, lanes, count in _spans(0, length):
                at = Span(start + line + place, lanes, count)
                yield at, place, [row.load(place, lanes=lanes) for row in rows]

    def _extent(self, region: Region) -> tuple[int, int]:
        size = (region.end_position - region.first_position) * self.channels
        return self.element(region.sample, 0, region.first_position), size

    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        rows = self._repeated(self._tabulate(passes.first_coefficients, region))
        short_sums = self.short_sums, self.short_sums + self.pitch
        start, size = self._extent(region)
        for first, length in blocks(size, _SHORT_SUM * self.period):
            for place in loop(0, self.period, vector_lanes()):
                for short in short_sums:
                    short.store(place, splat(0.0))
            for at, place, coefficients in self._walk(start + first, length, rows):
                pair = _summands(passes, at, coefficients)
                for short, summand in zip(short_sums, pair, strict=True):
                    short.store(place, short.load(place, lanes=at.lanes) + summand)
            for channel, count in vectors(self.channels):
                for long, short in zip(sums, short_sums, strict=True):
                    running = Var(select(first > 0, long.load(channel, count), 0.0))
                    for place in loop(channel, self.period, self.channels):
                        running.value += convert(short.load(place), "double")
                    long.store(channel, running.value, count)

    def write(self, passes: Passes, region: Region) -> None:
        rows = self._repeated(self._tabulate(passes.second_coefficients, region))
        for at, _, coefficients in self._walk(*self._extent(region), rows):
            passes.write(at, coefficients)
