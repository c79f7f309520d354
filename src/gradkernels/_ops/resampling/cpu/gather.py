"""A separable map with few taps, in one pass: each result is summed in registers and stored.

That repeats some products which `SeparableTiles` shares, but it keeps memory busy all the time.
"""

import math
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Pointer, Var, cases, loop, maximum, minimum, on_stack, outlined
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.resampling.bands import Separable
from gradkernels._ops.resampling.cpu.division import DivisorTables
from gradkernels._ops.resampling.cpu.passes import BandTables, store_fetching
from gradkernels._ops.resampling.cpu.rows import NarrowRow, SourceRows, WideRow

_MOST_TAPS = 64
"""Rows under a row, and taps along the width. Such sums stay accurate in float32."""

_UNROLLED_ROWS = 1, 2, 4
"""Those of nearest and linear resizing, and of pooling by 2."""

_TASK_ELEMENTS = 1 << 15
_TASK_TABLE_BYTES = 64 << 10
"""A task uses them again for each row. Smaller pieces of rows would hinder the prefetcher."""

_ROW_CYCLES = 26
_MOST_CYCLES = 12
"""For each vector that is read or written: about what a pass along each axis takes."""

_SLOWER = "a pass along each axis is faster"


@dataclass(frozen=True)
class Gather(Kernel):
    """A task is a range of parts in a range of the result's rows. `rows.py` has the sums' order."""

    source: Pointer
    result: Pointer
    source_sizes: tuple[int, ...]
    sizes: tuple[int, ...]
    """The depth, the height and the length of a row."""
    depth: BandTables
    height: BandTables
    row: WideRow | NarrowRow
    divisors: DivisorTables | None
    shrinks: bool
    """Whether the source is the larger array, and so is worth fetching ahead."""
    extent: tuple[int, int]
    tile: tuple[int, int]
    """Rows and parts, in all and in a task."""

    def run(self, task: int) -> None:
        corner = unravel(task, [ceil_div(self.extent[1], self.tile[1])])
        rows, parts = (
            (index * step, minimum((index + 1) * step, size))
            for index, step, size in zip(corner, self.tile, self.extent, strict=True)
        )
        _gather_rows(self, rows, parts)

    def rows_under(self, outer: int, d: int, h: int, listed: SourceRows) -> SourceRows:
        """Fill the tables of `listed`, plane by plane."""
        depth, height, size = self.depth, self.height, Var(0)
        planes, rows, length = self.source_sizes
        for i in loop(depth.count[d]):
            top = (outer * planes + depth.start[d] + i) * rows + height.start[h]
            weight = depth.weights[depth.first[d] + i * depth.weight_step]
            for j in loop(height.count[h]):
                listed.offsets[size.value] = (top + j) * length
                tap = height.first[h] + j * height.weight_step
                listed.weights[size.value] = weight * height.weights[tap]
                size.value += 1
        return listed._replace(size=size.value)

    def write(self, rows: SourceRows, part: int, d: int, h: int, result: Pointer) -> None:
        for offset, value, count, column in self.row.part(part, rows):
            if tables := self.divisors:
                along = tables.width.load(offset, count) if column is None else tables.width[column]
                value /= along * (tables.depth[d] * tables.height[h])
            store_fetching(result + offset, value, count)


@outlined
def _gather_rows(kernel: Gather, rows: tuple[int, int], parts: tuple[int, int]) -> None:
    (depth, height, length), (first, end) = kernel.sizes, rows
    offsets, weights = (on_stack(_MOST_TAPS, dtype) for dtype in (DType.INT64, DType.FLOAT32))
    listed = SourceRows(kernel.source, offsets, weights, 0, kernel.shrinks)
    for plane in loop(first // height, ceil_div(end, height)):
        (outer, d), top = unravel(plane, [depth]), plane * height
        for h in loop(maximum(first - top, 0), minimum(end - top, height)):
            under = kernel.rows_under(outer, d, h, listed)
            for size in cases(under.size, (*_UNROLLED_ROWS, 0)):  # The last stands for all others.
                for part in loop(*parts):
                    result = kernel.result + (top + h) * length
                    kernel.write(under._replace(size=size or under.size), part, d, h, result)


def plan(mapping: Separable, memory: Memory) -> tuple[str, Step]:
    """Decline where a pass along each axis would be faster. The threads have no say in that."""
    (depth, height, width), inner, division = mapping.bands, mapping.inner, mapping.division
    lanes, may_decline = target.current().lanes, not memory.setting.forced
    if division and division.of_source:
        raise DeclinedError("it would divide each source several times")
    if max(depth.count.max() * height.count.max(), width.count.max()) > _MOST_TAPS:
        raise DeclinedError("some results have too many sources")
    under = float(depth.count.mean() * height.count.mean())
    if may_decline and under > max(_UNROLLED_ROWS):
        raise DeclinedError(_SLOWER)
    row, parts = (WideRow if inner >= lanes else NarrowRow).of(width, inner, lanes)
    rows, length = mapping.outer * depth.size * height.size, width.size * inner
    source_sizes = depth.source_size, height.source_size, width.source_size * inner
    read, written = mapping.outer * math.prod(source_sizes), rows * length
    cycles = rows * (_ROW_CYCLES + parts.number * (parts.cycles + under * parts.cycles_per_row))
    widens_often = memory.array(mapping.source).dtype.size < 4 and inner >= lanes and under > 1
    is_slow = cycles * lanes > _MOST_CYCLES * (read + written) or (widens_often and written > read)
    if may_decline and is_slow:
        raise DeclinedError(_SLOWER)
    task_parts = max(_TASK_ELEMENTS * rows * parts.number // (read + written), 1)
    across = even_step(parts.number, min(task_parts, _TASK_TABLE_BYTES // parts.table_bytes))
    task_rows = even_step(rows, task_parts // across)
    kernel = Gather(
        memory.array(mapping.source),
        memory.written_once(mapping.result, written, inner if inner >= lanes else length),
        source_sizes,
        (depth.size, height.size, length),
        BandTables.of(depth, from_memory=False),
        BandTables.of(height, from_memory=False),
        row,
        DivisorTables.of(division, inner) if division else None,
        read > written,
        (rows, parts.number),
        (task_rows, across),
    )
    tasks = ceil_div(rows, task_rows) * ceil_div(parts.number, across)
    tiling = f"{tasks} tasks of {task_rows} rows of {across * length // parts.number}"
    return tiling, Step(kernel, tasks, max(cycles, (read + written) / 4))
