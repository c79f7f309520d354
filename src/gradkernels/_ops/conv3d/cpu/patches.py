"""Patches: the part of a tensor that one brick needs, as float32 in a thread's scratch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Wishlist, wish_for
from gradkernels._cpu.indexing import ceil_div, fill_zeros, round_up, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    loop,
    maximum,
    minimum,
    outlined,
    when,
)
from gradkernels._cpu.move import CHANNEL, WIDTH, View, move, worth_turning
from gradkernels._cpu.program import Memory, table
from gradkernels._ops.conv3d.cpu.geometry import Activation
from gradkernels._ops.conv3d.cpu.tasks import Brick


class Lattice(NamedTuple):
    """Along an axis, a patch at position p has a segment for each of `starts`, whose element i is
    the tensor's p · stride + start + i · step."""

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
        memory: Memory, activation: Activation, lattices: Sequence[Lattice], storage: Storage
    ) -> "Patch":
        lengths, starts, strides, steps = zip(*lattices, strict=True)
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


_CYCLES_PER_ELEMENT = 0.25
"""Fetching float32 from beyond the second-level cache."""
_CYCLES_PER_JUMP = 60
"""The latency that shows where a patch's part of the tensor stops being contiguous."""


def least_moving_cycles(elements: int) -> float:
    """What `moving_cycles` comes to in the best case."""
    return elements * (_CYCLES_PER_ELEMENT + 2 / target.current().lanes)


def moving_cycles(
    tensor: Activation, sides: Brick, channels: int, planar: bool, picks: bool = False
) -> Any:
    """A model of packing or unpacking a box: vectors moved, bytes fetched and jumps in memory.

    `picks` says that the box skips positions along the width.
    """
    lanes, rows = target.current().lanes, math.prod(sides[:WIDTH])
    points, turns = rows * sides[WIDTH], planar == tensor.channels_last and tensor.channels > 1
    if (turns and not worth_turning(channels, lanes)) or (picks and not tensor.channels_last):
        work = 1.5 * points * channels
    elif planar:
        lines = round_up(channels, lanes) if turns else channels
        work = rows * lines * (ceil_div(sides[WIDTH], lanes) * (4 if turns else 2) + 2)
    else:
        work = points * ceil_div(channels, lanes) * (4 if turns else 2)
    # Some of a position's channels cost a cache line more than their share.
    elements = points * (min(channels + 16, tensor.channels) if tensor.channels_last else channels)
    jumps, is_whole = (1 if tensor.channels_last else channels) * sides[0], True
    for axis in (3, 2):
        is_whole = is_whole & (sides[axis] >= tensor.sizes[axis])
        jumps = jumps * np.where(is_whole, 1, sides[axis - 1])
    return 300 + work + _CYCLES_PER_ELEMENT * elements + _CYCLES_PER_JUMP * jumps


def overflow(floats: Any) -> Any:
    """The halvings that would make `floats` elements fit half the second-level cache."""
    return np.log2(np.maximum(8 * floats / target.cache_bytes(), 1))
