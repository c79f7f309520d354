"""Walking a block of positions with all their channels, whichever of the two is contiguous.

Such a block, a tile, is a matrix in memory. Channels-first its rows are channels, and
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

_PATCH = 32, 1024
"""The rows and columns that are added up in short sums, before those go into float64 ones."""


class Operands(NamedTuple):
    """A span of a tile, and the values of its positions and channels."""

    at: Span
    place: int
    """The span's offset, were the tile contiguous."""
    of_position: list[Vector]
    of_channel: list[Vector]


Summands: TypeAlias = Callable[[Operands], tuple[Sequence[Vector], Sequence[Vector]]]
"""What to add to the sums of a span's positions, and to those of its channels."""


class Tile(NamedTuple):
    """Where a tile lies, and the arrays to read beside it, indexed from its corner."""

    channels_last: bool
    start: int
    pitch: int
    ahead: int
    positions: int
    channels: int
    by_position: tuple[Pointer, ...] = ()
    by_channel: tuple[Pointer, ...] = ()

    def _oriented(self, for_positions: T, for_channels: T) -> tuple[T, T]:
        """A pair for (positions, channels) as one for (rows, columns), or the other way round."""
        pair = for_positions, for_channels
        return pair if self.channels_last else pair[::-1]

    def _row(self, row: int, first: int, size: int) -> Iterator[tuple[Operands, int]]:
        """Each span of a row's `size` columns from `first`, and its distance from `first`."""
        by_row, by_column = self._oriented(self.by_position, self.by_channel)
        _, columns = self._oriented(self.positions, self.channels)
        scalars = [it[row] for it in by_row]
        for at, place in spans(self.start + row * self.pitch + first, size, self.ahead):
            of_row = [splat(scalar, at.lanes) for scalar in scalars]
            of_column = [it.load(first + place, at.used, at.lanes) for it in by_column]
            values = self._oriented(of_row, of_column)
            yield Operands(at, row * columns + first + place, *values), place

    def operands(self) -> Iterator[Operands]:
        """A run-time loop over the tile, in the order of memory."""
        rows, columns = self._oriented(self.positions, self.channels)
        for row in loop(rows):
            for here, _ in self._row(row, 0, columns):
                yield here

    def add_up(
        self,
        summands: Summands,
        sum_type: DType,
        position_sums: Sequence[Pointer],
        channel_sums: Sequence[Pointer],
        patch: tuple[int, int] = _PATCH,
    ) -> None:
        """Add to float64 sums for each position and each channel, a patch at a time."""
        lanes, (rows, columns) = vector_lanes(), self._oriented(self.positions, self.channels)
        row_sums, column_sums = self._oriented(position_sums, channel_sums)
        zeros = convert(splat(0.0), STORED_AS[sum_type])
        stacks = [on_stack(patch[0] * lanes, sum_type) for _ in row_sums]
        strips = [on_stack(patch[1], sum_type) for _ in column_sums]
        for top, height in blocks(rows, patch[0]):
            for left, width in blocks(columns, patch[1]):
                for place in loop(0, width, lanes):
                    for strip in strips:
                        strip.store(place, zeros)
                for index in loop(height):
                    running = [Var(zeros) for _ in stacks]
                    for here, place in self._row(top + index, left, width):
                        of_row, of_column = self._oriented(*summands(here))
                        for short, summand in zip(running, here.at.masked(of_row), strict=True):
                            short.value += fold(summand, lanes)
                        for strip, summand in zip(strips, of_column, strict=True):
                            strip.store(place, strip.load(place, lanes=here.at.lanes) + summand)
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
