"""Max pooling's gradient where windows overlap little: each cell asks the windows near it.

dx[i] = the sum of dy[j] over the windows j with indices[j] = i, in the order of j.

A window's *box* is the cells from its start to the next window's, or to the end of x. Only that
window and a few before it can reach them. Those are held in registers while the box is written,
once. Indices are only compared, so none can cause a store out of bounds.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    branch,
    convert,
    count_true,
    in_range,
    loop,
    maximum,
    minimum,
    on_stack,
    select,
    shuffle,
    splat,
    when,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import any_lane, split
from gradkernels._ops.resampling.cpu.tasks import Row, RowTasks
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, fetch_windows
from gradkernels._ops.resampling.maxima.problem import Axis


def taps_of(kernel: int, stride: int, padding: int, dilation: int) -> list[tuple[int, int]]:
    """Each tap's (shift, phase), last first: window j has it at (j + shift) · stride + phase."""
    return [divmod(tap * dilation - padding, stride) for tap in reversed(range(kernel))]


def _box(axis: Axis, window: int) -> tuple[int, int]:
    start = window * axis.stride - axis.padding
    return maximum(start, 0), select(window + 1 == axis.output, axis.input, start + axis.stride)


def _void(indices: Vector, exists: Any) -> Vector:
    """`indices`, or -1 for windows that do not exist."""
    return indices if exists is True else indices | convert(select(exists, 0, -1), "i32")


def _interleaved(phases: Sequence[Vector]) -> list[Vector]:
    """Lane 0 of each, then lane 1 of each, and so on, in as many vectors."""
    count, lanes, vectors = len(phases), phases[0].lanes, []
    for first in range(0, count * lanes, lanes):
        sources = [divmod(first + lane, count) for lane in range(lanes)]
        vector = shuffle(phases[0], None, [lane for lane, _ in sources])
        for phase in range(1, count):
            picks = [lanes + lane if p == phase else i for i, (lane, p) in enumerate(sources)]
            vector = shuffle(vector, phases[phase], picks)
        vectors.append(vector)
    return vectors


class _Tally:
    """Counts the winners that a task finds. No window meets a cell twice, so none counts twice."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._winners = Var(0)
        self._bits = Var(splat(0, lanes // 2))

    def narrowed(self, indices: Vector) -> Vector:
        """The indices' low 32 bits, which are half the work. `winners` checks the other bits."""
        low, high = split(indices, self._lanes // 2)
        self._bits.value |= low | high
        first, second = (half.reinterpret("i32", self._lanes) for half in (low, high))
        return shuffle(first, second, range(0, 2 * self._lanes, 2))

    def total(self, windows: Sequence[tuple[Vector, Vector]], cell: int) -> Vector:
        """The sum of dy over those of `windows`, each (indices, dy), whose index is `cell`."""
        sums = splat(0.0, self._lanes)
        for indices, dy in windows:
            wins = indices == convert(cell, "i32")
            self._winners.value += count_true(wins)
            sums = select(wins, sums + dy, sums)
        return sums

    @property
    def winners(self) -> int:
        """The number of winners found; or -1, if an index was negative or needed over 31 bits."""
        return select(any_lane(self._bits.value >> 31 != 0), -1, self._winners.value)


@dataclass(frozen=True)
class Spread(Kernel):
    """The base of the kernels for the two layouts. A task is some rows of boxes."""

    dy: Pointer
    indices: Pointer
    dx: Pointer
    missing: Pointer
    """A counter that ends at zero only if each window's index was in a box that it reaches."""
    geometry: Geometry
    cut: RowTasks
    overlaps: Const[tuple[int, ...]]
    """How many windows reach a box, along each axis."""
    lanes: Const[int]

    def _rows_of_windows(self, row: Row) -> list[tuple[int, Any]]:
        """The rows of windows that reach these boxes: each one's start, and whether it exists."""
        _, _, height, width, _ = self.geometry
        rows = []
        for z, y in itertools.product(*(reversed(range(n)) for n in self.overlaps[:2])):
            exists = (z == 0 or row.depth >= z) & (y == 0 or row.height >= y)
            number = select(exists, row.number - z * height.output - y, row.number)
            rows.append((number * width.output, exists))
        return rows

    def _rows_of_cells(self, row: Row) -> Iterator[int]:
        """The first cell of each row of these boxes."""
        _, depth, height, width, _ = self.geometry
        rows = _box(height, row.height)
        for z in loop(*_box(depth, row.depth)):
            for y in loop(*rows):
                yield (z * height.input + y) * width.input

    def _report(self, task: int, tally: _Tally) -> None:
        shape = self.geometry
        expected = select(task == 0, shape.results, 0)
        self.missing.add_atomically(0, expected - tally.winners)


@dataclass(frozen=True)
class SpreadAlongChannels(Spread):
    """The gradient in channels-last memory: a lane is a channel, `vectors` vectors at a time."""

    vectors: Const[int]

    def run(self, task: int) -> None:
        shape, lanes, channels = self.geometry, self.lanes, self.geometry.channels
        tally, block = _Tally(lanes), self.vectors * lanes
        for row in self.cut.rows_of(task):
            plane, rows = self.dx + row.plane * shape.cells * channels, self._rows_of_windows(row)
            for window in loop(row.start, row.stop):
                left, right = _box(shape.width, window)
                near = [
                    ((first + maximum(window - x, 0)) * channels, exists & (x == 0 or window >= x))
                    for first, exists in rows
                    for x in reversed(range(self.overlaps[2]))
                ]
                for channel in loop(0, channels, block):
                    held = {i: self._load(near, channel + i, tally) for i in range(0, block, lanes)}
                    for first in self._rows_of_cells(row):
                        for cell in loop(first + left, first + right):
                            dx = plane + (cell * channels + channel)
                            for i, windows in held.items():
                                dx.store(i, tally.total(windows, cell))
        self._report(task, tally)

    def _load(
        self, near: list[tuple[int, Any]], channel: int, tally: _Tally
    ) -> list[tuple[Vector, Vector]]:
        fetch_windows(self.dy, self.indices, near[-1][0] + channel, self.lanes)
        windows = []
        for start, exists in near:
            indices = tally.narrowed(self.indices.load(start + channel, lanes=self.lanes))
            dy = self.dy.load(start + channel, lanes=self.lanes)
            windows.append((_void(indices, exists), dy))
        return windows


@dataclass(frozen=True)
class SpreadAlongRows(Spread):
    """The gradient in channels-first memory: a vector for each phase of the stride, interleaved.

    Along the width, `cut` counts strides from the first cell. For each vector of those, `columns`
    has a vector for each tap, of the columns that it meets. Loads run on into the neighbouring
    rows, and such lanes have a column that no index can match.
    """

    columns: Pointer
    window: Const[tuple[int, int, int, int]]
    """The kernel, stride, padding and dilation along the width."""

    def run(self, task: int) -> None:
        shape, lanes, stride = self.geometry, self.lanes, self.window[1]
        tally = _Tally(lanes)
        for row in self.cut.rows_of(task):
            plane, rows = self.dx + row.plane * shape.cells, self._rows_of_windows(row)
            for step in loop(row.start, row.stop, lanes):
                phases, column = self._load(rows, step, tally), step * stride
                for first in self._rows_of_cells(row):
                    sums = _interleaved([tally.total(windows, first) for windows in phases])
                    self._store(plane + (first + column), sums, shape.width.input - column)
        self._report(task, tally)

    def _load(
        self, rows: list[tuple[int, Any]], step: int, tally: _Tally
    ) -> list[list[tuple[Vector, Vector]]]:
        """For each phase, its windows. An index has become the first cell of the winner's row."""
        lanes, taps = self.lanes, taps_of(*self.window)
        before, after = taps[0][0], -taps[-1][0]
        phases: list[list[tuple[Vector, Vector]]] = [[] for _ in range(self.window[1])]
        fetch_windows(self.dy, self.indices, rows[-1][0] + step, lanes)
        for first, exists in rows:
            dy, indices = self._run(first + step - before, before + lanes + after)
            for tap, (shift, phase) in enumerate(taps):
                cells = tally.narrowed(indices.load(before - shift, lanes=lanes))
                cells -= self.columns.load(step * len(taps) + tap * lanes, lanes=lanes)
                phases[phase].append((_void(cells, exists), dy.load(before - shift, lanes=lanes)))
        return phases

    def _run(self, start: int, length: int) -> list[Pointer]:
        """dy and the indices from `start` on. At the arrays' two ends, those are copies."""
        arrays, size = (self.dy, self.indices), self.geometry.planes * self.geometry.windows
        addresses = [Var((array + start).address) for array in arrays]
        with when(~in_range(start, maximum(size - length + 1, 0))):
            for array, address in zip(arrays, addresses, strict=True):
                copy = on_stack(length, array.dtype)
                for i in loop(length):
                    copy[i] = array[minimum(maximum(start + i, 0), size - 1)]
                address.value = copy.address
        return [array.moved(it.value) for array, it in zip(arrays, addresses, strict=True)]

    def _store(self, dx: Pointer, vectors: list[Vector], room: int) -> None:
        for offset, values in zip(itertools.count(0, self.lanes), vectors, strict=False):
            for is_full in branch(offset + self.lanes <= room):
                with when(is_full or offset < room):
                    dx.store(offset, values, None if is_full else room - offset)
