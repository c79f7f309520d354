"""The largest magnitude in each window of a brick's source, and their extremes in each tile.

A direct sum's rounding error follows the largest magnitude in its *window*, over all channels.
Winograd's follows that of the whole *tile*. The checks in `repair.py` and `outliers.py` compare
the two. A result's *gain* is how much its place in the tile amplifies rounding errors, and a *slab*
is some packed rows of the source. Here NaN is the largest magnitude of all.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import covering_vectors, dense_strides, dot, fill_zeros, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    loop,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.lanes import totals
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.patches import Patch
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, gains


class TileAxis(NamedTuple):
    """A brick's tiles along one axis. `dilation` of them are interleaved in each stretch."""

    tiles: int
    results: int
    taps: int
    """The taps of a window. With a stride, one that only some phases have is left out."""
    span: int
    """The windows that cover a tile: one for each result, and one more for such a position."""
    dilation: int
    inverse_gains: Pointer
    """1 / how much each result of a tile amplifies rounding errors; then NaN."""

    def first(self, tile: int) -> int:
        """The place of a tile's first result in the brick."""
        return tile // self.dilation * self.dilation * self.results + tile % self.dilation

    def firsts(self) -> Iterator[int]:
        """A run-time loop over `first` for all tiles, without its division."""
        stretch = self.results * self.dilation
        for start in loop(0, self.tiles * self.results, stretch):
            yield from loop(start, start + self.dilation)

    def places(self, first: int, end: int) -> Iterator[tuple[int, Any]]:
        """A run-time loop over a tile's windows and their inverse gains: NaN if not a result's."""
        for result in loop(self.span):
            place = first + result * self.dilation
            yield place, select(place < end, self.inverse_gains[result], math.nan)


@dataclass(frozen=True)
class Windows:
    """A magnitude for each position of a brick's source: [sample][depth][height][width].

    `note` raises each to the largest among its channels. `measure` then replaces it by the largest
    in the window that starts there, and fills in `largest` and `allowed`.
    """

    magnitudes: Pointer
    sides: Shape
    axes: tuple[TileAxis, ...]
    positions: Shape
    """The positions of the whole convolution. A brick's results beyond them do not count."""
    largest: Pointer
    """Each tile's largest magnitude."""
    allowed: Pointer
    """Each tile's least ratio of a window's magnitude to its result's gain."""
    columns: Pointer
    """Scratch for `largest` and `allowed`, for each column of a row of tiles."""

    @staticmethod
    def of(memory: Memory, source: LevelSizes, geometry: Geometry) -> "Windows":
        axes, lanes = [], target.current().lanes
        along = zip(source.tiles[1:], source.tilings, geometry.axes, strict=True)
        for count, (tile, dilation, stride, *_), axis in along:
            taps = max(len(axis.shifts) // stride, 1)
            inverses = table([*1 / gains(tile, Role.RESULT), math.nan], DType.FLOAT32)
            span = tile.points - taps + 1
            axes.append(TileAxis(count, tile.results, taps, span, dilation, inverses))
        return Windows(
            memory.scratch(math.prod(source.sides) + lanes),
            tuple(source.sides),
            tuple(axes),
            geometry.positions,
            memory.scratch(math.prod(source.tiles)),
            memory.scratch(math.prod(source.tiles)),
            memory.scratch(2 * (source.sides[WIDTH] + lanes)),
        )

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def tiles(self) -> int:
        """How many tiles a brick has. They are numbered like the rows of the products."""
        return self.sides[0] * math.prod(axis.tiles for axis in self.axes)

    def at(self, magnitudes: Pointer) -> "Windows":
        """The same windows, with the magnitudes elsewhere."""
        return replace(self, magnitudes=magnitudes)

    def clear(self) -> None:
        fill_zeros(self.magnitudes, self.size)

    def offset(self, place: Shape) -> int:
        """The offset of a position of the brick among the magnitudes."""
        return dot(place, dense_strides(self.sides))

    def corner(self, tile: int) -> Shape:
        """The place of a tile's first result in the brick."""
        sample, *index = unravel(tile, [axis.tiles for axis in self.axes])
        return sample, *map(TileAxis.first, self.axes, index)

    def results(self, origin: Shape, tile: int) -> Iterator[tuple[Shape, Any]]:
        """A run-time loop over a tile's results: each one's place, and its window / its gain."""
        (depth, height, width), ends = self.axes, self.ends(origin)
        sample, first_plane, first_row, first_column = self.corner(tile)
        for plane, of_plane in depth.places(first_plane, ends[1]):
            for row, of_row in height.places(first_row, ends[2]):
                for column, of_column in width.places(first_column, ends[WIDTH]):
                    with when((sample < ends[0]) & (of_plane * of_row * of_column > 0.0)):
                        place = sample, plane, row, column
                        magnitude = self.magnitudes[self.offset(place)]
                        yield place, magnitude * (of_plane * of_row) * of_column

    def ends(self, origin: Shape) -> Shape:
        """Where the positions end, seen from `origin`."""
        return tuple(size - start for size, start in zip(self.positions, origin, strict=True))


@outlined
def note(windows: Windows, corner: Shape, slab: Patch) -> None:
    """Take in a slab of the source that starts at `corner` of the brick."""
    (_, depth, height, width), lanes = slab.lengths, vector_lanes()
    size, pitch = height * width, slab.storage.strides[WIDTH]
    for plane in loop(depth):
        magnitudes = windows.magnitudes + windows.offset((corner[0], plane, *corner[2:]))
        for first, count in covering_vectors(size):
            run, peaks = slab.packed + (plane * slab.storage.strides[1] + first * pitch), []
            for lane in range(lanes):
                position = run + (lane if count is None else minimum(lane, count - 1)) * pitch
                peak = Var(abs(position.load(0)))
                for channel in loop(lanes, pitch, lanes):
                    peak.value = larger(peak.value, abs(position.load(channel)))
                peaks.append(peak.value)
            found = totals(peaks, larger)
            magnitudes.store(first, larger(magnitudes.load(first, count), found), count)


@outlined
def measure(windows: Windows, origin: Shape) -> None:
    """Find the windows' magnitudes and the tiles' extremes, once all of the source is noted."""
    _slide(windows)
    (depth, height, width), ends = windows.axes, windows.ends(origin)
    highs, lows = windows.columns, windows.columns + (windows.sides[WIDTH] + vector_lanes())
    columns, tile = windows.sides[WIDTH] - (width.taps - 1) * width.dilation, Var(0)
    for sample in loop(windows.sides[0]):
        is_there = select(sample < ends[0], 1.0, math.nan)
        for first_plane in depth.firsts():
            for first_row in height.firsts():
                for column in loop(0, columns, vector_lanes()):
                    high, low = Var(splat(0.0)), Var(splat(math.inf))
                    for plane, of_plane in depth.places(first_plane, ends[1]):
                        for row, of_row in height.places(first_row, ends[2]):
                            place = windows.offset((sample, plane, row, column))
                            value = windows.magnitudes.load(place)
                            high.value = larger(high.value, value)
                            low.value = minimum(low.value, value * (is_there * of_plane * of_row))
                    highs.store(column, high.value)
                    lows.store(column, low.value)
                for first_column in width.firsts():
                    largest, allowed = Var(0.0), Var(math.inf)
                    for column, of_column in width.places(first_column, ends[WIDTH]):
                        largest.value = larger(largest.value, highs[column])
                        allowed.value = minimum(allowed.value, lows[column] * of_column)
                    windows.largest[tile.value] = largest.value
                    windows.allowed[tile.value] = allowed.value
                    tile.value += 1


def _slide(windows: Windows) -> None:
    """Take each window's maximum in place. Windows that wrap round an edge have no result."""
    magnitudes, size = windows.magnitudes, windows.size
    magnitudes.store(size, splat(0.0))
    for axis, stride in zip(windows.axes, dense_strides(windows.sides)[1:], strict=True):
        distance = axis.dilation * stride
        size -= (axis.taps - 1) * distance
        for first in loop(0, select(axis.taps > 1, size, 0), vector_lanes()):
            peak = Var(magnitudes.load(first))
            for tap in loop(1, axis.taps):
                peak.value = larger(peak.value, magnitudes.load(first + tap * distance))
            magnitudes.store(first, peak.value)
