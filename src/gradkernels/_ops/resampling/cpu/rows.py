"""One row of a result, straight from the rows of the source that lie under it.

A row is the width with `inner`. The source's rows are summed first, in order and in registers, and
then the taps along the width. Several vectors go together, to hide the multiply-add's latency.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu.indexing import ceil_div, even_step, overlapping
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    branch,
    fma,
    loop,
    minimum,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.lanes import permute
from gradkernels._cpu.program import table
from gradkernels._ops.resampling.bands import Band
from gradkernels._ops.resampling.cpu.passes import ROW_VECTORS, BandTables

_MOST_ENTRIES = 1 << 17
"""The most entries in a `NarrowRow`'s tables. Building them takes about 100 bytes for each."""

_BYTES_AHEAD = 16 << 10
"""The prefetch distance, into the second-level cache. It reaches the next rows of a small plane."""


class SourceRows(NamedTuple):
    """Rows of `memory`, each with an offset and a weight. A Python integer for `size` unrolls."""

    memory: Pointer
    offsets: Pointer
    weights: Pointer
    size: int
    fetches: bool

    def sums(self, places: Sequence[int], count: int | None = None) -> list[Vector]:
        """The weighted sum of the rows' vectors at each of `places`."""
        is_unrolled = isinstance(self.size, int)
        sums = [Var(splat(0.0)) for _ in places]
        for row in range(self.size) if is_unrolled else loop(self.size):
            start, weight = self.memory + self.offsets[row], self.weights[row]
            for place, sum_ in zip(places, sums, strict=True):
                if self.fetches:
                    start.prefetch(place + _BYTES_AHEAD // start.dtype.size, level=2)
                sum_.value = fma(start.load(place, count), weight, sum_.value)
        return [sum_.value for sum_ in sums]


class Finished(NamedTuple):
    """A vector of the result's row, before any division."""

    offset: int
    value: Vector
    used: int | None
    column: int | None
    """The vector's position along the width; None if it spans several."""


class Parts(NamedTuple):
    """How many parts a row has, and what one costs."""

    number: int
    cycles: float
    cycles_per_row: float
    """The further cycles of a part for each source row under it."""
    table_bytes: int


def _vectors_together(length: int, lanes: int) -> int:
    return even_step(ceil_div(length, lanes), ROW_VECTORS)


@dataclass(frozen=True)
class WideRow:
    """A row with at least a vector of channels, along which the lanes run. A part is a position."""

    width: BandTables
    inner: int
    vectors: Const[int]

    @staticmethod
    def of(band: Band, inner: int, lanes: int) -> "tuple[WideRow, Parts]":
        vectors, taps = _vectors_together(inner, lanes), float(band.count.mean())
        steps = ceil_div(inner, vectors * lanes)
        cycles = steps * (taps * (vectors + 1) + 2 * vectors + 5)
        parts = Parts(band.size, cycles, steps * taps * (vectors + 0.5), table_bytes=32)
        return WideRow(BandTables.of(band), inner, vectors), parts

    def part(self, column: int, rows: SourceRows) -> Iterator[Finished]:
        taps, lanes = self.width, vector_lanes()
        span = minimum(self.inner, self.vectors * lanes)
        places = [*range(0, (self.vectors - 1) * lanes, lanes), span - lanes]
        start, count = taps.start[column], taps.count[column]
        weights = taps.weights + taps.first[column]
        for channel in overlapping(self.inner, span):
            sums = [Var(splat(0.0)) for _ in places]
            for tap in loop(count):
                under = rows._replace(memory=rows.memory + ((start + tap) * self.inner + channel))
                for sum_, term in zip(sums, under.sums(places), strict=True):
                    sum_.value = fma(term, weights[tap * taps.weight_step], sum_.value)
            for place, sum_ in zip(places, sums, strict=True):
                yield Finished(column * self.inner + channel + place, sum_.value, None, column)


def _terms(band: Band, inner: int, starts: NumpyArray, lanes: int) -> tuple[NumpyArray, ...]:
    """`NarrowRow`'s tables for the vectors at `starts`, with the vector as their first axis."""
    elements = np.minimum(starts[:, None] + np.arange(lanes), band.size * inner - 1)
    columns, channels = np.divmod(elements, inner)
    _check_size(elements.size * band.count.max())
    vector, lane, tap = np.nonzero(np.arange(band.count.max()) < band.count[columns, None])
    column, first = columns[vector, lane], band.start[columns[:, 0]] * inner
    source = (band.start[column] + tap) * inner + channels[vector, lane]
    span, within = np.divmod(source - first[vector], lanes)
    rank = np.minimum(tap, within // inner)
    shape = len(starts), int(span.max(initial=0)) + 1, int(rank.max(initial=0)) + 1, lanes
    _check_size(math.prod(shape))
    windows = first[:, None] + np.arange(shape[1]) * lanes
    windows = np.maximum(np.minimum(windows, band.source_size * inner - lanes), 0)
    picks, weights = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    picks[vector, span, rank, lane] = source - windows[vector, span]
    weights[vector, span, rank, lane] = band.weights[band.first[column] + tap * band.weight_step]
    return windows, picks, weights


def _check_size(entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise DeclinedError("its tables would outgrow the cache")


@dataclass(frozen=True)
class NarrowRow:
    """A row with fewer channels than lanes. Lanes run along the row, and a tap is a permutation.

    The taps of a vector are sorted by the vector of the source that holds them: their span.
    A part is `vectors` vectors. The last of a row overlaps the one before, and fills up its part.
    """

    length: int
    source_length: int
    spans: int
    taps: int
    windows: Pointer
    """[part, span, vector]: where each vector of the source starts."""
    picks: Pointer
    weights: Pointer
    """[part, span, tap, vector, lane]. A lane that lacks the tap picks -1."""
    vectors: Const[int]
    is_short: bool
    """Whether the row or the source's is shorter than a vector."""

    @staticmethod
    def of(band: Band, inner: int, lanes: int) -> "tuple[NarrowRow, Parts]":
        lengths = length, _ = band.size * inner, band.source_size * inner
        _check_size(length)
        vectors = _vectors_together(length, lanes)
        count = ceil_div(length, vectors * lanes)
        starts = np.maximum(np.minimum(np.arange(count * vectors) * lanes, length - lanes), 0)
        windows, picks, weights = (
            np.moveaxis(values.reshape(count, vectors, *values.shape[1:]), 1, min(values.ndim, 3))
            for values in _terms(band, inner, starts, lanes)
        )
        spans, taps = picks.shape[1:3]
        tables = table(windows), table(picks, DType.INT32), table(weights, DType.FLOAT32)
        cycles = spans * taps * (2 * vectors + 1) + 2 * vectors + 3
        parts = Parts(count, cycles, spans * (vectors + 0.5), 8 * picks.size // count)
        return NarrowRow(*lengths, spans, taps, *tables, vectors, min(lengths) < lanes), parts

    def part(self, part: int, rows: SourceRows) -> Iterator[Finished]:
        lanes, vectors = vector_lanes(), range(self.vectors)
        readable = minimum(self.source_length, lanes) if self.is_short else None
        sums = [Var(splat(0.0)) for _ in vectors]
        for span in loop(part * self.spans, (part + 1) * self.spans):
            under = rows.sums([self.windows[span * self.vectors + i] for i in vectors], readable)
            for tap in loop(span * self.taps, (span + 1) * self.taps):
                for i, sum_ in enumerate(sums):
                    entry = (tap * self.vectors + i) * lanes
                    picks, before = self.picks.load(entry), sum_.value
                    after = fma(permute(under[i], picks), self.weights.load(entry), before)
                    sum_.value = select(picks >= 0, after, before)
        for is_whole in branch(self.length >= lanes if self.is_short and len(sums) == 1 else True):
            for i, sum_ in enumerate(sums):
                offset = minimum((part * self.vectors + i) * lanes, self.length - lanes)
                place, count = (offset, None) if is_whole else (0, self.length)
                yield Finished(place, sum_.value, count, None)
