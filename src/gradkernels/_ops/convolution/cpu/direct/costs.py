"""What the two patches of a direct brick cost, in either direction."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradkernels._cpu.move import MOST_SKIPPED
from gradkernels._ops.convolution.cpu.costs import MOST_SCRATCH_BYTES, moving_cycles, overflow
from gradkernels._ops.convolution.cpu.direct.layout import Layout
from gradkernels._ops.convolution.cpu.direct.routes import Route
from gradkernels._ops.convolution.cpu.geometry import PerChannelAxis
from gradkernels._ops.convolution.cpu.prices import prices
from gradkernels._ops.convolution.cpu.tasks import Brick


class PatchCosts(NamedTuple):
    """The costs of a brick's two patches, as arrays with an element for each candidate brick."""

    positions: Any
    """The length of `SourcePatch.positions`."""
    source_cycles: Any
    result_cycles: Any
    slowdown: Any
    """The factor by which the arithmetic slows down, once the patches outgrow the cache."""


def _source_cycles(layout: Layout, lengths: Brick, channels: int, in_place: bool) -> Any:
    """What packing a segment takes. A thin layer picks each phase of a stride out of whole rows."""
    tensor, taps = layout.geometry.source, layout.geometry.axes[-1]
    skip = taps.source_stride if layout.thin else 1
    singly = skip > MOST_SKIPPED or (skip > 1 and taps.positions < layout.vector)
    cycles = moving_cycles(tensor, lengths, channels, layout.is_planar(channels), singly, in_place)
    return cycles if tensor.channels_last else cycles * ((1 + skip) / 2)


def patch_costs(layout: Layout, brick: Brick, step: PerChannelAxis, route: Route) -> PatchCosts:
    """Price the patches for a block of `step` channels."""
    geometry, (segments, lengths) = layout.geometry, layout.source_extent(brick)
    sources = min(layout.block_sources(step), geometry.source.channels)
    results = min(step.groups * step.outputs, geometry.result.channels)
    positions, sides = math.prod(brick), list(brick)
    reads, writes = route.reads_in_place, route.writes_in_place
    if layout.thin:
        positions = brick[0] * brick[1] * layout.plane_vectors(brick, lengths[-1])
    for axis, (taps, together) in enumerate(zip(geometry.axes, route.interleaved, strict=True)):
        if together and taps.result_stride > 1:
            sides[axis + 1] = sides[axis + 1] * taps.result_stride
    source_room = segments * math.prod(lengths) * sources * (not reads)
    room = source_room + math.prod(sides) * results * (not writes)
    if not route.reads_padding:
        lengths = list(map(np.minimum, lengths, geometry.source.sizes))
    singly = layout.thin and geometry.axes[-1].result_stride > 1
    source = segments * _source_cycles(layout, lengths, sources, reads)
    result = moving_cycles(geometry.result, sides, results, layout.thin, singly, writes)
    floats = segments * math.prod(lengths) * sources, math.prod(sides) * results
    # What is being fetched for the next brick takes as much of the cache again.
    halvings = overflow(2 * sum(floats))
    spilled = prices().spilled_patch / layout.vector * np.minimum(halvings, 3)
    slowdown = 1 + prices().crowding * halvings**1.5
    # Some brick must be chosen, so one that takes too much scratch is only made hopeless.
    source = source + np.where(4 * room > MOST_SCRATCH_BYTES, 1e6 * room, 0)
    return PatchCosts(
        positions, source + floats[0] * spilled, result + floats[1] * spilled, slowdown
    )
