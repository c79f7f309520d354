"""Max pooling's forward kernels, which differ in what a vector's lanes run along.

Each gives y[j] = x[i] and indices[j] = i for the cell i that wins window j, by the rules of
`RunningMax`. x is read in place and every result is written once. Nothing is rounded or summed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    branch,
    convert,
    in_range,
    loop,
    loop_down,
    maximum,
    minimum,
    on_stack,
    select,
    shuffle,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import any_lane, split
from gradkernels._ops.resampling.cpu.tasks import Row, RowTasks
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, cells_under, fetch_cells
from gradkernels._ops.resampling.maxima.problem import NO_CELL


class RunningMax:
    """Each lane's greatest cell so far, and its index. Cells must enter from last to first.

    A cell replaces the maximum unless that is greater or NaN. So the first of equals wins, and the
    last NaN; and since any cell replaces the -inf that a lane starts with, a window of -inf needs
    no care. Without an `index_type`, a cell costs a comparison and a masked maximum.
    """

    def __init__(self, lanes: int, index_type: str | None) -> None:
        self.values = Var(splat(-math.inf, lanes))
        self.indices = Var(splat(convert(NO_CELL, index_type), lanes)) if index_type else None

    def enter(self, values: Vector, indices: Any, exists: Any = True) -> None:
        """Compare a cell in each lane. `indices` may be a scalar. `exists` is false in padding."""
        best = self.values.value
        is_open = (best == best) & exists
        if self.indices is None:
            self.values.value = select(is_open, maximum(values, best), best)
        else:
            leads, held = is_open & ~(best > values), self.indices.value
            self.values.value = select(leads, values, best)
            self.indices.value = select(leads, convert(indices, held.type.element), held)

    def winner(self) -> Any:
        """The index of the maximum over all lanes, of which at least one must have had a cell."""
        assert self.indices is not None
        values, indices = self.values.value, self.indices.value
        highest = 2 ** (indices.type.bits - 1) - 1
        ties = (values == _fold(maximum, values)) & (indices != NO_CELL)
        index = Var(_fold(minimum, select(ties, indices, highest)))
        with when(any_lane(values != values)):
            index.value = _fold(maximum, select(values != values, indices, NO_CELL))
        return convert(index.value, "i64")


def _fold(better: Callable[[Vector, Vector], Vector], vector: Vector) -> Any:
    while vector.lanes > 1:
        vector = better(*split(vector, vector.lanes // 2))
    return vector[0]


@dataclass(frozen=True)
class Forward(Kernel):
    """The base of the forward's kernels. A task is some rows of windows."""

    x: Pointer
    y: Pointer
    indices: Pointer | None
    geometry: Geometry
    cut: RowTasks
    index_type: str

    def _running_max(self, lanes: int) -> RunningMax:
        return RunningMax(lanes, self.index_type if self.indices else None)

    def _store(self, offset: int, best: RunningMax, count: int | None) -> None:
        self.y.store(offset, best.values.value, count)
        if self.indices and best.indices:
            self.indices.store(offset, best.indices.value, count)


@dataclass(frozen=True)
class MaxAlongChannels(Forward):
    """The forward in channels-last memory: a lane is a channel, `vectors` vectors at a time."""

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
                    maxima = [(offset, self._running_max(self.lanes)) for offset in offsets]
                    for first in shape.rows_under(row.depth, row.height):
                        for column in loop_down(*columns):
                            cell = plane + (first + column) * channels
                            for offset, best in maxima:
                                fetch_cells(cell, offset, self.lanes)
                                best.enter(cell.load(offset, count, self.lanes), first + column)
                    for offset, best in maxima:
                        self._store(result + offset, best, count)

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
    """The forward in channels-first memory: a lane is a window of the row.

    A tap's cells are picked out of whole vectors. These run on into the neighbouring rows, and a
    mask keeps such lanes from being compared. Only at x's two ends are cells fetched one by one.
    """

    lanes: Const[int]
    stride: Const[int | None]
    """The stride along the width; None where it is too long for whole vectors."""
    taps: Const[int | None]
    """The taps along the width, if they are few and adjacent. They then share their loads."""

    def run(self, task: int) -> None:
        shape, width, lanes = self.geometry, self.geometry.width, self.lanes
        size = shape.planes * shape.cells
        for row in self.cut.rows_of(task):
            origin = row.plane * shape.cells
            lowest, highest = (origin + first for first in self._outermost_rows(row))
            for window in loop(row.start, row.stop, lanes):
                best, column = self._running_max(lanes), window * width.stride - width.padding
                end = highest + column + width.reach + lanes * width.stride
                is_inside = (lowest + column >= 0) & (end <= size) if self.stride else False
                for whole_vectors in branch(is_inside):
                    self._enter_cells(best, row, column, whole_vectors)
                for is_full in branch(window + lanes <= row.stop):
                    count = None if is_full else row.stop - window
                    self._store(row.number * width.output + window, best, count)

    def _outermost_rows(self, row: Row) -> tuple[int, int]:
        """Bounds on the first cells of the rows of x that lie under a row of windows."""
        _, depth, height, width, _ = self.geometry
        back, front, _ = cells_under(depth, row.depth)
        bottom, top, _ = cells_under(height, row.height)
        first, last = front * height.input + top, back * height.input + bottom
        return first * width.input, last * width.input

    def _enter_cells(self, best: RunningMax, row: Row, column: int, whole_vectors: bool) -> None:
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
                best.enter(values, columns + narrowed(first), exists)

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
    """The forward for wide channels-first windows, none of them empty: a lane is a tap."""

    def run(self, task: int) -> None:
        shape, lanes = self.geometry, vector_lanes()
        places = constant(range(lanes), self.index_type)
        for row in self.cut.rows_of(task):
            plane = self.x + row.plane * shape.cells
            for window in loop(row.start, row.stop):
                best = RunningMax(lanes, self.index_type)
                last, lowest, _ = cells_under(shape.width, window)
                rest = (last + 1 - lowest) % lanes
                for first in shape.rows_under(row.depth, row.height):
                    tail = first + last + 1 - rest
                    with when(rest > 0):
                        cells = places + convert(tail, self.index_type)
                        exists = places < convert(rest, self.index_type)
                        best.enter(plane.load(tail, rest), cells, exists)
                    for cell in loop_down(tail - lanes, first + lowest, lanes):
                        best.enter(plane.load(cell), places + convert(cell, self.index_type))
                result, winner = row.number * shape.width.output + window, best.winner()
                self.y[result] = plane[winner]
                if self.indices:
                    self.indices[result] = winner
