"""Winograd's algorithm on one brick. docs/winograd.md derives these loops.

forward           y = Aᵀ Σ (Bx ⊙ Gw)      over inputs; at each point, tiles × inputs × outputs
filter gradient   dw = Gᵀ Σ (Bx ⊙ A dy)   over tiles; at each point, inputs × tiles × outputs

Here the filter stays at the points while the activations go by. In `stored.py` it is the reverse.
An array's *ladder* is the three passes, one for each axis, that take it to the points or back.
"""

import functools
import math
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.indexing import blocks
from gradkernels._cpu.jit import Pointer, loop, vector_lanes, when
from gradkernels._cpu.product import Product, multiply
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.direct_sums import add_tiles, hand_over
from gradkernels._ops.convolution.cpu.winograd.ladders import Ladder, sweep, transform
from gradkernels._ops.convolution.cpu.winograd.levels import Levels
from gradkernels._ops.convolution.cpu.winograd.outliers import Outliers, find, leave_out
from gradkernels._ops.convolution.cpu.winograd.repair import Norms, Repair, finish
from gradkernels._ops.convolution.cpu.winograd.review import GradientReview
from gradkernels._ops.convolution.cpu.winograd.windows import note


@dataclass(frozen=True)
class TransformedFilter:
    """The filter at the points: [group][point][panel][input][panel's outputs]."""

    memory: Pointer
    group_stride: int
    point_stride: int
    panel_stride: int
    panel: int
    """The outputs in one panel."""
    norms: Norms
    """The filter's norms, group after group."""

    def norms_of(self, block: Block) -> Norms:
        groups, _, outputs = block.first
        return self.norms.moved(groups * 2 * self.norms.chunks * self.norms.pitch + outputs)

    def start(self, block: Block) -> Pointer:
        panel = block.first.outputs // self.panel
        return self.memory + (block.first.groups * self.group_stride + panel * self.panel_stride)


@dataclass(frozen=True)
class FilterTransform:
    """Takes each staged block of the filter to the points, W = G·w, and notes its norms."""

    weights: TransformedFilter
    points: Shape
    ladder: Ladder

    def place(self, staging: Staging, block: Block) -> None:
        staging.fill(block)
        chunk = block.first.inputs // staging.inputs
        self.weights.norms_of(block).note(staging, chunk, block.size.inputs)
        place = self.weights.start(block) + block.first.inputs * staging.panel
        ladder = self.ladder.with_run(block.size.inputs * staging.panel)
        transform(self.points, [ladder.keeping(place)])


@dataclass(frozen=True)
class Result:
    """A forward's result, and what is done to it on its way to the tensor."""

    levels: Levels
    repair: Repair

    def store(self, work: Work, norms: Norms, bias: Pointer | None) -> None:
        """Write level 0, once the `repair` has seen all of the source and of the points."""

        def amend(corner: Shape, slab: Patch) -> None:
            finish(self.repair, corner, slab, work.block.size.outputs, bias)

        self.repair.check(work, norms)
        self.levels.store(work.origin, work.block.result, amend)


@dataclass(frozen=True)
class WinogradForward:
    """The forward of a brick: y = Aᵀ Σ (Bx ⊙ Gw), with the inputs added in order.

    The source descends its ladder while the result ascends its own. At a point, they are
    [tile][input] and [tile][output].
    """

    source: Levels
    result: Result
    points: Shape
    product: Product
    weights: TransformedFilter
    wishes: PrefetchList

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        source, result, weights, block = self.source, self.result.levels, self.weights, work.block
        repair = self.result.repair
        repair.clear()
        source.clear_unless_filled(block.size.inputs)
        source.load(work.origin, block.source, functools.partial(note, repair.windows))
        self.wishes.clear()
        result.wish(self.wishes, work.origin, block.result)
        source.wish(self.wishes, following.origin, following.block.source)
        wished = self.wishes.ahead()
        for point, (x, y) in sweep(self.points, [source.ladder], [result.ladder], repair.gauge):
            w = weights.start(block) + point * weights.point_stride
            ahead = wished.share(point, math.prod(self.points))
            ahead = ahead.then(w + weights.point_stride, block.size.inputs * block.size.outputs)
            multiply(self.product.on(x, w, y, block.size.outputs), True, ahead)
        self.result.store(work, weights.norms_of(block), bias)


@dataclass(frozen=True)
class Gradient:
    """A block of a filter gradient, on its way up from the points."""

    ladder: Ladder
    taps: Pointer
    """Where the ladder's top has each tap. With a stride, that is among the phases."""
    sums: View

    def sort_taps(self) -> None:
        """Gather the taps from among the phases. Without phases, the top is `sums` itself."""
        top, (sum_count, size, _, _) = self.ladder.top, self.sums.strides
        with when(top.integer() != self.sums.memory.integer()):
            for tap in loop(sum_count // size):
                for offset in loop(0, size, vector_lanes()):
                    self.sums.memory.store(tap * size + offset, top.load(self.taps[tap] + offset))


@dataclass(frozen=True)
class WinogradFilterGradient:
    """The filter gradient of a brick: dw = Gᵀ Σ (Bx ⊙ A dy), with the tiles added in order.

    The sums stay at the points, [point][phase][input][output], until they are collected. Tiles that
    have an outlier are left out there, and their direct sums are added last.
    """

    x: Levels
    dy: Levels
    points: Shape
    product: Product
    point_stride: int
    size: int
    """The sums at one point."""
    gradient: Gradient
    outliers: Outliers
    review: GradientReview
    wishes: PrefetchList

    def begin(self, block: Block) -> None:
        self.x.clear_unless_filled(block.size.inputs)
        self.dy.clear_unless_filled(block.size.outputs)
        self.review.begin()

    def add(self, work: Work, following: Shape, fresh: bool) -> None:
        block, tiles = work.block, self._load_x(work)
        add_tiles(self.review.direct, self.outliers.windows, tiles, work)
        self.dy.load(work.origin, block.result)
        self.wishes.clear()
        for levels, channels in (self.x, block.source), (self.dy, block.result):
            levels.wish(self.wishes, following, channels)
        wished = self.wishes.ahead()
        for point, (x, dy) in sweep(self.points, [self.x.ladder, self.dy.ladder]):
            leave_out(tiles, x, self.x.pitch)
            sums = self.product.result.memory + point * self.point_stride
            ahead = wished.share(point, math.prod(self.points))
            ahead = ahead.then(sums + self.point_stride, self.size)
            multiply(self.product.on(x, dy, sums, block.size.outputs), fresh, ahead)

    def _load_x(self, work: Work) -> Pointer:
        """Load a brick of x, and return the list of its tiles that have an outlier."""
        (group, input, _), windows = work.block.first, self.outliers.windows
        tiles = self.outliers.list_for(group, work.brick, input)
        if self.outliers.is_own:
            windows.clear()
            self.x.load(work.origin, work.block.source, functools.partial(note, windows))
            find(self.outliers, group, work.origin, tiles)
        else:
            self.x.load(work.origin, work.block.source)
        return tiles

    def collect(self, block: Block) -> None:
        """Take the sums back from the points, a piece at a time so that they stay in cache."""
        top, levels = self.gradient.ladder
        for first, run in blocks(self.size, levels[0].along.run):
            piece = Ladder(top + first, levels).with_run(run)
            gauge = self.review.gauge._replace(peaks=self.review.gauge.peaks + first)
            transform(self.points, [], [piece.keeping(self.product.result.memory + first)], gauge)
        self.gradient.sort_taps()
        hand_over(self.review.direct, self.gradient.sums, block)
