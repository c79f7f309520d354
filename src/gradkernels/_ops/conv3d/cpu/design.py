"""A design: one implementation's way through one problem, with a model of its cost."""

from abc import ABC, abstractmethod
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.program import Program
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.tasks import Blocks, Brick, Bricks


class Design(ABC):
    """The models' constants were fitted to the benchmark's layers and their like, on AMD Zen 5.

    Near the best brick, time changes little, so they need only be about right.
    """

    geometry: Geometry
    blocks: Blocks
    """The largest that suit the caches."""
    block_multiples: PerChannelAxis
    units: Shape = (1, 1, 1, 1)
    """A brick's sides count so many positions each."""
    label: str = ""

    @property
    @abstractmethod
    def cycles(self) -> float:
        """The modelled work on one thread; infinite if it would take too much memory."""

    @abstractmethod
    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        """Of one brick, for a block of `step` channels."""

    @abstractmethod
    def program(self, setting: Setting) -> Program:
        """The plan for a thread count."""

    @property
    def sizes(self) -> Shape:
        """The positions, in `units`."""
        return tuple(map(ceil_div, self.geometry.positions, self.units))

    def bricks(self, brick: Brick) -> Bricks:
        """The positions in bricks of this shape."""
        shape = tuple(side * unit for side, unit in zip(brick, self.units, strict=True))
        return Bricks(shape, tuple(map(ceil_div, self.geometry.positions, shape)))

    def describe(self, bricks: Bricks, blocks: Blocks) -> str:
        """For `explain`."""
        sides, (groups, inputs, outputs) = "×".join(map(str, bricks.shape)), blocks.step
        return (
            f"{self.label}{bricks.total} bricks of {sides} positions, "
            f"{blocks.total} blocks of {groups} groups × {inputs} inputs × {outputs} outputs"
        )
