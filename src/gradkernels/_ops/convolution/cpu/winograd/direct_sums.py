"""The direct sums that a filter gradient falls back on, for some tiles or for some channels.

    sums[input][tap][output] += Σ x[position + tap][input] · dy[position][output]

The positions are taken a *strip* at a time: a box of a few tiles, cut off where the convolution's
positions end. So nothing beyond them is multiplied, and a NaN reaches only its own terms.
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
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage, pack, pack_inside
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.outliers import listed
from gradkernels._ops.convolution.cpu.winograd.windows import Windows

_STRIP = 512
"""The positions in a strip. With 64 channels, both patches fit in half a second-level cache."""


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


def strip_axes(x: LevelSizes) -> tuple[list[PatchAxis], list[PatchAxis]]:
    """The axes of a strip's patches of x and of dy. Its positions lie `dilation` apart."""
    sizes = [1, *(tiling.tile.results for tiling in x.tilings)]
    for axis in reversed(range(len(sizes))):
        sizes[axis] *= min(max(_STRIP // math.prod(sizes), 1), x.brick[axis])
    of_x, of_dy = [PatchAxis(sizes[0])], [PatchAxis(sizes[0])]
    for size, (tile, dilation, stride, shifts, _) in zip(sizes[1:], x.tilings, strict=True):
        of_x.append(PatchAxis(size + tile.taps - 1, shifts, stride, stride * dilation))
        of_dy.append(PatchAxis(size, step=dilation))
    return of_x, of_dy


def under_strip(x: Patch, dy: Patch, sizes: Shape) -> Patch:
    """The part of the patch `x` that a strip of these `sizes` reads."""
    along = zip(sizes, x.lengths, dy.lengths, strict=True)
    return replace(x, lengths=tuple(size + a - b for size, a, b in along))


@dataclass(frozen=True)
class DirectSums:
    """The sums of a block of channels. The patches are [position][phase][channel]."""

    x: Patch
    dy: Patch
    product: Product
    """The product whose rows are all of a block's inputs and taps."""
    taps: int
    is_fresh: Pointer
    """1 if the next product starts its result anew."""

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, dy: LevelSizes, panels: Panels
    ) -> "DirectSums":
        """Lay out the sums for the blocks of `x` and `dy`, with the columns of `panels`."""

        def patch(levels: LevelSizes, axes: list[PatchAxis]) -> Patch:
            strides = dense_strides([*(axis.length for axis in axes), levels.pitch])
            storage = Storage(strides, levels.channels, axes[0].length * strides[0])
            return Patch.of(memory, levels.tensor, axes, storage)

        source, result = map(patch, (x, dy), strip_axes(x))
        taps = tap_offsets(geometry, source.storage.strides[1:-1], x.channels)
        left = Gathered.of(source.packed, outer_sum([np.arange(x.channels), taps]), taps)
        product = Product(
            Arithmetic(Lanes.COLUMNS),
            left._replace(steps=memory.scratch(math.prod(result.lengths), DType.INT64)),
            panels._replace(memory=result.packed),
            panels._replace(memory=memory.scratch(left.row_count * dy.pitch)),
            panels.panel // panels.column,
        )
        return DirectSums(source, result, product, geometry.taps, memory.scratch(1, DType.INT64))

    @property
    def pitch(self) -> int:
        """The outputs of a block, in whole vectors."""
        return self.product.result.row

    @property
    def sums(self) -> View:
        """The product's result, as [input][tap][output]."""
        return View(self.product.result.memory, (self.taps * self.pitch, self.pitch, 1))

    def begin(self) -> None:
        """Have the next strip start the sums."""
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
def add_strip(direct: DirectSums, start: Shape, sizes: Shape, block: Block) -> None:
    """Add a strip's terms to all of a block's sums, in the order of the positions."""
    (x, dy), left, depth = (direct.x, direct.dy), direct.product.left, Var(0)
    storage = x.storage._replace(size=sizes[0] * x.storage.strides[0])
    pack(replace(under_strip(x, dy, sizes), storage=storage), start, *block.source)
    with when(block.size.outputs % vector_lanes() > 0):  # Stale lanes could be subnormal, and slow.
        fill_zeros(dy.packed, math.prod(sizes) * direct.pitch)
    storage = dy.storage._replace(strides=dense_strides((*sizes, direct.pitch)))
    pack_inside(replace(dy, lengths=sizes, storage=storage), start, *block.result)
    for place in grid(*sizes):
        left.steps[depth.value] = dot(place, x.storage.strides[:-1])
        depth.value += 1
    rows = round_up(block.size.inputs * direct.taps, ROW_MULTIPLE)
    left = left._replace(row_count=rows, depth=depth.value)
    columns = ceil_div(block.size.outputs, vector_lanes())
    product = direct.product._replace(left=left, columns=columns)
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
            add_strip(direct, start, sizes, work.block)


@outlined
def hand_over(direct: DirectSums, sums: View, block: Block) -> None:
    """Add what `add_tiles` has summed to `sums`, [group][tap][input][output], and start afresh."""
    with when(direct.is_fresh[0] == 0):
        for input, tap in grid(block.size.inputs, direct.taps):
            old, new = direct.sums.at((input, tap)).memory, sums.at((0, tap, input)).memory
            for output in loop(0, block.size.outputs, vector_lanes()):
                new.store(output, new.load(output) + old.load(output))
        direct.begin()
