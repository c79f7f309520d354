"""The plan that every implementation of the forward and of the input gradient has.

The filter is packed once. Then a task computes one brick of the result for one block of outputs,
from all of their inputs. No sum is shared between tasks, so any cut gives the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div, unravel
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.tasks import (
    Block,
    Blocks,
    Brick,
    Bricks,
    cheapest_brick,
    describe,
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


class Correlation(ABC):
    """The plan, around an implementation's cost model and correlator."""

    geometry: Geometry
    blocks: Blocks
    """The largest that suit the caches."""
    block_multiples: PerChannelAxis
    filter_cycles: float
    """Of packing the filter."""
    units: Shape = (1, 1, 1, 1)
    """A brick's sides count so many positions each."""
    label: str = ""

    @abstractmethod
    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        """Of `Correlator.compute`."""

    @abstractmethod
    def build(
        self, memory: Memory, brick: Shape, step: PerChannelAxis
    ) -> tuple[Correlator, Sequence[Step]]:
        """The correlator for a brick and a block, and the steps that go before it."""

    @cached_property
    def cycles(self) -> float:
        """The modelled work, on one thread."""
        return self.filter_cycles + self._cheapest(self.blocks, 1)[0]

    def _cheapest(self, blocks: Blocks, threads: int) -> tuple[float, Shape, Blocks]:
        sizes = tuple(map(ceil_div, self.geometry.positions, self.units))

        def time(brick: Brick) -> Any:
            tasks = Bricks.cover(sizes, brick).total * blocks.total
            return elapsed(self.brick_cycles(brick, blocks.step), tasks, threads)

        return *cheapest_brick(sizes, time), blocks

    def program(self, setting: Setting) -> Program:
        """The plan for a thread count."""
        memory, candidates = Memory(setting), self.blocks.ever_smaller(self.block_multiples)
        _, brick, blocks = min(self._cheapest(blocks, setting.threads) for blocks in candidates)
        correlator, steps = self.build(memory, brick, blocks.step)
        shape = [side * unit for side, unit in zip(brick, self.units, strict=True)]
        bricks = Bricks.cover(self.geometry.positions, shape)
        kernel = CorrelateBricks(correlator, bricks, blocks, memory.optional_array("bias"))
        main = Step(kernel, bricks.total * blocks.total, self.cycles)
        return Program(self.label + describe(bricks, blocks), memory, [*steps, main])
