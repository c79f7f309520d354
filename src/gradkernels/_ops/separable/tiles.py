"""Any separable map, as a pass along each axis of a cache-sized tile.

The first pass reads the source, the last writes the result, once, and those between stay in two
scratch buffers. Axes that shrink go first and axes that grow go last, so that the width pass, the
dearest, meets the least data.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dense_strides, round_up, unravel
from gradkernels._cpu.jit import Const, Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.separable import passes
from gradkernels._ops.separable.bands import Separable
from gradkernels._ops.separable.passes import INNER, ROW_VECTORS, WIDTH, BandTables, Box, Turntable


@dataclass(frozen=True)
class SeparableTiles(Kernel):
    """A task is one tile of the result."""

    source: Box
    result: Box
    tile: tuple[int, ...]
    order: Const[tuple[int, ...]]
    taps: tuple[BandTables, ...]
    """For each axis in `order`."""
    buffers: tuple[Pointer, Pointer]
    turntable: Turntable | None

    def run(self, task: int) -> None:
        extent = self.result.sizes
        counts = [ceil_div(size, step) for size, step in zip(extent, self.tile, strict=True)]
        corner = [i * step for i, step in zip(unravel(task, counts[1:]), self.tile, strict=True)]
        tile = [minimum(s, n - c) for s, n, c in zip(self.tile, extent, corner, strict=True)]
        origin, sizes, windows = list(corner), list(tile), []
        for axis, taps in zip(self.order, self.taps, strict=True):
            windows.append(passes.Windows(taps, corner[axis], tile[axis]))
            origin[axis], sizes[axis] = windows[-1].sources()
        box = self.source.part(origin, sizes)
        for number, (axis, along) in enumerate(zip(self.order, windows, strict=True)):
            sizes[axis] = tile[axis]
            if axis == self.order[-1]:
                following = self.result.part(corner, tile)
            else:
                following = Box(self.buffers[number % 2], tuple(sizes), dense_strides(sizes))
            if axis == WIDTH and self.turntable:
                passes.across_rows(along, box, following, self.turntable)
            else:
                passes.along_rows(along, axis, box, following)
            box = following


def _order(mapping: Separable) -> tuple[int, ...]:
    bands = {axis: band for axis, band in enumerate(mapping.bands, 1) if not band.is_identity}
    shrinking = [axis for axis, band in bands.items() if band.size < band.source_size]
    return (*shrinking, *[axis for axis in reversed(bands) if axis not in shrinking]) or (WIDTH,)


class _Tiling(NamedTuple):
    cycles: float
    """Of all the tasks."""
    tasks: int
    stages: list[list[int]]
    """The largest box before each pass, and after the last: the tile."""


_TASK_CYCLES = 500
_ROW_CYCLES = 6
_JUMP_CYCLES = 150
"""Memory latency, where a tile's part of the source or the result stops being contiguous."""


class _Planner:
    """Chooses the tile by a model of halos, short rows, cache size and idle threads."""

    def __init__(self, mapping: Separable, threads: int) -> None:
        self.lanes, self.threads = target.current().lanes, threads
        self.order = _order(mapping)
        self.turns = WIDTH in self.order and mapping.inner < self.lanes
        self.result = [mapping.outer, *(band.size for band in mapping.bands), mapping.inner]
        self.source = [mapping.outer, *(band.source_size for band in mapping.bands), mapping.inner]
        self._bands = dict(enumerate(mapping.bands, 1))
        self._taps = {axis: float(band.count.mean()) for axis, band in self._bands.items()}
        self._reaches: dict[tuple[int, int], int] = {}

    def best(self) -> _Tiling:
        """Cut the axis that helps most in two, until the tile is one element; keep the best."""
        tile, tilings = self.result, [self._tiling(self.result)]
        while smaller := [self._tiling(half) for half in self._halves(tile)]:
            tilings.append(min(smaller, key=self._time))
            tile = tilings[-1].stages[-1]
            if self._time(tilings[-1]) > 1.5 * min(map(self._time, tilings)):
                break
        return min(tilings, key=self._time)

    def reads_rows(self, axis: int) -> bool:
        """Whether the pass along `axis` takes its rows straight from the source."""
        return axis == self.order[0] and not (axis == WIDTH and self.turns)

    def run_length(self, tile: list[int]) -> int:
        """A length that divides every run of the result that is written at once."""
        along_width = self.order[-1] == WIDTH
        by_position = tile[INNER] < self.result[INNER] or (along_width and not self.turns)
        axis = INNER if by_position else WIDTH
        run = math.gcd(math.prod(tile[axis:]), math.prod(self.result[axis:]))
        return math.gcd(run, self.lanes) if along_width and self.turns else run

    def _halves(self, tile: list[int]) -> Iterator[list[int]]:
        for axis, size in enumerate(tile):
            half = round_up(ceil_div(size, 2), self.lanes if axis == INNER else 1)
            if half < size:
                yield [*tile[:axis], half, *tile[axis + 1 :]]

    def _time(self, tiling: _Tiling) -> float:
        return tiling.cycles * (1 / self.threads + min(self.threads - 1, 1) / tiling.tasks)

    def _tiling(self, tile: list[int]) -> _Tiling:
        stages = [tile]
        for axis in reversed(self.order):
            if (axis, tile[axis]) not in self._reaches:
                self._reaches[axis, tile[axis]] = max(self._bands[axis].reach(tile[axis]), 1)
            before = list(stages[0])
            before[axis] = self._reaches[axis, tile[axis]]
            stages.insert(0, before)
        cycles = _TASK_CYCLES + sum(map(self._pass_cycles, self.order, stages, stages[1:]))
        for box, whole in (stages[0], self.source), (tile, self.result):
            cycles += math.prod(box) * (0.25 + _JUMP_CYCLES / _contiguous(box, whole, 0))
        # What a task touches beyond half the cache is fetched from the next one, and more slowly.
        held = 4 * sum(map(math.prod, stages))
        cycles *= 1 + 0.25 * math.log2(max(2 * held / target.cache_bytes(), 1))
        tasks = math.prod(map(ceil_div, self.result, tile))
        return _Tiling(cycles * math.prod(self.result) / math.prod(tile), tasks, stages)

    def _pass_cycles(self, axis: int, before: list[int], after: list[int]) -> float:
        per_vector, lanes = 1 + self._taps[axis] / 2, self.lanes
        if axis == WIDTH and self.turns:
            rows = round_up(math.prod(after[:WIDTH]), lanes)
            lengths = [round_up(box[WIDTH] * box[INNER], lanes) for box in (before, after)]
            per_vector *= 1 if rows >= ROW_VECTORS * lanes else 2
            return rows * (2 * sum(lengths) + lengths[1] * per_vector) / lanes + rows * _ROW_CYCLES
        run = math.prod(after[axis + 1 :])
        if axis == self.order[0]:
            run = _contiguous(before, self.source, axis + 1)
        if axis == self.order[-1]:
            run = min(run, _contiguous(after, self.result, axis + 1))
        vectors = round_up(run, ROW_VECTORS * lanes) / lanes
        return math.prod(after) / run * (_ROW_CYCLES + vectors * per_vector)


def _contiguous(box: list[int], whole: list[int], first_axis: int) -> int:
    """The length of a box's contiguous runs in an array, counting the axes from `first_axis`."""
    run = 1
    for size, full in zip(reversed(box[first_axis:]), reversed(whole), strict=False):
        run *= size
        if size < full:
            break
    return run


def _turntable(memory: Memory, before: list[int], after: list[int], lanes: int) -> Turntable:
    rows = round_up(math.prod(after[:WIDTH]), lanes)
    batch = min(rows, ROW_VECTORS * lanes)
    offsets = (memory.scratch(rows, DType.INT64) for _ in range(2))
    turned = (memory.scratch((box[WIDTH] * box[INNER] + lanes) * batch) for box in (before, after))
    return Turntable(*offsets, *turned)


def plan(mapping: Separable, setting: Setting) -> Program:
    """Each result's sum has the same order in any tile, so the tile may depend on the threads."""
    memory, planner = Memory(setting), _Planner(mapping, setting.threads)
    cycles, tasks, stages = planner.best()
    between = [*map(math.prod, stages[1:-1]), 0, 0]
    turntable = None
    if planner.turns:
        around = list(itertools.pairwise(stages))[planner.order.index(WIDTH)]
        turntable = _turntable(memory, *around, planner.lanes)
    result = memory.written_once(
        mapping.result, math.prod(planner.result), planner.run_length(stages[-1])
    )
    kernel = SeparableTiles(
        Box(memory.array(mapping.source), tuple(planner.source), dense_strides(planner.source)),
        Box(result, tuple(planner.result), dense_strides(planner.result)),
        tuple(stages[-1]),
        planner.order,
        tuple(
            BandTables.of(mapping.bands[axis - 1], planner.reads_rows(axis))
            for axis in planner.order
        ),
        (memory.scratch(between[0]), memory.scratch(between[1])),
        turntable,
    )
    order = ", ".join("DHW"[axis - 1] for axis in planner.order)
    tiling = f"{tasks} tiles of {' × '.join(map(str, stages[-1]))}, passes along {order}"
    return Program(tiling, memory, [Step(kernel, tasks, cycles)])
