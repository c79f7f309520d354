"""Patches: the part of a tensor that one brick needs, as float32 in a thread's scratch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import PrefetchList, wish_for
from gradkernels._cpu.indexing import ceil_div, fill_zeros, grid
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    loop,
    maximum,
    minimum,
    outlined,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.move import move
from gradkernels._cpu.pairs import read_as_pairs
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.epilogue import Epilogue
from gradkernels._ops.convolution.cpu.geometry import FeatureMap
from gradkernels._ops.convolution.cpu.margins import Box, Margins, Part, Region, parts_of, regions


class PatchAxis(NamedTuple):
    """Which of the tensor's elements a patch holds along one axis.

    For a brick at position p it has a segment for each of `starts`, whose element i is the
    tensor's p · stride + start + i · step.
    """

    length: int
    starts: Sequence[int] = (0,)
    stride: int = 1
    step: int = 1


class Storage(NamedTuple):
    """How a patch lies in scratch."""

    strides: Shape
    """Within a segment: along samples, depth, height, width and channels."""
    segment_stride: int
    size: int


@dataclass(frozen=True)
class Patch:
    """A box of a tensor's elements for each combination of the axes' segments."""

    tensor: View
    core: Box
    """The elements that go straight from or to the tensor. The `margins` have any others."""
    packed: Pointer
    storage: Storage
    lengths: Shape
    origin_scales: Shape
    steps: Shape
    starts: Pointer
    """The first element of each segment, as four coordinates."""
    segments: int
    margins: Margins | None
    epilogue: Epilogue | None
    joined: tuple[Part, ...]
    """The parts that stand in for `tensor`, if it is a concatenation."""

    @staticmethod
    def of(
        memory: Memory,
        features: FeatureMap,
        axes: Sequence[PatchAxis],
        storage: Storage,
        copies: int = 1,
    ) -> "Patch":
        """Lay out a patch, with scratch for so many `copies` side by side."""
        lengths, starts, strides, steps = zip(*axes, strict=True)
        segments = np.array(list(itertools.product(*starts)))
        core, margins = regions(memory, features)
        if margins and features.is_folded:
            segments += margins.extent.lows
        tensor = View(read_as_pairs(memory.array(features.name), features.pairs), features.strides)
        sampling = lengths, strides, steps, table(segments), len(segments)
        packed = memory.scratch(copies * storage.size)
        epilogue = features.finish and Epilogue.of(memory, features.finish, storage.size)
        joined = parts_of(memory, features)
        return Patch(tensor, core, packed, storage, *sampling, margins, epilogue, joined)

    @property
    def points(self) -> int:
        """The elements that it has of each channel."""
        return self.segments * math.prod(self.lengths)

    def clear(self) -> None:
        """Zero everything, the gaps that `pack` never writes included."""
        fill_zeros(self.packed, self.storage.size)

    def _start(self, origin: Shape, segment: int) -> list[int]:
        along = enumerate(zip(origin, self.origin_scales, strict=True))
        return [p * scale + self.starts[4 * segment + axis] for axis, (p, scale) in along]

    def clip(
        self, origin: Shape, segment: int, first_channel: int, region: Region | None = None
    ) -> tuple[View, View, Shape]:
        """The part of a segment within a region, or the core: there, in scratch, and its sizes."""
        (lows, highs), whole = region or Region(self.core, self.tensor)
        corner, skipped, sizes = [], [], []
        for axis, start in enumerate(self._start(origin, segment)):
            step = self.steps[axis]
            low = ceil_div(maximum(lows[axis] - start, 0), step)
            high = ceil_div(maximum(highs[axis] - start, 0), step)
            corner.append(start + low * step)
            skipped.append(low)
            sizes.append(maximum(minimum(high, self.lengths[axis]) - low, 0))
        tensor = whole.at((*corner, first_channel))
        strides = [a * b for a, b in zip(tensor.strides, (*self.steps, 1), strict=True)]
        packed = View(self.packed + segment * self.storage.segment_stride, self.storage.strides)
        return View(tensor.memory, tuple(strides)), packed.at(skipped), tuple(sizes)

    def sources(self, first: int, channels: int) -> Iterator[tuple["Patch", int, int]]:
        """The patch of each `joined` tensor with some of these channels, and its share of them."""
        for (box, view), low, high in self.joined:
            start, end = maximum(first, low), minimum(first + channels, high)
            packed = self.packed + (start - first) * self.storage.strides[CHANNEL]
            with when(start < end):
                own = replace(self, tensor=view, core=box, packed=packed, joined=())
                yield own, start, end - start

    def parts(
        self, origin: Shape, segment: int, first_channel: int
    ) -> Iterator[tuple[View, View, Shape]]:
        """A run-time loop over `clip` in the core and in each margin, where that is not empty."""

        def part(region: Region | None) -> Iterator[tuple[View, View, Shape]]:
            tensor, packed, sizes = self.clip(origin, segment, first_channel, region)
            with when(math.prod(sizes) > 0):
                yield tensor, packed, sizes

        yield from part(None)
        if self.margins:
            starts = self._start(origin, segment)
            along = zip(starts, self.lengths, self.steps, strict=True)
            ends = [start + (length - 1) * step + 1 for start, length, step in along]
            for region in self.margins.meeting(Box(tuple(starts), tuple(ends))):
                yield from part(region)


@outlined
def pack(patch: Patch, origin: Shape, first_channel: int, channels: int) -> None:
    """Fill the patch of the brick at `origin`, with zeros beyond the tensor and its margins."""
    inside = Var(0)
    everything = Region(patch.margins.extent if patch.margins else patch.core, patch.tensor)
    for segment in loop(patch.segments):
        inside.value += math.prod(patch.clip(origin, segment, 0, everything)[2])
    with when(inside.value < patch.points):
        for by_rows in branch((patch.storage.strides[CHANNEL] == 1) & (patch.segments == 1)):
            if by_rows:
                _clear_around(patch, *patch.clip(origin, 0, 0, everything)[1:])
            else:
                patch.clear()
    pack_inside(patch, origin, first_channel, channels)


def _clear_around(patch: Patch, box: View, sizes: Shape) -> None:
    """Zero what lies between the rows of a box, in a patch that has the channels innermost."""
    done, row = Var(0), sizes[WIDTH] * box.strides[WIDTH]
    corner = (box.memory.integer() - patch.packed.integer()) // box.memory.dtype.size
    with when(row > 0):
        for index in grid(*sizes[:WIDTH]):
            start = corner + box.offset(index)
            for offset in loop(done.value, start, vector_lanes()):
                patch.packed.store(offset, splat(0.0))
            done.value = start + row
    fill_zeros(patch.packed + done.value, patch.storage.size - done.value)


@outlined
def pack_inside(patch: Patch, origin: Shape, first_channel: int, channels: int) -> None:
    """`pack`, for a reader that never meets the zeros."""
    if patch.joined:
        for own, first, count in patch.sources(first_channel, channels):
            pack_inside(own, origin, first, count)
        return
    for segment in loop(patch.segments):
        for tensor, packed, sizes in patch.parts(origin, segment, first_channel):
            move(tensor, packed, (*sizes, channels))


@outlined
def unpack(patch: Patch, origin: Shape, segment: int, first_channel: int, channels: int) -> None:
    """Write one segment to the tensor and its margins. An epilogue may change it in scratch."""
    for tensor, packed, sizes in patch.parts(origin, segment, first_channel):
        if epilogue := patch.epilogue:
            residual = _residual(patch, origin, segment, first_channel)
            epilogue.store(packed, tensor, residual, (*sizes, channels), first_channel)
        else:
            move(packed, tensor, (*sizes, channels))


@outlined
def finish_in_place(patch: Patch, origin: Shape, first_channel: int, channels: int) -> None:
    """Put a patch that lies in the tensor itself through its epilogue."""
    assert patch.epilogue
    tensor, _, sizes = patch.clip(origin, 0, first_channel)
    residual = _residual(patch, origin, 0, first_channel)
    patch.epilogue.finish(tensor, tensor, residual, (*sizes, channels), first_channel)


def _residual(patch: Patch, origin: Shape, segment: int, first_channel: int) -> View | None:
    """What is added to a segment, if anything is."""
    residual = patch.epilogue.residual if patch.epilogue else None
    return residual and patch.clip(origin, segment, first_channel, Region(patch.core, residual))[0]


@outlined
def wish_for_patch(
    wishes: PrefetchList, patch: Patch, origin: Shape, first_channel: int, channels: int
) -> None:
    """List the lines of the tensor, and of a residual, that packing or unpacking will touch."""
    if patch.joined:
        for own, first, count in patch.sources(first_channel, channels):
            wish_for_patch(wishes, own, origin, first, count)
        return
    for segment in loop(patch.segments):
        tensor, _, sizes = patch.clip(origin, segment, first_channel)
        with when(math.prod(sizes) > 0):
            wish_for(wishes, tensor, (*sizes, channels))
            if residual := _residual(patch, origin, segment, first_channel):
                wish_for(wishes, residual, (*sizes, channels))


@outlined
def add_bias(packed: Pointer, plane_stride: int, bias: Pointer, channels: int) -> None:
    """Add to a patch that has a plane of whole vectors for each channel."""
    for channel in loop(channels):
        plane, value = packed + channel * plane_stride, bias[channel]
        for offset in loop(0, plane_stride, vector_lanes()):
            plane.store(offset, plane.load(offset) + value)
