"""A pass of pooling or resizing: a banded matrix applied along one axis of a box of memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, grid, overlapping
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    cases,
    convert,
    fma,
    loop,
    maximum,
    minimum,
    module,
    outlined,
    select,
    splat,
    vector_lanes,
    when,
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


_FEW = 4
"""The most taps that are unrolled, and the most windows in registers: as many as a cubic has."""

_BYTES_AHEAD_IN_ROWS = 512
"""The prefetch distance along each row, where many rows are read side by side."""


@dataclass(frozen=True)
class Feeds:
    """For each source of a band, the number of windows that hold it, and `most` weights."""

    end: Pointer
    """For each window, the source after its last."""
    count: Pointer
    weights: Pointer
    most: Const[int]

    @staticmethod
    def of(band: Band) -> "Feeds | None":
        """The tables of a band that shrinks, and whose sources are each in about 2 to 4 windows.

        With vectors narrower than AVX-512's, a strip is too little work for each row's steps.
        """
        if band.size >= band.source_size or target.current().lanes < 16:
            return None
        if band.count.sum() < 1.9 * band.source_size or band.count.max() > _LONGEST_SHORT_SUM:
            return None
        fed = band.transposed()
        if (most := int(fed.count.max())) > _FEW or not fed.count.all():
            return None
        weights = fed.weights.take(fed.first[:, None] + np.arange(most), mode="clip")
        tables = table(band.start + band.count), table(fed.count), table(weights, DType.FLOAT32)
        return Feeds(*tables, most)

    def add(
        self, row: int, memory: Pointer, count: int | None, sums: list[list[Var[Vector]]]
    ) -> None:
        """Add a strip of a source row to the sums of its windows, which come first in `sums`."""
        terms = [memory.load(i * vector_lanes(), count) for i in range(len(sums[0]))]
        fed = self.count[row]
        for place, held in enumerate(sums):
            with when(place == 0 or place < fed):
                weight = self.weights[row * self.most + place]
                for sum_, term in zip(held, terms, strict=True):
                    sum_.value = fma(term, weight, sum_.value)


@dataclass(frozen=True)
class BandTables:
    """A band's tables in a kernel's memory."""

    start: Pointer
    count: Pointer
    first: Pointer
    weights: Pointer
    weight_step: int
    is_long: bool = False
    has_few: bool = False
    """Whether every window's taps can be unrolled."""
    feeds: Feeds | None = None
    fetched_rows: int | None = None
    """The source rows to prefetch for each result; None if the source is in cache."""
    fetches_result: bool = False

    @staticmethod
    def of(band: Band) -> "BandTables":
        indices = table(band.start), table(band.count), table(band.first)
        return BandTables(*indices, table(band.weights, DType.FLOAT32), band.weight_step)

    @staticmethod
    def for_pass(
        band: Band, feeds: Feeds | None, from_memory: bool, to_memory: bool
    ) -> "BandTables":
        """The tables for `combine_rows`, whose source and result may be the call's own arrays."""
        longest = int(band.count.max())
        advance = min(ceil_div(band.source_size, band.size), longest)
        return replace(
            BandTables.of(band),
            is_long=longest > _LONGEST_SHORT_SUM,
            has_few=longest <= _FEW,
            feeds=feeds,
            fetched_rows=advance if from_memory else None,
            fetches_result=to_memory,
        )

    def window(self, number: int) -> tuple[int, int, Pointer]:
        """A window's first source, the number of its taps, and its weights."""
        return self.start[number], self.count[number], self.weights + self.first[number]

    def store(self, result: Pointer, value: Vector, count: int | None) -> None:
        if self.fetches_result:
            store_fetching(result, value, count)
        else:
            result.store(0, value, count)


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
    _fetch(result + _BYTES_AHEAD_OF_STORES // result.dtype.size, value.lanes // vector_lanes())
    result.store(0, value, count)


def strips(run: int, most: int) -> Iterator[tuple[int, int, int | None]]:
    """A run-time loop that covers a run: each strip's offset, vectors, and lanes if it is masked.

    A strip has a power of two of vectors, up to `most`. The last may overlap the one before.
    """
    lanes, widths = vector_lanes(), [most >> halvings for halvings in range(most.bit_length())]
    usual = last = 0
    for width in reversed(widths):
        usual = select(run >= width * lanes, width, usual)
    step = maximum(usual, 1) * lanes
    for width in widths:
        last = select((run & (step - 1)) <= width * lanes, minimum(usual, width), last)
    for start in loop(0, run, step):
        for width in cases(select(start + step <= run, usual, last), (*widths, 0)):
            yield (minimum(start, run - width * lanes), width, None) if width else (0, 1, run)


class Rows(NamedTuple):
    """Rows of memory that start `step` elements apart."""

    memory: Pointer
    step: int

    def at(self, row: int, offset: int) -> Pointer:
        return self.memory + (row * self.step + offset)


def combine_rows(windows: Windows, source: Rows, result: Rows, run: int) -> None:
    """result[j] = Σ weight · source[tap] over window j's taps, in order. Rows are `run` long.

    The three ways give the same bits.
    """
    taps = windows.taps
    way = _slide if taps.feeds else _few_taps if taps.has_few else _many_taps
    way(windows, source, result, run)


def _fetch(memory: Pointer, vectors: int) -> None:
    for offset in range(0, vectors * vector_lanes(), CACHE_LINE // memory.dtype.size):
        memory.prefetch(offset, level=2)


def _fetch_rows(taps: BandTables, later: Rows, offset: int, vectors: int) -> None:
    """Prefetch a strip of as many `later` rows as a window adds."""
    if taps.fetched_rows is not None:
        for row in loop(taps.fetched_rows):
            _fetch(later.at(row, offset), vectors)


def _rows_ahead(source: Rows, run: int) -> int:
    return _BYTES_AHEAD // source.memory.dtype.size // maximum(run, 1)


@outlined
def _many_taps(windows: Windows, source: Rows, result: Rows, run: int) -> None:
    """Sum one window after another, in a loop over its taps for each strip."""
    taps, lanes, (origin, _) = windows.taps, vector_lanes(), windows.sources()
    element, ahead = "double" if taps.is_long else "float", _rows_ahead(source, run)
    for j in loop(windows.size):
        first, size, weights = taps.window(windows.first + j)
        later = Rows(source.at(first - origin + size + ahead, 0), source.step)
        for offset, vectors, count in strips(run, 2 * ROW_VECTORS):
            sums = [Var(convert(splat(0.0), element)) for _ in range(vectors)]
            _fetch_rows(taps, later, offset, vectors)
            for tap in loop(size):
                weight = convert(weights[tap * taps.weight_step], element)
                row = source.at(first - origin + tap, offset)
                for i, sum_ in enumerate(sums):
                    term = convert(row.load(i * lanes, count), element)
                    sum_.value = fma(term, weight, sum_.value)
            for i, sum_ in enumerate(sums):
                taps.store(result.at(j, offset + i * lanes), sum_.value, count)


@outlined
def _few_taps(windows: Windows, source: Rows, result: Rows, run: int) -> None:
    """Sum one window after another, with its weights in registers and its taps unrolled."""
    taps, lanes, (origin, _) = windows.taps, vector_lanes(), windows.sources()
    widest, ahead = min(ROW_VECTORS * lanes, 32), _rows_ahead(source, run)
    for wide in cases(
        select(run >= 2 * widest, widest, select(run >= lanes, lanes, 0)), (widest, lanes, 0)
    ):
        width, count = wide or lanes, None if wide else run
        for j in loop(windows.size):
            first, size, weights = taps.window(windows.first + j)
            later = Rows(source.at(first - origin + size + ahead, 0), source.step)
            for unrolled in cases(size, range(_FEW, -1, -1)):
                rows = [source.at(first - origin + tap, 0) for tap in range(unrolled)]
                held = [weights[tap * taps.weight_step] for tap in range(unrolled)]
                for offset in overlapping(run, width) if wide else [0]:
                    _fetch_rows(taps, later, offset, width // lanes)
                    sum_ = splat(0.0, width)
                    for row, weight in zip(rows, held, strict=True):
                        sum_ = fma(row.load(offset, count, width), weight, sum_)
                    taps.store(result.at(j, offset), sum_, count)


@outlined
def _slide(windows: Windows, source: Rows, result: Rows, run: int) -> None:
    """Go down each strip once, and add each source to all its windows, which are in registers."""
    taps, lanes, (origin, rows) = windows.taps, vector_lanes(), windows.sources()
    feeds, cpu, size = taps.feeds, module.current().target, source.memory.dtype.size
    assert feeds is not None
    most, is_small = feeds.most, (source.step == run) & (4 * rows * run * size <= cpu.cache_bytes)
    later = _rows_ahead(source, run) * source.step + _BYTES_AHEAD_IN_ROWS // size
    for offset, vectors, count in strips(run, ROW_VECTORS):
        sums = [[Var(splat(0.0)) for _ in range(vectors)] for _ in range(most)]
        # Fetch what follows a small, dense box, in memory's order; else a later strip of the rows.
        distance = select(is_small, rows * (run + offset), offset + later)
        ahead = Rows(source.memory + distance, select(is_small, vectors * lanes, source.step))
        row, stop = Var(origin), windows.first + windows.size
        for first in loop(maximum(windows.first + 1 - most, 0), stop, most):
            for turn in range(most):  # Unrolled, so that no sum moves to another register.
                window, held = first + turn, sums[turn:] + sums[:turn]
                with when(window < stop):
                    end = feeds.end[window]
                    for at in loop(row.value, end):
                        if taps.fetched_rows is not None:
                            _fetch(ahead.at(at - origin, 0), vectors)
                        feeds.add(at, source.at(at - origin, offset), count, held)
                    row.value = maximum(row.value, end)
                    with when(window >= windows.first):
                        finished = result.at(window - windows.first, offset)
                        for i, sum_ in enumerate(held[0]):
                            taps.store(finished + i * lanes, sum_.value, count)
                    for sum_ in held[0]:
                        sum_.value = splat(0.0)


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
        old, new = (Rows(view.at(index).memory, view.strides[axis]) for view in (source, result))
        combine_rows(windows, old, new, run)
