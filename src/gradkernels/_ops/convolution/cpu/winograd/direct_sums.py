"""The direct sum that a filter gradient falls back on, for some positions or for some channels.

    sums[input][tap][output] += Σ x[position + tap][input] · dy[position][output]

The positions are taken a *strip* at a time: a box of a few tiles, cut off where the convolution's
positions end. So nothing beyond them is multiplied, and a NaN reaches only its own terms. The same
product in bits gives the *support*: the sums that have a term in which neither factor is zero.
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
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    convert,
    loop,
    maximum,
    minimum,
    outlined,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.product import (
    ROW_MULTIPLE,
    Arithmetic,
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
    panel_width,
)
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage, pack, pack_inside
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.outliers import listed
from gradkernels._ops.convolution.cpu.winograd.tiles import Role
from gradkernels._ops.convolution.cpu.winograd.windows import Windows

_STRIP = 512
"""Positions. With 64 channels, both patches then fit in half a second-level cache."""

_WORD = 32
"""The outputs whose bits share an element."""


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


def _strip_patch(memory: Memory, levels: LevelSizes, sizes: list[int]) -> Patch:
    """For so many positions, `dilation` apart: [depth][height][width][phase][channel]."""
    axes = [PatchAxis(1)]
    for size, (tile, dilation, stride, shifts, _) in zip(sizes, levels.tilings, strict=True):
        source = PatchAxis(size + tile.taps - 1, shifts, stride, stride * dilation)
        axes.append(source if levels.role is Role.SOURCE else PatchAxis(size, step=dilation))
    strides = dense_strides([*(axis.length for axis in axes), levels.pitch])
    return Patch.of(memory, levels.tensor, axes, Storage(strides, levels.channels, strides[0]))


@dataclass(frozen=True)
class DirectSums:
    """The patches of a strip, and their products."""

    x: Patch
    dy: Patch
    product: Product
    """Its rows are all of a block's inputs and taps."""
    choices: Pointer
    """For each vector of outputs: a count, some of the product's rows, and their places."""
    support: Product
    """Its result is [vector of inputs][tap][word of outputs][input]."""
    taps: int
    is_fresh: Pointer
    """1 if the next product starts its result anew."""

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, dy: LevelSizes, panels: Panels
    ) -> "DirectSums":
        """With the blocks of `x` and `dy`, and the columns of `panels`."""
        sizes, lanes = [tiling.tile.results for tiling in x.tilings], panels.column
        for axis in reversed(range(len(sizes))):
            sizes[axis] *= min(max(_STRIP // math.prod(sizes), 1), x.brick[axis + 1])
        source, result = (_strip_patch(memory, levels, sizes) for levels in (x, dy))
        taps = tap_offsets(geometry, source.storage.strides[1:-1], x.channels)
        steps = memory.scratch(math.prod(sizes), DType.INT64)

        def left(inputs: NumpyArray) -> Gathered:
            return Gathered.of(source.packed, outer_sum([inputs, taps]), taps)._replace(steps=steps)

        every = left(np.arange(x.channels))
        sums = panels._replace(memory=memory.scratch(every.row_count * dy.pitch))
        right, width = panels._replace(memory=result.packed), panels.panel // lanes
        product = Product(Arithmetic(Lanes.COLUMNS), every, right, sums, width)
        choices = memory.scratch(dy.pitch // lanes * 2 * (every.row_count + 2), DType.INT64)

        vectors, words = left(np.arange(0, x.channels, lanes)), ceil_div(dy.pitch, _WORD)
        bits, width = (
            memory.scratch(vectors.row_count * words * lanes),
            panel_width(Lanes.ROWS, words),
        )
        support = Product(
            Arithmetic(Lanes.ROWS, in_bits=True),
            vectors,
            Panels(memory.scratch(math.prod(sizes) * words), width, words, 1),
            Panels(bits, width * lanes, words * lanes, lanes),
            width,
            words,
        )
        is_fresh = memory.scratch(1, DType.INT64)
        return DirectSums(source, result, product, choices, support, geometry.taps, is_fresh)

    @property
    def pitch(self) -> int:
        """The outputs of a block, in whole vectors."""
        return self.product.result.row

    @property
    def sums(self) -> View:
        """[input][tap][output]."""
        return View(self.product.result.memory, (self.taps * self.pitch, self.pitch, 1))

    def begin(self) -> None:
        """Have the next strip start the sums, or the support."""
        self.is_fresh[0] = 1

    def assume_terms(self) -> None:
        """Put every sum into the support."""
        bits, ones = self.support.result, constant([-1] * vector_lanes(), "i32")
        for offset in loop(0, self.support.left.row_count * bits.row, vector_lanes()):
            bits.memory.store(offset, ones.reinterpret("float"))

    def has_term(self, input: int, tap: int, output: int) -> Vector:
        """For a vector of outputs, whether their sums are in the support."""
        lanes, bits = vector_lanes(), self.support.result
        row = input // lanes * self.taps + tap
        word = bits.memory[row * bits.row + output // _WORD * lanes + input % lanes]
        own = word.reinterpret("i32") >> convert(output % _WORD, "i32")
        has: Vector = own & constant([1 << lane for lane in range(lanes)], "i32") != 0
        return has

    def chosen(self, output: int) -> Gathered:
        """The left matrix for a vector of outputs. Its count of rows is in the word before them."""
        left, room = self.product.left, self.product.left.row_count + 2
        rows = self.choices + (output // vector_lanes() * 2 * room + 1)
        return left._replace(rows=rows, places=rows + room, row_count=rows[-1])

    def choose_none(self) -> None:
        for output in loop(0, self.pitch, vector_lanes()):
            self.chosen(output).rows[-1] = 0

    def choose(self, input: int, output: int) -> None:
        """Have `add_chosen` sum all taps of an input, for a vector of outputs."""
        chosen = self.chosen(output)
        for tap in loop(self.taps + 1):  # An odd last row is taken twice.
            row = input * self.taps + minimum(tap, self.taps - 1)
            chosen.rows[chosen.row_count + tap] = self.product.left.rows[row]
            chosen.places[chosen.row_count + tap] = row
        chosen.rows[-1] = chosen.row_count + self.taps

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
def _pack_strip(direct: DirectSums, start: Shape, sizes: Shape, block: Block) -> None:
    """Pack both patches, dy without gaps, and list where each position is in that of x."""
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


def _add(direct: DirectSums, product: Product, sizes: Shape) -> None:
    left = product.left._replace(
        row_count=round_up(product.left.row_count, ROW_MULTIPLE), depth=math.prod(sizes)
    )
    multiply(product._replace(left=left), direct.is_fresh[0] > 0, Ahead(left.rows, 0, 0, 0))


@outlined
def add_all(direct: DirectSums, start: Shape, sizes: Shape, block: Block) -> None:
    """Add a strip's terms to all of a block's sums, in the order of the positions."""
    _pack_strip(direct, start, sizes, block)
    left = direct.product.left._replace(row_count=block.size.inputs * direct.taps)
    columns = ceil_div(block.size.outputs, vector_lanes())
    _add(direct, direct.product._replace(left=left, columns=columns), sizes)
    direct.is_fresh[0] = 0


@outlined
def add_chosen(direct: DirectSums, start: Shape, sizes: Shape, block: Block) -> None:
    """`add_all` for the sums that were chosen: the same bits, at half the speed for each."""
    _pack_strip(direct, start, sizes, block)
    _, left, right, result, *_ = direct.product
    for output in loop(0, block.size.outputs, vector_lanes()):
        matrices = left.memory, right.memory + output, result.memory + output
        product = direct.product._replace(left=direct.chosen(output)).on(*matrices, 1)
        with when(product.left.row_count > 0):
            _add(direct, product, sizes)
    direct.is_fresh[0] = 0


@outlined
def add_support(direct: DirectSums, start: Shape, sizes: Shape, block: Block) -> None:
    """Add a strip to the support. All bits of an x say that it is not zero, and one of a dy."""
    _pack_strip(direct, start, sizes, block)
    x, dy, words, lanes = direct.x, direct.dy, direct.support.right, vector_lanes()
    for offset in loop(0, x.storage.size, lanes):
        x.packed.store(offset, convert(x.packed.load(offset) != 0.0, "i32").reinterpret("float"))
    for position, word in grid(math.prod(sizes), words.row):
        bits = Var(convert(0, "i32"))
        for output in loop(word * _WORD, minimum((word + 1) * _WORD, direct.pitch), lanes):
            are_set = dy.packed.load(position * direct.pitch + output) != 0.0
            found = convert(are_set.reinterpret(f"i{lanes}", 0), "i32", signed=False)
            bits.value |= found << convert(output % _WORD, "i32")
        words.memory[position * words.row + word] = bits.value.reinterpret("float")
    _add(direct, direct.support, sizes)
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
            add_all(direct, start, sizes, work.block)


@outlined
def hand_over(direct: DirectSums, sums: View, block: Block) -> None:
    """Add what `add_tiles` has summed to `sums`, [group][tap][input][output], and start afresh."""
    with when(direct.is_fresh[0] == 0):
        for input, tap in grid(block.size.inputs, direct.taps):
            old, new = direct.sums.at((input, tap)).memory, sums.at((0, tap, input)).memory
            for output in loop(0, block.size.outputs, vector_lanes()):
                new.store(output, new.load(output) + old.load(output))
        direct.begin()
