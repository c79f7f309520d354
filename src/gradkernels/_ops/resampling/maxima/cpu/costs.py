"""Max pooling's cost model: rough cycles on one thread, as timed on Zen 4, for each kernel."""

import math
from collections.abc import Sequence

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, narrowest_lanes
from gradkernels._ops.resampling.maxima.cpu.scatter import Tile
from gradkernels._ops.resampling.maxima.problem import Axis

LONGEST_STRIDE = 8
"""The longest stride along channels-first rows at which shuffling whole vectors still pays."""

_MOST_HELD = 27
"""The most vectors of indices and dy that `Spread` holds. It bounds the size of its code."""

_LONGEST_TABLE = 1 << 20
_LONGEST_REACH = 256
"""The limits of `SpreadAlongRows`: entries in its table, and elements copied to the stack."""

_FIRST_CACHE_FLOATS = 8192
_LAST_CACHE_BYTES = 16 << 20
"""The size of dx from which clearing it and adding to it are two trips to memory."""


def _taps(axes: Sequence[Axis]) -> int:
    """The most cells in a window."""
    return math.prod(min(axis.kernel, ceil_div(axis.input, axis.dilation)) for axis in axes)


def is_mostly_padding(axis: Axis) -> bool:
    """Whether a window has more taps for each cell that it can meet than a vector has lanes."""
    return axis.kernel > target.current().lanes * _taps([axis])


def along_channels(shape: Geometry) -> float:
    """The cycles of `MaxAlongChannels` for one window in all its channels."""
    return 15 + 4 * ceil_div(shape.channels, narrowest_lanes(shape.channels)) * _taps(shape.axes)


def along_rows(shape: Geometry) -> float:
    """The cycles of `MaxAlongRows` for one window."""
    width, lanes = shape.width, narrowest_lanes(shape.width.output)
    tap = 4 + width.stride if width.stride <= LONGEST_STRIDE else 3 * lanes
    vector = 15 + _taps(shape.axes[:2]) * width.kernel * tap
    return ceil_div(width.output, lanes) * vector / width.output


def along_taps(shape: Geometry) -> float:
    """The cycles of `MaxAlongTaps` for one window."""
    vectors = ceil_div(_taps([shape.width]), target.current().lanes)
    return 40 + 7 * _taps(shape.axes[:2]) * vectors


def spread_lanes(shape: Geometry) -> int:
    """The lanes of `Spread`. They divide the channels, or a winner would be counted twice."""
    if shape.channels > 1:
        return math.gcd(shape.channels, target.current().lanes)
    return narrowest_lanes(ceil_div(shape.width.input, shape.width.stride))


def spread(shape: Geometry) -> float:
    """The cycles of the whole gradient by `Spread`; infinite if that cannot compute it."""
    depth, height, width = shape.axes
    lanes, is_last = spread_lanes(shape), shape.channels > 1
    held = depth.overlap * height.overlap * (width.overlap if is_last else width.kernel)
    if held > _MOST_HELD or lanes < 4 or shape.index_type != "i32":
        return math.inf
    if is_last:
        asked = math.prod(min((it.reach + 1) / it.stride, it.overlap) for it in shape.axes)
        vector = 4.5 * held * shape.windows + (2.5 + 1.5 * asked) * shape.cells
        vector *= 1 if target.current().lanes == 16 else 1.4  # No masks, and fewer registers.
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
    """The cycles of the whole gradient by `Scatter`. Without a tile, the least for any tile."""
    cell, visits = 0.9 if 4 * shape.elements >= _LAST_CACHE_BYTES else 0.45, 1.0
    if tile is not None:
        cell += 0.2 * (math.prod(tile) > _FIRST_CACHE_FLOATS)
        visits = math.prod(map(_visits, shape.axes, tile[1:4]))
    cycles = cell * shape.elements + 4 * visits * shape.results
    return cycles * (1.5 if tile and tile.channels < shape.channels else 1)


def rival(shape: Geometry, element_bytes: int) -> float:
    """The cycles of PyTorch's gradient, which clears all of dx and adds to it in its own type."""
    size, terms = shape.elements * element_bytes, shape.results
    byte, term = 0.45 if size >= _LAST_CACHE_BYTES else 0.06, 4.5 if element_bytes == 4 else 8
    return byte * size + term * terms
