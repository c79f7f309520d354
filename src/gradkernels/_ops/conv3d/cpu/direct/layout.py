"""Where a brick's elements lie in its two patches.

A source element's offset is that of its position plus those of its tap and channel, so two tables
make the patch a matrix and nothing is copied for each tap.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.caching import cached_property
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dense_strides, odd_lines, outer_sum, round_up
from gradkernels._cpu.move import CHANNEL
from gradkernels._cpu.product import ROW_MULTIPLE, Lanes
from gradkernels._cpu.program import Memory
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis, Taps
from gradkernels._ops.conv3d.cpu.patches import Lattice, Patch, Storage, moving_cycles, overflow
from gradkernels._ops.conv3d.cpu.tasks import Block, Brick


class Folding(NamedTuple):
    """A way to share segments of the source's patch among the taps of one axis."""

    stride: int
    step: int
    starts: Shape
    segment: Shape
    place: Shape
    """For each tap, its segment and where in it the first position's element lies."""

    @staticmethod
    def of(taps: Taps, step: int, classes: Sequence[int]) -> "Folding":
        """With a segment for each class of taps."""
        members = list(zip(classes, taps.shifts, strict=True))
        starts = dict(sorted(members, key=lambda member: (member[0], -member[1])))
        numbers = {kind: number for number, kind in enumerate(starts)}
        segment = tuple([numbers[kind] for kind in classes])
        place = tuple([(shift - starts[kind]) // step for kind, shift in members])
        return Folding(taps.source_stride, step, tuple(starts.values()), segment, place)

    def length(self, positions: Any) -> Any:
        """Of a segment."""
        spacing = self.stride // self.step
        return positions * spacing + (max(self.place) + 1 - spacing)

    def size(self, positions: Any) -> Any:
        """Of all the segments."""
        return len(self.starts) * self.length(positions)


class Patches(NamedTuple):
    """A brick's two patches, and the source's tables."""

    source: Patch
    result: Patch
    positions: NumpyArray
    """The offset of each position, or if the layer is thin, of each vector of positions."""
    taps: NumpyArray
    """The offset of each tap and input channel of one group: [tap][input]."""


class Costs(NamedTuple):
    """Of a brick, or of each in an array of bricks."""

    positions: Any
    """The length of `Patches.positions`."""
    source_cycles: Any
    result_cycles: Any
    slowdown: Any
    """Of the arithmetic, once the patches outgrow the cache."""


def source_channels(block: Block, lanes: Lanes) -> tuple[int, int]:
    """`block.source`, but for a depthwise convolution whose groups pass for outputs."""
    return block.result if lanes is Lanes.DIAGONAL else block.source


class Layout:
    """The patches of a convolution, for any brick.

    Wide layers have the channels innermost. Thin ones have a plane for each channel, with one row
    pitch in both patches, so that vectors run on across the ends of rows.
    """

    def __init__(self, geometry: Geometry, lanes: Lanes) -> None:
        self.geometry, self.lanes = geometry, target.current().lanes
        self.thin, self._is_depthwise = not lanes.hold_columns, lanes is Lanes.DIAGONAL
        self.column = 1 if self.thin else self.lanes
        """The outputs in one column of the product."""

    @cached_property
    def _foldings(self) -> list[tuple[Folding, Folding]]:
        return [self._candidates(taps) for taps in self.geometry.axes]

    def _candidates(self, taps: Taps) -> tuple[Folding, Folding]:
        """Taps share the source as it is, unless they are so far apart that a copy each is less.

        Lanes along positions need neighbours to be adjacent, so strides are taken apart for them.
        """
        stride = taps.source_stride
        step = stride if self.thin or (len(taps.shifts) == 1 and taps is not self._width) else 1
        remainders = [shift % step for shift in taps.shifts]
        return Folding.of(taps, step, remainders), Folding.of(taps, stride, taps.shifts)

    @property
    def _width(self) -> Taps:
        return self.geometry.axes[-1]

    def _shares(self, axis: int, positions: Any) -> Any:
        shared, apart = self._foldings[axis]
        # Picking single elements out of a row costs several times what copying all of it does.
        picks = axis == 2 and apart.step > shared.step and not self.geometry.source.channels_last
        return shared.size(positions) <= apart.size(positions) * (4 if picks else 1)

    def _is_planar(self, channels: int) -> bool:
        return self.thin or (channels < self.lanes and not self._is_depthwise)

    def _source_channels(self, step: PerChannelAxis) -> int:
        return step.outputs if self._is_depthwise else step.groups * step.inputs

    def _plane_vectors(self, brick: Brick, pitch: Any) -> Any:
        return ceil_div((brick[2] - 1) * pitch + brick[3], self.lanes)

    def model(self, brick: Brick, step: PerChannelAxis) -> Costs:
        """For a block of so many channels."""
        sources = min(self._source_channels(step), self.geometry.source.channels)
        results = min(step.groups * step.outputs, self.geometry.result.channels)
        lengths = [brick[0]]
        segments: Any = 1
        for axis, (shared, apart) in enumerate(self._foldings):
            side = brick[axis + 1]
            shares = self._shares(axis, side)
            lengths.append(np.where(shares, shared.length(side), apart.length(side)))
            segments = segments * np.where(shares, len(shared.starts), len(apart.starts))
        positions = math.prod(brick)
        if self.thin:
            positions = brick[0] * brick[1] * self._plane_vectors(brick, lengths[-1])
        source = moving_cycles(self.geometry.source, lengths, sources, self._is_planar(sources))
        result = moving_cycles(self.geometry.result, brick, results, self.thin)
        held = segments * math.prod(lengths) * sources + math.prod(brick) * results
        # What is being fetched for the next brick takes as much of the cache again.
        return Costs(positions, segments * source, result, 1 + 0.08 * overflow(2 * held) ** 1.5)

    def patches(self, memory: Memory, brick: Shape, step: PerChannelAxis) -> Patches:
        """The patches of a brick, for a block of so many channels."""
        foldings = [
            shared if self._shares(axis, brick[axis + 1]) else apart
            for axis, (shared, apart) in enumerate(self._foldings)
        ]
        lattices = [Lattice(brick[0])] + [
            Lattice(f.length(side), f.starts, f.stride, f.step)
            for f, side in zip(foldings, brick[1:], strict=True)
        ]
        storage = self._source_storage(lattices, self._source_channels(step))
        strides = storage.strides
        segment_strides = dense_strides([len(f.starts) for f in foldings], storage.segment_stride)
        taps = [
            np.multiply(f.segment, between) + np.multiply(f.place, within)
            for f, between, within in zip(foldings, segment_strides, strides[1:4], strict=True)
        ]
        positions = [
            np.arange(side) * (lattice.stride // lattice.step * stride)
            for side, lattice, stride in zip(brick, lattices, strides[:CHANNEL], strict=True)
        ]
        if self.thin:
            positions[2:] = [np.arange(self._plane_vectors(brick, strides[2])) * self.lanes]
        return Patches(
            Patch.of(memory, self.geometry.source, lattices, storage),
            self._result_patch(memory, brick, step.groups * step.outputs, strides[2]),
            outer_sum(positions),
            outer_sum([*taps, np.arange(step.inputs) * strides[CHANNEL]]),
        )

    def _source_storage(self, lattices: list[Lattice], channels: int) -> Storage:
        lengths = [lattice.length for lattice in lattices]
        segments, box = math.prod(len(lattice.starts) for lattice in lattices), math.prod(lengths)
        if self._is_planar(channels):
            plane = odd_lines(
                segments * box + self.lanes
            )  # The last vector must not meet the next.
            return Storage((*dense_strides(lengths), plane), box, channels * plane)
        pitch = odd_lines(channels)
        return Storage((*dense_strides(lengths, pitch), 1), box * pitch, segments * box * pitch)

    def _result_patch(self, memory: Memory, brick: Shape, channels: int, pitch: int) -> Patch:
        """Its segments are the phases. They take turns in the same scratch."""
        lattices = [Lattice(brick[0])] + [
            Lattice(side, sorted(set(taps.phases)), taps.result_stride, taps.result_stride)
            for taps, side in zip(self.geometry.axes, brick[1:], strict=True)
        ]
        if self.thin:
            vectors = self._plane_vectors(brick, pitch)
            volume = odd_lines(round_up(brick[0] * brick[1] * vectors, ROW_MULTIPLE) * self.lanes)
            strides = *dense_strides(brick[:2], vectors * self.lanes), pitch, 1, volume
            storage = Storage(strides, 0, channels * volume)
        else:
            pitch = round_up(channels, self.lanes)
            pitch = odd_lines(pitch) if pitch > 4 * self.lanes else pitch
            size = round_up(math.prod(brick), ROW_MULTIPLE) * pitch
            storage = Storage((*dense_strides(brick, pitch), 1), 0, size)
        return Patch.of(memory, self.geometry.result, lattices, storage)
