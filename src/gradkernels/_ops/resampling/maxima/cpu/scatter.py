"""The gradient for any windows and either layout: each window adds to its cell."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import ceil_div, covering_vectors, dot, fill_zeros, unravel
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    branch,
    convert,
    count_true,
    in_range,
    loop,
    minimum,
    select,
    when,
)
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.kernel import Kernel
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, windows_over
from gradkernels._ops.resampling.maxima.problem import NO_CELL


class Tile(NamedTuple):
    """Its cells are consecutive: the axes before the one that it cuts are 1, and the rest whole."""

    planes: int
    depth: int
    height: int
    width: int
    channels: int

    def counts(self, shape: Geometry) -> list[int]:
        """How many tiles there are along each axis."""
        return list(map(ceil_div, _sizes(shape), self))


def _sizes(shape: Geometry) -> tuple[int, ...]:
    return shape.planes, *(axis.input for axis in shape.axes), shape.channels


class _Part(NamedTuple):
    """A tile's share of one plane."""

    sums: Pointer
    first_cell: int
    cells: int
    channels: int
    is_first: bool
    """It counts the windows that have no cell."""


@dataclass(frozen=True)
class Scatter(Kernel):
    """dx[i] = the sum of dy[j] over the windows j with indices[j] = i, in the order of j.

    A task zeroes a tile of dx in its cache, and goes through the windows that overlap it. Places
    are worked out a vector at a time and added to one by one. A window whose index lies outside
    the tile adds zero, so no index can lead a store astray. The tasks count the windows that they
    did add, and `missing` is left with the number of those that no task did.
    """

    dy: Pointer
    indices: Pointer
    dx: Pointer
    missing: Pointer
    sums: Pointer | None
    """Scratch for a tile; None to add in dx itself."""
    places: Pointer
    terms: Pointer
    """Scratch for a vector of each, since loading a lane is cheaper than extracting it."""
    geometry: Geometry
    tile: Tile
    lanes: Const[int]
    along_channels: bool
    trusts_windows: bool
    """If not, each tile goes through all the windows of its plane."""

    def run(self, task: int) -> None:
        shape = self.geometry
        corner = [
            i * n
            for i, n in zip(unravel(task, self.tile.counts(shape)[1:]), self.tile, strict=True)
        ]
        sizes = [
            minimum(n, all - i) for i, n, all in zip(corner, self.tile, _sizes(shape), strict=True)
        ]
        planes, cells, channels = sizes[0], math.prod(sizes[1:4]), sizes[4]
        first_cell = dot(
            corner[1:4], (shape.height.input * shape.width.input, shape.width.input, 1)
        )
        dx = self.dx + ((corner[0] * shape.cells + first_cell) * shape.channels + corner[4])
        sums = self.sums or dx
        fill_zeros(sums, planes * cells * channels)

        added = Var(0)
        box = [
            windows_over(axis, start, start + size) if self.trusts_windows else (0, axis.output)
            for axis, start, size in zip(shape.axes, corner[1:], sizes[1:], strict=False)
        ]
        for plane in loop(planes):
            part = _Part(
                sums + plane * cells * channels, first_cell, cells, channels, first_cell == 0
            )
            for start, stop in self._runs(corner[0] + plane, box):
                if self.along_channels:
                    for window in loop(start, stop):
                        self._add_run(part, window * shape.channels + corner[4], channels, added)
                else:
                    self._add_run(part, start, stop - start, added)
        expected = select(task == 0, shape.planes * shape.windows * shape.channels, 0)
        self.missing.add_atomically(0, expected - added.value)

        if self.sums:
            is_whole = channels == shape.channels
            length = select(is_whole, planes * cells * channels, channels)
            for run in loop(select(is_whole, 1, planes * cells)):
                for offset, count in covering_vectors(length):
                    values = sums.load(run * length + offset, count)
                    dx.store(run * shape.channels + offset, values, count)

    def _runs(self, plane: int, box: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """A box of windows as ranges of consecutive ones, which are as long as they can be."""
        depth, height, width = (axis.output for axis in self.geometry.axes)
        slices, rows, columns = (stop - start for start, stop in box)
        joins_rows = columns == width
        joins_slices = joins_rows & (rows == height)
        length = columns * select(joins_rows, rows, 1) * select(joins_slices, slices, 1)
        (front, _), (top, _), (left, _) = box
        for z in loop(front, front + select(joins_slices, 1, slices)):
            for y in loop(top, top + select(joins_rows, 1, rows)):
                start = ((plane * depth + z) * height + y) * width + left
                yield start, start + length

    def _add_run(self, part: _Part, start: int, length: int, added: Var[int]) -> None:
        for offset in loop(0, length, self.lanes):
            for is_full in branch(offset + self.lanes <= length):
                count = None if is_full else length - offset
                self._add(part, start + offset, offset, count, added)

    def _add(
        self, part: _Part, start: int, channel: int, count: int | None, added: Var[int]
    ) -> None:
        """One vector of windows, or of a window's channels."""
        lanes = self.lanes
        for i in range(0, lanes, 8):
            self.indices.prefetch(start + 256 + i, 2)
        self.dy.prefetch(start + 256, 2)
        indices = self.indices.load(start, count, lanes)
        exists = True if count is None else first_lanes(count, lanes)
        cells = indices - part.first_cell
        lands = in_range(cells, part.cells) & exists
        added.value += count_true(lands)
        if not self.trusts_windows:
            added.value += count_true((indices == NO_CELL) & exists & part.is_first)
        with when(count_true(lands) > 0):
            places, lane_numbers = convert(cells, "i32"), constant(range(lanes), "i32")
            if self.along_channels:
                places = places * convert(part.channels, "i32") + lane_numbers
                places += convert(channel, "i32")
            # Zeros go to different places, or each would wait for the one before.
            spare = minimum(lane_numbers, convert(part.cells * part.channels - 1, "i32"))
            self.places.store(0, select(lands, places, spare))
            self.terms.store(0, select(lands, self.dy.load(start, count, lanes), 0.0))
            for lane in range(lanes):
                term = self.terms[lane]
                is_wide = part.sums.dtype is DType.FLOAT64
                part.sums[self.places[lane]] += convert(term, "double") if is_wide else term
