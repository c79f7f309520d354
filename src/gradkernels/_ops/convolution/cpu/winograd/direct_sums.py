"""The direct sum that a filter gradient falls back on, for some positions or for some inputs.

    sums[input][tap][output] += Σ x[position + tap][input] · dy[position][output]

The positions are taken a *strip* at a time: a few tiles side by side along the width, as far as the
convolution has positions. So nothing beyond them is multiplied, and a NaN reaches only its terms.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.indexing import (
    ceil_div,
    dense_strides,
    dot,
    fill_zeros,
    grid,
    outer_sum,
    round_up,
)
from gradkernels._cpu.jit import Pointer, Var, loop, maximum, minimum, outlined, vector_lanes, when
from gradkernels._cpu.product import (
    ROW_MULTIPLE,
    Arithmetic,
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
)
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage, pack, pack_inside
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.outliers import listed
from gradkernels._ops.convolution.cpu.winograd.windows import Windows

_STRIP = 512
"""Positions. With 64 channels, both patches then fit in half a second-level cache."""


def tap_offsets(geometry: Geometry, strides: Shape, phase_stride: int) -> NumpyArray:
    """Where each tap is, in an array of a tile's taps and then phases.

    Along an axis, the filter's tap k is the tile's tap k // stride in phase k % stride.
    """
    phases = [min(len(axis.shifts), axis.source_stride) for axis in geometry.axes]
    along = zip(geometry.axes, strides, dense_strides(phases, phase_stride), strict=True)
    return outer_sum(
        [
            np.dot(steps, np.divmod(np.arange(len(axis.shifts)), axis.source_stride))
            for axis, *steps in along
        ]
    )


@dataclass(frozen=True)
class DirectSums:
    """The patches of a strip, [depth][height][width][phase][channel], and their product."""

    x: Patch
    dy: Patch
    product: Product
    """Its rows are all of a block's inputs and taps, unless `with_rows` replaces them."""
    taps: int
    is_fresh: Pointer
    """1 if the sums hold nothing."""

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, dy: LevelSizes, panels: Panels
    ) -> "DirectSums":
        """With the blocks of `x` and `dy`, and the columns of `panels`."""
        sizes = [tiling.tile.results for tiling in x.tilings]
        sizes[-1] *= min(max(_STRIP // math.prod(sizes), 1), x.brick[-1])
        x_axes, dy_axes = [PatchAxis(1)], [PatchAxis(1)]
        for size, (tile, dilation, stride, shifts, _) in zip(sizes, x.tilings, strict=True):
            x_axes.append(PatchAxis(size + tile.taps - 1, shifts, stride, stride * dilation))
            dy_axes.append(PatchAxis(size, step=dilation))
        patches = []
        for levels, axes in (x, x_axes), (dy, dy_axes):
            strides = dense_strides([*(axis.length for axis in axes), levels.pitch])
            storage = Storage(strides, levels.channels, strides[0])
            patches.append(Patch.of(memory, levels.tensor, axes, storage))
        taps = tap_offsets(geometry, patches[0].storage.strides[1:-1], x.channels)
        rows = np.r_[outer_sum([np.arange(x.channels), taps]), 0]
        steps = memory.scratch(math.prod(sizes), DType.INT64)
        product = Product(
            Arithmetic(Lanes.COLUMNS),
            Gathered(patches[0].packed, table(rows), table(np.arange(len(rows))), 0, steps, 0),
            panels._replace(memory=patches[1].packed),
            panels._replace(memory=memory.scratch(len(rows) * dy.pitch)),
            panels.panel // panels.column,
        )
        is_fresh = memory.scratch(1, DType.INT64)
        return DirectSums(patches[0], patches[1], product, geometry.taps, is_fresh)

    @property
    def sums(self) -> View:
        """[input][tap][output], where an input is counted among those that have rows."""
        pitch = self.product.result.row
        return View(self.product.result.memory, (self.taps * pitch, pitch, 1))

    def with_rows(self, rows: Pointer) -> "DirectSums":
        """With a table of rows that is copied from its own, for only some of the inputs."""
        left = self.product.left._replace(rows=rows)
        return replace(self, product=self.product._replace(left=left))

    def begin(self) -> None:
        self.is_fresh[0] = 1

    def strips(self, start: Shape, ends: Shape) -> Iterator[tuple[Shape, Shape]]:
        """A run-time loop over the first position and the sizes of each strip in a box."""
        if not start:
            yield (), ()
            return
        length, step = self.dy.lengths[-len(start)], self.dy.steps[-len(start)]
        for stretch in loop(start[0], ends[0], length * step):
            for first in loop(stretch, minimum(stretch + step, ends[0])):
                size = minimum(ceil_div(ends[0] - first, step), length)
                for firsts, sizes in self.strips(start[1:], ends[1:]):
                    yield (first, *firsts), (size, *sizes)


@outlined
def add_strip(direct: DirectSums, start: Shape, sizes: Shape, block: Block, inputs: int) -> None:
    """Add a strip's terms for so many `inputs`, in the order of the positions."""
    (x, dy), left, depth = (direct.x, direct.dy), direct.product.left, Var(0)
    lengths = [size + a - b for size, a, b in zip(sizes, x.lengths, dy.lengths, strict=True)]
    pack(replace(x, lengths=tuple(lengths)), start, *block.source)
    pitch = direct.product.right.row
    with when(block.size.outputs % vector_lanes() > 0):  # Stale lanes could be subnormal, and slow.
        fill_zeros(dy.packed, math.prod(sizes) * pitch)
    storage = dy.storage._replace(strides=dense_strides((*sizes, pitch)))
    pack_inside(replace(dy, lengths=sizes, storage=storage), start, *block.result)
    for place in grid(*sizes[1:]):
        left.steps[depth.value] = dot(place, x.storage.strides[1:-1])
        depth.value += 1
    left = left._replace(row_count=round_up(inputs * direct.taps, ROW_MULTIPLE), depth=depth.value)
    product = direct.product._replace(left=left)
    product = product.on(x.packed, dy.packed, product.result.memory, block.size.outputs)
    multiply(product, direct.is_fresh[0] > 0, Ahead(left.rows, 0, 0, 0))
    direct.is_fresh[0] = 0


@outlined
def add_tiles(direct: DirectSums, windows: Windows, tiles: Pointer, work: Work) -> None:
    """Add the terms of a brick's listed `tiles`, for all of the block's inputs."""
    for tile in listed(tiles):
        start = tuple(a + b for a, b in zip(work.origin, windows.corner(tile), strict=True))
        lengths = 1, *(axis.results for axis in windows.axes)
        along = zip(windows.ends(start), direct.dy.steps, lengths, strict=True)
        sizes = tuple(minimum(ceil_div(maximum(n, 0), step), most) for n, step, most in along)
        with when(math.prod(sizes) > 0):
            add_strip(direct, start, sizes, work.block, work.block.size.inputs)


@outlined
def hand_over(direct: DirectSums, sums: View, block: Block) -> None:
    """Add what `add_tiles` has summed to `sums`, [group][tap][input][output], and start afresh."""
    with when(direct.is_fresh[0] == 0):
        for input, tap in grid(block.size.inputs, direct.taps):
            old, new = direct.sums.at((input, tap)).memory, sums.at((0, tap, input)).memory
            for output in loop(0, block.size.outputs, vector_lanes()):
                new.store(output, new.load(output) + old.load(output))
        direct.begin()
