"""The plan that every implementation of the forward and of the input gradient has.

The filter is packed once. Then a task computes one brick of the result for one block of outputs,
from all of their inputs. No sum is shared between tasks, so any cut gives the same bits.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import unravel
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.conv3d.cpu.design import Design
from gradkernels._ops.conv3d.cpu.geometry import PerChannelAxis
from gradkernels._ops.conv3d.cpu.tasks import (
    Block,
    Blocks,
    Brick,
    Bricks,
    candidate_bricks,
    cheapest_brick,
    elapsed,
)

_BALANCED = 1.1
"""The threads' time over the work, up to which a cut is good enough."""


class Work(NamedTuple):
    """A brick of a block."""

    origin: Shape
    block: Block


class Correlator(Protocol):
    """An implementation's part of the kernel."""

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        """Write a part of the result. `bias` starts at its first channel."""


@dataclass(frozen=True)
class CorrelateBricks(Kernel):
    """A task is a brick and a block."""

    correlator: Correlator
    bricks: Bricks
    blocks: Blocks
    bias: Pointer | None

    def run(self, task: int) -> None:
        work = self._work(task)
        bias = self.bias and self.bias + work.block.result[0]
        self.correlator.compute(work, self._work(task + 1), bias)

    def _work(self, task: int) -> Work:
        brick, block = unravel(task, [self.blocks.total])
        return Work(self.bricks.origin(brick), self.blocks.block(block))


class Correlation(Design):
    """The plan, around an implementation's cost model and correlator."""

    filter_cycles: float
    """Of packing the filter."""

    @abstractmethod
    def build(
        self, memory: Memory, brick: Shape, step: PerChannelAxis
    ) -> tuple[Correlator, Sequence[Step]]:
        """The correlator for a brick and a block, and the steps that go before it."""

    @cached_property
    def cycles(self) -> float:
        return self.filter_cycles + self._cheapest(self.blocks, 1)[0]

    @cached_property
    def _candidates(self) -> tuple[Brick, Any, Any]:
        """The possible bricks, how many of each it takes, and one's cycles in a largest block."""
        bricks = candidate_bricks(self.sizes)
        return bricks, self.brick_count(bricks), self.brick_cycles(bricks, self.blocks.step)

    def _cheapest(self, blocks: Blocks, threads: int) -> tuple[float, Shape, Blocks]:
        bricks, counts, cycles = self._candidates
        if blocks != self.blocks:
            cycles = self.brick_cycles(bricks, blocks.step)
        return *cheapest_brick(bricks, elapsed(cycles, counts * blocks.total, threads)), blocks

    def _cut_for(self, threads: int) -> tuple[Shape, Blocks]:
        """The best brick and blocks. A small problem tries smaller blocks only to fill threads."""
        best, work = self._cheapest(self.blocks, threads), self.cycles - self.filter_cycles
        for blocks in self.blocks.ever_smaller(self.block_multiples):
            if self.is_small and best[0] * threads <= _BALANCED * work:
                break
            best = min(best, self._cheapest(blocks, threads))
        return best[1:]

    def program(self, setting: Setting) -> Program:
        memory, (brick, blocks) = Memory(setting), self._cut_for(setting.threads)
        correlator, steps = self.build(memory, brick, blocks.step)
        bricks = self.bricks(brick)
        kernel = CorrelateBricks(correlator, bricks, blocks, memory.optional_array("bias"))
        main = Step(kernel, bricks.total * blocks.total, self.cycles)
        return Program(self.describe(bricks, blocks), memory, [*steps, main])
