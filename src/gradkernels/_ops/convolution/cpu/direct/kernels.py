"""The direct algorithm on one brick. Each direction is a matrix product, [row][column]:

    forward           y[position][output] = Σ x[position + tap, input] · w[tap, input][output]
    filter gradient   dw[tap, input][output] = Σ x[position + tap, input] · dy[position][output]

The input gradient is a forward of dy. With a stride it is one for each *phase*: the results whose
positions leave the same remainder, and which therefore meet the same taps.
"""

import math
import operator
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu import pairs
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.indexing import blocks, fill_zeros, round_up, unravel, vectors
from gradkernels._cpu.jit import (
    Pointer,
    branch,
    either,
    loop,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import totals
from gradkernels._cpu.move import move
from gradkernels._cpu.product import ROW_MULTIPLE, Lanes, Product, multiply
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.direct.dots import dots
from gradkernels._ops.convolution.cpu.direct.layout import Along, source_channels
from gradkernels._ops.convolution.cpu.direct.placement import Placed, list_rows
from gradkernels._ops.convolution.cpu.direct.runs import Run, Runs
from gradkernels._ops.convolution.cpu.direct.sliding import Box, Sliding, slide
from gradkernels._ops.convolution.cpu.direct.weights import PackedFilter
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import (
    add_bias,
    finish_in_place,
    unpack,
    wish_for_patch,
)
from gradkernels._ops.convolution.cpu.tasks import Block


@dataclass(frozen=True)
class DirectForward:
    """The direct forward of a brick: y[position][output] = Σ x[position + tap, input] · w.

    It computes each segment of the result's patch (`layout.py`) and unpacks it. Terms are added by
    chunks of inputs, then by runs (`runs.py`), then in the order of the packed filter's rows. There
    are several chunks only where there is one segment, so each is packed once.
    """

    source: Placed
    result: Placed
    sides: Shape
    runs: Runs
    along: Along
    terms: Product | Sliding
    weights: PackedFilter
    staging: Staging | None
    """Scratch for the filter, if each task packs its own panel of it."""
    reads_padding: int
    adds_up: int
    """1 if an element of the result may be in several runs, or in none. It then starts as the
    bias."""
    biases: Pointer
    """Scratch for a block's biases, in whole vectors."""
    wishes: PrefetchList

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        (_, origin, block), result = work, self.result
        channel, outputs = block.result
        for offset, count in vectors(0 if self._is_thin else outputs):
            self.biases.store(offset, bias.load(offset, count) if bias else splat(0.0))
        for segment in loop(result.patch.segments):
            with when(self.adds_up > 0):
                self._fill(work, segment)
            for first in loop(0, block.whole.inputs, self.weights.chunk):
                part = work._replace(block=block.with_inputs(first, self.weights.chunk))
                with when(segment == 0):
                    self._pack(part)
                    self._wish(part, following)
                for run in self.runs.meeting(segment, origin, self.sides):
                    self._multiply(part, run)
            if bias and self._is_thin:
                add_bias(result.patch.packed, result.patch.storage.strides[CHANNEL], bias, outputs)
            for is_in_place in branch(result.is_in_place > 0):
                if not is_in_place:
                    unpack(result.patch, origin, segment, channel, outputs)
                elif result.patch.epilogue and result.is_float32:
                    finish_in_place(result.patch, origin, channel, outputs)

    @property
    def _is_thin(self) -> bool:
        return self.along is Along.POSITIONS

    def _pack(self, work: Work) -> None:
        if self.staging:
            self.weights.place(self.staging, work.block)
        self.source.pack(work.origin, source_channels(work.block, self.along), self.reads_padding)

    def _wish(self, work: Work, following: Work) -> None:
        """List what to prefetch. A result that is written in place is needed a brick sooner."""
        self.wishes.clear()
        chunk = self.weights.chunk
        is_last = (first := work.block.first.inputs + chunk) == work.block.whole.inputs
        with when(is_last):
            _, origin, block = either(self.result.is_in_place > 0, following, work)
            wish_for_patch(self.wishes, self.result.patch, origin, *block.result)
        _, origin, block = either(is_last, following, work)
        block = block.with_inputs(select(is_last, 0, first), chunk)
        channels = source_channels(block, self.along)
        wish_for_patch(self.wishes, self.source.patch, origin, *channels)
        if self.staging:
            self.staging.wish(self.wishes, block)

    def _fill(self, work: Work, segment: int) -> None:
        patch, (channel, outputs) = self.result.patch, work.block.result
        within = patch.clip(work.origin, segment, channel)[2]
        sizes = either(self.result.is_in_place > 0, within, patch.lengths)
        sums = View(self.result.start(work.origin, channel), patch.storage.strides)
        move(View(self.biases, (0, 0, 0, 0, 1)), sums, (*sizes, outputs))

    def _multiply(self, work: Work, run: Run) -> None:
        (_, origin, block), source, result = work, self.source, self.result
        (groups, inputs, outputs), first = block.size, run.first_tap * block.size.inputs
        x = source.start(origin, source_channels(block, self.along)[0], run.corner)
        y = result.start(origin, block.result[0], run.corner) + run.place
        w = self.weights.start(block)
        ahead = self.wishes.ahead().share(run.first_tap, math.prod(self.runs.taps), run.taps)
        if isinstance(self.terms, Sliding):
            position = tuple(map(operator.add, origin, run.corner))
            views = View(x, source.rows.strides), View(y, result.rows.strides)
            box = Box(*views, position, run.sizes, outputs, run.first_tap, run.taps)
            slide(self.terms, box, w, self.biases, ahead)
            return
        list_rows(source.rows, run.sizes)
        list_rows(result.rows, run.sizes)
        rows = round_up(math.prod(run.sizes), 1 if self.along is Along.INPUTS else ROW_MULTIPLE)
        steps = self.terms.left.steps + first
        left = self.terms.left._replace(row_count=rows, steps=steps, depth=run.taps * inputs)
        fresh = (self.adds_up == 0) & (block.first.inputs == 0)
        for group in loop(groups):
            bias = 0 if self._is_thin else (self.biases + group * outputs).integer()
            product = self.terms._replace(left=left, bias=bias).on(
                x + group * inputs * source.patch.storage.strides[CHANNEL],
                w + (first * self.weights.panel + group * self.weights.group_stride),
                y + group * outputs * result.patch.storage.strides[CHANNEL],
                outputs,
            )
            if self.along is Along.INPUTS:
                dots(product, outputs)
            else:
                multiply(product, fresh, ahead.share(group, groups))


@dataclass(frozen=True)
class FillWithBias(Kernel):
    """Sets the result to its bias. A task is a row of it."""

    result: View
    sizes: Shape
    channels: int
    bias: Pointer

    def run(self, task: int) -> None:
        row = self.result.at(unravel(task, self.sizes[1:WIDTH]))
        move(View(self.bias, (0, 0, 0, 0, 1)), row, (1, 1, 1, self.sizes[WIDTH], self.channels))


@dataclass(frozen=True)
class DirectFilterGradient:
    """The direct filter gradient of a brick: dw += Σ x[position + tap, input] · dy[position].

    The sums are vectors, [group][tap and input][column], and take the positions in order. In a thin
    layer each lane has its own positions, and `collect` adds up the lanes. A depthwise layer is one
    group with one input.
    """

    x: Placed
    dy: Placed
    sides: Shape
    positions: Shape
    terms: Product | Sliding
    group_strides: Shape
    """The strides between groups in the product's three matrices."""
    sums: Pointer
    sum_count: int
    reads_padding: Shape
    """For x and for dy, 1 if its patch needs zeros beyond the tensor."""
    is_one_row: int
    """1 if a short brick can simply have fewer terms, and a short block fewer rows."""
    wishes: PrefetchList
    halves: Shape
    """The distance between the brick's two halves in `x` and in `dy`, if the product is in
    pairs."""

    def begin(self, block: Block) -> None:
        if isinstance(self.terms, Product):
            self.x.patch.clear()
            self.dy.patch.clear()

    def add(self, work: Work, following: Shape, fresh: bool) -> None:
        (_, origin, block), terms = work, self.terms
        groups, inputs, outputs = block.size
        channels = block.result if isinstance(terms, Sliding) else block.source, block.result
        self.wishes.clear()
        for side, placed in enumerate((self.x, self.dy)):
            placed.pack(origin, channels[side], self.reads_padding[side])
            if self.halves:
                pairs.pair_up(placed.patch.packed, placed.patch.storage.size, self.halves[side])
            wish_for_patch(self.wishes, placed.patch, following, *channels[side])
        x, dy = self.x.start(origin, channels[0][0]), self.dy.start(origin, channels[1][0])
        sizes = tuple(map(minimum, map(operator.sub, self.positions, origin), self.sides))
        if isinstance(terms, Sliding):
            with when(fresh):
                fill_zeros(self.sums, self.sum_count)
            views = View(x, self.x.rows.strides), View(dy, self.dy.rows.strides)
            box = Box(*views, origin, sizes, outputs, 0, self.sum_count // terms.pitch)
            slide(terms, box, self.sums, None, self.wishes.ahead())
            return
        depth = select(self.is_one_row > 0, math.prod(sizes), terms.left.depth)
        rows = select(self.is_one_row > 0, round_up(inputs, ROW_MULTIPLE), terms.left.row_count)
        product = terms._replace(left=terms.left._replace(row_count=rows, depth=depth))
        for group in loop(groups):
            along = zip((x, dy, product.result.memory), self.group_strides, strict=True)
            left, right, sums = (matrix + group * stride for matrix, stride in along)
            ahead = self.wishes.ahead().share(group, groups)
            multiply(product.on(left, right, sums, outputs), fresh, ahead)

    def collect(self, block: Block) -> None:
        if isinstance(self.terms, Product) and self.terms.lanes is Lanes.DEPTH:
            _add_lanes(self.terms.result.memory, self.sums, self.sum_count)


@outlined
def _add_lanes(products: Pointer, sums: Pointer, size: int) -> None:
    lanes = vector_lanes()
    for first, count in blocks(size, lanes):
        vectors = [products.load((first + minimum(i, count - 1)) * lanes) for i in range(lanes)]
        sums.store(first, totals(vectors), count)
