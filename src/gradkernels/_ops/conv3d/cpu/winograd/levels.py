"""A brick of an activation on its way to or from the points, one axis at a time.

Transformed along all three axes, a brick is 3 to 8 times its size. So only the depth is done for
the whole brick (level 0). The height is done for one depth point at a time (level 1), and the width
for one height point (level 2), and the products find their operands in cache. Each level is
[point][tiles so far][axes to come][phase][channel].
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradkernels._core.arguments import Shape
from gradkernels._cpu import target
from gradkernels._cpu.indexing import dense_strides, even_step, odd_lines, overlapping, round_up
from gradkernels._cpu.jit import Pointer, loop
from gradkernels._cpu.move import WIDTH
from gradkernels._cpu.program import Memory
from gradkernels._ops.conv3d.cpu.geometry import Activation
from gradkernels._ops.conv3d.cpu.patches import (
    Lattice,
    Patch,
    Storage,
    moving_cycles,
    pack,
    unpack,
)
from gradkernels._ops.conv3d.cpu.tasks import Brick
from gradkernels._ops.conv3d.cpu.winograd.tiles import Role, Tiling, phases
from gradkernels._ops.conv3d.cpu.winograd.transforms import Pass, Side, from_points, to_points

SlabAction: TypeAlias = Callable[[Shape, Patch], None]
"""Takes a slab's corner in the brick, and the slab."""


@dataclass(frozen=True)
class Levels:
    """The scratch and passes of one activation. `slab` holds some rows of one sample."""

    slab: Patch
    samples: int
    rows: int
    sample_stride: int
    """In level 0."""
    passes: tuple[Pass, ...]
    buffers: tuple[Pointer, ...]

    @property
    def pitch(self) -> int:
        """The channels, in whole vectors."""
        return self.slab.storage.strides[WIDTH]

    def at(self, level: int, point: int) -> Pointer:
        """One point's part of a level."""
        return self.buffers[level] + point * self.passes[level].points.step

    def _slabs(self, origin: Shape) -> Iterator[tuple[Shape, Shape, Pointer]]:
        """Each slab's corner in the brick and in the tensor, and its place in level 0."""
        first_sample, plane, first_row, column = origin
        for sample in loop(self.samples):
            for row in overlapping(self.rows, self.slab.lengths[2]):
                place = sample * self.sample_stride + row * self.slab.storage.strides[2]
                start = first_sample + sample, plane, first_row + row, column
                yield (sample, 0, row, 0), start, self.at(0, 0) + place

    def load(
        self, origin: Shape, channels: tuple[int, int], inspect: SlabAction | None = None
    ) -> None:
        """Fill level 0 from the tensor's `channels`: the first, and how many."""
        for corner, start, points in self._slabs(origin):
            pack(self.slab, start, *channels)
            if inspect:
                inspect(corner, self.slab)
            to_points(self.passes[0], self.slab.packed, points)

    def descend(self, level: int, point: int) -> None:
        """Fill the next level from one point of `level`."""
        to_points(self.passes[level + 1], self.at(level, point), self.buffers[level + 1])

    def ascend(self, level: int, point: int) -> None:
        """Fill one point of `level` from the next level."""
        from_points(self.passes[level + 1], self.buffers[level + 1], self.at(level, point))

    def store(self, origin: Shape, channels: tuple[int, int], finish: SlabAction) -> None:
        """Write level 0 to the tensor."""
        for corner, start, points in self._slabs(origin):
            from_points(self.passes[0], points, self.slab.packed)
            finish(corner, self.slab)
            unpack(self.slab, start, 0, *channels)


def tile_counts(tilings: Sequence[Tiling], brick: Brick) -> list[Any]:
    """Along the samples and each axis, for a brick whose sides count stretches."""
    return [brick[0], *(side * t.dilation for t, side in zip(tilings, brick[1:], strict=True))]


class Staircase:
    """The sizes of an activation's levels, for a brick and a block of channels."""

    def __init__(
        self, tensor: Activation, role: Role, tilings: Sequence[Tiling], brick: Brick, channels: int
    ) -> None:
        self._tensor, self._role, self._tilings, self._brick = tensor, role, tilings, brick
        self._channels = channels
        self._phases = phases(tilings) if role is Role.SOURCE else 1
        self.pitch = round_up(self._phases * channels, target.current().lanes)
        self._tiles = tile_counts(tilings, brick)
        self.sides = [brick[0]] + [
            (side - 1) * t.stretch + t.tile.columns(role) * t.dilation
            for t, side in zip(tilings, brick[1:], strict=True)
        ]
        self._point_sizes = [
            math.prod(self._tiles[: level + 2]) * math.prod(self.sides[level + 2 :]) * self.pitch
            for level in range(3)
        ]
        self.sizes = [t.tile.points * n for t, n in zip(tilings, self._point_sizes, strict=True)]
        """The float32 elements of each level."""

    def cycles(self, cycles_per_vector: Sequence[Any]) -> Any:
        """Of moving the brick and taking it through the levels, given the cost of each."""
        picks = self._role is Role.SOURCE and self._tilings[-1].stride > 1
        moving = moving_cycles(self._tensor, self.sides, self._channels, False, picks)
        total, repeats = self._phases * moving, 1
        for tiling, size, cost in zip(self._tilings, self.sizes, cycles_per_vector, strict=True):
            total = total + repeats * (60 + size / target.current().lanes * cost)
            repeats *= tiling.tile.points
        return total

    def levels(self, memory: Memory) -> Levels:
        """The levels in a plan's scratch."""
        samples, depth, height, width = self.sides
        row = width * self.pitch
        rows = even_step(height, target.cache_bytes() // 16 // (depth * row))
        lattices = [Lattice(1)] + [
            Lattice(side, t.shifts, t.stride, t.stride)
            if self._role is Role.SOURCE
            else Lattice(side)
            for t, side in zip(self._tilings, (depth, rows, width), strict=True)
        ]
        plane = (rows * width | 1) * self.pitch
        storage = Storage((0, plane, row, self.pitch, 1), self._channels, depth * plane)
        slab = Patch.of(memory, self._tensor, lattices, storage)
        # The last level has a spare row, for a product that writes an even number of them.
        steps = [odd_lines(size + self.pitch) for size in self._point_sizes]
        passes = self._depth_pass(plane, rows * row, steps[0]), *map(self._pass, (1, 2), steps[1:])
        buffers = [
            memory.scratch(t.tile.points * n) for t, n in zip(self._tilings, steps, strict=True)
        ]
        return Levels(
            slab, samples, height, self._point_sizes[0] // samples, passes, tuple(buffers)
        )

    def _depth_pass(self, slab_plane: int, run: int, point_step: int) -> Pass:
        tile, dilation, *_ = tiling = self._tilings[0]
        counts = self._brick[1], dilation
        elements = Side(dilation * slab_plane, (tiling.stretch * slab_plane, slab_plane))
        stretch, plane = dense_strides(counts, math.prod(self.sides[2:]) * self.pitch)
        return Pass.of(tile, self._role, counts, run, elements, Side(point_step, (stretch, plane)))

    def _pass(self, level: int, point_step: int) -> Pass:
        """Interleaved tiles lie side by side, so a dilation only makes the runs longer."""
        tile, dilation, *_ = self._tilings[level]
        inner = math.prod(self.sides[level + 2 :]) * self.pitch
        run, stretches = dilation * inner, self._brick[level + 1]
        counts = math.prod(self._tiles[: level + 1]), stretches
        elements = Side(run, (self.sides[level + 1] * inner, tile.results * run))
        points = Side(point_step, (stretches * run, run))
        return Pass.of(tile, self._role, counts, run, elements, points)
