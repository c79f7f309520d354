"""A design: one implementation's way through one problem, with a model of its cost."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.program import Program
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.patches import least_moving_cycles
from gradkernels._ops.conv3d.cpu.tasks import Blocks, Brick, Bricks

_SMALL_CYCLES = 20e6
"""About 3 ms on two cores. Modelling every alternative takes several times as long."""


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

    @property
    def is_small(self) -> bool:
        """Whether a plan is better found quickly than perfectly, in case its shape never recurs."""
        return self.cycles < _SMALL_CYCLES

    @abstractmethod
    def least_cycles(self) -> float:
        """A lower estimate of `cycles` that takes no search: the arithmetic, whatever the brick."""

    @abstractmethod
    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        """Of one brick, for a block of `step` channels."""

    @abstractmethod
    def program(self, setting: Setting) -> Program:
        """The plan for a thread count."""

    @cached_property
    def sizes(self) -> Shape:
        """The positions, in `units`."""
        return tuple(map(ceil_div, self.geometry.positions, self.units))

    def brick_count(self, brick: Brick) -> Any:
        """How many of them cover the positions."""
        samples, depth, height, width = map(np.ceil, map(np.divide, self.sizes, brick))
        return samples * depth * height * width

    def least_moving_cycles(self) -> float:
        """Of packing each activation once."""
        groups, inputs, outputs = self.geometry.channels
        return least_moving_cycles(math.prod(self.geometry.positions) * groups * (inputs + outputs))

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
