"""Where a brick's elements lie in its two patches.

The *source* is the tensor that the filter slides over. A source element's offset is that of its
position plus those of its tap and channel, so two tables make the patch a matrix and nothing is
copied for each tap.
"""

import math
import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.caching import cached_property
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dense_strides, odd_lines, outer_sum, round_up
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import CHANNEL, WIDTH
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis, Taps
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage
from gradkernels._ops.convolution.cpu.tasks import Block, Brick


class Along(Enum):
    """What the lanes of a vector run along."""

    OUTPUTS = auto()
    POSITIONS = auto()
    """For a *thin* layer, which has too few outputs."""
    GROUPS = auto()
    """For a depthwise layer (`sliding.py`)."""
    INPUTS = auto()
    """For a pointwise layer at very few positions (`dots.py`)."""


class Segments(NamedTuple):
    """The copies of the source that a patch holds along one axis, and which tap reads which.

    For 4 positions of 3 taps with a stride of 2, these are the source elements in each way:

        one copy             [0 1 2 3 4 5 6 7 8]                 a tap reads every other one
        one for each phase   [0 2 4 6 8] [1 3 5 7 9]             taps 0 and 2 share the first
        one for each tap     [0 2 4 6] [1 3 5 7] [2 4 6 8]

    Each copy is a segment. All have one length, so element 9 is copied but never read.
    """

    stride: int
    """The stride between positions, in the source."""
    step: int
    """The stride between a segment's elements, in the source."""
    starts: Shape
    """The first element of each segment, in the source."""
    segment: Shape
    place: Shape
    """Each tap's segment, and where in it the first position's element lies."""

    @staticmethod
    def of(taps: Taps, step: int, classes: Sequence[int]) -> "Segments":
        """Taps share a segment if they have the same number in `classes`."""
        members = list(zip(classes, taps.shifts, strict=True))
        lowest = dict(sorted(members, reverse=True))
        starts = dict(sorted(lowest.items()))
        numbers = {kind: number for number, kind in enumerate(starts)}
        segment = tuple([numbers[kind] for kind in classes])
        place = tuple([(shift - starts[kind]) // step for kind, shift in members])
        return Segments(taps.source_stride, step, tuple(starts.values()), segment, place)

    def length(self, positions: Any) -> Any:
        """The elements in one segment, for so many positions."""
        spacing = self.stride // self.step
        return positions * spacing + (max(self.place) + 1 - spacing)

    def size(self, positions: Any) -> Any:
        """The elements in all the segments."""
        return len(self.starts) * self.length(positions)


class SourcePatch(NamedTuple):
    """A brick's patch of the source, and the offsets that make it a matrix."""

    patch: Patch
    sides: Shape
    """The sizes of the box of positions. In a thin layer, a plane is one row of vectors of them."""
    strides: Shape
    """The patch's strides between positions, along each of `sides`."""
    taps: NumpyArray
    """The offset of each tap and input channel of one group: [tap][input]."""

    @property
    def positions(self) -> NumpyArray:
        """The offset of each position in the patch."""
        return outer_sum(list(map(np.multiply, map(np.arange, self.sides), self.strides)))


def source_channels(block: Block, along: Along) -> tuple[int, int]:
    """A block's first channel in the source, and how many; a depthwise one's are its outputs."""
    return block.result if along is Along.GROUPS else block.source


class Layout:
    """The patches of a convolution, for any brick.

    Wide layers have the channels innermost. In a *thin* one, a vector's lanes are neighbouring
    positions. So it has a plane for each channel, with one row pitch in both patches, and vectors
    run on across the ends of rows.
    """

    def __init__(self, geometry: Geometry, along: Along) -> None:
        self.geometry, self.vector = geometry, target.current().lanes
        self.along, self.thin = along, along is Along.POSITIONS
        self.column = 1 if self.thin else self.vector
        """The outputs in one column of the product."""

    @cached_property
    def _options(self) -> list[tuple[Segments, Segments]]:
        """Two ways to hold the source along each axis: shared among the taps, and a copy for each.

        `_shares` chooses between them. Shared, there is one copy, unless it is split into phases:
        the elements whose index leaves one remainder by the stride. A thin layer needs that. And a
        single tap reads just one phase, so the others are left out; but not along the width, where
        whole rows copy best.
        """
        options = []
        for axis, taps in enumerate(self.geometry.axes, 1):
            by_phase = self.thin or (len(taps.shifts) == 1 and axis != WIDTH)
            step = taps.source_stride if by_phase else 1
            shared = Segments.of(taps, step, [shift % step for shift in taps.shifts])
            options.append((shared, Segments.of(taps, taps.source_stride, taps.shifts)))
        return options

    def _shares(self, axis: int, positions: Any) -> Any:
        """Whether sharing copies less. It does not if a dilation spreads the taps far apart."""
        shared, apart = self._options[axis]
        # Picking single elements out of a row costs several times what copying all of it does.
        skips = axis + 1 == WIDTH and apart.step > shared.step
        picks = skips and not self.geometry.source.channels_last
        return shared.size(positions) <= apart.size(positions) * (4 if picks else 1)

    def _length(self, axis: int, held: Segments, positions: Any) -> Any:
        """The elements in a segment.

        It includes the few at the end of a channels-first row or plane that a stride leaves out, if
        the brick reaches there. Short rows then follow each other, and are transposed together.
        """
        source, taps = self.geometry.source, self.geometry.axes[axis]
        length = held.length(positions)
        if source.channels_last or self.thin or held.stride == held.step or axis == 0:
            return length
        unread = source.sizes[axis + 1] - held.starts[0] - length
        return length + unread * ((positions >= taps.positions) & (unread > 0))

    def is_planar(self, channels: int) -> bool:
        """Whether a source patch of so many channels has a plane for each."""
        return self.thin or (channels < self.vector and self.along is Along.OUTPUTS)

    def block_sources(self, step: PerChannelAxis) -> int:
        """The source's channels in a block."""
        return step.outputs if self.along is Along.GROUPS else step.groups * step.inputs

    def plane_vectors(self, brick: Brick, pitch: Any) -> Any:
        """The vectors that cover a plane of a thin brick, whose rows are `pitch` apart."""
        return ceil_div((brick[2] - 1) * pitch + brick[3], self.vector)

    def source_extent(self, brick: Brick) -> tuple[Any, list[Any]]:
        """How many segments the source's patch has, and the sides of one."""
        segments: Any = 1
        lengths = [brick[0]]
        for axis, (shared, apart) in enumerate(self._options):
            shares = self._shares(axis, side := brick[axis + 1])
            lengths.append(np.where(shares, self._length(axis, shared, side), apart.length(side)))
            segments = segments * np.where(shares, len(shared.starts), len(apart.starts))
        return segments, lengths

    def source(
        self, memory: Memory, brick: Shape, step: PerChannelAxis, in_place: bool = False
    ) -> SourcePatch:
        """Lay out a brick's patch of the source, for a block of so many channels."""
        chosen = [
            shared if self._shares(axis, brick[axis + 1]) else apart
            for axis, (shared, apart) in enumerate(self._options)
        ]
        axes = [PatchAxis(brick[0])] + [
            PatchAxis(
                self._length(axis, held, brick[axis + 1]), held.starts, held.stride, held.step
            )
            for axis, held in enumerate(chosen)
        ]
        if in_place:
            storage = Storage(strides := self.geometry.source.strides, 0, 0)
            along: Any = zip(self.geometry.axes, strides[1:], strict=False)
            taps = [np.array([it and it * stride for it in axis.shifts]) for axis, stride in along]
            spacings = [axis.stride for axis in axes]
        else:
            storage = self._source_storage(axes, self.block_sources(step))
            strides, counts = storage.strides, [len(held.starts) for held in chosen]
            along = zip(
                chosen, dense_strides(counts, storage.segment_stride), strides[1:], strict=False
            )
            taps = [
                np.multiply(held.segment, between) + np.multiply(held.place, within)
                for held, between, within in along
            ]
            spacings = [axis.stride // axis.step for axis in axes]
        sides, between = brick, tuple(map(operator.mul, spacings, strides))
        if self.thin:
            sides = *brick[:2], 1, self.plane_vectors(brick, strides[2])
            between = *between[:2], 0, self.vector
        offsets = outer_sum([*taps, np.arange(step.inputs) * strides[CHANNEL]])
        patch = Patch.of(memory, self.geometry.source, axes, storage)
        return SourcePatch(patch, sides, between, offsets.reshape(-1, step.inputs))

    def _source_storage(self, axes: list[PatchAxis], channels: int) -> Storage:
        lengths = [axis.length for axis in axes]
        segments, box = math.prod(len(axis.starts) for axis in axes), math.prod(lengths)
        if self.is_planar(channels):
            plane = odd_lines(segments * box + self.vector)  # Room for a last vector.
            return Storage((*dense_strides(lengths), plane), box, channels * plane)
        pitch = odd_lines(channels)
        return Storage((*dense_strides(lengths, pitch), 1), box * pitch, segments * box * pitch)

    def result(
        self,
        memory: Memory,
        source: SourcePatch,
        brick: Shape,
        channels: int,
        interleaved: Sequence[bool] = (False,) * 3,
        in_place: bool = False,
    ) -> Patch:
        """Lay out a brick's patch of the result.

        Along an `interleaved` axis it holds the phases of a stride as the tensor does. Along any
        other it has a segment for each, and these take turns in one scratch.
        """
        axes = [PatchAxis(brick[0])] + [
            PatchAxis(side * taps.result_stride, stride=taps.result_stride)
            if is_interleaved
            else PatchAxis(side, sorted(set(taps.phases)), taps.result_stride, taps.result_stride)
            for taps, side, is_interleaved in zip(
                self.geometry.axes, brick[1:], interleaved, strict=True
            )
        ]
        lengths = [axis.length for axis in axes]
        if in_place:
            storage = Storage(self.geometry.result.strides, 0, 0)
        elif self.thin:
            volume = odd_lines(math.prod(source.sides) * self.vector)
            planes = dense_strides(brick[:2], source.sides[WIDTH] * self.vector)
            storage = Storage(
                (*planes, source.patch.storage.strides[2], 1, volume), 0, channels * volume
            )
        else:
            pitch = round_up(channels, self.vector)
            pitch = odd_lines(pitch) if pitch > 4 * self.vector else pitch
            storage = Storage((*dense_strides(lengths, pitch), 1), 0, math.prod(lengths) * pitch)
        return Patch.of(memory, self.geometry.result, axes, storage)
