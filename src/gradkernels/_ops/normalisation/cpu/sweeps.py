"""The walk of group, instance and batch norm's two passes over a region of x, in each layout.

Both read memory in order. They first tabulate the coefficients: what a pass needs of each channel,
such as its mean and scale. Channels-first broadcasts a channel's entry along that channel, and
channels-last walks the table beside the data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._cpu.indexing import blocks, ceil_div, fill_zeros, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    convert,
    loop,
    maximum,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
)
from gradkernels._ops.normalisation.cpu.elements import IN_FLIGHT, Span, spans
from gradkernels._ops.normalisation.cpu.groups import ChannelGroups, Channels, Groups, OneGroup
from gradkernels._ops.normalisation.cpu.passes import Passes, Sums, shifted
from gradkernels._ops.normalisation.cpu.tiles import Operands, Tile

_SHORT_SUM = 64
"""The most additions into one lane before it is added to a float64 sum."""

_LONGEST_PERIOD = 2048
"""The most elements in a channels-last line, so that its tables fit the first-level cache."""


class Extent(NamedTuple):
    """The activations' sizes. A pool is the samples that share statistics: one, or the batch."""

    pools: int
    samples: int
    """The samples in each pool."""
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
    has_channel_groups: bool
    """Whether each channel is a group."""
    ahead: int
    """The prefetch distance, in elements."""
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
        """The second pass: write the region's results."""

    def groups(self, pool: int, first_channel: int, end_channel: int) -> Iterator[Groups]:
        """A run-time loop over a pool's groups, each cut down to the range of channels."""
        channels, size = self.extent.channels, self.extent.group_channels
        if self.has_channel_groups:
            for first, count in vectors(end_channel, first_channel):
                start, pitch = self.element(pool, 0, first, 0), self.element(0, 0, 1, 0)
                yield ChannelGroups(pool * channels + first, start, Channels(first, count), pitch)
            return
        for index in loop(first_channel // size, ceil_div(end_channel, size)):
            first = index * size
            reach = maximum(first, first_channel), minimum(first + size, end_channel)
            yield OneGroup(
                pool * (channels // size) + index, self.element(pool, 0, first, 0), *reach
            )

    def _tabulate(
        self, coefficients: Callable[[Groups, Channels], Sequence[Any]], region: Region
    ) -> list[Pointer]:
        """Fill the table, and return its rows. Each store overwrites the last one's spare lanes."""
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

    def _tiles(self, region: Region, rows: list[Pointer]) -> Iterator[Tile]:
        """A run-time loop over the region's samples, each as a tile with its coefficients."""
        pool, first_sample, end_sample, channel, end_channel, position, end_position = region
        sizes = end_position - position, end_channel - channel
        for sample in loop(first_sample, end_sample):
            start = self.element(pool, sample, channel, position)
            yield Tile(False, start, self.extent.positions, self.ahead, *sizes, (), tuple(rows))

    @outlined
    def add_up(self, passes: Passes, region: Region, sums: Sums) -> None:
        def summands(here: Operands) -> tuple[Sequence[Vector], Sequence[Vector]]:
            return [], passes.summands(here.at, here.of_channel)

        own, lanes = shifted(sums, region.first_channel), vector_lanes()
        for channel_sums in own:
            fill_zeros(channel_sums, region.end_channel - region.first_channel)
        for tile in self._tiles(region, self._tabulate(passes.first_coefficients, region)):
            tile.add_up(summands, passes.sum_type, [], own, (lanes, _SHORT_SUM * IN_FLIGHT * lanes))

    @outlined
    def write(self, passes: Passes, region: Region) -> None:
        for tile in self._tiles(region, self._tabulate(passes.second_coefficients, region)):
            for here in tile.operands():
                passes.write(here.at, here.of_channel)


def period(channels: int, lanes: int) -> int:
    """The length of a channels-last line: whole positions, and whole vectors if that is short."""
    if (exact := math.lcm(channels, IN_FLIGHT * lanes)) <= _LONGEST_PERIOD:
        return exact
    return max(_LONGEST_PERIOD // 2 // channels, 1) * channels


@dataclass(frozen=True)
class ChannelsLast(Sweep):
    """A position's channels are contiguous. A pool is one sample, and a region has all channels.

    A region is cut into lines of `period` elements, so that every lane is busy however few channels
    there are. The coefficients and the short sums have that length too.
    """

    period: int
    short_sums: Pointer
    """Scratch for sums of up to `_SHORT_SUM` lines, which are then added into float64 ones."""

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

    @outlined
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

    @outlined
    def write(self, passes: Passes, region: Region) -> None:
        rows = self._repeated(self._tabulate(passes.second_coefficients, region))
        for at, _, coefficients in self._walk(*self._range(region), rows):
            passes.write(at, coefficients)
