"""Copying a box between two strided arrays, converting its type: all packing and unpacking.

A box has the axes (sample, depth, height, width, channel). An array of *lines* is contiguous along
the width, as channels-first is, and an array of *points* along the channels.
"""

from enum import IntEnum, auto
from typing import NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import blocks, covering_vectors, dot, grid, overlapping
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    branch,
    cases,
    loop,
    minimum,
    on_stack,
    outlined,
    select,
    shuffle,
    vector_lanes,
)
from gradkernels._cpu.lanes import transpose
from gradkernels._cpu.view import CHANNEL, WIDTH, View

_LONGEST_LINE = 512
"""The most positions that a transposition takes at once. Their offsets fill 4 KiB of the stack."""

MOST_SKIPPED = 4
"""The longest stride along a row whose elements are picked out of whole vectors."""


class _Way(IntEnum):
    """How to copy: whole vectors, strided picks from them, transposed, or single elements."""

    RUNS = auto()
    SKIPPING = auto()
    FROM_LINES = auto()
    TO_LINES = auto()
    ELEMENTS = auto()


def worth_transposing(channels: int, lanes: int) -> bool:
    """Whether there are enough channels for a transposition to beat copying single elements."""
    return 5 * channels > lanes


@outlined
def move(source: View, result: View, sizes: tuple[int, ...]) -> None:
    """result[i] = source[i] throughout a box that is not empty, in the best way for the strides."""
    lanes, (width, channels) = vector_lanes(), sizes[WIDTH:]
    from_lines, from_points = (stride == 1 for stride in source.strides[WIDTH:])
    to_lines, to_points = (stride == 1 for stride in result.strides[WIDTH:])
    along_channels = from_points & to_points & (channels > 1)
    transposes = worth_transposing(channels, lanes)
    way, skip = int(_Way.ELEMENTS), source.strides[WIDTH]
    for fits, better in (
        ((skip > 1) & (skip <= MOST_SKIPPED) & to_lines & (width >= lanes), _Way.SKIPPING),
        (from_lines & to_points & transposes, _Way.FROM_LINES),
        (from_points & to_lines & transposes, _Way.TO_LINES),
        (along_channels | (from_lines & to_lines), _Way.RUNS),
    ):
        way = select(fits, int(better), way)

    def innermost_last(values: tuple[int, ...]) -> tuple[int, ...]:
        width_last = values[CHANNEL], *values[:CHANNEL]
        return tuple(select(along_channels, *pair) for pair in zip(values, width_last, strict=True))

    old, new = (View(view.memory, innermost_last(view.strides)) for view in (source, result))
    for chosen in cases(way, list(map(int, _Way))):
        if chosen == _Way.FROM_LINES:
            _transpose(source, result, sizes, True)
        elif chosen == _Way.TO_LINES:
            _transpose(result, source, sizes, False)
        else:
            _copy(old, new, innermost_last(sizes), _Way(chosen))


@outlined
def _copy(source: View, result: View, sizes: tuple[int, ...], way: _Way) -> None:
    """Copy row by row along the last axis. Rows that adjoin in both arrays are copied as one."""
    lanes, (*outer, rows, length) = vector_lanes(), sizes
    if way is _Way.RUNS:
        joined = (source.strides[-2] == length) & (result.strides[-2] == length)
        rows, length = select(joined, 1, rows), select(joined, rows * length, length)
    for index in grid(*outer, rows):
        old, new = source.at(index).memory, result.at(index).memory
        if way is _Way.RUNS:
            for offset, count in covering_vectors(length):
                new.prefetch_store(offset + 4 * lanes)
                new.store(offset, old.load(offset, count), count)
        elif way is _Way.SKIPPING:
            for stride in cases(source.strides[-1], range(2, MOST_SKIPPED + 1)):
                for offset in overlapping(length, lanes):
                    new.store(offset, _picked(old + stride * offset, stride))
        else:
            for i in loop(length):
                new[i * result.strides[-1]] = old[i * source.strides[-1]]


def _picked(memory: Pointer, stride: int) -> Vector:
    """A vector of every `stride`-th element. The last load starts early, so as not to overrun."""
    lanes = vector_lanes()
    picked = memory.load(0)
    for part in range(1, stride):
        start = min(part * lanes, (stride - 1) * (lanes - 1))
        own = range(start, start + lanes)
        kept = [i * (stride if part == 1 else 1) % lanes for i in range(lanes)]
        picks = [
            lanes + own.index(i * stride) if i * stride in own else kept[i] for i in range(lanes)
        ]
        picked = shuffle(picked, memory.load(start), picks)
    return picked


@outlined
def _transpose(lines: View, points: View, sizes: tuple[int, ...], from_lines: bool) -> None:
    """Transpose between `lines`, contiguous along the width, and `points`, along the channels.

    Rows and planes that follow each other in `lines` make one long line, so that short rows fill
    the lanes too. A table says where each of its positions lies in `points`.
    """
    samples, depth, height, width, channels = sizes
    columns = minimum(width, _LONGEST_LINE)
    rows = select(lines.strides[2] == columns, minimum(height, _LONGEST_LINE // columns), 1)
    planes = minimum(depth, _LONGEST_LINE // (rows * columns))
    planes = select((lines.strides[1] == rows * columns) & (rows == height), planes, 1)
    places, filled = on_stack(_LONGEST_LINE, DType.INT64), Var(0)
    for index in grid(planes, rows, columns):
        places[filled.value] = dot(index, points.strides[1:CHANNEL])
        filled.value += 1
    for sample in loop(samples):
        for plane, plane_count in blocks(depth, planes):
            for row, row_count in blocks(height, rows):
                for column, column_count in blocks(width, columns):
                    corner = sample, plane, row, column
                    line = _Line(lines.at(corner), points.at(corner).memory, places, from_lines)
                    line.copy(plane_count * row_count * column_count, channels)


class _Line(NamedTuple):
    """A run of positions to transpose. Position p lies at `places[p]` in `points`."""

    lines: View
    points: Pointer
    places: Pointer
    from_lines: bool

    def copy(self, length: int, channels: int) -> None:
        lanes = vector_lanes()
        for is_large in branch((length >= lanes) & (channels >= lanes)):
            if is_large:
                for channel in overlapping(channels, lanes):
                    for position in overlapping(length, lanes):
                        self._square(position, None, channel, None)
            else:
                for channel, channel_count in blocks(channels, lanes):
                    for position, position_count in blocks(length, lanes):
                        self._square(position, position_count, channel, channel_count)

    def _square(
        self, position: int, positions: int | None, channel: int, channels: int | None
    ) -> None:
        """Transpose a square of lanes × lanes. A partial one repeats its last row."""

        def indices(first: int, count: int | None) -> list[int]:
            every = range(vector_lanes())
            return [first + (i if count is None else minimum(i, count - 1)) for i in every]

        pitch = self.lines.strides[CHANNEL]
        lines = [self.lines.memory + (c * pitch + position) for c in indices(channel, channels)]
        points = [self.points + (self.places[p] + channel) for p in indices(position, positions)]
        sides = [(lines, positions), (points, channels)]
        (sources, read), (results, written) = sides if self.from_lines else reversed(sides)
        for result in results:
            result.prefetch_store(0 if self.from_lines else 2 * vector_lanes())
        transposed = transpose([source.load(0, read) for source in sources])
        stores = list(zip(results, transposed, strict=True))
        # Backwards, the right value of a repeated row is the last to be stored.
        for result, value in stores if written is None else reversed(stores):
            result.store(0, value, written)
