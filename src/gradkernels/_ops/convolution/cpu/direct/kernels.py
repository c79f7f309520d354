"""The direct algorithm on one brick. Each direction is a matrix product, [row][column]:

    forward           y[position][output] = Σ x[position + tap, input] · w[tap, input][output]
    filter gradient   dw[tap, input][output] = Σ x[position + tap, input] · dy[position][output]

The input gradient is a forward of dy. With a stride it is one for each *phase*: the results whose
positions leave the same remainder, and which therefore meet the same taps.
"""

import math
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu import pairs
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.indexing import blocks, round_up, unravel, vectors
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
from gradkernels._ops.convolution.cpu.direct.layout import source_channels
from gradkernels._ops.convolution.cpu.direct.placement import Placed, list_rows
from gradkernels._ops.convolution.cpu.direct.runs import Run, Runs
from gradkernels._ops.convolution.cpu.direct.weights import PackedFilter
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import (
    Patch,
    add_bias,
    pack,
    pack_inside,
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
    product: Product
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
            with when(result.is_in_place == 0):
                unpack(result.patch, origin, segment, channel, outputs)

    @property
    def _is_thin(self) -> bool:
        return not self.product.lanes.hold_columns

    def _pack(self, work: Work) -> None:
        channels = source_channels(work.block, self.product.lanes)
        if self.staging:
            self.weights.place(self.staging, work.block)
        with when(self.source.is_in_place == 0):
            for with_zeros in branch(self.reads_padding > 0):
                (pack if with_zeros else pack_inside)(self.source.patch, work.origin, *channels)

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
        channels = source_channels(block, self.product.lanes)
        wish_for_patch(self.wishes, self.source.patch, origin, *channels)
        if self.staging:
            self.staging.wish(self.wishes, block)

    def _fill(self, work: Work, segment: int) -> None:
        patch, (channel, outputs) = self.result.patch, work.block.result
        within = patch.clip(work.origin, segment, channel)[2]
        sizes = either(self.result.is_in_place > 0, within, patch.lengths)
        sums = View(self.result.start(work.origin, channel), patch.storage.strides)
        move(View(self.biases, (0, 0, 0, 0, 1)), sums, (*sizes, round_up(outputs, vector_lanes())))

    def _multiply(self, work: Work, run: Run) -> None:
        (_, origin, block), source, result = work, self.source, self.result
        (groups, inputs, outputs), first = block.size, run.first_tap * block.size.inputs
        list_rows(source.rows, run.sizes)
        list_rows(result.rows, run.sizes)
        left = self.product.left._replace(
            row_count=round_up(math.prod(run.sizes), ROW_MULTIPLE),
            steps=self.product.left.steps + first,
            depth=run.taps * inputs,
        )
        x = source.start(origin, source_channels(block, self.product.lanes)[0], run.corner)
        y = result.start(origin, block.result[0], run.corner) + run.place
        w = self.weights.start(block) + first * self.weights.panel
        fresh = (self.adds_up == 0) & (block.first.inputs == 0)
        ahead = self.wishes.ahead().share(run.first_tap, math.prod(self.runs.taps), run.taps)
        for group in loop(groups):
            bias = 0 if self._is_thin else (self.biases + group * outputs).integer()
            product = self.product._replace(left=left, bias=bias).on(
                x + group * inputs * source.patch.storage.strides[CHANNEL],
                w + group * self.weights.group_stride,
                y + group * outputs * result.patch.storage.strides[CHANNEL],
                outputs,
            )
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
    layer each lane has its own positions, and `collect` adds up the lanes.
    """

    x: Patch
    dy: Patch
    product: Product
    group_strides: Shape
    """The strides between groups in the product's three matrices."""
    sums: Pointer
    sum_count: int
    wishes: PrefetchList
    halves: Shape
    """The distance between the brick's two halves in `x` and in `dy`, if the product is in
    pairs."""

    def begin(self, block: Block) -> None:
        self.x.clear()
        self.dy.clear()

    def add(self, work: Work, following: Shape, fresh: bool) -> None:
        _, origin, block = work
        self.wishes.clear()
        product, (groups, _, outputs) = self.product, block.size
        sides = (self.x, source_channels(block, product.lanes)), (self.dy, block.result)
        for side, (patch, channels) in enumerate(sides):
            pack(patch, origin, *channels)
            if product.arithmetic.in_pairs:
                pairs.pair_up(patch.packed, patch.storage.size, self.halves[side])
            wish_for_patch(self.wishes, patch, following, *channels)
        for group in loop(groups):
            x, dy, sums = (group * stride for stride in self.group_strides)
            matrices = self.x.packed + x, self.dy.packed + dy, product.result.memory + sums
            ahead = self.wishes.ahead().share(group, groups)
            multiply(product.on(*matrices, outputs), fresh, ahead)

    def collect(self, block: Block) -> None:
        if self.product.lanes is Lanes.DEPTH:
            _add_lanes(self.product.result.memory, self.sums, self.sum_count)


@outlined
def _add_lanes(products: Pointer, sums: Pointer, size: int) -> None:
    lanes = vector_lanes()
    for first, count in blocks(size, lanes):
        vectors = [products.load((first + minimum(i, count - 1)) * lanes) for i in range(lanes)]
        sums.store(first, totals(vectors), count)
