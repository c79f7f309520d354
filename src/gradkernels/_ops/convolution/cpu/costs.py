"""The cost model's constants, and the terms that all designs share.

A cycle is the time of two vector multiply-adds. Sizes may be arrays, one for each candidate brick.
"""

import math
from typing import Any

import numpy as np

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, round_up
from gradkernels._cpu.move import worth_turning
from gradkernels._cpu.product import ROW_MULTIPLE, SHORT_SUM, Lanes, panel_width
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import Activation, Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Brick


class Cycles:
    """What each kind of work costs, on AMD Zen 5. tools/fit_costs.py fits them on another CPU."""

    product_call = 100.0
    tile_store = 2.0
    """For each vector of a register tile, and twice more for each of its rows."""
    broadcast = 0.15
    """For each scalar of the left matrix, besides its multiply-adds."""
    shifted_vector = 1.0
    """The same for a vector of positions, which straddles two cache lines."""
    channel_vector = 0.7
    """The same for a vector of a depthwise layer's channels."""
    summed_lanes = 1.3
    """A factor on products of two matrices of vectors, both from the second-level cache."""
    crowding = 0.08
    """The share by which a direct product slows down when its patches outgrow the cache."""
    listed_row = 2.0
    patch = 300.0
    copied_vector = 2.0
    transposed_vector = 4.0
    single_element = 1.5
    fetched_element = 0.25
    """From beyond the second-level cache."""
    jump = 60.0
    """The latency that shows where a patch's part of the tensor stops being contiguous."""
    spilled_patch = 2.0
    """For a vector of a direct patch, and each doubling of the patches beyond the cache."""
    packed_weight = 0.5
    spilled_weight = 0.2
    """Besides, for each doubling of the packed filter beyond half the second-level cache."""
    reread_weight = 0.1
    """Every brick of a direct forward goes through the packed filter."""
    transformed_vector = 2.5
    """Written to a level of Winograd's scratch and read again, in cache."""
    spilled_vector = 1.7
    """The same, for each doubling of the scratch beyond half the second-level cache."""
    distant_vector = 1.5
    """And besides, for each doubling beyond four such caches."""
    stored_vector = 1.7
    """For each such doubling of an array that all tasks share, at the points."""
    prefetched_vector = 0.5
    staged_vector = 6.0
    """Of the filter, between its own format and a ladder's."""
    filter_vector = 1.7
    """Written to a level of the filter's ladder and read again."""
    task = 2000.0
    partial_vector = 12.0
    """Of a filter gradient's partial sum: writing it, and adding it in later."""
    partial_line = 10.0
    """For each piece of a filter gradient that a task writes, besides its elements."""


def overflow(floats: Any) -> Any:
    """The halvings that would make `floats` elements fit half the second-level cache."""
    return np.log2(np.maximum(8 * floats / target.current().cache_bytes, 1))


def product_cycles(lanes: Lanes, rows: Any, columns: int, depth: Any, window: int = 1) -> Any:
    """What `multiply` takes."""
    width = panel_width(lanes, columns)
    if lanes is Lanes.COLUMNS:
        per_step = width / 2 + Cycles.broadcast
    elif lanes is Lanes.DIAGONAL:
        per_step = width / 2 + Cycles.channel_vector / window
    else:
        per_step = width / 2 + Cycles.shifted_vector
        per_step *= Cycles.summed_lanes if lanes is Lanes.DEPTH else 1
    per_row = depth * per_step + np.ceil(depth / SHORT_SUM) * (width + 2) * Cycles.tile_store
    return Cycles.product_call + round_up(rows, ROW_MULTIPLE) * per_row * columns / width


def moving_cycles(
    tensor: Activation,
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
    points, turns = rows * sides[WIDTH], planar == tensor.channels_last and tensor.channels > 1
    per_vector = Cycles.transposed_vector if turns else Cycles.copied_vector
    if in_place:
        work = 0
    elif (turns and not worth_turning(channels, lanes)) or (picks and not tensor.channels_last):
        work = Cycles.single_element * points * channels
    elif planar:
        lines = round_up(channels, lanes) if turns else channels
        work = rows * lines * (ceil_div(sides[WIDTH], lanes) * per_vector + 2)
    else:
        work = points * ceil_div(channels, lanes) * per_vector
    # Some of a position's channels cost a cache line more than their share.
    elements = points * (min(channels + 16, tensor.channels) if tensor.channels_last else channels)
    jumps, is_whole = (1 if tensor.channels_last else channels) * sides[0], True
    for axis in (3, 2):
        is_whole = is_whole & (sides[axis] >= tensor.sizes[axis])
        jumps = jumps * np.where(is_whole, 1, sides[axis - 1])
    return Cycles.patch + work + Cycles.fetched_element * elements + Cycles.jump * jumps


def least_moving_cycles(geometry: Geometry, *in_place: bool) -> float:
    """What fetching each activation once takes in the best case, and packing it unless in place."""
    (groups, *channels), copying = geometry.channels, Cycles.copied_vector / target.current().lanes
    return sum(
        math.prod(geometry.positions)
        * groups
        * count
        * (Cycles.fetched_element + copying * (not free))
        for count, free in zip(channels, in_place or (False, False), strict=True)
    )


def writing_cycles(geometry: Geometry, step: PerChannelAxis) -> float:
    """What writing a block of the filter gradient takes. Short pieces of it cost whole lines."""
    _, strides, tap_stride, _ = geometry.filter
    sides = step.inputs, min(step.outputs, geometry.channels.outputs), geometry.taps
    piece = 1
    for stride, side in sorted(zip((*strides[1:], tap_stride), sides, strict=True)):
        piece *= side if stride == piece else 1
    elements = step.groups * math.prod(sides)
    return elements * (Cycles.partial_vector / target.current().lanes + Cycles.partial_line / piece)
