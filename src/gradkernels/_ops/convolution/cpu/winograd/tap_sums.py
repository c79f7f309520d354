"""Direct sums for a list of single taps of a filter gradient, which `review.py` finds too small.

    sum = Σ x[input][position + tap] · dy[output][position]

The positions are taken a *strip* at a time, which is a box of a few tiles. Only the channels that
the list names are packed, each as [sample][phase][depth][height][width]. dy has the strides of x,
with zeros in the gaps, so a tap is the dot product of two runs of memory. A strip is added in
float32, each lane in the order of the positions, and the strips in float64.

A tap leaves the list once its terms' 2-norm is not small: it was small only by chance.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import blocks, dense_strides, dot, fill_zeros, odd_lines, round_up
from gradkernels._cpu.jit import Pointer, Var, convert, fma, loop, select, splat, vector_lanes, when
from gradkernels._cpu.lanes import total
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import CHANNEL
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.patches import Patch, Storage, pack, pack_inside
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.direct_sums import (
    strip_axes,
    tap_offsets,
    under_strip,
)
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes

MOST_LISTED = 4
"""The list has room for one in so many taps. With more, a matrix product of all is faster."""

_PACKED_TOGETHER = 3.0
"""The wanted channels from which a whole vector of channels is packed in place of single ones."""


class Tap(NamedTuple):
    """An element of a block of the filter gradient."""

    number: int
    input: int
    output: int
    small: float
    """The norm below which its terms are small."""


@dataclass(frozen=True)
class TapSums:
    """The list, and the patches of a strip."""

    x: Patch
    dy: Patch
    offsets: Pointer
    """Where each tap of the filter starts in a channel of `x`."""
    wanted_inputs: Pointer
    wanted_outputs: Pointer
    """1 for each channel that the list names."""
    count: Pointer
    indices: Pointer
    """Each entry's tap: its number, input and output."""
    norms: Pointer
    """Each entry's `small`, and in that unit the sum of its terms' squares."""
    sums: Pointer

    @staticmethod
    def of(memory: Memory, geometry: Geometry, x: LevelSizes, outputs: int) -> "TapSums":
        """Lay it out for blocks with the inputs of `x` and so many `outputs`."""
        (of_x, of_dy), lanes = strip_axes(x), target.current().lanes
        samples, *sides = (axis.length for axis in of_x)
        phase = round_up(math.prod(sides), lanes)
        channel = odd_lines(samples * x.phases * phase + lanes)  # A tap's last vector may overrun.
        strides = x.phases * phase, *dense_strides(sides), channel
        storage, room = (
            Storage(strides, phase, channel),
            geometry.taps * x.channels * outputs // MOST_LISTED + 1,
        )
        return TapSums(
            Patch.of(memory, geometry.source, of_x, storage, x.channels),
            Patch.of(memory, geometry.result, of_dy, storage, outputs),
            table(tap_offsets(geometry, strides[1:-1], phase)),
            memory.scratch(round_up(x.channels, lanes)),
            memory.scratch(outputs),
            memory.scratch(1, DType.INT64),
            memory.scratch(3 * room, DType.INT32),
            memory.scratch(2 * room),
            memory.scratch(room, DType.FLOAT64),
        )

    def clear(self) -> None:
        """Empty the list."""
        self.count[0] = 0

    def append(self, tap: Tap, sum_: Any = 0.0, squares: Any = 0.0) -> None:
        """Enter a tap, with what has been summed for it so far."""
        entry = self.count[0]
        for i, index in enumerate(tap[:3]):
            self.indices[3 * entry + i] = convert(index, "i32")
        self.norms[2 * entry], self.norms[2 * entry + 1] = tap.small, squares
        self.sums[entry] = sum_
        self.count[0] = entry + 1

    def entry(self, entry: int) -> Tap:
        """The tap at a place of the list."""
        number, input, output = (convert(self.indices[3 * entry + i], "i64") for i in range(3))
        return Tap(number, input, output, self.norms[2 * entry])

    def add_strip(self, start: Shape, sizes: Shape, block: Block) -> None:
        """Add a strip's terms to the listed taps, and drop those that are no longer small."""
        self._pack(start, sizes, block)
        (sample, *strides, channel), count = self.x.storage.strides, self.count[0]
        length = dot([size - 1 for size in sizes[1:]], strides) + 1
        self.clear()
        for entry in loop(count):
            tap, sums, squares = self.entry(entry), Var(splat(0.0)), Var(splat(0.0))
            x = self.x.packed + (tap.input * channel + self.offsets[tap.number])
            dy, scale = self.dy.packed + tap.output * channel, 1.0 / tap.small
            for first in loop(0, sizes[0] * sample, sample):
                for place in loop(first, first + length, vector_lanes()):
                    factor = dy.load(place)  # In a gap it is 0, and x may be anything.
                    term = select(factor == 0.0, 0.0, factor * x.load(place))
                    sums.value += term
                    squares.value = fma(term * scale, term * scale, squares.value)
            all_squares = self.norms[2 * entry + 1] + total(squares.value)
            with when(~(all_squares >= 1.0)):
                self.append(
                    tap, self.sums[entry] + convert(total(sums.value), "double"), all_squares
                )

    def _pack(self, start: Shape, sizes: Shape, block: Block) -> None:
        fill_zeros(self.wanted_inputs, block.size.inputs)
        fill_zeros(self.wanted_outputs, block.size.outputs)
        for entry in loop(self.count[0]):
            tap = self.entry(entry)
            self.wanted_inputs[tap.input] = self.wanted_outputs[tap.output] = 1.0
        x, dy = under_strip(self.x, self.dy, sizes), replace(self.dy, lengths=sizes)
        for patch, first, count in _wanted(x, self.wanted_inputs, block.size.inputs):
            pack(patch, start, block.source[0] + first, count)
        for patch, first, count in _wanted(dy, self.wanted_outputs, block.size.outputs):
            patch.clear()
            pack_inside(patch, start, block.result[0] + first, count)


def _wanted(patch: Patch, wanted: Pointer, channels: int) -> Iterator[tuple[Patch, int, int]]:
    """A run-time loop over ranges that cover the `wanted` channels: patch, first and count."""
    stride = patch.storage.strides[CHANNEL]
    for start, size in blocks(channels, vector_lanes()):
        is_together = total(wanted.load(start, size)) >= _PACKED_TOGETHER
        count = select(is_together, size, 1)
        for first in loop(start, start + size, count):
            with when(is_together | (wanted[first] > 0.0)):
                storage = patch.storage._replace(size=count * stride)
                yield (
                    replace(patch, packed=patch.packed + first * stride, storage=storage),
                    first,
                    count,
                )
