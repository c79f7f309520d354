"""Adding up the results of a scattered convolution, whose taps overlap in the result.

Each tap's products are a small box, which is added to a larger one: the canvas. That is all of the
result along the scattered axes, so no sum is shared between tasks.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import dense_strides, outer_sum
from gradkernels._cpu.jit import Pointer, loop, outlined, vector_lanes
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage
from gradkernels._ops.convolution.cpu.tasks import Brick


def canvas_sides(geometry: Geometry, brick: Brick) -> list[Any]:
    """The result's positions that a brick adds to, along the samples and each axis."""
    along = zip(geometry.axes, geometry.result.sizes[1:], brick[1:], strict=True)
    return [brick[0]] + [
        len(taps.reach(size)) if taps.is_scattered else side * taps.result_stride
        for taps, size, side in along
    ]


@dataclass(frozen=True)
class Canvas:
    """A patch of the result, with the channels innermost, and where the products go in it."""

    patch: Patch
    phases: Pointer
    """The offset of each phase's first position."""
    positions: Pointer
    position_count: int
    """The offset of each of a brick's positions from there."""

    @staticmethod
    def of(memory: Memory, geometry: Geometry, brick: Shape, pitch: int) -> "Canvas":
        """For products that have `pitch` elements at each of a brick's positions."""
        sides = canvas_sides(geometry, brick)
        strides = dense_strides(sides, pitch)
        axes, phases, positions = [PatchAxis(sides[0])], [], [np.arange(brick[0]) * strides[0]]
        for axis, taps in enumerate(geometry.axes, 1):
            start = min(0, *taps.phases)
            axes.append(PatchAxis(sides[axis], [start], taps.result_stride))
            phases.append((np.unique(taps.phases) - start) * strides[axis])
            positions.append(np.arange(brick[axis]) * taps.result_stride * strides[axis])
        storage = Storage((*strides, 1), 0, math.prod(sides) * pitch)
        patch = Patch.of(memory, geometry.result, axes, storage)
        tables = table(outer_sum(phases)), table(outer_sum(positions))
        return Canvas(patch, *tables, math.prod(brick))


@outlined
def add_phase(canvas: Canvas, phase: int, products: Pointer) -> None:
    """Add one phase's products, [position][channel], to the canvas."""
    pitch, first = canvas.patch.storage.strides[WIDTH], canvas.patch.packed + canvas.phases[phase]
    for position in loop(canvas.position_count):
        sums, terms = first + canvas.positions[position], products + position * pitch
        for channel in loop(0, pitch, vector_lanes()):
            sums.store(channel, sums.load(channel) + terms.load(channel))
