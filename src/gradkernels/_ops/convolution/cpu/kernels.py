"""The loops over bricks and blocks. An algorithm supplies what is done with one brick.

Forward and input gradient: a task computes a brick of the result for a block of outputs, from all
of their inputs.

Filter gradient: a task adds up a *split*, which is a range of bricks, for a block of channels.
Terms are added in registers, then in float32 scratch, and every so many bricks in float64.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from gradkernels._core.arguments import Shape
from gradkernels._cpu.finite import FiniteWatch
from gradkernels._cpu.indexing import blocks, ceil_div, grid, unravel, vectors
from gradkernels._cpu.jit import Pointer, branch, convert, loop, outlined, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.filters import Filter
from gradkernels._ops.convolution.cpu.geometry import PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Block, Blocks, Bricks


class Work(NamedTuple):
    """A brick, by its number and its first position, and a block."""

    brick: int
    origin: Shape
    block: Block


class BrickForward(Protocol):
    """An algorithm's part of the forward."""

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        """Write a part of the result, whose bias starts at `bias`. Prefetch for `following`."""


@dataclass(frozen=True)
class ForwardKernel(Kernel):
    """The loop of a forward. A task computes one brick of positions for one block of outputs."""

    algorithm: BrickForward
    bricks: Bricks
    blocks: Blocks
    bias: Pointer | None

    def run(self, task: int) -> None:
        work = self._work(task)
        bias = self.bias and self.bias + work.block.result[0]
        self.algorithm.compute(work, self._work(task + 1), bias)

    def _work(self, task: int) -> Work:
        brick, block = unravel(task, [self.blocks.total])
        return Work(brick, self.bricks.origin(brick), self.blocks.block(block))


class Split(NamedTuple):
    """A task of the filter gradient: a block, and the bricks from `first` up to `end`."""

    block: Block
    bricks: Bricks
    first: int
    end: int
    carries: int
    """How many float32 sums its totals are made of."""


class BrickFilterGradient(Protocol):
    """An algorithm's part of the filter gradient."""

    def begin(self, block: Block) -> None:
        """Prepare the scratch for a task."""

    def add(self, work: Work, following: Shape, fresh: bool) -> None:
        """Add a brick to the float32 sums, or if `fresh`, start them with it."""

    def collect(self, block: Block) -> None:
        """Leave the sums so far in the kernel's `sums`."""


class Review(Protocol):
    """What an algorithm does about sums that it cannot vouch for."""

    def amend(self, sums: View, split: Split, totals: Pointer) -> None:
        """Check a task's finished `sums`, and correct them. `totals` is free for its use."""


@outlined
def carry(sums: Pointer, totals: Pointer, size: int, fresh: bool) -> None:
    """Add `sums` to the float64 `totals`, and leave the new totals in both."""
    for is_first in branch(fresh):
        for offset, count in vectors(size):
            total = convert(sums.load(offset, count), "double")
            total = total if is_first else total + totals.load(offset, count)
            totals.store(offset, total, count)
            sums.store(offset, total, count)


@dataclass(frozen=True)
class FiniteReview:
    """Objects to a sum that is not finite: the value that caused it may have reached others too."""

    taps: int
    objection: Pointer

    def amend(self, sums: View, split: Split, totals: Pointer) -> None:
        _object_unless_finite(sums, self.taps, split.block.size, self.objection)


@outlined
def _object_unless_finite(sums: View, taps: int, size: PerChannelAxis, objection: Pointer) -> None:
    watch = FiniteWatch()
    for output, count in vectors(size.outputs):
        for index in grid(size.groups, taps, size.inputs):
            watch.see(sums.memory.load(sums.offset(index) + output, count))
    watch.object_unless_finite(objection)


@dataclass(frozen=True)
class FilterGradientKernel(Kernel):
    """The loop of a filter gradient. A task adds up one split for one block of channels.

    Its bricks are added in order, `bricks_per_carry` of them in float32 and those sums in float64.
    `result` has a whole filter for each split.
    """

    algorithm: BrickFilterGradient
    sums: View
    """A block of the gradient in scratch: [group][tap][input][output]."""
    sum_count: int
    totals: Pointer
    bricks: Bricks
    bricks_per_carry: int
    splits: int
    blocks: Blocks
    result: Filter
    split_stride: int
    review: Review | None

    def run(self, task: int) -> None:
        split, number = unravel(task, [self.blocks.total])
        block = self.blocks.block(number)
        first, end = (i * self.bricks.total // self.splits for i in (split, split + 1))
        self.algorithm.begin(block)
        for start, count in blocks(end - first, self.bricks_per_carry):
            for i in loop(count):
                brick = first + start + i
                work = Work(brick, self.bricks.origin(brick), block)
                self.algorithm.add(work, self.bricks.origin(brick + 1), i == 0)
            self.algorithm.collect(block)
            with when(end - first > self.bricks_per_carry):
                carry(self.sums.memory, self.totals, self.sum_count, start == 0)
        if self.review:
            carries = ceil_div(end - first, self.bricks_per_carry)
            own = Split(block, self.bricks, first, end, carries)
            self.review.amend(self.sums, own, self.totals)
        result = replace(self.result, memory=self.result.memory + split * self.split_stride)
        for gradient, sums, sizes in result.boxes(block, self.sums.memory, self.sums.strides):
            move(sums, gradient, sizes)
