"""Nearest resizing, and the gradient of pooling whose windows do not overlap.

Every result is one source element times a weight, or over a divisor, or zero. So there are no
passes and no scratch, and the result is written from its first element to its last.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import fill_zeros, overlapping
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    branch,
    loop,
    minimum,
    outlined,
    select,
    vector_lanes,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import permute
from gradkernels._cpu.program import Memory, Step, table
from gradkernels._ops.resampling.bands import Separable
from gradkernels._ops.resampling.cpu.tasks import RowTasks

_TASK_ELEMENTS = 1 << 14
"""The results that a task writes: 64 KiB in float32."""

_LONG_RUN_VECTORS = 3
"""The fewest vectors filled with one value that are better written without permutations."""

_LONGEST_JOINED_ROW = 2048
"""The most elements of a row joined from several axes: its tables fit the first-level cache."""

_Weigh: TypeAlias = Callable[[Any, Any], Any]
"""How a source value and its weight give a result: a product, a quotient or a copy."""


def _unweighted(value: Any, _: Any) -> Any:
    """The `_Weigh` of a map that only copies, and so keeps every bit."""
    return value


class _Picks(NamedTuple):
    """Each result's source (-1 for none) and weight along an axis, in arrays or in tables."""

    source_size: int
    source: Any
    weight: Any

    def in_tables(self) -> "_Picks":
        return _Picks(self.source_size, table(self.source), table(self.weight, DType.FLOAT32))

    @staticmethod
    def of(mapping: Separable, axis: int) -> "_Picks":
        """The picks along one of a map's axes. If it has a division, the weights are divisors."""
        band, division = mapping.bands[axis], mapping.division
        used = band.count > 0
        if division is None:
            weights = band.weights[np.where(used, band.first, 0)] if len(band.weights) else 0.0
        else:
            places = np.where(used, band.start, 0) if division.of_source else slice(None)
            weights = division.divisors[axis][places].astype(np.float64)
        return _Picks(band.source_size, np.where(used, band.start, -1), np.where(used, weights, 1))

    def times(self, inner: "_Picks") -> "_Picks":
        """The picks of this axis and the `inner` one after it, flattened into one axis."""
        both = np.add.outer(self.source * inner.source_size, inner.source)
        source = np.where(np.minimum.outer(self.source, inner.source) < 0, -1, both).ravel()
        weight = np.outer(self.weight, inner.weight).ravel()
        return _Picks(self.source_size * inner.source_size, source, weight)


def _unchanged(size: int) -> _Picks:
    return _Picks(size, np.arange(size), np.ones(size))


@dataclass(frozen=True)
class CopiedRow:
    """A row with at least a vector of channels: each position's are scaled and copied."""

    source_length: int
    length: int
    columns: int
    width: _Picks
    inner: int
    lanes: Const[int]

    def write(self, source: Pointer, scale: float, weigh: _Weigh, result: Pointer) -> None:
        for column in loop(self.columns):
            position, channels = self.width.source[column], result + column * self.inner
            for is_used in branch(position >= 0):
                if is_used:
                    weight = scale * self.width.weight[column]
                    for offset in overlapping(self.inner, self.lanes):
                        value = source.load(position * self.inner + offset, lanes=self.lanes)
                        channels.store(offset, weigh(value, weight))
                else:
                    fill_zeros(channels, self.inner)


@dataclass(frozen=True)
class PermutedRow:
    """A row with fewer channels than lanes: each vector is a permuted vector of the source."""

    source_length: int
    length: int
    window: Pointer
    picks: Pointer
    weights: Pointer
    """For each vector: where its source vector starts, a lane of that or -1, and the weights."""
    is_short: bool
    """Whether the row or the source's is shorter than a vector."""

    @staticmethod
    def of(row: _Picks, lanes: int) -> "PermutedRow | None":
        """The tables for a row; None if one of its vectors reads more than a source vector."""
        length = len(row.source)
        starts = np.maximum(np.minimum(np.arange(0, length, lanes), length - lanes), 0)
        elements = np.minimum(starts[:, None] + np.arange(lanes), length - 1)
        sources = row.source[elements]
        window = np.where(sources < 0, row.source_size, sources).min(axis=1)
        window = np.maximum(np.minimum(window, row.source_size - lanes), 0)
        picks = np.where(sources < 0, -1, sources - window[:, None])
        if picks.max() >= lanes:
            return None
        weights = table(row.weight[elements], DType.FLOAT32)
        tables = table(window), table(picks, DType.INT32), weights
        return PermutedRow(row.source_size, length, *tables, min(length, row.source_size) < lanes)

    def write(self, source: Pointer, scale: float, weigh: _Weigh, result: Pointer) -> None:
        lanes = vector_lanes()
        readable = minimum(self.source_length, lanes) if self.is_short else None
        for is_whole in branch(self.length >= lanes if self.is_short else True):
            for offset in loop(0, self.length, lanes):
                picks = self.picks.load(offset)
                values = permute(source.load(self.window[offset // lanes], readable), picks)
                values = select(picks >= 0, weigh(values, self.weights.load(offset) * scale), 0.0)
                if is_whole:
                    result.store(minimum(offset, self.length - lanes), values)
                else:
                    result.store(0, values, self.length)


@dataclass(frozen=True)
class Spread(Kernel):
    """result = weigh(source, the product of the three axes' weights), or 0, row after row."""

    source: Pointer
    result: Pointer
    depth: _Picks
    height: _Picks
    row: CopiedRow | PermutedRow
    cut: RowTasks
    weigh: _Weigh

    @outlined
    def run(self, task: int) -> None:
        depth, height, row = self.depth, self.height, self.row
        for number, outer, d, h, _, _ in self.cut.rows_of(task):
            result = self.result + number * row.length
            for is_used in branch((depth.source[d] | height.source[h]) >= 0):
                if is_used:
                    top = (outer * depth.source_size + depth.source[d]) * height.source_size
                    source = self.source + (top + height.source[h]) * row.source_length
                    row.write(source, depth.weight[d] * height.weight[h], self.weigh, result)
                else:
                    fill_zeros(result, row.length)


def _longest_row(axes: list[_Picks], lanes: int) -> tuple[PermutedRow, int]:
    """A row of as many of the last `axes` as fit, at least two; and the number of axes left."""
    picks, left = axes[-2].times(axes[-1]), len(axes) - 2
    row = PermutedRow.of(picks, lanes)
    if row is None:
        raise DeclinedError("a vector of the result reads more than a vector of the source")
    while left and row.length * len(axes[left - 1].source) <= _LONGEST_JOINED_ROW:
        picks = axes[left - 1].times(picks)
        longer = PermutedRow.of(picks, lanes)
        if longer is None:
            break
        row, left = longer, left - 1
    return row, left


def plan(mapping: Separable, memory: Memory) -> tuple[str, list[Step]]:
    """Plan `Spread`, if every result has at most one source."""
    if any(band.count.max() > 1 for band in mapping.bands):
        raise DeclinedError("some results have several sources")
    lanes = target.current().lanes
    division, along = mapping.division, mapping.bands[-1]
    is_long = mapping.inner == 1 and along.size >= _LONG_RUN_VECTORS * lanes * along.source_size
    if is_long and not memory.setting.forced:
        raise DeclinedError("its tables would be larger than the runs that they describe")
    depth, height, width = (_Picks.of(mapping, axis) for axis in range(3))
    copies = division is None and all((it.weight == 1).all() for it in (depth, height, width))
    source, inner = memory.array(mapping.source), mapping.inner
    volume = math.prod(band.size for band in mapping.bands) * inner
    elements = mapping.outer * volume
    # A plain copy moves two half-precision channels as one float32 word, with no conversion.
    is_half = source.dtype.size == 2 and source.dtype is memory.array(mapping.result).dtype
    in_pairs = copies and is_half and inner % 2 == 0 and inner >= lanes
    per_word = 2 if in_pairs else 1
    row: CopiedRow | PermutedRow
    if inner >= lanes:
        words, run = inner // per_word, inner
        lengths = along.source_size * words, along.size * words
        narrowed = lanes if words >= lanes else lanes // 2
        row = CopiedRow(*lengths, along.size, width.in_tables(), words, narrowed)
    else:
        # Several small volumes make a row too, as in global pooling.
        volumes = math.gcd(mapping.outer, 1 << (_LONGEST_JOINED_ROW // 2 // volume).bit_length())
        axes = [_unchanged(volumes), depth, height, width, _unchanged(mapping.inner)]
        row, left = _longest_row(axes, lanes)
        depth, height = (axes[axis] if axis < left else _unchanged(1) for axis in (1, 2))
        run = row.length
    rows = elements // per_word // row.length
    slices, lines = len(depth.source), len(height.source)
    sizes = rows // (slices * lines), slices, lines, 1
    cut = RowTasks.of(sizes, max(_TASK_ELEMENTS // row.length, 1))
    result = memory.written_once(mapping.result, elements, run)
    if in_pairs:
        source, result = (Pointer(DType.FLOAT32, it.address, it.streams) for it in (source, result))
    weigh = _unweighted if copies else operator.truediv if division else operator.mul
    kernel = Spread(source, result, depth.in_tables(), height.in_tables(), row, cut, weigh)
    tiling = f"{cut.tasks} tasks of {cut.rows} rows of {row.length}"
    return tiling, [Step(kernel, cut.tasks, elements / 2)]
