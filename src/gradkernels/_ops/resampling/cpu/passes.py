"""A pass of pooling or resizing: a banded matrix applied along one axis of a box of memory."""

from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import ceil_div, covering_vectors, grid, overlapping, round_up
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    cases,
    convert,
    fma,
    loop,
    maximum,
    outlined,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.program import table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.resampling.bands import Band

INNER = CHANNEL
"""A box's axes are outer, depth, height, width and inner, which is contiguous."""

ROW_VECTORS = 4
"""Vectors that share one load of a weight, and whose sums hide the multiply-add's latency."""

_BYTES_AHEAD = 8192
"""The prefetch distance for the source, whose overlapping windows confuse the processor's own.

Lines go to the second-level cache, which can await more of them at once than the first."""

_BYTES_AHEAD_OF_STORES = 4096
"""The prefetch distance for the result: a store waits for its line, and few can wait at once."""

_LONGEST_SHORT_SUM = 128
"""The most taps that are added up in float32. Longer windows take float64."""


@dataclass(frozen=True)
class BandTables:
    """A band's tables in a kernel's memory."""

    start: Pointer
    count: Pointer
    first: Pointer
    weights: Pointer
    weight_step: int
    is_long: bool
    fetched_rows: int
    """The source rows to prefetch for each result; 0 if the source is in cache."""

    @staticmethod
    def of(band: Band, from_memory: bool) -> "BandTables":
        indices = table(band.start), table(band.count), table(band.first)
        is_long = bool(band.count.max() > _LONGEST_SHORT_SUM)
        advance = min(ceil_div(band.source_size, band.size), int(band.count.max()))
        weights = table(band.weights, DType.FLOAT32)
        fetched_rows = advance if from_memory else 0
        return BandTables(*indices, weights, band.weight_step, is_long, fetched_rows)


class Windows(NamedTuple):
    """`size` consecutive results of a band, from result `first` on."""

    taps: BandTables
    first: int
    size: int

    def sources(self) -> tuple[int, int]:
        """The first source element that these results read, and the number that they read."""
        last = self.first + self.size - 1
        origin = self.taps.start[self.first]
        return origin, self.taps.start[last] + self.taps.count[last] - origin


def store_fetching(result: Pointer, value: Vector, count: int | None) -> None:
    """Store a vector of a run, and start fetching a line that comes later in it."""
    result.prefetch(_BYTES_AHEAD_OF_STORES // result.dtype.size, level=2)
    result.store(0, value, count)


@outlined
def combine_rows(
    windows: Windows, source: Pointer, source_step: int, result: Pointer, result_step: int, run: int
) -> None:
    """result[j] = Σ weight · source[tap] over window j's taps, in order. Rows are `run` long."""
    taps, lanes = windows.taps, vector_lanes()
    origin, _ = windows.sources()
    rows_ahead = _BYTES_AHEAD // source.dtype.size // maximum(run, 1)
    element = "double" if taps.is_long else "float"

    def combine(j: int, offset: int, vectors: int, count: int | None) -> None:
        window = windows.first + j
        rows = source + ((taps.start[window] - origin) * source_step + offset)
        weights = taps.weights + taps.first[window]
        sums = [Var(convert(splat(0.0), element)) for _ in range(vectors)]
        for row in loop(taps.fetched_rows):
            ahead = rows + (taps.count[window] + rows_ahead + row) * source_step
            for lane in range(0, vectors * lanes, CACHE_LINE // source.dtype.size):
                ahead.prefetch(lane, level=2)
        for tap in loop(taps.count[window]):
            weight = convert(weights[tap * taps.weight_step], element)
            for i, sum_ in enumerate(sums):
                term = convert(rows.load(tap * source_step + i * lanes, count), element)
                sum_.value = fma(term, weight, sum_.value)
        for i, sum_ in enumerate(sums):
            store_fetching(result + (j * result_step + offset + i * lanes), sum_.value, count)

    # Twice the vectors halve the work on the tables, unless the last step would mostly overlap.
    wide = 2 * ROW_VECTORS * lanes
    can_double = (run >= wide) & (8 * (round_up(run, wide) - round_up(run, wide // 2)) <= run)
    widest = select(can_double, 2 * ROW_VECTORS, select(run >= wide // 2, ROW_VECTORS, 1))
    for vectors in cases(widest, (2 * ROW_VECTORS, ROW_VECTORS, 1)):
        for j in loop(windows.size):
            if vectors > 1:
                for offset in overlapping(run, vectors * lanes):
                    combine(j, offset, vectors, None)
            else:
                for offset, count in covering_vectors(run):
                    combine(j, offset, 1, count)


def along_rows(windows: Windows, axis: int, source: View, result: View, sizes: Shape) -> None:
    """Apply a band along `axis`, with vectors along as many later axes as are contiguous."""
    run, repeats = sizes[INNER], list(sizes)
    repeats[axis] = repeats[INNER] = 1
    joined = True
    for later in range(WIDTH, axis, -1):
        joined &= (source.strides[later] == run) & (result.strides[later] == run)
        run = select(joined, run * repeats[later], run)
        repeats[later] = select(joined, 1, repeats[later])
    for index in grid(*repeats[:INNER]):
        rows = [view.at(index).memory for view in (source, result)]
        combine_rows(windows, rows[0], source.strides[axis], rows[1], result.strides[axis], run)
