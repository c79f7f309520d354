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
    cheapest_brick,
    elapsed,
)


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

    def _cheapest(self, blocks: Blocks, threads: int) -> tuple[float, Shape, Blocks]:
        def time(brick: Brick) -> Any:
            tasks = self.bricks(brick).total * blocks.total
            return elapsed(self.brick_cycles(brick, blocks.step), tasks, threads)

        return *cheapest_brick(self.sizes, time), blocks

    def program(self, setting: Setting) -> Program:
        memory, candidates = Memory(setting), self.blocks.ever_smaller(self.block_multiples)
        _, brick, blocks = min(self._cheapest(blocks, setting.threads) for blocks in candidates)
        correlator, steps = self.build(memory, brick, blocks.step)
        bricks = self.bricks(brick)
        kernel = CorrelateBricks(correlator, bricks, blocks, memory.optional_array("bias"))
        main = Step(kernel, bricks.total * blocks.total, self.cycles)
        return Program(self.describe(bricks, blocks), memory, [*steps, main])
