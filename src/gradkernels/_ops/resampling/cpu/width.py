"""The pass along the width, for a position whose contiguous channels are too few for a vector.

Lanes run across rows (`TransposedRows`), along a long window (`LongWindows`), or along results that
are all alike (`LongRuns`). `sizes` are always the result's.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import blocks, covering_vectors, grid, round_up, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    convert,
    fma,
    loop,
    minimum,
    outlined,
    splat,
    vector_lanes,
)
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.lanes import total, transpose
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.resampling.cpu.passes import INNER, ROW_VECTORS, Windows, combine_rows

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
            combine_rows(windows, self.source, run, self.result, run, run)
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
                transposed.store((offset + i) * count + first, column)


@outlined
def _transpose_out(
    transposed: Pointer, count: int, length: int, memory: Pointer, rows: Pointer
) -> None:
    """The inverse of `_transpose_in`."""
    lanes = vector_lanes()
    for first in loop(0, count, lanes):
        starts = [memory + rows[first + lane] for lane in range(lanes)]
        for offset, width in covering_vectors(length):
            columns = [transposed.load((offset + i) * count + first) for i in range(lanes)]
            for row, values in zip(starts, transpose(columns), strict=True):
                row.store(offset, values, width)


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
