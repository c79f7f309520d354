"""The pass along the width, for a position whose contiguous channels are too few for a vector.

Lanes run across rows (`TransposedRows`), along a row (`PermutedTaps`), along a long window
(`LongWindows`), or along results that are all alike (`LongRuns`). `sizes` are always the result's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import blocks, ceil_div, covering_vectors, grid, round_up, vectors
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    convert,
    fma,
    loop,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.lanes import permute, permute_two, total, totals, transpose
from gradkernels._cpu.program import table
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.resampling.bands import Band
from gradkernels._ops.resampling.cpu.passes import INNER, ROW_VECTORS, Rows, Windows, combine_rows

_LONGEST_ROW = 2048
"""The most results in a row of `PermutedTaps`, whose tables must stay in the cache."""

_MOST_STEPS = 6
"""The most permutations in a part. Their tables then still fit the registers."""

_BATCH = 16
"""The rows that share one load of those tables. They stay in the first-level cache meanwhile."""

_SHORT_SUM = 16
"""The most additions into a float32 lane before it is added to a float64 sum."""


class TransposedRows(NamedTuple):
    """A width pass that transposes batches of rows, combines them, and transposes them back.

    That costs the same for any ratio of sizes and any number of channels. The fields are scratch.
    """

    source_rows: Pointer
    result_rows: Pointer
    """The offset of each row in its box. The last row is repeated to fill the last batch."""
    source: Pointer
    result: Pointer
    """A batch of rows, transposed: [width, inner, row]."""

    def along_width(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        lanes, inner, row_count = vector_lanes(), sizes[INNER], Var(0)
        for index in grid(*sizes[:WIDTH]):
            self.source_rows[row_count.value] = source.offset(index)
            self.result_rows[row_count.value] = result.offset(index)
            row_count.value += 1
        filled = row_count.value
        for spare in loop(filled, round_up(filled, lanes)):
            for rows in self.source_rows, self.result_rows:
                rows[spare] = rows[filled - 1]
        read, written = windows.sources()[1] * inner, sizes[WIDTH] * inner
        for first, count in blocks(round_up(filled, lanes), ROW_VECTORS * lanes):
            run = inner * count
            _transpose_in(source.memory, self.source_rows + first, count, read, self.source)
            combine_rows(windows, Rows(self.source, run), Rows(self.result, run), run)
            _transpose_out(self.result, count, written, result.memory, self.result_rows + first)


@outlined
def _transpose_in(
    memory: Pointer, rows: Pointer, count: int, length: int, transposed: Pointer
) -> None:
    """transposed[i, row] = memory[rows[row] + i]. It may run a vector's length past `length`."""
    lanes = vector_lanes()
    for first in loop(0, count, lanes):
        starts = [memory + rows[first + lane] for lane in range(lanes)]
        for offset, width in covering_vectors(length):
            for i, column in enumerate(transpose([row.load(offset, width) for row in starts])):
                (transposed + (offset * count + first)).store(i * count, column)


@outlined
def _transpose_out(
    transposed: Pointer, count: int, length: int, memory: Pointer, rows: Pointer
) -> None:
    """The inverse of `_transpose_in`."""
    lanes = vector_lanes()
    for first in loop(0, count, lanes):
        starts = [memory + rows[first + lane] for lane in range(lanes)]
        for offset, width in covering_vectors(length):
            corner = transposed + (offset * count + first)
            columns = [corner.load(i * count) for i in range(lanes)]
            for row, values in zip(starts, transpose(columns), strict=True):
                row.prefetch(offset + count * length, level=2)  # For the next batch.
                row.store(offset, values, width)


@dataclass(frozen=True)
class PermutedTaps:
    """A width pass over whole rows that permutes the source, with tables that stay in registers.

    A vector of results is cut into so many `parts` that each reads only `span` vectors. A part
    gives each of its results `parts` lanes, which take the taps in turn, and are then added in
    pairs. One lane that it reads is cleared, and stands for a tap that a window lacks.
    """

    windows: Pointer
    """[vector, part]: where the part's vectors of the source start."""
    picks: Pointer
    weights: Pointer
    """[vector, part, step, lane]."""
    spare: Pointer
    """[vector, part]: the lane that is cleared."""
    parts: Const[int]
    steps: Const[int]
    span: Const[int]

    @staticmethod
    def of(band: Band, inner: int) -> "PermutedTaps | None":
        """The tables, if a part's sources lie within what one instruction permutes."""
        cpu, length, taps = target.current(), band.size * inner, int(band.count.max())
        lanes, most = cpu.lanes, 1 + ("avx512f" in cpu.features and cpu.lanes == 16)
        readable = int(band.start[-1] + band.count[-1] - band.start[0]) * inner
        if not (cpu.is_x86 and lanes <= length <= _LONGEST_ROW and 0 < taps <= lanes):
            return None
        starts = np.minimum(np.arange(0, length, lanes), length - lanes)
        for parts in 1, 2, 4:
            # The axes are vector, part, step and lane.
            elements = np.arange(lanes).repeat(parts).reshape(parts, 1, lanes)
            columns, channels = np.divmod(starts.reshape(-1, 1, 1, 1) + elements, inner)
            steps = ceil_div(taps, parts)
            tap = np.arange(steps)[:, None] * parts + np.arange(lanes) % parts
            exists = tap < band.count[columns]
            sources = (band.start[columns] + tap - band.start[0]) * inner + channels
            lowest = np.where(exists, sources, readable).min(axis=(2, 3), keepdims=True)
            span = (int(np.where(exists, sources - lowest, 0).max()) + 1) // lanes + 1
            if span <= min(most, readable // lanes) and steps <= _MOST_STEPS:
                break
        else:
            return None
        windows = np.minimum(lowest, readable - span * lanes)
        spare = np.where(windows == lowest, span * lanes - 1, 0)
        picks = table(np.where(exists, sources - windows, spare), DType.INT32)
        weights = band.weights.take(band.first[columns] + tap * band.weight_step, mode="clip")
        tables = table(windows), picks, table(weights * exists, DType.FLOAT32), table(spare)
        return PermutedTaps(*tables, parts, steps, span)

    def along_width(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        rows, repeats, joined = sizes[WIDTH - 1], list(sizes[: WIDTH - 1]), True
        for axis in reversed(range(len(repeats))):
            for view in source, result:
                joined &= view.strides[axis] == rows * view.strides[WIDTH - 1]
            rows = select(joined, rows * repeats[axis], rows)
            repeats[axis] = select(joined, 1, repeats[axis])
        for index in grid(*repeats):
            old, new = (Rows(it.at(index).memory, it.strides[WIDTH - 1]) for it in (source, result))
            self._permute(old, new, rows, sizes[WIDTH] * sizes[INNER], windows.taps.fetches_result)

    @outlined
    def _permute(self, source: Rows, result: Rows, rows: int, length: int, fetches: bool) -> None:
        lanes = vector_lanes()
        for top, height in blocks(rows, _BATCH):
            for start in loop(0, length, lanes):
                offset = minimum(start, length - lanes)
                parts = [self._part(start // lanes * self.parts + i) for i in range(self.parts)]
                for row in loop(top, top + height):
                    sum_ = totals([part(source.at(row, 0)) for part in parts])
                    if fetches:
                        result.at(row + _BATCH, offset).prefetch(0, level=2)
                    result.at(row, offset).store(0, sum_)

    def _part(self, number: int) -> Callable[[Pointer], Vector]:
        """Load a part's tables. The function that this returns sums the part in a row."""
        lanes, window = vector_lanes(), self.windows[number]
        entries = [(number * self.steps + step) * lanes for step in range(self.steps)]
        steps = [(self.picks.load(it), self.weights.load(it)) for it in entries]
        spare, places = convert(self.spare[number], "i32"), constant(range(lanes), "i32")
        kept = [places + i * lanes != spare for i in range(self.span)]

        def summed(row: Pointer) -> Vector:
            under = [select(it, row.load(window + i * lanes), 0.0) for i, it in enumerate(kept)]
            sum_ = splat(0.0)
            for picks, weights in steps:
                terms = permute_two(under, picks) if under[1:] else permute(under[0], picks)
                sum_ = fma(terms, weights, sum_)
            return sum_

        return summed


@dataclass(frozen=True)
class LongWindows:
    """A width pass for one channel and windows of equal weights, as in pooling."""

    @outlined
    def along_width(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        """Each lane adds up every `lanes`-th element of a window, and then the lanes are added."""
        taps, (origin, _) = windows.taps, windows.sources()
        for index in grid(*sizes[:WIDTH]):
            old, new = (view.at(index).memory for view in (source, result))
            for j in loop(windows.size):
                window = windows.first + j
                elements, long = (
                    old + (taps.start[window] - origin),
                    Var(convert(splat(0.0), "double")),
                )
                for first, size in blocks(taps.count[window], _SHORT_SUM * vector_lanes()):
                    short = Var(splat(0.0))
                    for offset, count in vectors(first + size, first):
                        short.value += elements.load(offset, count)
                    long.value += convert(short.value, "double")
                new[j] = total(long.value) * convert(taps.weights[taps.first[window]], "double")


@dataclass(frozen=True)
class LongRuns:
    """A width pass for one channel and runs of equal results, as in long windows' gradient."""

    repeats: Pointer
    """For each result, the length of its run from there on."""

    @outlined
    def along_width(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        taps, (origin, _) = windows.taps, windows.sources()
        element = "double" if taps.is_long else "float"
        for index in grid(*sizes[:WIDTH]):
            (old, new), j = (view.at(index).memory for view in (source, result)), Var(0)
            with repeat_while(lambda: j.value < windows.size):  # noqa: B023
                window, sum_ = windows.first + j.value, Var(convert(0.0, element))
                for tap in loop(taps.count[window]):
                    term = convert(old[taps.start[window] - origin + tap], element)
                    weight = convert(
                        taps.weights[taps.first[window] + tap * taps.weight_step], element
                    )
                    sum_.value = fma(term, weight, sum_.value)
                run = minimum(self.repeats[window], windows.size - j.value)
                value, first = splat(convert(sum_.value, "float")), new + j.value
                for offset, count in covering_vectors(run):
                    first.store(offset, value, count)
                j.value += run
