"""The ladder of an activation's brick, and the slabs through which it meets the tensor.

A ladder is the three passes, one for each axis, that take an array to Winograd's points or back. A
*slab* is some rows of the brick, packed.
Each level is [point][tiles so far][axes to come][phase][channel]. docs/winograd.md has the loops.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from gradkernels._core.arguments import Shape
from gradkernels._cpu import target
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.indexing import (
    blocks,
    even_step,
    fill_zeros,
    odd_lines,
    overlapping,
    round_up,
)
from gradkernels._cpu.jit import Pointer, loop, select, when
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import FeatureMap
from gradkernels._ops.convolution.cpu.patches import (
    Patch,
    PatchAxis,
    Storage,
    pack,
    unpack,
    wish_for_patch,
)
from gradkernels._ops.convolution.cpu.tasks import Brick
from gradkernels._ops.convolution.cpu.winograd.ladders import Ladder, Level, level
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, Tiling, phases
from gradkernels._ops.convolution.cpu.winograd.transforms import Pass, Steps, from_points, to_points

SlabAction: TypeAlias = Callable[[Shape, Patch], None]
"""Takes a slab's corner in the brick, and the slab. A row may run on into the next."""

_INSPECTED = 32
"""Positions of each plane in a piece of a slab: with 64 channels, about a first-level cache."""


@dataclass(frozen=True)
class Levels:
    """The scratch and passes of one activation. It is packed a *slab*, some rows, at a time."""

    slab: Patch
    sides: Shape
    """The sizes of the activation's part under a brick."""
    sample_stride: int
    """The stride between samples in level 0."""
    is_flat: int
    """1 if the depth has one tap. Then a slab is a sample of level 0 itself."""
    ladder: Ladder
    """The passes that start from level 0, which `load` fills and `store` empties."""

    @property
    def pitch(self) -> int:
        """The channels, in whole vectors."""
        return self.slab.storage.strides[WIDTH]

    def clear_unless_filled(self, channels: int) -> None:
        """Zero the lanes that so many channels leave out. They would count as values."""
        with when(channels * self.slab.segments < self.pitch):
            slabs = select(self.is_flat > 0, self.sides[0], 1)
            fill_zeros(self.slab.packed, slabs * self.slab.storage.size)

    def _slabs(self, origin: Shape) -> Iterator[tuple[Shape, Shape, Patch, Pointer]]:
        """Each slab's corner in the brick and in the tensor, itself, and its place in level 0."""
        first_sample, plane, first_row, column = origin
        for sample in loop(self.sides[0]):
            packed = self.slab.packed + self.is_flat * sample * self.sample_stride
            slab = replace(self.slab, packed=packed)
            for row in overlapping(self.sides[2], slab.lengths[2]):
                place = sample * self.sample_stride + row * slab.storage.strides[2]
                start = first_sample + sample, plane, first_row + row, column
                yield (sample, 0, row, 0), start, slab, self.ladder.top + place

    def inspect(self, origin: Shape, channels: tuple[int, int], action: SlabAction) -> None:
        """Pack each slab only to look at it."""
        for corner, start, slab, _ in self._slabs(origin):
            pack(slab, start, *channels)
            action(corner, slab)

    def load(
        self, origin: Shape, channels: tuple[int, int], inspect: SlabAction | None = None
    ) -> None:
        """Fill level 0 from the tensor's `channels`: the first, and how many.

        `inspect` gets each slab in pieces, just before their pass: then both share its fetching.
        """
        along = self.ladder.levels[0].along
        for corner, start, slab, points in self._slabs(origin):
            pack(slab, start, *channels)
            _, depth, height, width = slab.lengths
            piece = select(self.pitch > 64, _INSPECTED // 2, _INSPECTED)
            piece = select(bool(inspect) & (self.is_flat == 0), piece, height * width)
            for first, count in blocks(height * width, piece):
                offset = first * self.pitch
                if inspect:
                    part = replace(slab, packed=slab.packed + offset, lengths=(1, depth, 1, count))
                    inspect((*corner[:WIDTH], first), part)
                with when(self.is_flat == 0):
                    run = along._replace(run=count * self.pitch)
                    to_points(run, slab.packed + offset, points + offset)

    def store(self, origin: Shape, channels: tuple[int, int], finish: SlabAction) -> None:
        """Write level 0 to the tensor."""
        for corner, start, slab, points in self._slabs(origin):
            with when(self.is_flat == 0):
                from_points(self.ladder.levels[0].along, points, slab.packed)
            finish(corner, slab)
            unpack(slab, start, 0, *channels)

    def wish(self, wishes: PrefetchList, origin: Shape, channels: tuple[int, int]) -> None:
        """List the lines of the tensor that `load` or `store` will touch."""
        wish_for_patch(wishes, replace(self.slab, lengths=self.sides), origin, *channels)


def tile_counts(tilings: Sequence[Tiling], brick: Brick) -> list[Any]:
    """A brick's samples, and its tiles along each axis. Its sides count `Tiling.stretch`es."""
    return [brick[0], *(side * t.dilation for t, side in zip(tilings, brick[1:], strict=True))]


class LevelSizes:
    """The sizes of an activation's levels, for a brick and a block of channels."""

    def __init__(
        self, tensor: FeatureMap, role: Role, tilings: Sequence[Tiling], brick: Brick, channels: int
    ) -> None:
        self.tensor, self.role, self.tilings, self.brick = tensor, role, tilings, brick
        self.channels = channels
        self.phases = phases(tilings) if role is Role.SOURCE else 1
        self.pitch = round_up(self.phases * channels, target.current().lanes)
        """The elements at one position."""
        self.tiles = tile_counts(tilings, brick)
        self.sides = [brick[0]] + [
            (side - 1) * t.stretch + t.tile.columns(role) * t.dilation
            for t, side in zip(tilings, brick[1:], strict=True)
        ]
        """The sizes of the activation's part under the brick. The source's tiles overlap."""
        self.point_sizes = [
            math.prod(self.tiles[: level + 2]) * math.prod(self.sides[level + 2 :]) * self.pitch
            for level in range(3)
        ]
        """The elements of one point, in each level."""
        self.sizes = [t.tile.points * n for t, n in zip(tilings, self.point_sizes, strict=True)]
        self.is_flat = tilings[0].tile.points == 1

    def allocate(self, memory: Memory, point_stride: int | None = None) -> Levels:
        """Lay out the slab and the levels in scratch, with the passes that link them.

        With a `point_stride`, the last level keeps its points, that far apart.
        """
        slab, points = self._slab(memory), [tiling.tile.points for tiling in self.tilings]
        steps = list(map(odd_lines, self.point_sizes))
        sample_stride = self.point_sizes[0] // self.sides[0]
        top = slab.packed if self.is_flat else memory.scratch(points[0] * steps[0])
        levels = (
            Level(self._depth_pass(slab, steps[0]), top, is_skipped=1),
            level(memory, self._pass(1, steps[1]), points[1]),
            level(memory, self._pass(2, point_stride or steps[2]), points[2], bool(point_stride)),
        )
        return Levels(
            slab, tuple(self.sides), sample_stride, int(self.is_flat), Ladder(top, levels)
        )

    def _slab(self, memory: Memory) -> Patch:
        """The patch through which the tensor is packed: [depth][some rows][width][phase][channel].

        It has as many rows as fill a quarter of the cache. A strided source has a segment for each
        phase, and these interleave, so that they look like further channels.
        """
        _, depth, height, width = self.sides
        row = width * self.pitch
        floats = target.current().cache_bytes // 4
        rows = height if self.is_flat else even_step(height, floats // 4 // (depth * row))
        axes = [
            PatchAxis(side, t.shifts, t.stride, t.stride)
            if self.role is Role.SOURCE
            else PatchAxis(side)
            for t, side in zip(self.tilings, (depth, rows, width), strict=True)
        ]
        # With an odd number of positions, planes use different cache sets.
        plane = (rows * width if self.is_flat else rows * width | 1) * self.pitch
        storage = Storage((0, plane, row, self.pitch, 1), self.channels, depth * plane)
        copies = self.sides[0] if self.is_flat else 1  # Then the slabs are level 0.
        return Patch.of(memory, self.tensor, [PatchAxis(1), *axes], storage, copies)

    def _depth_pass(self, slab: Patch, point_step: int) -> Pass:
        """The pass between the slab and level 0. An element of a tile is one plane of the slab.

        The pass loops over the stretches along the depth, and over the `dilation` tiles that are
        interleaved in each. In level 0 a tile has room for all the brick's rows, not just a slab's.
        """
        tile, dilation, *_ = tiling = self.tilings[0]
        _, plane, row, _, _ = slab.storage.strides
        counts, whole_plane = (self.brick[1], dilation), math.prod(self.sides[2:]) * self.pitch
        elements = Steps(within=dilation * plane, loops=(tiling.stretch * plane, plane))
        points = Steps(within=point_step, loops=(dilation * whole_plane, whole_plane))
        return Pass.of(tile, self.role, counts, slab.lengths[2] * row, elements, points)

    def _pass(self, level: int, point_step: int) -> Pass:
        """The pass from a point of the level before to `level`: along the height or the width.

        The pass loops over the tiles of the axes that are done, and over this axis's stretches. An
        element of a tile is a whole row along the height, and one position along the width. Tiles
        that a dilation interleaves lie side by side, so they are transformed as one wider element.
        """
        tile, dilation, *_ = self.tilings[level]
        inner = math.prod(self.sides[level + 2 :]) * self.pitch
        run, stretches = dilation * inner, self.brick[level + 1]
        counts = math.prod(self.tiles[: level + 1]), stretches
        elements = Steps(within=run, loops=(self.sides[level + 1] * inner, tile.results * run))
        points = Steps(within=point_step, loops=(stretches * run, run))
        return Pass.of(tile, self.role, counts, run, elements, points)
