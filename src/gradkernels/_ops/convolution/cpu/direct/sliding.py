"""The terms of a depthwise layer, which is no matrix product: each lane has a channel of its own.

A *tile* is some positions of one row, for one vector of channels. A *window* is some neighbouring
taps along the width. Each element that a tile reads is loaded once for all the taps of a window:

    column        0 1 2 3 4        a tile of 3 positions, under a window of 3 taps
    position 0    a b c
    position 1      a b c
    position 2        a b c

A column that lies in the padding is skipped, so the source can be read in place.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Ahead, Fetcher
from gradkernels._cpu.indexing import blocks, ceil_div, even_step, grid, vectors
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    cases,
    fma,
    loop,
    maximum,
    minimum,
    outlined,
    pinned,
    select,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.convolution.cpu.direct.runs import EVERYWHERE, AxisRun, within
from gradkernels._ops.convolution.cpu.geometry import Geometry, Taps
from gradkernels._ops.convolution.cpu.prices import prices

_WIDEST_WINDOW = 7
"""The most taps in a window. Their weights and a tile's sums fit in 16 registers."""

_LONGEST_STRIDE = 2
"""The longest stride along the width at which taps share their loads."""

_SHORT_SUM = 32
"""The most windows that are added up in a register."""

_TAP_WORDS, _LISTED_WORDS = 8, 4
"""The words for each of `Sliding.taps`, and for each of `Sliding.listed`."""


def tile_lengths() -> Shape:
    """The positions that tiles are compiled for. A tile takes the shortest length that holds it."""
    return (14, 7) if target.current().registers == 32 else (7,)


def window_widths(taps: Taps, run: AxisRun) -> list[int]:
    """The taps in each window of a run along the width. Dilated taps have a window each."""
    shifts = [taps.shifts[tap] for tap in run.taps]
    count = len(shifts)
    if shifts[-1] - shifts[0] != count - 1 or taps.source_stride > _LONGEST_STRIDE:
        return [1] * count
    step = even_step(count, _WIDEST_WINDOW)
    return [min(step, count - first) for first in range(0, count, step)]


def sliding_cycles(geometry: Geometry, runs: Sequence[AxisRun], sides: Any, channels: int) -> Any:
    """What a box of positions takes in either direction, given the `runs` along the width."""
    price, cpu, taps = prices(), target.current(), geometry.axes[-1]
    tiles = ceil_div(sides[WIDTH], tile_lengths()[0])
    rows, count = geometry.taps // len(taps.shifts), ceil_div(channels, cpu.lanes)
    windows = rows * sum(len(window_widths(taps, run)) for run in runs)
    loads = windows * taps.source_stride * sides[WIDTH] + geometry.taps * tiles
    loads = loads + 2 * (len(geometry.axes[0].shifts) - 1) * sides[WIDTH]  # Planes miss L1.
    stores = math.prod(len(set(axis.phases)) for axis in geometry.axes) * sides[WIDTH]
    each = geometry.taps * sides[WIDTH] / 2 + (loads + 2 * stores) * price.channel_vector
    return math.prod(sides[:WIDTH]) * (count * each + tiles * (windows + 4) * 4 * price.listed_row)


@dataclass(frozen=True)
class Windows:
    """What is compiled into a tile."""

    widths: Const[Shape]
    """The numbers of taps that the windows have."""
    skip: Const[int]
    """The columns from one position to the next."""
    lengths: Const[Shape]


class Sliding(NamedTuple):
    """The windows of a depthwise layer, in tables."""

    windows: Windows
    taps: Pointer
    """For each tap, run by run: the taps of the window that it starts, its offset in the source,
    and the first and the end of the planes, the rows and the columns where it meets no padding."""
    listed: Pointer
    """Scratch for the windows of one tile: their taps, their offsets in the source and in the
    filter, and a bit for each column that is not padding."""
    pitch: int
    """The stride between taps in the filter, whose channels are innermost."""

    @staticmethod
    def of(
        memory: Memory,
        geometry: Geometry,
        runs: Sequence[Sequence[AxisRun]],
        offsets: NumpyArray,
        pitch: int,
        is_strict: bool = False,
    ) -> "Sliding":
        """Make the tables. `offsets` are those of the taps in the source, run by run.

        A short tile of a filter gradient is filled with zeros, which could meet an infinity. If
        `is_strict`, every tile is one position.
        """
        source, along_width = geometry.source, geometry.axes[-1]
        widths = {run.taps: window_widths(along_width, run) for run in runs[-1]}
        kinds = tuple(sorted(set(itertools.chain(*widths.values())), reverse=True))
        skip = along_width.source_stride if kinds[0] > 1 else 1
        spans = [
            [
                EVERYWHERE
                if source.padded_axes
                else within(size, taps.source_stride // unit, shift, EVERYWHERE)
                for shift in taps.shifts
            ]
            for taps, size, unit in zip(geometry.axes, source.sizes[1:], (1, 1, skip), strict=True)
        ]
        words: list[Any] = []
        for planes, rows, columns in itertools.product(*runs):
            starting = [width for width in widths[columns.taps] for _ in range(width)]
            along = planes.taps, rows.taps, list(zip(columns.taps, starting, strict=True))
            for plane, row, (column, width) in itertools.product(*along):
                offset = offsets[len(words) // _TAP_WORDS]
                words += width, offset, *spans[0][plane], *spans[1][row], *spans[2][column]
        listed = memory.scratch(_LISTED_WORDS * geometry.taps, DType.INT64)
        windows = Windows(kinds, skip, (1,) if is_strict else tile_lengths())
        return Sliding(windows, table(np.array(words)), listed, pitch)


class Box(NamedTuple):
    """The positions of one run in one brick, for some channels."""

    source: View
    result: View
    """Both start at the first position, and have the strides between positions."""
    position: Shape
    sizes: Shape
    channels: int
    first_tap: int
    taps: int


class _Tile(NamedTuple):
    """A tile for each vector of a box's channels."""

    listed: Pointer
    end: int
    """The words of `listed` that are filled."""
    source: Pointer
    column: int
    """The stride between columns in the source."""
    result: Pointer
    position: int
    """The stride between positions in the result."""
    positions: int
    channels: int
    weights: Pointer
    pitch: int


@dataclass(frozen=True)
class _Kind:
    windows: Windows
    length: Const[int]


@outlined
def slide(sliding: Sliding, box: Box, weights: Pointer, bias: Pointer | None, ahead: Ahead) -> None:
    """With a `bias`, result = Σ source · weights + bias. Without, weights += Σ source · result.

    The first sum is in the order of the taps, in parts of `_SHORT_SUM` windows. The second adds up
    a tile's positions in order, and then the tiles. The lines `ahead` are fetched meanwhile.
    """
    windows, width = sliding.windows, box.sizes[WIDTH]
    count, lengths = ceil_div(box.channels, vector_lanes()), windows.lengths
    rate, fetched = ceil_div(ahead.listed, math.prod(box.sizes) * count), Var(0)
    for column, positions in blocks(width, ceil_div(width, ceil_div(width, lengths[0]))):
        for index in grid(*box.sizes[:WIDTH]):  # Downwards, so that rows stay in the cache.
            corner = *index, column
            position = [a + b for a, b in zip(box.position, corner, strict=True)]
            end = _list_windows(sliding, box, position[1:], positions)
            tile = _Tile(
                sliding.listed,
                end,
                box.source.at(corner).memory,
                box.source.strides[WIDTH] // windows.skip,
                box.result.at(corner).memory,
                box.result.strides[WIDTH],
                positions,
                box.channels,
                weights,
                sliding.pitch,
            )
            length = select(positions > lengths[-1], lengths[0], lengths[-1])
            for word, words in blocks(maximum(end, 1), _SHORT_SUM * _LISTED_WORDS):
                part = tile._replace(listed=tile.listed + word, end=minimum(words, end))
                addends = None
                if bias:
                    start = bias.moved(select(word == 0, bias.address, tile.result.address))
                    addends = View(start, (select(word == 0, 0, tile.position),))
                for known in cases(length, lengths):
                    lines = ahead.after(fetched.value), select(word == 0, rate * positions, 0)
                    _slide_tile(_Kind(windows, known), part, addends, *lines)
            fetched.value += rate * positions * count


def _list_windows(sliding: Sliding, box: Box, position: Sequence[int], length: int) -> int:
    """List the windows that meet more than padding in a tile, and return the words filled."""
    (plane, row, column), windows = position, sliding.windows
    tap, end = Var(box.first_tap), Var(0)
    with repeat_while(lambda: tap.value < box.first_tap + box.taps):
        width, offset, *ends = (sliding.taps[tap.value * _TAP_WORDS + i] for i in range(_TAP_WORDS))
        with when((plane >= ends[0]) & (plane < ends[1]) & (row >= ends[2]) & (row < ends[3])):
            columns = (length - 1) * windows.skip + width
            low, high = (
                1 << minimum(maximum(it - column * windows.skip, 0), columns) for it in ends[4:]
            )
            for i, word in enumerate((width, offset, tap.value * sliding.pitch, high - low)):
                sliding.listed[end.value + i] = word
            end.value += _LISTED_WORDS
        tap.value += width if len(windows.widths) > 1 else windows.widths[0]
    return end.value


@outlined
def _slide_tile(kind: _Kind, tile: _Tile, addends: View | None, ahead: Ahead, rate: int) -> None:
    length, skip, fetcher = kind.length, kind.windows.skip, Fetcher(ahead, rate)

    def windows(channel: int, count: int | None) -> Iterator[tuple[list[Pointer], Any]]:
        """A run-time loop over the windows: the weight of each tap, and the terms."""
        for word in loop(0, tile.end, _LISTED_WORDS):
            taps, offset, first, bits = (tile.listed[word + i] for i in range(_LISTED_WORDS))
            for width in cases(taps, kind.windows.widths):
                weights = [tile.weights + (first + channel + i * tile.pitch) for i in range(width)]
                yield weights, terms(tile.source + (offset + channel), bits, width, count)

    def terms(
        source: Pointer, bits: Any, width: int, count: int | None
    ) -> Iterator[tuple[int, int, Vector]]:
        """Each position and tap with its element of the source, unless that is padding."""
        for column in range((length - 1) * skip + width):
            places = [(p, column - p * skip) for p in range(length)]
            if places := [(p, tap) for p, tap in places if 0 <= tap < width]:
                with when(bits & (1 << column) != 0):
                    element = source.load(0, count)
                    yield from ((*place, element) for place in places)
            source += tile.column

    for channel, count in vectors(tile.channels):
        fetcher.fetch()
        results = [tile.result + (channel + p * tile.position) for p in range(length)]
        if addends:
            sums = [Var(splat(0.0)) for _ in results]
            for weights, each in windows(channel, count):
                held = [weight.load(0) for weight in weights]
                for position, tap, element in each:
                    sums[position].value = pinned(fma(element, held[tap], sums[position].value))
            for position, (result, sum_) in enumerate(zip(results, sums, strict=True)):
                with when(position < tile.positions):
                    addend = addends.at([position]).memory.load(channel, count)
                    result.store(0, sum_.value + addend, count)
            continue
        held = []
        for position, result in enumerate(results):
            factor = Var(splat(0.0))
            with when(position < tile.positions):
                factor.value = result.load(0, count)
            held.append(factor.value)
        for weights, each in windows(channel, count):
            sums = [Var(splat(0.0)) for _ in weights]
            for position, tap, element in each:
                sums[tap].value = pinned(fma(element, held[position], sums[tap].value))
            for weight, sum_ in zip(weights, sums, strict=True):
                weight.store(0, weight.load(0) + sum_.value)
