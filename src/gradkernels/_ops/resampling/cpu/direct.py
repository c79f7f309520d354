"""Any average pooling or resizing, as a pass along each axis of a cache-sized tile.

A pass multiplies by that axis's banded matrix, a `Band`. The first pass reads the source, the last
writes the result, once, and those between stay in two scratch buffers. Axes that shrink go first
and axes that grow go last, so that the width pass, the dearest, meets the least data. Axes are
numbered as in [outer, depth, height, width, inner]; `inner` is the channels if they lie last, or 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dense_strides, round_up, unravel
from gradkernels._cpu.jit import Const, Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Step, table
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.resampling.bands import Separable
from gradkernels._ops.resampling.cpu import passes
from gradkernels._ops.resampling.cpu.division import DivisorTables
from gradkernels._ops.resampling.cpu.passes import INNER, ROW_VECTORS, BandTables, Feeds
from gradkernels._ops.resampling.cpu.width import (
    LongRuns,
    LongWindows,
    PermutedTaps,
    TransposedRows,
)

_Narrow: TypeAlias = TransposedRows | PermutedTaps | LongWindows | LongRuns


@dataclass(frozen=True)
class SeparableTiles(Kernel):
    """Multiplies by each axis's band in turn, summing windows in order. A task is a result tile."""

    source: View
    result: View
    sizes: Shape
    """The result's sizes: outer, depth, height, width and inner."""
    tile: tuple[int, ...]
    sequence: Const[tuple[int | None, ...]]
    """The axis of each pass. None is the pass that divides by average pooling's divisors."""
    taps: tuple[BandTables, ...]
    """The band of each axis in `sequence`."""
    buffers: tuple[Pointer, Pointer]
    narrow: _Narrow | None
    """The pass along the width, if `inner` is shorter than a vector."""
    divisors: DivisorTables | None

    def run(self, task: int) -> None:
        extent = self.sizes
        counts = [ceil_div(size, step) for size, step in zip(extent, self.tile, strict=True)]
        corner = [i * step for i, step in zip(unravel(task, counts[1:]), self.tile, strict=True)]
        tile = [minimum(s, n - c) for s, n, c in zip(self.tile, extent, corner, strict=True)]
        origin, sizes, windows = list(corner), list(tile), {}
        for along, taps in zip(filter(None, self.sequence), self.taps, strict=True):
            windows[along] = passes.Windows(taps, corner[along], tile[along])
            origin[along], sizes[along] = windows[along].sources()
        box = self.source.at(origin)
        for number, axis in enumerate(self.sequence):
            if axis is not None:
                sizes[axis] = tile[axis]
            if number == len(self.sequence) - 1:
                following = self.result.at(corner)
            else:
                following = View(self.buffers[number % 2], dense_strides(sizes))
            if axis is None:
                assert self.divisors is not None
                start = tuple(corner if number else origin)
                self.divisors.divide(start, box, following, tuple(sizes))
            elif axis == WIDTH and self.narrow:
                self.narrow.along_width(windows[axis], box, following, tuple(sizes))
            else:
                passes.along_rows(windows[axis], axis, box, following, tuple(sizes))
            box = following


def _order(mapping: Separable) -> tuple[int, ...]:
    """The axes that need a pass: those that shrink, outermost first, and then the others."""
    bands = {axis: band for axis, band in enumerate(mapping.bands, 1) if not band.is_identity}
    shrinking = [axis for axis, band in bands.items() if band.size < band.source_size]
    return (*shrinking, *[axis for axis in reversed(bands) if axis not in shrinking]) or (WIDTH,)


class _Tiling(NamedTuple):
    cycles: float
    """The estimated cycles of all tasks together."""
    tasks: int
    stages: list[list[int]]
    """The largest box before each pass, and after the last: the tile."""


# The planner's estimates, in cycles.
_TASK_CYCLES = 500  # Starting a task.
_ROW_CYCLES = 6  # Starting a row.
_DIVISION_CYCLES = 4  # Dividing a vector.
_WINDOW_CYCLES = 20  # Starting a window of `LongWindows`, or a run of `LongRuns`.
_JUMP_CYCLES = 150  # Memory's latency, where a tile stops being contiguous.


class _Planner:
    """Chooses the tile by a cost model: sources read twice, short rows, cache and idle threads."""

    def __init__(self, mapping: Separable, threads: int) -> None:
        self.lanes, self.threads = target.current().lanes, threads
        self.order = _order(mapping)
        self.sequence: tuple[int | None, ...] = self.order
        if division := mapping.division:
            self.sequence = (None, *self.order) if division.of_source else (*self.order, None)
        self.result = [mapping.outer, *(band.size for band in mapping.bands), mapping.inner]
        self.source = [mapping.outer, *(band.source_size for band in mapping.bands), mapping.inner]
        self._bands = dict(enumerate(mapping.bands, 1))
        self._taps = {axis: float(band.count.mean()) for axis, band in self._bands.items()}
        self._feeds = {axis: Feeds.of(self._bands[axis]) for axis in self.order}
        self._reaches: dict[tuple[int, int], int] = {}
        self.narrow: type | None = None
        if WIDTH in self.order and mapping.inner < self.lanes:
            self.narrow = self._cheapest_narrow_pass()

    def _cheapest_narrow_pass(self) -> type:
        """The cheapest kind of width pass. Kinds sum in other orders, so the tile is ignored."""
        band, ways = self._bands[WIDTH], list[type]([TransposedRows])
        inner = self.result[INNER]
        if permuted := PermutedTaps.of(band, inner):
            self.permuted = permuted
            ways.append(PermutedTaps)
        if inner == 1 and band.weight_step == 0:
            ways.append(LongWindows)
        elif inner == 1 and band.size > 2 * band.source_size:
            self._runs = np.count_nonzero(band.repeats() == 1)
            ways.append(LongRuns)
        done = self.order[: self.order.index(WIDTH)]
        before = [(self.result if axis in done else self.source)[axis] for axis in range(5)]
        after = [*before[:WIDTH], band.size, inner]
        return min(ways, key=lambda way: self._narrow_cycles(way, before, after))

    def best(self) -> _Tiling:
        """Cut the axis that helps most in two, until the tile is one element; keep the best."""
        tile, tilings = self.result, [self._tiling(self.result)]
        while smaller := [self._tiling(half) for half in self._halves(tile)]:
            tilings.append(min(smaller, key=self._time))
            tile = tilings[-1].stages[-1]
            if self._time(tilings[-1]) > 1.5 * min(map(self._time, tilings)):
                break
        return min(tilings, key=self._time)

    def tables(self, axis: int) -> BandTables:
        """The tables of the pass along `axis`."""
        in_place = axis != WIDTH or self.narrow is not TransposedRows
        is_first, is_last = (in_place and axis == self.sequence[end] for end in (0, -1))
        has_rows = axis != WIDTH or self.narrow in (None, TransposedRows)
        feeds = self._feeds[axis] if has_rows else None
        return BandTables.for_pass(self._bands[axis], feeds, is_first, is_last)

    def run_length(self, tile: list[int]) -> int:
        """A length that divides every run of the result that is written at once."""
        along_width = self.sequence[-1] == WIDTH
        if self.sequence[-1] is None or (along_width and self.narrow in (LongWindows, LongRuns)):
            return 1
        by_position = tile[INNER] < self.result[INNER] or (along_width and not self.narrow)
        axis = INNER if by_position else WIDTH
        run = math.gcd(math.prod(tile[axis:]), math.prod(self.result[axis:]))
        return math.gcd(run, self.lanes) if along_width and self.narrow else run

    def _halves(self, tile: list[int]) -> Iterator[list[int]]:
        for axis, size in enumerate(tile):
            half = round_up(ceil_div(size, 2), self.lanes if axis == INNER else 1)
            if half < size and (axis, self.narrow) != (WIDTH, PermutedTaps):
                yield [*tile[:axis], half, *tile[axis + 1 :]]

    def _time(self, tiling: _Tiling) -> float:
        """One thread's share of the cycles, and a last task for which the others wait."""
        return tiling.cycles * (1 / self.threads + min(self.threads - 1, 1) / tiling.tasks)

    def _tiling(self, tile: list[int]) -> _Tiling:
        stages = [tile]
        for axis in reversed(self.sequence):
            stages.insert(0, list(stages[0]))
            if axis is not None:
                if (axis, tile[axis]) not in self._reaches:
                    self._reaches[axis, tile[axis]] = max(self._bands[axis].reach(tile[axis]), 1)
                stages[0][axis] = self._reaches[axis, tile[axis]]
        cycles = _TASK_CYCLES + sum(map(self._pass_cycles, self.sequence, stages, stages[1:]))
        for box, whole in (stages[0], self.source), (tile, self.result):
            cycles += math.prod(box) * (0.25 + _JUMP_CYCLES / _contiguous(box, whole, 0))
        # What a task touches beyond half the cache is fetched from the next one, and more slowly.
        held = 4 * sum(map(math.prod, stages))
        cycles *= 1 + 0.25 * math.log2(max(2 * held / target.current().cache_bytes, 1))
        tasks = math.prod(map(ceil_div, self.result, tile))
        return _Tiling(cycles * math.prod(self.result) / math.prod(tile), tasks, stages)

    def _narrow_cycles(self, way: type, before: list[int], after: list[int]) -> float:
        rows, taps, lanes = math.prod(after[:WIDTH]), self._taps[WIDTH], self.lanes
        if way is LongWindows:
            return rows * after[WIDTH] * (_WINDOW_CYCLES + taps / lanes)
        if way is LongRuns:
            runs = max(self._runs * after[WIDTH] / self.result[WIDTH], 1)
            return rows * (runs * (_WINDOW_CYCLES + 4 * taps) + after[WIDTH] / lanes)
        if way is PermutedTaps:
            vectors = ceil_div(after[WIDTH] * after[INNER], lanes)
            return rows * vectors * (1 + self.permuted.parts * (1 + self.permuted.steps))
        rows = round_up(rows, lanes)
        lengths = [round_up(box[WIDTH] * box[INNER], lanes) for box in (before, after)]
        per_vector = (1 + taps / 2) * (1 if rows >= ROW_VECTORS * lanes else 2)
        return rows * (2 * sum(lengths) + lengths[1] * per_vector) / lanes + rows * _ROW_CYCLES

    def _pass_cycles(self, axis: int | None, before: list[int], after: list[int]) -> float:
        lanes = self.lanes
        if axis is None:
            vectors = ceil_div(after[WIDTH] * after[INNER], lanes)
            return math.prod(after[:WIDTH]) * (_ROW_CYCLES + _DIVISION_CYCLES * vectors)
        if axis == WIDTH and self.narrow:
            return self._narrow_cycles(self.narrow, before, after)
        run, per_vector = math.prod(after[axis + 1 :]), 1 + self._taps[axis] / 2
        if feeds := self._feeds[axis]:  # Each source of the box is added to all its windows.
            per_vector = 1 + (1 + feeds.most) / 2 * before[axis] / after[axis]
        if axis == self.sequence[0]:
            run = _contiguous(before, self.source, axis + 1)
        if axis == self.sequence[-1]:
            run = min(run, _contiguous(after, self.result, axis + 1))
        work = round_up(run, ROW_VECTORS * lanes) / lanes * per_vector
        return math.prod(after) / run * (_ROW_CYCLES + work)


def _contiguous(box: list[int], whole: list[int], first_axis: int) -> int:
    """The length of a box's contiguous runs in an array, counting the axes from `first_axis`."""
    run = 1
    for size, full in zip(reversed(box[first_axis:]), reversed(whole), strict=False):
        run *= size
        if size < full:
            break
    return run


def _transposed_rows(
    memory: Memory, before: list[int], after: list[int], lanes: int
) -> TransposedRows:
    rows = round_up(math.prod(after[:WIDTH]), lanes)
    batch = min(rows, ROW_VECTORS * lanes)
    offsets = (memory.scratch(rows, DType.INT64) for _ in range(2))
    transposed = (
        memory.scratch((box[WIDTH] * box[INNER] + lanes) * batch) for box in (before, after)
    )
    return TransposedRows(*offsets, *transposed)


def plan(mapping: Separable, memory: Memory) -> tuple[str, list[Step]]:
    """Plan `SeparableTiles`. The tile may depend on the threads: it changes no sum's order."""
    planner = _Planner(mapping, memory.setting.threads)
    cycles, tasks, stages = planner.best()
    between = [*map(math.prod, stages[1:-1]), 0, 0]
    narrow: _Narrow | None = None
    if planner.narrow is TransposedRows:
        number = planner.sequence.index(WIDTH)
        narrow = _transposed_rows(memory, stages[number], stages[number + 1], planner.lanes)
    elif planner.narrow is PermutedTaps:
        narrow = planner.permuted
    elif planner.narrow is LongWindows:
        narrow = LongWindows()
    elif planner.narrow is LongRuns:
        narrow = LongRuns(table(mapping.bands[-1].repeats()))
    run = planner.run_length(stages[-1])
    result = memory.written_once(mapping.result, math.prod(planner.result), run)
    kernel = SeparableTiles(
        View(memory.array(mapping.source), dense_strides(planner.source)),
        View(result, dense_strides(planner.result)),
        tuple(planner.result),
        tuple(stages[-1]),
        planner.sequence,
        tuple(map(planner.tables, planner.order)),
        (memory.scratch(max(between[::2])), memory.scratch(max(between[1::2]))),
        narrow,
        DivisorTables.of(mapping),
    )
    order = ", ".join("DHW"[axis - 1] for axis in planner.order)
    tiling = f"{tasks} tiles of {' × '.join(map(str, stages[-1]))}, passes along {order}"
    return tiling, [Step(kernel, tasks, cycles)]
