"""The banded matrices of pooling and resizing, as the tables that the Triton kernels read."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._gpu.tiles import ceiling
from gradkernels._ops.resampling.bands import Band, Separable, enumerate_taps, identity

FEW_CHANNELS = 8
"""The number of channels below which a pixel fills no 32-byte sector, in any type."""

_MERGED_POSITIONS = 4096
"""The most positions of a volume that is made one row. Larger ones have long enough rows."""


class Columns(NamedTuple):
    """A `Separable` whose columns are the width's positions, times the channels if few."""

    outer: int
    depth: Band
    height: Band
    width: Band
    """The band over a row's columns, in which the taps of a window lie `interleaved` apart."""
    interleaved: int
    inner: int
    divisors: NumpyArray | None = None
    """What the sums are divided by: a factor for each column, then each height, then each depth."""

    @property
    def rows(self) -> int:
        """The number of rows in the result."""
        return self.outer * self.depth.size * self.height.size


def in_columns(mapping: Separable) -> Columns:
    """Arrange a map so that its tiles have long runs of contiguous memory."""
    channels, divisors = mapping.inner if mapping.inner < FEW_CHANNELS else 1, None
    depth, height, width = mapping.bands if mapping.division else _merge_broadcast(mapping.bands)
    if mapping.division:
        by_depth, by_height, by_width = mapping.division.divisors
        divisors = np.concatenate([np.repeat(by_width, channels), by_height, by_depth])
    start = (width.start[:, None] * channels + np.arange(channels)).ravel()
    count, first = np.repeat(width.count, channels), np.repeat(width.first, channels)
    size = width.source_size * channels
    joined = Band(size, start, count, first, width.weights, width.weight_step)
    inner = mapping.inner // channels
    return Columns(mapping.outer, depth, height, joined, channels, inner, divisors)


def _merge_broadcast(bands: tuple[Band, ...]) -> tuple[Band, ...]:
    """The bands of global pooling's gradient, with a small volume flattened into one row."""
    size = math.prod(band.size for band in bands)
    if size > _MERGED_POSITIONS or any(b.source_size > 1 or not b.count.all() for b in bands):
        return bands
    weights = functools.reduce(np.kron, [band.weights[band.first] for band in bands])
    ones = np.ones(size, np.int64)
    return identity(1), identity(1), Band(1, 0 * ones, ones, np.arange(size), weights)


def sizes(columns: Columns) -> dict[str, int]:
    """The sizes of source and result, by the kernels' names for them."""
    bands = {"depth": columns.depth, "height": columns.height, "columns": columns.width}
    of_source = {f"source_{name}": band.source_size for name, band in bands.items()}
    of_result = {f"result_{name}": band.size for name, band in bands.items()}
    return of_source | of_result


def windows(columns: Columns) -> tuple[NumpyArray, NumpyArray, int]:
    """The bands of width, height and depth end to end: their windows, weights and weight step.

    The windows are three rows, of starts, counts and first weights, padded to whole vectors.
    """
    bands = columns.width, columns.height, columns.depth
    offsets = np.cumsum([0, *(len(band.weights) for band in bands)])
    entries = np.hstack(
        [[b.start, b.count, b.first + offset] for b, offset in zip(bands, offsets, strict=False)]
    )
    (weight_step,) = {band.weight_step for band in bands if band.count.max() > 1} or {1}
    padded = np.pad(entries, [(0, 0), (0, -entries.shape[1] % 4)])
    return padded, np.concatenate([band.weights for band in bands]), weight_step


def spans(columns: Columns, block: int, vector: int) -> NumpyArray:
    """Where the source columns of each `block` results begin and end, at whole vectors."""
    band = columns.width
    firsts = np.arange(0, band.size, block)
    ends = band.start + (band.count - 1) * columns.interleaved + 1
    used = band.count > 0
    end = np.maximum.reduceat(np.where(used, ends, 0), firsts)
    begin = np.minimum.reduceat(np.where(used, band.start, band.source_size), firsts)
    begin = np.minimum(begin, end)
    return np.stack([begin - begin % vector, end + -end % vector], axis=1)


def dense_blocks(columns: Columns, block: int, begins: NumpyArray, span: int) -> NumpyArray:
    """The width band as [block of results, source column from that block's begin, result]."""
    band = columns.width
    _, result, tap = enumerate_taps(band.count)
    source = band.start[result] + tap * columns.interleaved - begins[result // block]
    blocks = np.zeros((ceiling(band.size, block), span, block), np.float32)
    weights = band.weights[band.first[result] + tap * band.weight_step]
    blocks[result // block, source, result % block] = weights
    return blocks
