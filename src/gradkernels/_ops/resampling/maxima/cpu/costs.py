"""Rough cycles on one thread, which choose between the kernels. They were timed on Zen 4."""

import math
from collections.abc import Sequence

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, narrowest_lanes
from gradkernels._ops.resampling.maxima.cpu.scatter import Tile
from gradkernels._ops.resampling.maxima.problem import Axis

LONGEST_STRIDE = 8
"""Along channels-first rows. Beyond it, sorting whole vectors into phases no longer pays."""

_MOST_HELD = 27
"""Pairs of vectors that `Spread` may hold, which bounds the size of its code."""

_LONGEST_TABLE = 1 << 20
_LONGEST_REACH = 256
"""Of `SpreadAlongRows`: its table of columns, and what it may copy to the stack."""

_FIRST_CACHE_FLOATS = 8192
_LAST_CACHE_BYTES = 16 << 20
"""From this size on, clearing dx and adding to it are two trips to memory."""


def _taps(axes: Sequence[Axis]) -> int:
    """The most cells in a window."""
    return math.prod(min(axis.kernel, ceil_div(axis.input, axis.dilation)) for axis in axes)


def is_mostly_padding(axis: Axis) -> bool:
    """Whether a window has more taps for each cell that it can meet than a vector has lanes."""
    return axis.kernel > target.current().lanes * _taps([axis])


def along_channels(shape: Geometry) -> float:
    """Of the forward, for a window in all its channels."""
    return 15 + 4 * ceil_div(shape.channels, narrowest_lanes(shape.channels)) * _taps(shape.axes)


def along_rows(shape: Geometry) -> float:
    """Of the forward, for a window."""
    width, lanes = shape.width, narrowest_lanes(shape.width.output)
    tap = 4 + width.stride if width.stride <= LONGEST_STRIDE else 3 * lanes
    vector = 15 + _taps(shape.axes[:2]) * width.kernel * tap
    return ceil_div(width.output, lanes) * vector / width.output


def along_taps(shape: Geometry) -> float:
    """Of the forward, for a window."""
    vectors = ceil_div(_taps([shape.width]), target.current().lanes)
    return 40 + 7 * _taps(shape.axes[:2]) * vectors


def spread_lanes(shape: Geometry) -> int:
    """Whole vectors must cover the channels, or a winner would be counted twice."""
    if shape.channels > 1:
        return math.gcd(shape.channels, target.current().lanes)
    return narrowest_lanes(ceil_div(shape.width.input, shape.width.stride))


def spread(shape: Geometry) -> float:
    """Of the whole gradient; infinite if `Spread` cannot compute it."""
    depth, height, width = shape.axes
    lanes, is_last = spread_lanes(shape), shape.channels > 1
    held = depth.overlap * height.overlap * (width.overlap if is_last else width.kernel)
    if held > _MOST_HELD or lanes < 4 or shape.index_type != "i32":
        return math.inf
    if is_last:
        vector = 9 * held * shape.windows + (3 + 1.5 * held) * shape.cells
        return shape.planes * shape.channels // lanes * vector
    steps = ceil_div(width.input, width.stride)
    if width.stride > LONGEST_STRIDE or width.reach > _LONGEST_REACH:
        return math.inf
    if steps * width.kernel > _LONGEST_TABLE:
        return math.inf
    vectors = ceil_div(steps, lanes)
    loads = depth.output * height.output * (10 + vectors * (12 + 4 * held))
    stores = depth.input * height.input * vectors * (4 * width.stride + 1.5 * held)
    return shape.planes * (loads + stores)


def _visits(axis: Axis, step: int) -> float:
    """How many tiles of this length go through a window, on average."""
    if step >= axis.input or (axis.overlap == 1 and not (axis.padding or step % axis.stride)):
        return 1
    return min(1 + axis.reach / step, ceil_div(axis.input, step))


def scatter(shape: Geometry, tile: Tile | None = None) -> float:
    """Of the whole gradient. Without a tile, the least that it can be."""
    cell, visits = 0.9 if 4 * shape.elements >= _LAST_CACHE_BYTES else 0.45, 1.0
    if tile is not None:
        cell += 0.2 * (math.prod(tile) > _FIRST_CACHE_FLOATS)
        visits = math.prod(map(_visits, shape.axes, tile[1:4]))
    cycles = cell * shape.elements + 4 * visits * shape.planes * shape.windows * shape.channels
    return cycles * (1.5 if tile and tile.channels < shape.channels else 1)


def rival(shape: Geometry, element_bytes: int) -> float:
    """Of a gradient that clears all of dx and then adds to it in its own type, as PyTorch's."""
    size, terms = shape.elements * element_bytes, shape.planes * shape.windows * shape.channels
    byte, term = 0.45 if size >= _LAST_CACHE_BYTES else 0.06, 4.5 if element_bytes == 4 else 8
    return byte * size + term * terms
