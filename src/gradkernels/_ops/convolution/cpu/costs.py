"""The terms of the cost model that all designs share, in the cycles of `prices.py`.

Sizes may be arrays, one for each candidate brick.
"""

import math
from typing import Any

import numpy as np

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, round_up
from gradkernels._cpu.move import worth_transposing
from gradkernels._cpu.product import ROW_MULTIPLE, SHORT_SUM, Lanes, panel_width
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import FeatureMap, Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.prices import prices
from gradkernels._ops.convolution.cpu.tasks import Brick

MOST_SCRATCH_BYTES = 48 << 20
"""The limit on a thread's patches, levels and sums. With the smaller buffers, a thread then stays
under 64 MiB."""


def overflow(floats: Any) -> Any:
    """The halvings that would make `floats` elements fit half the second-level cache."""
    halves = 8 * floats / target.current().cache_bytes
    return math.log2(max(halves, 1)) if type(halves) is float else np.log2(np.maximum(halves, 1))


def product_cycles(lanes: Lanes, rows: Any, columns: int, depth: Any) -> Any:
    """What `multiply` takes."""
    width = panel_width(lanes, columns)
    if lanes is Lanes.COLUMNS:
        per_step = width / 2 + prices().broadcast
    else:
        per_step = width / 2 + prices().shifted_vector
        per_step *= prices().summed_lanes if lanes is Lanes.DEPTH else 1
    per_row = depth * per_step + ceil_div(depth, SHORT_SUM) * (width + 2) * prices().tile_store
    return prices().product_call + round_up(rows, ROW_MULTIPLE) * per_row * columns / width


def moving_cycles(
    tensor: FeatureMap,
    sides: Brick,
    channels: int,
    planar: bool,
    picks: bool = False,
    in_place: bool = False,
) -> Any:
    """What packing or unpacking a box takes: vectors moved, bytes fetched and jumps in memory.

    A `planar` patch has a plane for each channel. `picks` says that it skips along the width.
    """
    lanes, rows = target.current().lanes, math.prod(sides[:WIDTH])
    points, transposes = rows * sides[WIDTH], planar == tensor.channels_last and tensor.channels > 1
    per_vector = prices().transposed_vector if transposes else prices().copied_vector
    work: Any
    if in_place:
        work = 0
    elif (transposes and not worth_transposing(channels, lanes)) or (
        picks and not tensor.channels_last
    ):
        work = prices().single_element * points * channels
    elif planar:
        lines = round_up(channels, lanes) if transposes else channels
        work = rows * lines * (ceil_div(sides[WIDTH], lanes) * per_vector + 2)
    else:
        work = points * ceil_div(channels, lanes) * per_vector
    # Some of a position's channels cost a cache line more than their share.
    elements = points * (min(channels + 16, tensor.channels) if tensor.channels_last else channels)
    if tensor.channels_last and channels < tensor.channels:
        work = work + prices().partial_position * points
    jumps, is_whole = (1 if tensor.channels_last else channels) * sides[0], True
    for axis in (3, 2):
        is_whole = is_whole & (sides[axis] >= tensor.sizes[axis])
        jumps = jumps * np.where(is_whole, 1, sides[axis - 1])
    return prices().patch + work + prices().fetched_element * elements + prices().jump * jumps


def least_moving_cycles(geometry: Geometry, *in_place: bool) -> float:
    """What fetching each activation once takes in the best case, and packing it unless in place."""
    groups, *channels = geometry.channels
    copying = prices().copied_vector / target.current().lanes
    return sum(
        math.prod(geometry.positions)
        * groups
        * count
        * (prices().fetched_element + copying * (not free))
        for count, free in zip(channels, in_place or (False, False), strict=True)
    )


def writing_cycles(geometry: Geometry, step: PerChannelAxis) -> float:
    """What writing a block of the filter gradient takes. Short pieces of it cost whole lines."""
    _, strides, tap_stride, *_ = geometry.filter
    sides = step.inputs, min(step.outputs, geometry.channels.outputs), geometry.taps
    piece = 1
    for stride, side in sorted(zip((*strides[1:], tap_stride), sides, strict=True)):
        piece *= side if stride == piece else 1
    elements = step.groups * math.prod(sides)
    return elements * (
        prices().partial_vector / target.current().lanes + prices().partial_line / piece
    )


def packing_cycles(weights: int) -> float:
    """What putting so many of a filter's elements in order for a direct forward takes."""
    spilled = prices().spilled_weight * min(overflow(weights), 3)
    return float(weights * (prices().packed_weight + spilled))
