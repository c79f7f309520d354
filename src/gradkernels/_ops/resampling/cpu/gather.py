"""Average pooling or resizing with small windows, in one pass: results are summed in registers.

That repeats some products which a pass along each axis would share, but it keeps memory busy.
"""

import math
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import even_step
from gradkernels._cpu.jit import Pointer, Var, cases, loop, on_stack, outlined
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.resampling.bands import Separable
from gradkernels._ops.resampling.cpu.division import DivisorTables
from gradkernels._ops.resampling.cpu.passes import BandTables, store_fetching
from gradkernels._ops.resampling.cpu.rows import NarrowRow, SourceRows, WideRow
from gradkernels._ops.resampling.cpu.tasks import Row, RowTasks
from gradkernels._ops.resampling.cpu.width import PermutedTaps

_MOST_TAPS = 64
"""The most source rows under a row, and taps along the width, that float32 sums accurately."""

_UNROLLED_ROWS = 1, 2, 4
"""The numbers of source rows that are unrolled: nearest and linear resizing's, and pooling by 2."""

_TASK_ELEMENTS = 1 << 15
"""The elements that a task reads and writes together: 128 KiB in float32."""

_TASK_TABLE_BYTES = 64 << 10
"""The most bytes of tables that a task's rows share. Shorter pieces hinder the prefetcher."""

_ROW_CYCLES = 26  # Starting a row.
_MOST_CYCLES = 12
"""Cycles for each vector read or written, beyond which a pass along each axis is faster."""

_SLOWER = "a pass along each axis is faster"


@dataclass(frozen=True)
class Gather(Kernel):
    """Sums each result over the source rows under it, in order, and then along the width."""

    source: Pointer
    result: Pointer
    source_sizes: tuple[int, ...]
    """The source's depth, height and row length."""
    length: int
    depth: BandTables
    height: BandTables
    row: WideRow | NarrowRow
    divisors: DivisorTables | None
    shrinks: bool
    """Whether the source is the larger array, and so is worth fetching ahead."""
    cut: RowTasks
    """The tasks, whose columns are the parts of `row`."""

    @outlined
    def run(self, task: int) -> None:
        offsets, weights = (on_stack(_MOST_TAPS, dtype) for dtype in (DType.INT64, DType.FLOAT32))
        listed = SourceRows(self.source, offsets, weights, 0, self.shrinks)
        for row in self.cut.rows_of(task):
            under = self._rows_under(row, listed)
            for size in cases(under.size, (*_UNROLLED_ROWS, 0)):  # The last stands for all others.
                for part in loop(row.start, row.stop):
                    self._write(under._replace(size=size or under.size), part, row)

    def _rows_under(self, row: Row, listed: SourceRows) -> SourceRows:
        """Fill the tables of `listed` with the source rows under a row of the result."""
        depth, height, d, h, size = self.depth, self.height, row.depth, row.height, Var(0)
        planes, rows, length = self.source_sizes
        for i in loop(depth.count[d]):
            top = (row.plane * planes + depth.start[d] + i) * rows + height.start[h]
            weight = depth.weights[depth.first[d] + i * depth.weight_step]
            for j in loop(height.count[h]):
                listed.offsets[size.value] = (top + j) * length
                tap = height.first[h] + j * height.weight_step
                listed.weights[size.value] = weight * height.weights[tap]
                size.value += 1
        return listed._replace(size=size.value)

    def _write(self, under: SourceRows, part: int, row: Row) -> None:
        result = self.result + row.number * self.length
        for offset, value, count, column in self.row.part(part, under):
            if tables := self.divisors:
                along = tables.width.load(offset, count) if column is None else tables.width[column]
                value /= along * (tables.depth[row.depth] * tables.height[row.height])
            store_fetching(result + offset, value, count)


def plan(mapping: Separable, memory: Memory) -> tuple[str, list[Step]]:
    """Plan `Gather`, unless a pass along each axis is faster. The thread count is ignored."""
    (depth, height, width), inner, division = mapping.bands, mapping.inner, mapping.division
    lanes, may_decline = target.current().lanes, not memory.setting.forced
    if division and division.of_source:
        raise DeclinedError("it would divide each source several times")
    if max(depth.count.max() * height.count.max(), width.count.max()) > _MOST_TAPS:
        raise DeclinedError("some results have too many sources")
    under = float(depth.count.mean() * height.count.mean())
    if may_decline and under > max(_UNROLLED_ROWS):
        raise DeclinedError(_SLOWER)
    if may_decline and inner < lanes and width.count.mean() > 1.5:
        permuted = PermutedTaps.of(width, inner)
        if permuted and (permuted.parts == 1 or permuted.span == 2):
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
    sizes = mapping.outer, depth.size, height.size, parts.number
    cut = RowTasks(sizes, even_step(rows, task_parts // across), across)
    kernel = Gather(
        memory.array(mapping.source),
        memory.written_once(mapping.result, written, inner if inner >= lanes else length),
        source_sizes,
        length,
        BandTables.of(depth),
        BandTables.of(height),
        row,
        DivisorTables.of(mapping),
        read > written,
        cut,
    )
    tiling = f"{cut.tasks} tasks of {cut.rows} rows of {across * length // parts.number}"
    return tiling, [Step(kernel, cut.tasks, max(cycles, (read + written) / 4))]
