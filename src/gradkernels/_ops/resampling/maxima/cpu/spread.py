"""Max pooling's gradient where windows overlap little: each cell asks the windows near it.

dx[i] = the sum of dy[j] over the windows j with indices[j] = i, in the order of j.

A window's *box* is the cells from its start to the next window's, or to the end of x. Only that
window and a few before it can reach them. Those are held in registers while the box is written,
once. Indices are only compared, so none can cause a store out of bounds.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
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


def ends_within_box(axis: Axis) -> bool:
    """Whether the earliest window that reaches a box covers only some of its cells."""
    return axis.overlap > 1 and (axis.reach + 1) % axis.stride > 0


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


class _Held(NamedTuple):
    """A vector of windows in registers."""

    back: Shape
    """How far they lie before the box's own window, along each axis."""
    indices: Vector
    dy: Vector


class _Tally:
    """Counts the winners that a task finds. No window meets a cell twice, so none counts twice."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._winners = Var(0)
        self._bits = Var(splat(0, lanes // 2))

    def narrowed(self, indices: Vector, back: Shape) -> Vector:
        """The indices' low 32 bits, which are half the work.

        `winners` checks the other bits, which are noted in the windows' own box.
        """
        low, high = split(indices, self._lanes // 2)
        if not any(back):
            self._bits.value |= low | high
        first, second = (half.reinterpret("i32", self._lanes) for half in (low, high))
        return shuffle(first, second, range(0, 2 * self._lanes, 2))

    def total(self, windows: Sequence[_Held], counts: Shape, cell: int) -> Vector:
        """The sum of dy over the windows whose index is `cell`, of the nearest `counts`."""
        sums = splat(0.0, self._lanes)
        for back, indices, dy in windows:
            if all(map(operator.lt, back, counts)):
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
    ends_within_box: Const[tuple[bool, ...]]
    """What the function of this name gives for each axis."""
    lanes: Const[int]

    def _rows_of_windows(self, row: Row) -> dict[Shape, tuple[int, Any]]:
        """The rows of windows that reach these boxes: each one's start, and whether it exists.

        A key says how far before the boxes' own row that row lies, along the depth and the height.
        """
        _, _, height, width, _ = self.geometry
        rows: dict[Shape, tuple[int, Any]] = {}
        for z, y in itertools.product(*(reversed(range(n)) for n in self.overlaps[:2])):
            exists = (z == 0 or row.depth >= z) & (y == 0 or row.height >= y)
            number = select(exists, row.number - z * height.output - y, row.number)
            rows[z, y] = number * width.output, exists
        return rows

    def _cells(self, number: int, window: int) -> Iterator[tuple[int, int]]:
        """A box's cells along the axis of that `number`, each with how many windows reach it."""
        axis, overlap = self.geometry.axes[number], self.overlaps[number]
        start, end = _box(axis, window)
        if self.ends_within_box[number]:
            last = (window + 1 - overlap) * axis.stride - axis.padding + axis.reach
            middle = minimum(maximum(last + 1, start), end)
            yield from ((cell, overlap) for cell in loop(start, middle))
            start, overlap = middle, overlap - 1
        yield from ((cell, overlap) for cell in loop(start, end))

    def _rows_of_cells(self, row: Row) -> Iterator[tuple[int, Shape]]:
        """Each row of these boxes: its first cell, and the windows that reach it on two axes."""
        _, _, height, width, _ = self.geometry
        for z, slices in self._cells(0, row.depth):
            for y, rows in self._cells(1, row.height):
                yield (z * height.input + y) * width.input, (slices, rows)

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
                near = {
                    (*back, x): (
                        (first + maximum(window - x, 0)) * channels,
                        exists & (x == 0 or window >= x),
                    )
                    for back, (first, exists) in rows.items()
                    for x in reversed(range(self.overlaps[2]))
                }
                for channel in loop(0, channels, block):
                    held = {i: self._load(near, channel + i, tally) for i in range(0, block, lanes)}
                    for first, counts in self._rows_of_cells(row):
                        for column, columns in self._cells(2, window):
                            dx = plane + ((cell := first + column) * channels + channel)
                            for i, windows in held.items():
                                dx.store(i, tally.total(windows, (*counts, columns), cell))
        self._report(task, tally)

    def _load(self, near: dict[Any, tuple[int, Any]], channel: int, tally: _Tally) -> list[_Held]:
        fetch_windows(self.dy, self.indices, near[0, 0, 0][0] + channel, self.lanes)
        windows = []
        for back, (start, exists) in near.items():
            indices = tally.narrowed(self.indices.load(start + channel, lanes=self.lanes), back)
            dy = self.dy.load(start + channel, lanes=self.lanes)
            windows.append(_Held(back, _void(indices, exists), dy))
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
                for first, counts in self._rows_of_cells(row):
                    sums = _interleaved([tally.total(it, counts, first) for it in phases])
                    self._store(plane + (first + column), sums, shape.width.input - column)
        self._report(task, tally)

    def _load(
        self, rows: dict[Shape, tuple[int, Any]], step: int, tally: _Tally
    ) -> list[list[_Held]]:
        """For each phase, its windows. An index has become the first cell of the winner's row."""
        lanes, taps = self.lanes, taps_of(*self.window)
        before, after = taps[0][0], -taps[-1][0]
        phases: list[list[_Held]] = [[] for _ in range(self.window[1])]
        fetch_windows(self.dy, self.indices, rows[0, 0][0] + step, lanes)
        for back, (first, exists) in rows.items():
            dy, indices = self._run(first + step - before, before + lanes + after)
            for tap, (shift, phase) in enumerate(taps):
                cells = tally.narrowed(indices.load(before - shift, lanes=lanes), back)
                cells -= self.columns.load(step * len(taps) + tap * lanes, lanes=lanes)
                own = dy.load(before - shift, lanes=lanes)
                phases[phase].append(_Held(back, _void(cells, exists), own))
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
