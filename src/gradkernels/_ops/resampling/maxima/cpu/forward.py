"""The forward's kernels, which differ in what a vector's lanes run along.

Each gives y[j] = x[i] and indices[j] = i for the cell i that wins window j, by the rules of
`Leaders`. x is read in place and every result is written once. Nothing is rounded or summed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Vector,
    branch,
    convert,
    in_range,
    loop,
    loop_down,
    maximum,
    minimum,
    on_stack,
    shuffle,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.kernel import Kernel
from gradkernels._ops.resampling.maxima.cpu.fetching import fetch_cells
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, Row, RowTasks, cells_under
from gradkernels._ops.resampling.maxima.cpu.leaders import Leaders


@dataclass(frozen=True)
class Forward(Kernel):
    """The base of the forward's kernels. A task is some rows of windows."""

    x: Pointer
    y: Pointer
    indices: Pointer | None
    geometry: Geometry
    cut: RowTasks
    index_type: str

    def _leaders(self, lanes: int) -> Leaders:
        return Leaders(lanes, self.index_type if self.indices else None)

    def _store(self, offset: int, leaders: Leaders, count: int | None) -> None:
        self.y.store(offset, leaders.values.value, count)
        if self.indices and leaders.indices:
            self.indices.store(offset, leaders.indices.value, count)


@dataclass(frozen=True)
class MaxAlongChannels(Forward):
    """For channels-last memory: a lane is a channel, and `vectors` of them go side by side."""

    lanes: Const[int]
    vectors: Const[int]
    is_masked: bool
    """Whether there are fewer channels than lanes. Otherwise the last vectors overlap."""

    def run(self, task: int) -> None:
        shape, channels = self.geometry, self.geometry.channels
        count = channels if self.is_masked else None
        for row in self.cut.rows_of(task):
            plane = self.x + row.plane * shape.cells * channels
            for window in loop(row.start, row.stop):
                columns = cells_under(shape.width, window)
                result = (row.number * shape.width.output + window) * channels
                for offsets in self._blocks():
                    contests = [(offset, self._leaders(self.lanes)) for offset in offsets]
                    for first in shape.rows_under(row.depth, row.height):
                        for column in loop_down(*columns):
                            cell = plane + (first + column) * channels
                            for offset, leaders in contests:
                                fetch_cells(cell, offset, self.lanes)
                                leaders.enter(cell.load(offset, count, self.lanes), first + column)
                    for offset, leaders in contests:
                        self._store(result + offset, leaders, count)

    def _blocks(self) -> Iterator[list[int]]:
        """The first channel of each vector."""
        channels, lanes = self.geometry.channels, self.lanes
        if self.is_masked:
            yield [0]
            return
        for first in loop(0, channels, self.vectors * lanes):
            yield [minimum(first + i * lanes, channels - lanes) for i in range(self.vectors)]


@dataclass(frozen=True)
class MaxAlongRows(Forward):
    """For channels-first memory: a lane is a window of the row.

    A tap's cells are picked out of whole vectors. These run on into the neighbouring rows, and a
    mask keeps such lanes out of the contest. Only at x's two ends are cells fetched one by one.
    """

    lanes: Const[int]
    stride: Const[int | None]
    """Along the width; None where it is too long for whole vectors."""
    taps: Const[int | None]
    """Along the width, if they are few and adjacent. They then share their loads."""

    def run(self, task: int) -> None:
        shape, width, lanes = self.geometry, self.geometry.width, self.lanes
        size = shape.planes * shape.cells
        for row in self.cut.rows_of(task):
            origin = row.plane * shape.cells
            lowest, highest = (origin + first for first in self._outermost_rows(row))
            for window in loop(row.start, row.stop, lanes):
                leaders, column = self._leaders(lanes), window * width.stride - width.padding
                end = highest + column + width.reach + lanes * width.stride
                is_inside = (lowest + column >= 0) & (end <= size) if self.stride else False
                for whole_vectors in branch(is_inside):
                    self._contest(leaders, row, column, whole_vectors)
                for is_full in branch(window + lanes <= row.stop):
                    count = None if is_full else row.stop - window
                    self._store(row.number * width.output + window, leaders, count)

    def _outermost_rows(self, row: Row) -> tuple[int, int]:
        """Bounds on `rows_under`."""
        _, depth, height, width, _ = self.geometry
        back, front, _ = cells_under(depth, row.depth)
        bottom, top, _ = cells_under(height, row.height)
        first, last = front * height.input + top, back * height.input + bottom
        return first * width.input, last * width.input

    def _contest(self, leaders: Leaders, row: Row, column: int, whole_vectors: bool) -> None:
        """Enter the cells of the windows that start at `column` and after."""
        shape, width = self.geometry, self.geometry.width

        def narrowed(number: int) -> Any:
            return convert(number, self.index_type)

        starts = constant(range(self.lanes), self.index_type) * narrowed(width.stride)
        starts += narrowed(column)
        for first in shape.rows_under(row.depth, row.height):
            origin = row.plane * shape.cells + first
            for tap, values in self._taps(self.x + origin, column, whole_vectors):
                columns = starts + narrowed(tap)
                exists = in_range(columns, narrowed(width.input))
                leaders.enter(values, columns + narrowed(first), exists)

    def _taps(self, row: Pointer, column: int, whole_vectors: bool) -> Iterator[tuple[int, Vector]]:
        """From the last tap to the first: its place in a window, and its cells."""
        width = self.geometry.width
        if not whole_vectors:
            for tap in loop_down(width.reach, 0, width.dilation):
                yield tap, self._one_by_one(row, column + tap)
        elif self.taps is None:
            for tap in loop_down(width.reach, 0, width.dilation):
                yield tap, self._picked(row + (column + tap), 0)
        else:
            assert self.stride is not None
            fetch_cells(row, column, self.lanes * self.stride)
            for tap in reversed(range(self.taps)):
                phase = tap % self.stride
                yield tap, self._picked(row + (column + (tap - phase)), phase)

    def _picked(self, memory: Pointer, phase: int) -> Vector:
        assert self.stride is not None
        run = memory.load(0, lanes=self.lanes * self.stride)
        return shuffle(run, None, range(phase, run.lanes, self.stride))

    def _one_by_one(self, row: Pointer, column: int) -> Vector:
        width, cells = self.geometry.width, on_stack(self.lanes, DType.FLOAT32)
        for lane in loop(self.lanes):
            cells[lane] = row[minimum(maximum(column + lane * width.stride, 0), width.input - 1)]
        return cells.load(0, lanes=self.lanes)


@dataclass(frozen=True)
class MaxAlongTaps(Forward):
    """For wide windows in channels-first memory: a lane is a tap. No window may be empty."""

    def run(self, task: int) -> None:
        shape, lanes = self.geometry, vector_lanes()
        places = constant(range(lanes), self.index_type)
        for row in self.cut.rows_of(task):
            plane = self.x + row.plane * shape.cells
            for window in loop(row.start, row.stop):
                leaders = Leaders(lanes, self.index_type)
                last, lowest, _ = cells_under(shape.width, window)
                rest = (last + 1 - lowest) % lanes
                for first in shape.rows_under(row.depth, row.height):
                    tail = first + last + 1 - rest
                    with when(rest > 0):
                        cells = places + convert(tail, self.index_type)
                        exists = places < convert(rest, self.index_type)
                        leaders.enter(plane.load(tail, rest), cells, exists)
                    for cell in loop_down(tail - lanes, first + lowest, lanes):
                        leaders.enter(plane.load(cell), places + convert(cell, self.index_type))
                result, winner = row.number * shape.width.output + window, leaders.winner()
                self.y[result] = plane[winner]
                if self.indices:
                    self.indices[result] = winner
