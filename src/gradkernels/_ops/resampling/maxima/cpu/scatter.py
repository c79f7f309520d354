"""Max pooling's gradient as a scatter, for any windows, and its transpose, a look-up.

A cell is a position of x. A plane is one sample, or in channels-first memory one channel of it.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import ceil_div, covering_vectors, fill_zeros, unravel, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    convert,
    count_true,
    in_range,
    loop,
    minimum,
    select,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import any_lane
from gradkernels._ops.resampling.cpu.tasks import RowTasks
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, fetch_windows, windows_over
from gradkernels._ops.resampling.maxima.problem import NO_CELL


class Tile(NamedTuple):
    """The sizes of a tile of dx. Its cells are consecutive: it cuts only one spatial axis."""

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
    """Whether this part starts its plane, and so counts the windows that have no cell."""

    def add(self, place: int, term: float) -> None:
        self.sums[place] += convert(term, "double") if self.sums.dtype is DType.FLOAT64 else term


@dataclass(frozen=True)
class Scatter(Kernel):
    """dx[i] = the sum of dy[j] over the windows j with indices[j] = i, in the order of j.

    A task zeroes a tile of dx in its cache, and goes through the windows that overlap it. A
    window whose index lies outside the tile is left out, so no store is out of bounds. The tasks
    count the windows that they added, and `missing` is left with the number that no task added.
    """

    dy: Pointer
    indices: Pointer
    dx: Pointer
    missing: Pointer
    sums: Pointer | None
    """Scratch for a tile; None to add in dx itself."""
    batch: tuple[Pointer, Pointer] | None
    """Scratch for a vector of offsets into the tile and one of dy, if channels fill a vector."""
    geometry: Geometry
    tile: Tile
    along_channels: bool
    trusts_windows: bool
    """Whether indices are taken to lie in their windows. If not, a tile visits all its plane's."""

    def run(self, task: int) -> None:
        shape = self.geometry
        corner = list(map(operator.mul, unravel(task, self.tile.counts(shape)[1:]), self.tile))
        sizes = list(map(minimum, self.tile, map(operator.sub, _sizes(shape), corner)))
        planes, cells, channels = sizes[0], math.prod(sizes[1:4]), sizes[4]
        first_cell = (corner[1] * shape.height.input + corner[2]) * shape.width.input + corner[3]
        dx = self.dx + ((corner[0] * shape.cells + first_cell) * shape.channels + corner[4])
        sums = self.sums or dx
        fill_zeros(sums, planes * cells * channels)

        added = Var(0)
        box = [
            windows_over(axis, start, start + size) if self.trusts_windows else (0, axis.output)
            for axis, start, size in zip(shape.axes, corner[1:], sizes[1:], strict=False)
        ]
        for plane in loop(planes):
            own_sums = sums + plane * cells * channels
            part = _Part(own_sums, first_cell, cells, channels, first_cell == 0)
            for start, stop in self._runs(corner[0] + plane, box):
                for window in loop(start, stop):
                    if self.along_channels:
                        self._add_channels(part, window * shape.channels + corner[4], added)
                    else:
                        self._add_one(part, window, 0, added)
        expected = select(task == 0, shape.results, 0)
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

    def _add_channels(self, part: _Part, start: int, added: Var[int]) -> None:
        if self.batch is None:
            for channel in loop(part.channels):
                self._add_one(part, start + channel, channel, added)
            return
        for channel, count in vectors(part.channels):
            self._add_vector(part, start + channel, channel, count, added)

    def _add_one(self, part: _Part, offset: int, channel: int, added: Var[int]) -> None:
        index = self.indices[offset]
        cell = index - part.first_cell
        with when(in_range(cell, part.cells)):
            place = cell * part.channels + channel if self.along_channels else cell
            part.add(place, self.dy[offset])
            added.value += 1
        if not self.trusts_windows:
            added.value += select((index == NO_CELL) & part.is_first, 1, 0)

    def _add_vector(
        self, part: _Part, start: int, channel: int, count: int | None, added: Var[int]
    ) -> None:
        """Add a vector of channels with no branch: a lane whose index misses the tile adds zero."""
        assert self.batch is not None
        (places, terms), lanes = self.batch, vector_lanes()
        fetch_windows(self.dy, self.indices, start, lanes)
        indices = self.indices.load(start, count)
        exists = True if count is None else first_lanes(count, lanes)
        cells = indices - part.first_cell
        lands = in_range(cells, part.cells) & exists
        added.value += count_true(lands)
        if not self.trusts_windows:
            added.value += count_true((indices == NO_CELL) & exists & part.is_first)
        with when(any_lane(lands)):
            channels = constant(range(lanes), "i32") + convert(channel, "i32")
            own = convert(cells, "i32") * convert(part.channels, "i32") + channels
            # Idle lanes add their zeros at different offsets, so that none waits for another.
            spare = minimum(channels, convert(part.channels - 1, "i32"))
            places.store(0, select(lands, own, spare))
            terms.store(0, select(lands, self.dy.load(start, count), 0.0))
            for lane in range(lanes):
                part.add(places[lane], terms[lane])


@dataclass(frozen=True)
class LookUp(Kernel):
    """y[j] = x[indices[j]], or 0 for `NO_CELL`, one by one. Any other index sets `objection`."""

    x: Pointer
    indices: Pointer
    y: Pointer
    objection: Pointer
    geometry: Geometry
    cut: RowTasks

    def run(self, task: int) -> None:
        shape, channels = self.geometry, self.geometry.channels
        for row in self.cut.rows_of(task):
            plane = self.x + row.plane * shape.cells * channels
            for window in loop(row.start, row.stop):
                result = (row.number * shape.width.output + window) * channels
                for channel in loop(channels):
                    index = self.indices[result + channel]
                    exists = in_range(index, shape.cells)
                    value = plane[select(exists, index, 0) * channels + channel]
                    self.y[result + channel] = select(exists, value, 0.0)
                    with when(~exists & (index != NO_CELL)):
                        self.objection[0] = 1
