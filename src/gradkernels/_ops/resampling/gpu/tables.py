"""Bands in the forms that the kernels read."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._gpu.tiles import ceiling
from gradkernels._ops.resampling.bands import Band, Separable, enumerate_taps, identity

FEW_CHANNELS = 8
"""Below this, a pixel's channels do not fill a 32-byte sector in any type."""

_MERGED_POSITIONS = 4096
"""Larger volumes have rows that are long enough as they are."""


class Columns(NamedTuple):
    """A separable map whose width axis may have taken in a few channels."""

    outer: int
    depth: Band
    height: Band
    width: Band
    """Over columns: the taps of a window lie `interleaved` apart."""
    interleaved: int
    inner: int

    @property
    def rows(self) -> int:
        """Of the result."""
        return self.outer * self.depth.size * self.height.size


def in_columns(mapping: Separable) -> Columns:
    """Arrange a map so that its tiles have long runs of contiguous memory."""
    depth, height, width = _merge_broadcast(mapping.bands)
    if mapping.inner >= FEW_CHANNELS:
        return Columns(mapping.outer, depth, height, width, 1, mapping.inner)
    channels = mapping.inner
    start = (width.start[:, None] * channels + np.arange(channels)).ravel()
    count, first = np.repeat(width.count, channels), np.repeat(width.first, channels)
    spread = Band(
        width.source_size * channels, start, count, first, width.weights, width.weight_step
    )
    return Columns(mapping.outer, depth, height, spread, channels, 1)


def _merge_broadcast(bands: tuple[Band, ...]) -> tuple[Band, ...]:
    """Global pooling's gradient spreads one value over a small volume: make that volume one row."""
    size = math.prod(band.size for band in bands)
    if size > _MERGED_POSITIONS or any(b.source_size > 1 or not b.count.all() for b in bands):
        return bands
    weights = functools.reduce(np.kron, [band.weights[band.first] for band in bands])
    ones = np.ones(size, np.int64)
    return identity(1), identity(1), Band(1, 0 * ones, ones, np.arange(size), weights)


class GatherTables(NamedTuple):
    """The three bands end to end: columns, heights, depths."""

    entries: NumpyArray
    """Rows of starts, counts and first weights, padded to whole vectors."""
    weights: NumpyArray
    weight_step: int


def windows(columns: Columns) -> GatherTables:
    """What a gather reads."""
    bands = columns.width, columns.height, columns.depth
    offsets = np.cumsum([0, *(len(band.weights) for band in bands)])
    entries = np.hstack(
        [[b.start, b.count, b.first + offset] for b, offset in zip(bands, offsets, strict=False)]
    )
    (weight_step,) = {band.weight_step for band in bands if band.count.max() > 1} or {1}
    padded = np.pad(entries, [(0, 0), (0, -entries.shape[1] % 4)])
    return GatherTables(padded, np.concatenate([band.weights for band in bands]), weight_step)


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
