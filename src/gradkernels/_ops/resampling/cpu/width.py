"""The pass along the width where `inner` is shorter than a vector, and so cannot fill its lanes.

Lanes run across rows (`Turntable`), along a long window (`LongWindows`), or along results that are
all alike (`LongRuns`). `sizes` are always the result's.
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
"""Additions into one float32 lane before it goes to float64."""


class Turntable(NamedTuple):
    """Scratch for a pass over a short innermost axis."""

    source_rows: Pointer
    result_rows: Pointer
    """The offset of each row in its box."""
    source: Pointer
    result: Pointer
    """A batch of rows, transposed."""

    def apply(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        _across_rows(windows, source, result, sizes, self)


@outlined
def _turn_in(memory: Pointer, rows: Pointer, count: int, length: int, turned: Pointer) -> None:
    """turned[i, row] = memory[rows[row] + i]. It may run a vector's length past `length`."""
    lanes = vector_lanes()
    for first in loop(0, count, lanes):
        starts = [memory + rows[first + lane] for lane in range(lanes)]
        for offset, width in covering_vectors(length):
            for i, column in enumerate(transpose([row.load(offset, width) for row in starts])):
                turned.store((offset + i) * count + first, column)


@outlined
def _turn_out(turned: Pointer, count: int, length: int, memory: Pointer, rows: Pointer) -> None:
    """The inverse of `_turn_in`."""
    lanes = vector_lanes()
    for first in loop(0, count, lanes):
        starts = [memory + rows[first + lane] for lane in range(lanes)]
        for offset, width in covering_vectors(length):
            columns = [turned.load((offset + i) * count + first) for i in range(lanes)]
            for row, values in zip(starts, transpose(columns), strict=True):
                row.store(offset, values, width)


def _across_rows(
    windows: Windows, source: View, result: View, sizes: Shape, scratch: Turntable
) -> None:
    """Batches of rows are transposed, combined like any others, and transposed back.

    That costs the same for any ratio of sizes and any number of channels. The last row fills up the
    last batch.
    """
    lanes, inner, row_count = vector_lanes(), sizes[INNER], Var(0)
    for index in grid(*sizes[:WIDTH]):
        scratch.source_rows[row_count.value] = source.offset(index)
        scratch.result_rows[row_count.value] = result.offset(index)
        row_count.value += 1
    filled = row_count.value
    for spare in loop(filled, round_up(filled, lanes)):
        for rows in scratch.source_rows, scratch.result_rows:
            rows[spare] = rows[filled - 1]
    source_length, result_length = windows.sources()[1] * inner, sizes[WIDTH] * inner
    for first, count in blocks(round_up(filled, lanes), ROW_VECTORS * lanes):
        run = inner * count
        _turn_in(source.memory, scratch.source_rows + first, count, source_length, scratch.source)
        combine_rows(windows, scratch.source, run, scratch.result, run, run)
        _turn_out(scratch.result, count, result_length, result.memory, scratch.result_rows + first)


@dataclass(frozen=True)
class LongWindows:
    """For one channel, and windows whose weights are all alike: pooling."""

    def apply(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        _add_up_windows(windows, source, result, sizes)


@outlined
def _add_up_windows(windows: Windows, source: View, result: View, sizes: Shape) -> None:
    """Each lane adds up every `lanes`-th element of a window, and then the lanes are added."""
    taps, (origin, _) = windows.taps, windows.sources()
    for index in grid(*sizes[:WIDTH]):
        old, new = (view.at(index).memory for view in (source, result))
        for j in loop(windows.size):
            window = windows.first + j
            elements, long = old + (taps.start[window] - origin), Var(convert(splat(0.0), "double"))
            for first, size in blocks(taps.count[window], _SHORT_SUM * vector_lanes()):
                short = Var(splat(0.0))
                for offset, count in vectors(first + size, first):
                    short.value += elements.load(offset, count)
                long.value += convert(short.value, "double")
            new[j] = total(long.value) * convert(taps.weights[taps.first[window]], "double")


@dataclass(frozen=True)
class LongRuns:
    """For one channel, and results that come in runs of the same sum: long windows' gradient."""

    repeats: Pointer
    """See `Band.repeats`."""

    def apply(self, windows: Windows, source: View, result: View, sizes: Shape) -> None:
        _fill_runs(windows, source, result, sizes, self.repeats)


@outlined
def _fill_runs(
    windows: Windows, source: View, result: View, sizes: Shape, repeats: Pointer
) -> None:
    taps, (origin, _) = windows.taps, windows.sources()
    element = "double" if taps.is_long else "float"
    for index in grid(*sizes[:WIDTH]):
        (old, new), j = (view.at(index).memory for view in (source, result)), Var(0)
        with repeat_while(lambda: j.value < windows.size):  # noqa: B023
            window, sum_ = windows.first + j.value, Var(convert(0.0, element))
            for tap in loop(taps.count[window]):
                term = convert(old[taps.start[window] - origin + tap], element)
                weight = convert(taps.weights[taps.first[window] + tap * taps.weight_step], element)
                sum_.value = fma(term, weight, sum_.value)
            run = minimum(repeats[window], windows.size - j.value)
            value, first = splat(convert(sum_.value, "float")), new + j.value
            for offset, count in covering_vectors(run):
                first.store(offset, value, count)
            j.value += run
