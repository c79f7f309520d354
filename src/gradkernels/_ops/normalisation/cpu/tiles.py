"""Walking a block of positions with all their channels, whichever of the two is contiguous.

In memory such a block is a matrix, a *sheet*. Channels-first its rows are channels, and
channels-last they are positions. What belongs to a row is broadcast, and added up in registers;
what belongs to a column is loaded beside the data, and added up in a short array.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import blocks, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    convert,
    loop,
    minimum,
    on_stack,
    splat,
    vector_lanes,
)
from gradkernels._cpu.jit.conversions import STORED_AS
from gradkernels._cpu.lanes import fold, totals
from gradkernels._ops.normalisation.cpu.elements import Span, spans

T = TypeVar("T")

_PATCH_ROWS, _PATCH_COLUMNS = 32, 1024
"""What is added up in short sums, which then go into float64 ones."""


class Cell(NamedTuple):
    """A span of a sheet, and the values that go with it."""

    at: Span
    place: int
    """Its offset, were the sheet contiguous."""
    of_position: list[Vector]
    of_channel: list[Vector]


Summands: TypeAlias = Callable[[Cell], tuple[Sequence[Vector], Sequence[Vector]]]
"""What to add to the sums of a cell's positions, and to those of its channels."""


class Sheet(NamedTuple):
    """Where a sheet lies, and the arrays to read beside it, indexed from its corner."""

    channels_last: bool
    start: int
    pitch: int
    ahead: int
    positions: int
    channels: int
    by_position: tuple[Pointer, ...] = ()
    by_channel: tuple[Pointer, ...] = ()

    def _oriented(self, for_positions: T, for_channels: T) -> tuple[T, T]:
        """The two as the rows' and the columns', or back."""
        pair = for_positions, for_channels
        return pair if self.channels_last else pair[::-1]

    def _row(self, row: int, first: int, size: int) -> Iterator[tuple[Cell, int]]:
        """Each cell of `size` columns from `first`, and its distance from that."""
        by_row, by_column = self._oriented(self.by_position, self.by_channel)
        _, columns = self._oriented(self.positions, self.channels)
        scalars = [it[row] for it in by_row]
        for at, place in spans(self.start + row * self.pitch + first, size, self.ahead):
            of_row = [splat(scalar, at.lanes) for scalar in scalars]
            of_column = [it.load(first + place, at.used, at.lanes) for it in by_column]
            values = self._oriented(of_row, of_column)
            yield Cell(at, row * columns + first + place, *values), place

    def cells(self) -> Iterator[Cell]:
        """A run-time loop over the sheet, in the order of memory."""
        rows, columns = self._oriented(self.positions, self.channels)
        for row in loop(rows):
            for cell, _ in self._row(row, 0, columns):
                yield cell

    def add_up(
        self,
        summands: Summands,
        sum_type: DType,
        position_sums: Sequence[Pointer],
        channel_sums: Sequence[Pointer],
    ) -> None:
        """Add to float64 sums for each position and each channel, a patch at a time."""
        lanes, (rows, columns) = vector_lanes(), self._oriented(self.positions, self.channels)
        row_sums, column_sums = self._oriented(position_sums, channel_sums)
        zeros = convert(splat(0.0), STORED_AS[sum_type])
        stacks = [on_stack(_PATCH_ROWS * lanes, sum_type) for _ in row_sums]
        strips = [on_stack(_PATCH_COLUMNS, sum_type) for _ in column_sums]
        for top, height in blocks(rows, _PATCH_ROWS):
            for left, width in blocks(columns, _PATCH_COLUMNS):
                for place in loop(0, width, lanes):
                    for strip in strips:
                        strip.store(place, zeros)
                for index in loop(height):
                    running = [Var(zeros) for _ in stacks]
                    for cell, place in self._row(top + index, left, width):
                        of_row, of_column = self._oriented(*summands(cell))
                        for short, summand in zip(running, cell.at.masked(of_row), strict=True):
                            short.value += fold(summand, lanes)
                        for strip, summand in zip(strips, of_column, strict=True):
                            strip.store(place, strip.load(place, lanes=cell.at.lanes) + summand)
                    for stack, short in zip(stacks, running, strict=True):
                        stack.store(index * lanes, short.value)
                for stack, long in zip(stacks, row_sums, strict=True):
                    for first, count in blocks(height, lanes):
                        indices = [first + minimum(i, count - 1) for i in range(lanes)]
                        lines = [stack.load(index * lanes) for index in indices]
                        _add(long + top, first, count, totals(lines))
                for strip, long in zip(strips, column_sums, strict=True):
                    for first, used in vectors(width):
                        _add(long + left, first, used, strip.load(first))


def _add(sums: Pointer, first: int, count: int | None, short: Vector) -> None:
    sums.store(first, sums.load(first, count) + convert(short, "double"), count)
