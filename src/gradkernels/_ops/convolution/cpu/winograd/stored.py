"""Winograd's algorithm where the filter outweighs the activations: few positions, many channels.

At the points such a filter would leave the caches. So the activations are stored there instead, and
each block of the filter is transformed where it is used, and never written out.
An array's *ladder* is the three passes, one for each axis, that take it to the points or back.
"""

import functools
import math
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import PrefetchList, wish_for
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import ceil_div, unravel, vectors
from gradkernels._cpu.jit import Pointer, branch, loop, minimum, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.product import Product, multiply
from gradkernels._ops.convolution.cpu.filters import Filter, Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.tasks import Block, Bricks
from gradkernels._ops.convolution.cpu.winograd.direct_sums import add_tiles, hand_over
from gradkernels._ops.convolution.cpu.winograd.kernels import Gradient, Result
from gradkernels._ops.convolution.cpu.winograd.ladders import Ladder, sweep, transform
from gradkernels._ops.convolution.cpu.winograd.levels import Levels
from gradkernels._ops.convolution.cpu.winograd.outliers import Outliers, find, leave_out
from gradkernels._ops.convolution.cpu.winograd.repair import Norms
from gradkernels._ops.convolution.cpu.winograd.review import GradientReview
from gradkernels._ops.convolution.cpu.winograd.windows import Windows, note


@dataclass(frozen=True)
class Stored:
    """An activation at the points: [group][chunk][point][brick][tile][phase][chunk's channels]."""

    memory: Pointer
    channels: int
    """The channels of a group."""
    chunk: int
    chunk_stride: int
    point_stride: int
    brick_stride: int

    @property
    def chunks(self) -> int:
        """How many chunks a group has."""
        return ceil_div(self.channels, self.chunk)

    def start(self, group: int, chunk: int, brick: int = 0) -> Pointer:
        number = group * self.chunks + chunk
        return self.memory + (number * self.chunk_stride + brick * self.brick_stride)


@dataclass(frozen=True)
class Store(Kernel):
    """Fills a `Stored` with Bx or A dy. A task takes one chunk of a brick to the points."""

    levels: Levels
    points: Shape
    bricks: Bricks
    stored: Stored
    windows: Windows | None = None
    """Room for the magnitudes of all tasks, side by side, if this is a forward's source."""
    outliers: Outliers | None = None
    """The lists of tiles, if this is the x of a filter gradient. Their sets are the chunks."""

    def run(self, task: int) -> None:
        stored, levels = self.stored, self.levels
        group, brick, chunk = unravel(task, [self.bricks.total, stored.chunks])
        first = chunk * stored.chunk
        count = minimum(stored.chunk, stored.channels - first)
        origin, start = self.bricks.origin(brick), stored.start(group, chunk, brick)
        windows = self.outliers.windows if self.outliers else None
        if self.windows:
            windows = self.windows.at(self.windows.magnitudes + task * self.windows.size)
        if windows:
            windows.clear()
        levels.clear_unless_filled(count)
        channels = group * stored.channels + first, count
        levels.load(origin, channels, functools.partial(note, windows) if windows else None)
        transform(self.points, [levels.ladder.keeping(start)])
        if self.outliers:
            tiles = self.outliers.list_for(group, brick, first)
            find(self.outliers, group, origin, tiles)
            for point in loop(math.prod(self.points)):
                leave_out(tiles, start + point * stored.point_stride, levels.pitch)


@dataclass(frozen=True)
class StoredForward:
    """The forward from a stored source: y = Aᵀ Σ (Bx ⊙ Gw), for one panel of outputs.

    The sums stay at the points, [point][tile][output]. They take the inputs in order, by chunks.
    """

    source: Stored
    magnitudes: Pointer
    """What the tasks of `Store` have noted."""
    norms: Norms
    bricks: int
    staging: Staging
    filter: Ladder
    result: Result
    points: Shape
    product: Product
    point_stride: int
    wishes: PrefetchList

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        for chunk in loop(self.source.chunks):
            self._add(work, following, chunk)
        self.result.repair.clear()
        ladder = self.result.levels.ladder.keeping(self._sums)
        transform(self.points, [], [ladder], self.result.repair.gauge)
        self._gather_magnitudes(work)
        self.result.store(work, self.norms, bias)

    @property
    def _sums(self) -> Pointer:
        return self.product.result.memory

    def _part(self, block: Block, chunk: int) -> Block:
        first = chunk * self.source.chunk
        return block.with_inputs(first, minimum(self.source.chunk, block.whole.inputs - first))

    def _add(self, work: Work, following: Work, chunk: int) -> None:
        source, part = self.source, self._part(work.block, chunk)
        self.staging.fill(part)
        self.norms.note(self.staging, chunk, part.size.inputs)
        self.wishes.clear()
        for is_last in branch(chunk + 1 == source.chunks):
            upcoming = (following.block, 0) if is_last else (work.block, chunk + 1)
            self.staging.wish(self.wishes, self._part(*upcoming))
        _, inputs, outputs = part.size
        product = self.product._replace(left=self.product.left._replace(depth=inputs))
        filter = self.filter.with_run(inputs * self.staging.panel)
        wished = self.wishes.ahead()
        for point, (w,) in sweep(self.points, [filter]):
            x = source.start(part.first.groups, chunk, work.brick) + point * source.point_stride
            ahead = wished.share(point, math.prod(self.points))
            ahead = ahead.then(x + source.point_stride, source.brick_stride)
            multiply(
                product.on(x, w, self._sums + point * self.point_stride, outputs), chunk == 0, ahead
            )

    def _gather_magnitudes(self, work: Work) -> None:
        own, size = self.result.repair.windows.magnitudes, self.result.repair.windows.size
        first = (work.block.first.groups * self.bricks + work.brick) * self.source.chunks
        for task in loop(first, first + self.source.chunks):
            noted = self.magnitudes + task * size
            for offset, count in vectors(size):
                own.store(offset, larger(own.load(offset, count), noted.load(offset, count)), count)


@dataclass(frozen=True)
class StoredFilterGradient:
    """The filter gradient from stored activations: dw = Gᵀ Σ (Bx ⊙ A dy), for a chunk of each.

    At a point, all tiles are one sum in their order, [phase][input][output], which goes straight
    back up the ladder. Tiles that have an outlier are summed directly, and added last.
    """

    x: Stored
    dy: Stored
    points: Shape
    product: Product
    gradient: Gradient
    bricks: Bricks
    """The bricks in which the activations were stored."""
    outliers: Outliers
    review: GradientReview
    dw: Filter
    wishes: PrefetchList

    def begin(self, block: Block) -> None:
        self.review.begin()

    def add(self, work: Work, following: Shape, fresh: bool) -> None:
        block, sums = work.block, self.gradient.sums
        group, input, output = block.first
        for brick in loop(self.bricks.total):
            tiles = self.outliers.list_for(group, brick, input)
            with when(tiles[0] > 0):
                own = Work(brick, self.bricks.origin(brick), block)
                add_tiles(self.review.direct, self.outliers.windows, tiles, own)
        self.wishes.clear()
        for lines, _, sizes in self.dw.boxes(block, sums.memory, sums.strides):
            wish_for(self.wishes, lines, sizes)
        wished = self.wishes.ahead()
        for point, (dw,) in sweep(self.points, [], [self.gradient.ladder], self.review.gauge):
            x = self.x.start(group, input // self.x.chunk) + point * self.x.point_stride
            dy = self.dy.start(group, output // self.dy.chunk) + point * self.dy.point_stride
            ahead = wished.share(point, math.prod(self.points))
            ahead = ahead.then(dy + self.dy.point_stride, self.dy.point_stride)
            multiply(self.product.on(x, dy, dw, self.dy.chunk), True, ahead)

    def collect(self, block: Block) -> None:
        self.gradient.sort_taps()
        hand_over(self.review.direct, self.gradient.sums, block)
