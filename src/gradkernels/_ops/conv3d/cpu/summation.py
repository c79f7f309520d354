"""The filter gradient's long sum over positions, which all of its implementations share.

A task adds up one split of the bricks for one block of channels. Terms are added in registers,
then in float32 scratch, and every so many bricks in float64. The splits' partial sums are added in
order. Bricks and splits depend on the problem alone, and only blocks on the thread count, so that
the result's bits do not.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.finite import FiniteWatch
from gradkernels._cpu.indexing import blocks, ceil_div, dot, grid, round_up, unravel, vectors
from gradkernels._cpu.jit import Pointer, branch, convert, loop, outlined, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.conv3d.cpu.design import Design
from gradkernels._ops.conv3d.cpu.filters import Filter
from gradkernels._ops.conv3d.cpu.geometry import PerChannelAxis
from gradkernels._ops.conv3d.cpu.tasks import (
    Block,
    Blocks,
    Bricks,
    candidate_bricks,
    cheapest_brick,
    elapsed,
)

_MOST_SPLITS = 64
_MOST_PARTIAL_BYTES = 64 << 20

_MIDDLE_SUM = 64
"""Sums from registers that are added up in float32 before they go to float64."""


class Accumulator(Protocol):
    """An implementation's part of the kernel."""

    def begin(self) -> None:
        """Prepare the scratch for a task."""

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        """Add a brick to the float32 sums, or if `fresh`, start them with it."""

    def collect(self) -> None:
        """Leave the sums so far where `Sums` says."""


class Sums(NamedTuple):
    """A block of the filter gradient in scratch."""

    memory: Pointer
    strides: Shape
    """Along groups, taps, inputs and outputs."""
    size: int


@outlined
def _carry(sums: Pointer, totals: Pointer, size: int, fresh: bool) -> None:
    """Add `sums` to the float64 `totals`, and leave the new totals in both."""
    for is_first in branch(fresh):
        for offset, count in vectors(size):
            total = convert(sums.load(offset, count), "double")
            total = total if is_first else total + totals.load(offset, count)
            totals.store(offset, total, count)
            sums.store(offset, total, count)


@outlined
def _object_unless_finite(sums: Sums, taps: int, size: PerChannelAxis, objection: Pointer) -> None:
    watch = FiniteWatch()
    for output, count in vectors(size.outputs):
        for index in grid(size.groups, taps, size.inputs):
            watch.see(sums.memory.load(dot(index, sums.strides[:3]) + output, count))
    watch.object_unless_finite(objection)


@dataclass(frozen=True)
class SumOverBricks(Kernel):
    """A task is a split and a block. `result` has a whole filter for each split."""

    accumulator: Accumulator
    sums: Sums
    totals: Pointer
    bricks: Bricks
    bricks_per_carry: int
    splits: int
    blocks: Blocks
    result: Filter
    split_stride: int
    objection: Pointer | None
    """To a sum that is not finite: the value that caused it may have reached other sums too."""

    def run(self, task: int) -> None:
        split, number = unravel(task, [self.blocks.total])
        block = self.blocks.block(number)
        first, end = (i * self.bricks.total // self.splits for i in (split, split + 1))
        self.accumulator.begin()
        for start, count in blocks(end - first, self.bricks_per_carry):
            for i in loop(count):
                origin, following = (self.bricks.origin(first + start + i + j) for j in (0, 1))
                self.accumulator.add(origin, following, block, i == 0)
            self.accumulator.collect()
            with when(end - first > self.bricks_per_carry):
                _carry(self.sums.memory, self.totals, self.sums.size, start == 0)
        if self.objection:
            _object_unless_finite(self.sums, self.result.taps, block.size, self.objection)
        result = replace(self.result, memory=self.result.memory + split * self.split_stride)
        for gradient, sums, sizes in result.boxes(block, self.sums.memory, self.sums.strides):
            move(sums, gradient, sizes)


class Built(NamedTuple):
    """An implementation's accumulator, and what `SumOverBricks` has to know of it."""

    accumulator: Accumulator
    sums: Sums
    short_sums: int
    """That one brick adds to each float32 sum."""
    steps_before: list[Step]
    objection: Pointer | None


class Summation(Design):
    """The plan of a filter gradient, around an implementation's cost model and accumulator."""

    is_strict: bool = False
    """Only bricks that end where the positions do, so that no zero of theirs meets an infinity."""

    @abstractmethod
    def collect_cycles(self, step: PerChannelAxis) -> float:
        """Of `Accumulator.begin` and `collect`."""

    @abstractmethod
    def build(self, memory: Memory, brick: Shape, step: PerChannelAxis) -> Built:
        """The accumulator for a brick and a block."""

    @property
    def cycles(self) -> float:
        return self._cheapest[0]

    @cached_property
    def _cheapest(self) -> tuple[float, Shape, int]:
        """The least cycles, and the brick and number of splits that take them."""
        bricks, step = candidate_bricks(self.sizes, self.is_strict), self.blocks.step
        counts, each = self.brick_count(bricks), self.brick_cycles(bricks, step)
        splits = self._splits(counts, each)
        tasks = np.ceil(counts / splits) * each + self._split_cycles(step)
        cycles = tasks * splits * self.blocks.total
        return *cheapest_brick(bricks, cycles), int(splits.flat[cycles.argmin()])

    def _split_cycles(self, step: PerChannelAxis) -> float:
        """What a task costs besides its bricks: writing a partial sum, and adding it in later."""
        written = self.geometry.taps * math.prod(step) / target.current().lanes
        return 2000 + self.collect_cycles(step) + 12 * written

    def _splits(self, count: Any, brick_cycles: Any) -> Any:
        """A power of two that weighs each split's cost against threads that have too few tasks."""
        ratio = count * brick_cycles / self._split_cycles(self.blocks.step)
        room = _MOST_PARTIAL_BYTES / (4 * self.geometry.filter.size)
        wanted = np.minimum(np.sqrt(ratio / (4 * self.blocks.total)), count)
        most = max(min(room, _MOST_SPLITS), 1)
        return np.exp2(np.floor(np.log2(np.minimum(np.maximum(wanted, 1), most))))

    def _blocks_for(self, threads: int) -> Blocks:
        """The best blocks. A small problem tries smaller ones only to fill the threads."""
        _, brick, splits = self._cheapest
        if self.is_small and splits * self.blocks.total % threads == 0:
            return self.blocks

        def time(blocks: Blocks) -> Any:
            bricks = ceil_div(self.bricks(brick).total, splits)
            task = bricks * self.brick_cycles(brick, blocks.step) + self._split_cycles(blocks.step)
            return elapsed(task, splits * blocks.total, threads)

        return min([self.blocks, *self.blocks.ever_smaller(self.block_multiples)], key=time)

    def program(self, setting: Setting) -> Program:
        geometry, memory, (cycles, brick, splits) = self.geometry, Memory(setting), self._cheapest
        blocks = self._blocks_for(setting.threads)
        accumulator, sums, short_sums, steps, objection = self.build(memory, brick, blocks.step)
        bricks, size = self.bricks(brick), geometry.filter.size
        split_stride, dw = round_up(size, 16), memory.array("dw")
        partial = memory.shared(splits * split_stride) if splits > 1 else dw
        kernel = SumOverBricks(
            accumulator,
            sums,
            memory.scratch(sums.size, DType.FLOAT64),
            bricks,
            max(_MIDDLE_SUM // short_sums, 1),
            splits,
            blocks,
            Filter.of(geometry, partial),
            split_stride,
            objection,
        )
        if geometry.taps * math.prod(geometry.channels) < size:  # Some taps meet only padding.
            steps.append(clearing_step(partial, (splits - 1) * split_stride + size))
        steps.append(Step(kernel, splits * blocks.total, cycles))
        if splits > 1:
            steps.append(adding_step(splits, split_stride, size, (partial, dw)))
        tiling = f"{self.describe(bricks, blocks)}, summed in {splits} splits"
        return Program(tiling, memory, steps)
