"""Patches: the part of a tensor that one brick needs, as float32 in a thread's scratch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import Wishlist, wish_for
from gradkernels._cpu.indexing import ceil_div, fill_zeros, vectors
from gradkernels._cpu.jit import Pointer, Var, branch, loop, maximum, minimum, outlined, when
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.geometry import Activation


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
    limits: Shape
    packed: Pointer
    storage: Storage
    lengths: Shape
    origin_scales: Shape
    steps: Shape
    starts: Pointer
    """Four for each segment."""
    segments: int

    @staticmethod
    def of(
        memory: Memory, activation: Activation, axes: Sequence[PatchAxis], storage: Storage
    ) -> "Patch":
        lengths, starts, strides, steps = zip(*axes, strict=True)
        segments = list(itertools.product(*starts))
        tensor = View(memory.array(activation.name), activation.strides)
        sampling = lengths, strides, steps, table(np.array(segments)), len(segments)
        return Patch(tensor, activation.sizes, memory.scratch(storage.size), storage, *sampling)

    def clear(self) -> None:
        """Zero everything, the gaps that `pack` never writes included."""
        fill_zeros(self.packed, self.storage.size)

    def clip(self, origin: Shape, segment: int, first_channel: int) -> tuple[View, View, Shape]:
        """The part of a segment that lies within the tensor: there, in scratch, and its sizes."""
        corner, skipped, sizes = [], [], []
        for axis, step in enumerate(self.steps):
            start = origin[axis] * self.origin_scales[axis] + self.starts[4 * segment + axis]
            low = ceil_div(maximum(-start, 0), step)
            high = ceil_div(maximum(self.limits[axis] - start, 0), step)
            corner.append(start + low * step)
            skipped.append(low)
            sizes.append(maximum(minimum(high, self.lengths[axis]) - low, 0))
        tensor = self.tensor.at((*corner, first_channel))
        strides = [a * b for a, b in zip(tensor.strides, (*self.steps, 1), strict=True)]
        packed = View(self.packed + segment * self.storage.segment_stride, self.storage.strides)
        return View(tensor.memory, tuple(strides)), packed.at(skipped), tuple(sizes)


@outlined
def pack(patch: Patch, origin: Shape, first_channel: int, channels: int) -> None:
    """Fill the patch of the brick at `origin`, with zeros where it leaves the tensor."""
    inside = Var(0)
    for segment in loop(patch.segments):
        inside.value += math.prod(patch.clip(origin, segment, 0)[2])
    with when(inside.value < patch.segments * math.prod(patch.lengths)):
        patch.clear()
    for segment in loop(patch.segments):
        tensor, packed, sizes = patch.clip(origin, segment, first_channel)
        with when(math.prod(sizes) > 0):
            move(tensor, packed, (*sizes, channels))


@outlined
def unpack(patch: Patch, origin: Shape, segment: int, first_channel: int, channels: int) -> None:
    """Write one segment to the tensor, as far as it lies within."""
    tensor, packed, sizes = patch.clip(origin, segment, first_channel)
    with when(math.prod(sizes) > 0):
        move(packed, tensor, (*sizes, channels))


@outlined
def wish_for_patch(
    wishes: Wishlist, patch: Patch, origin: Shape, first_channel: int, channels: int
) -> None:
    """List the lines of the tensor that packing or unpacking will touch."""
    for segment in loop(patch.segments):
        tensor, _, sizes = patch.clip(origin, segment, first_channel)
        with when(math.prod(sizes) > 0):
            wish_for(wishes, tensor, (*sizes, channels))


@outlined
def add_bias(packed: Pointer, storage: Storage, bias: Pointer, channels: int) -> None:
    """Add to each channel of a patch whose rows along the innermost axis fill whole vectors."""
    position_stride, channel_stride = storage.strides[WIDTH], storage.strides[CHANNEL]
    for is_planar in branch(channel_stride > 1):
        if is_planar:
            for channel in loop(channels):
                plane, value = packed + channel * channel_stride, bias[channel]
                for offset, count in vectors(channel_stride):
                    plane.store(offset, plane.load(offset, count) + value, count)
        else:
            for channel, count in vectors(channels):
                value = bias.load(channel, count)
                for offset in loop(channel, storage.size, position_stride):
                    packed.store(offset, packed.load(offset) + value)
