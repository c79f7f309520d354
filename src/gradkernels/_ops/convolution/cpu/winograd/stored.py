"""Winograd's algorithm where the filter outweighs the activations: few positions, many channels.

At the points such a filter would leave the caches. So the activations are stored there instead, and
each block of the filter is transformed where it is used, and never written out.
"""

import functools
import math
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import Wishlist, wish_for
from gradkernels._cpu.indexing import ceil_div, fill_zeros, unravel, vectors
from gradkernels._cpu.jit import Pointer, branch, loop, minimum, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.product import Product, multiply
from gradkernels._ops.convolution.cpu.filters import Filter, Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.tasks import Block, Bricks
from gradkernels._ops.convolution.cpu.winograd import blanks
from gradkernels._ops.convolution.cpu.winograd.kernels import Gradient, Result
from gradkernels._ops.convolution.cpu.winograd.ladders import Ladder, sweep, transform
from gradkernels._ops.convolution.cpu.winograd.levels import Levels


@dataclass(frozen=True)
class Stored:
    """An activation at the points: [group][chunk][point][brick][tile][phase][chunk's channels]."""

    memory: Pointer
    channels: int
    """Of a group."""
    chunk: int
    chunk_stride: int
    point_stride: int
    brick_stride: int

    @property
    def chunks(self) -> int:
        """Of a group."""
        return ceil_div(self.channels, self.chunk)

    def start(self, group: int, chunk: int, brick: int = 0) -> Pointer:
        number = group * self.chunks + chunk
        return self.memory + (number * self.chunk_stride + brick * self.brick_stride)


@dataclass(frozen=True)
class Store(Kernel):
    """A task takes one chunk of a brick to the points."""

    levels: Levels
    points: Shape
    bricks: Bricks
    stored: Stored
    occupancy: blanks.Occupancy | None
    """For a forward: one for each task, side by side."""

    def run(self, task: int) -> None:
        stored, note = self.stored, None
        group, brick, chunk = unravel(task, [self.bricks.total, stored.chunks])
        first = chunk * stored.chunk
        count = minimum(stored.chunk, stored.channels - first)
        with when(count * self.levels.slab.segments < self.levels.pitch):
            self.levels.clear()
        if self.occupancy:
            note = functools.partial(blanks.note, self.occupancy.numbered(task))
        self.levels.load(self.bricks.origin(brick), (group * stored.channels + first, count), note)
        transform(self.points, [self.levels.ladder.keeping(stored.start(group, chunk, brick))])


@dataclass(frozen=True)
class StoredForward:
    """A block is a panel. Its sums stay at the points, and are added to a chunk at a time."""

    source: Stored
    occupancies: blanks.Occupancy
    bricks: int
    staging: Staging
    filter: Ladder
    result: Result
    points: Shape
    product: Product
    point_stride: int
    wishes: Wishlist

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        with when(self.result.is_wanted):
            for chunk in loop(self.source.chunks):
                self._add(work, following, chunk)
            transform(self.points, [], [self.result.levels.ladder.keeping(self._sums)])
            self._gather_occupancy(work)
            self.result.store(work, bias)

    @property
    def _sums(self) -> Pointer:
        return self.product.result.memory

    def _part(self, block: Block, chunk: int) -> Block:
        first = chunk * self.source.chunk
        return block.with_inputs(first, minimum(self.source.chunk, block.whole.inputs - first))

    def _add(self, work: Work, following: Work, chunk: int) -> None:
        source, part = self.source, self._part(work.block, chunk)
        self.staging.fill(part)
        self.wishes.clear()
        for is_last in branch(chunk + 1 == source.chunks):
            upcoming = (following.block, 0) if is_last else (work.block, chunk + 1)
            self.staging.wish(self.wishes, self._part(*upcoming))
        _, inputs, outputs = part.size
        product = self.product._replace(left=self.product.left._replace(depth=inputs))
        filter = self.filter.with_run(inputs * self.staging.panel)
        for point, (w,) in sweep(self.points, [filter]):
            x = source.start(part.first.groups, chunk, work.brick) + point * source.point_stride
            ahead = self.wishes.ahead().share(point, math.prod(self.points))
            ahead = ahead.then(x + source.point_stride, source.brick_stride)
            multiply(
                product.on(x, w, self._sums + point * self.point_stride, outputs), chunk == 0, ahead
            )

    def _gather_occupancy(self, work: Work) -> None:
        counts, size = self.result.occupancy.counts, self.result.occupancy.size
        first = (work.block.first.groups * self.bricks + work.brick) * self.source.chunks
        fill_zeros(counts, size)
        for task in loop(first, first + self.source.chunks):
            noted = self.occupancies.numbered(task).counts
            for offset, count in vectors(size):
                counts.store(offset, counts.load(offset, count) + noted.load(offset, count), count)


@dataclass(frozen=True)
class StoredFilterGradient:
    """A block is a chunk of x and one of dy. All tiles are one sum, which goes straight back up."""

    x: Stored
    dy: Stored
    points: Shape
    product: Product
    gradient: Gradient
    dw: Filter
    wishes: Wishlist

    def begin(self) -> None:
        pass

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        (group, input, output), sums = block.first, self.gradient.sums
        self.wishes.clear()
        for lines, _, sizes in self.dw.boxes(block, sums.memory, sums.strides):
            wish_for(self.wishes, lines, sizes)
        for point, (dw,) in sweep(self.points, [], [self.gradient.ladder]):
            x = self.x.start(group, input // self.x.chunk) + point * self.x.point_stride
            dy = self.dy.start(group, output // self.dy.chunk) + point * self.dy.point_stride
            ahead = self.wishes.ahead().share(point, math.prod(self.points))
            ahead = ahead.then(dy + self.dy.point_stride, self.dy.point_stride)
            multiply(self.product.on(x, dy, dw, self.dy.chunk), True, ahead)

    def collect(self) -> None:
        self.gradient.sort_taps()
