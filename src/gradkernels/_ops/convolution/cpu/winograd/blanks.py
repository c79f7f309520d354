"""Keeping a result at exactly zero where its window holds only zeros.

Winograd computes a tile's results together, so each gets rounding noise from its neighbours'
windows. On the zero background of a scan, that noise would pass a ReLU, and then have a gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradkernels._core.arguments import Shape
from gradkernels._cpu import target
from gradkernels._cpu.finite import FiniteWatch
from gradkernels._cpu.indexing import dense_strides, dot, grid, vectors
from gradkernels._cpu.jit import Pointer, Var, loop, outlined, select, splat, vector_lanes, when
from gradkernels._cpu.lanes import any_lane
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.patches import Patch
from gradkernels._ops.convolution.cpu.winograd.tiles import Tiling


@dataclass(frozen=True)
class Occupancy:
    """A count for each position of a brick's source, which tells whether its window is blank.

    `note` sets it to 1 if a channel is not zero. `add_windows` then sums it over each window.
    """

    counts: Pointer
    strides: Shape
    size: int
    windows: tuple[tuple[int, int], ...]
    """For each axis, the taps and the distance between their counts."""

    @staticmethod
    def of(memory: Memory, sides: Shape, tilings: Sequence[Tiling]) -> "Occupancy":
        """For a source patch with these sides."""
        strides, size = dense_strides(sides), math.prod(sides)
        along = zip(tilings, strides[1:], strict=True)
        windows = tuple((tiling.tile.taps, tiling.dilation * stride) for tiling, stride in along)
        return Occupancy(memory.scratch(size + target.current().lanes), strides, size, windows)

    def numbered(self, number: int) -> "Occupancy":
        """One of several that lie side by side."""
        return replace(self, counts=self.counts + number * self.size)

    def row(self, corner: Shape, plane: int, row: int) -> Pointer:
        """The counts along a row of the slab that starts at `corner` of the brick."""
        slab = self.counts + dot(corner, self.strides)
        return slab + dot((plane, row), self.strides[1:WIDTH])


@outlined
def note(occupancy: Occupancy, corner: Shape, slab: Patch) -> None:
    """Mark the positions of a slab of the source that starts at `corner` of the brick."""
    (_, depth, height, width), pitch = slab.lengths, slab.storage.strides[WIDTH]
    for plane, row in grid(depth, height):
        counts = occupancy.row(corner, plane, row)
        line = slab.packed + dot((plane, row), slab.storage.strides[1:WIDTH])
        for column in loop(width):
            counts[column] = 1.0
            with when(any_lane(line.load(column * pitch) != 0.0) == 0):  # Seldom, but for blanks.
                is_occupied = Var(False)
                for channel in loop(vector_lanes(), pitch, vector_lanes()):
                    is_occupied.value |= any_lane(line.load(column * pitch + channel) != 0.0)
                counts[column] = select(is_occupied.value, 1.0, 0.0)


@outlined
def add_windows(occupancy: Occupancy) -> None:
    """In place, an axis at a time. Windows that wrap round an edge are those of no result."""
    counts, size = occupancy.counts, occupancy.size
    counts.store(size, splat(0.0))
    for taps, distance in occupancy.windows:
        for first in loop(0, size - (taps - 1) * distance, vector_lanes()):
            total = Var(counts.load(first))
            for tap in loop(1, taps):
                total.value += counts.load(first + tap * distance)
            counts.store(first, total.value)


@outlined
def finish(
    occupancy: Occupancy,
    corner: Shape,
    slab: Patch,
    channels: int,
    bias: Pointer | None,
    objection: Pointer | None,
) -> None:
    """In a slab of the result, zero the blank windows' results and add the bias.

    Objects to a result that is not finite: whatever caused it has spread over its whole tile.
    """
    (_, depth, height, width), pitch = slab.lengths, slab.storage.strides[WIDTH]
    watch = FiniteWatch()
    for channel, lanes in vectors(channels):
        offset = bias.load(channel, lanes) if bias else None
        for plane, row in grid(depth, height):
            counts = occupancy.row(corner, plane, row)
            line = slab.packed + (dot((plane, row), slab.storage.strides[1:WIDTH]) + channel)
            for column in loop(width):
                result = line.load(column * pitch, lanes)
                watch.see(result)
                result = select(splat(counts[column]) > 0.0, result, 0.0)
                line.store(column * pitch, result if offset is None else result + offset)
    if objection:
        watch.object_unless_finite(objection)
