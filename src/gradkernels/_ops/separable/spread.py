"""The gradient of pooling whose windows do not overlap: kernel = stride, global pooling, and so on.

Every result is one source element times a weight, or zero, so there are no passes and no scratch.
A row of the result is computed once and stored in all the rows that repeat it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, covering_vectors, even_step, grid, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Vector,
    branch,
    loop,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import permute
from gradkernels._cpu.program import Memory, Program, Step, table
from gradkernels._ops.separable.bands import Band, Separable

_TASK_ELEMENTS = 1 << 14
_MOST_REPEATS = 4
"""Along depth and height. More streams of stores than their product defeat the prefetcher."""


class _Picks(NamedTuple):
    """Along one axis, each result's source element (-1 for none) and weight."""

    source_size: int
    source: NumpyArray
    weight: NumpyArray

    @staticmethod
    def of(band: Band) -> "_Picks":
        used = band.count > 0
        weights = band.weights[np.where(used, band.first, 0)] if len(band.weights) else 0.0
        return _Picks(band.source_size, np.where(used, band.start, -1), np.where(used, weights, 0))

    def times(self, inner: "_Picks") -> "_Picks":
        """This axis and the one after it as one."""
        both = np.add.outer(self.source * inner.source_size, inner.source)
        source = np.where(np.minimum.outer(self.source, inner.source) < 0, -1, both).ravel()
        weight = np.outer(self.weight, inner.weight).ravel()
        return _Picks(self.source_size * inner.source_size, source, weight)


def _unchanged(size: int) -> _Picks:
    return _Picks(size, np.arange(size), np.ones(size))


@dataclass(frozen=True)
class Runs:
    """An axis as runs of results that have the same source and weight."""

    count: int
    edges: Pointer
    source: Pointer
    weight: Pointer
    source_size: int
    size: int

    @staticmethod
    def of(picks: _Picks, longest: int) -> "Runs":
        size = len(picks.source)
        changes = np.r_[True, (np.diff(picks.source) != 0) | (np.diff(picks.weight) != 0)]
        began = np.maximum.accumulate(np.where(changes, np.arange(size), 0))
        starts = np.flatnonzero((np.arange(size) - began) % longest == 0)
        tables = table(np.r_[starts, size]), table(picks.source[starts])
        weights = table(picks.weight[starts], DType.FLOAT32)
        return Runs(len(starts), *tables, weights, picks.source_size, size)

    def extent(self, run: int) -> tuple[int, int]:
        """A run's first result and length."""
        return self.edges[run], self.edges[run + 1] - self.edges[run]


Store = Callable[[int, Vector, int | None], None]


@dataclass(frozen=True)
class CopiedRow:
    """With at least a vector of channels, a position's channels are scaled and copied."""

    width: Runs
    inner: int

    def write(self, source: Pointer, scale: float, store: Store) -> None:
        for run in loop(self.width.count):
            first, length = self.width.extent(run)
            weight, position = scale * self.width.weight[run], self.width.source[run]
            for is_used in branch(position >= 0):
                for repeat in loop(first, first + length):
                    for offset, count in covering_vectors(self.inner):
                        if is_used:
                            value = source.load(position * self.inner + offset, count) * weight
                        store(repeat * self.inner + offset, value if is_used else splat(0.0), count)


@dataclass(frozen=True)
class PermutedRow:
    """With fewer, each vector of the row is a permutation of one vector of the source's."""

    length: int
    source_length: int
    window: Pointer
    picks: Pointer
    weights: Pointer
    """For each vector: where its source vector starts, a lane of that or -1, and the weights."""
    is_short: bool
    """Whether the row or the source's is shorter than a vector."""

    @staticmethod
    def of(row: _Picks, lanes: int) -> "PermutedRow":
        length = len(row.source)
        starts = np.maximum(np.minimum(np.arange(0, length, lanes), length - lanes), 0)
        elements = np.minimum(starts[:, None] + np.arange(lanes), length - 1)
        sources = row.source[elements]
        window = np.where(sources < 0, row.source_size, sources).min(axis=1)
        window = np.maximum(np.minimum(window, row.source_size - lanes), 0)
        picks = np.where(sources < 0, -1, sources - window[:, None])
        if picks.max() >= lanes:
            raise DeclinedError("a vector of the result reads more than a vector of the source")
        tables = (
            table(window),
            table(picks, DType.INT32),
            table(row.weight[elements], DType.FLOAT32),
        )
        return PermutedRow(length, row.source_size, *tables, min(length, row.source_size) < lanes)

    def write(self, source: Pointer, scale: float, store: Store) -> None:
        lanes = vector_lanes()
        readable = minimum(self.source_length, lanes) if self.is_short else None
        for is_whole in branch(self.length >= lanes if self.is_short else True):
            for offset in loop(0, self.length, lanes):
                picks = self.picks.load(offset)
                values = permute(source.load(self.window[offset // lanes], readable), picks)
                values = select(picks >= 0, values * (self.weights.load(offset) * scale), 0.0)
                if is_whole:
                    store(minimum(offset, self.length - lanes), values, None)
                else:
                    store(0, values, self.length)


@dataclass(frozen=True)
class Spread(Kernel):
    """A task is a range of (outer index, depth run, height run)."""

    source: Pointer
    result: Pointer
    depth: Runs
    height: Runs
    row: CopiedRow | PermutedRow
    source_length: int
    length: int
    """Of a row."""
    units: int
    task_units: int

    def _planes(self, task: int) -> Iterator[tuple[int, int, int, int]]:
        """Each outer index and depth run of a task, with its range of height runs."""
        first, per_plane = task * self.task_units, self.height.count
        end = minimum(first + self.task_units, self.units)
        for plane in loop(first // per_plane, ceil_div(end, per_plane)):
            outer, depth_run = unravel(plane, [self.depth.count])
            start, stop = first - plane * per_plane, end - plane * per_plane
            yield outer, depth_run, select(start < 0, 0, start), minimum(stop, per_plane)

    def run(self, task: int) -> None:
        _spread_task(self, task)


@outlined
def _spread_task(self: Spread, task: int) -> None:
    depth, height = self.depth, self.height
    for outer, depth_run, start, stop in self._planes(task):
        first_plane, planes = depth.extent(depth_run)
        source_plane = outer * depth.source_size + depth.source[depth_run]
        for height_run in loop(start, stop):
            first_row, rows = height.extent(height_run)
            corner = ((outer * depth.size + first_plane) * height.size + first_row) * self.length

            def store(offset: int, value: Vector, count: int | None) -> None:
                for plane, row in grid(planes, rows):
                    place = corner + (plane * height.size + row) * self.length
                    self.result.store(place + offset, value, count)

            for is_used in branch((depth.source[depth_run] | height.source[height_run]) >= 0):
                if is_used:
                    source_row = source_plane * height.source_size + height.source[height_run]
                    scale = depth.weight[depth_run] * height.weight[height_run]
                    self.row.write(self.source + source_row * self.source_length, scale, store)
                else:
                    for offset, count in covering_vectors(self.length):
                        store(offset, splat(0.0), count)


def plan(mapping: Separable, setting: Setting) -> Program:
    """Decline unless every result has at most one source."""
    if any(band.count.max() > 1 for band in mapping.bands):
        raise DeclinedError("some results have several sources")
    lanes, memory = target.current().lanes, Memory(setting)
    depth, height, width = map(_Picks.of, mapping.bands)
    # Global pooling of small planes: short rows of one source element join into a longer one.
    for _ in range(2):
        if width.source_size == height.source_size == 1 and len(width.source) < 16 * lanes:
            depth, height, width = _unchanged(1), depth, height.times(width)
    row: CopiedRow | PermutedRow
    if mapping.inner >= lanes:
        row = CopiedRow(Runs.of(width, len(width.source)), mapping.inner)
    else:
        row = PermutedRow.of(width.times(_unchanged(mapping.inner)), lanes)
    runs = Runs.of(depth, _MOST_REPEATS), Runs.of(height, _MOST_REPEATS)
    units = mapping.outer * runs[0].count * runs[1].count
    elements = mapping.outer * math.prod(band.size for band in mapping.bands) * mapping.inner
    task_units = even_step(units, _TASK_ELEMENTS * units // elements)
    lengths = width.source_size * mapping.inner, len(width.source) * mapping.inner
    arrays = memory.array(mapping.source), memory.array(mapping.result)
    kernel = Spread(*arrays, *runs, row, *lengths, units, task_units)
    tasks = ceil_div(units, task_units)
    tiling = f"{tasks} tasks of {task_units} distinct rows of {lengths[1]}"
    return Program(tiling, memory, [Step(kernel, tasks, elements / 2)])
