"""A design is one algorithm's way through one problem. This is the search for its best cut.

Near the best brick, time changes little, so the estimates need only be about right.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.convolution.cpu.costs import writing_cycles
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.prices import prices
from gradkernels._ops.convolution.cpu.tasks import (
    Blocks,
    Brick,
    Bricks,
    Cut,
    candidate_bricks,
    cheapest_brick,
    elapsed,
)

_SMALL_CYCLES = 20e6
"""About 3 ms on two cores. Modelling every alternative takes several times as long."""

_BALANCED = 1.1
"""The threads' time over the work, up to which a cut is good enough."""

_MOST_SPLITS = 256
"""Four tasks for each of 64 threads."""

_CHEAP_SPLITS = 1 / 64
"""The share of a filter gradient's time that may always go to its splits."""

_MOST_PARTIAL_BYTES = 64 << 20


class Design(ABC):
    """An algorithm sets the attributes, and estimates the cycles of a brick."""

    geometry: Geometry
    blocks: Blocks
    """The largest that suit the caches."""
    block_multiples: PerChannelAxis
    """Smaller blocks have multiples of so many channels."""
    units: Shape = (1, 1, 1, 1)
    """The positions in the smallest piece of a brick, such as a tile, along each axis."""
    label: str = ""
    """The start of the plan's `tiling`, which `explain` prints."""
    is_strict: bool = False
    """Whether bricks must end where the positions do, so that no zero of theirs meets an
    infinity."""

    @abstractmethod
    def least_cycles(self) -> float:
        """A lower estimate of `cycles` that takes no search: what no choice of brick can save."""

    @abstractmethod
    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        """The cycles of one brick, for a block of `step` channels."""

    @property
    @abstractmethod
    def cycles(self) -> float:
        """The work on one thread with the best brick; infinite if it takes too much memory."""

    @abstractmethod
    def cut_for(self, threads: int) -> Cut:
        """The best cut. A small problem tries smaller blocks only to fill the threads."""

    @abstractmethod
    def choices(self) -> tuple[Any, ...]:
        """The arguments after the geometry, which give this design for other sizes too."""

    @property
    def is_small(self) -> bool:
        """Whether a plan is better found quickly than perfectly, in case its shape never recurs."""
        return self.cycles < _SMALL_CYCLES

    @cached_property
    def sizes(self) -> Shape:
        """The positions, in `units`."""
        return tuple(map(ceil_div, self.geometry.positions, self.units))

    @cached_property
    def candidates(self) -> Brick:
        """The bricks among which it chooses."""
        return candidate_bricks(self.sizes, self.is_strict)

    def _brick_count(self, brick: Brick) -> Any:
        samples, depth, height, width = map(np.ceil, map(np.divide, self.sizes, brick))
        return samples * depth * height * width

    def _bricks(self, brick: Brick) -> Bricks:
        shape = tuple(side * unit for side, unit in zip(brick, self.units, strict=True))
        return Bricks(shape, tuple(map(ceil_div, self.geometry.positions, shape)))


class ForwardDesign(Design):
    """A design for a forward or an input gradient. No sum is shared, so all cuts give the same."""

    filter_cycles: float
    """The cycles that packing the filter takes."""
    fewest_threads = 2
    """`cycles` counts what so many would idle. The real number must not sway the choice."""

    @cached_property
    def cycles(self) -> float:
        return (
            self.filter_cycles
            + self.fewest_threads * self._cheapest(self.blocks, self.fewest_threads)[0]
        )

    def cut_for(self, threads: int) -> Cut:
        best, work = self._cheapest(self.blocks, threads), self._cheapest(self.blocks, 1)[0]
        for blocks in self.blocks.ever_smaller(self.block_multiples):
            if self.is_small and best[0] * threads <= _BALANCED * work:
                break
            best = min(best, self._cheapest(blocks, threads))
        _, brick, blocks = best
        return Cut(brick, self._bricks(brick), blocks, self.cycles)

    @cached_property
    def _priced(self) -> tuple[Brick, Any, Any]:
        """The possible bricks, how many of each it takes, and one's cycles in a largest block."""
        bricks = self.candidates
        return bricks, self._brick_count(bricks), self.brick_cycles(bricks, self.blocks.step)

    def _cheapest(self, blocks: Blocks, threads: int) -> tuple[float, Shape, Blocks]:
        bricks, counts, cycles = self._priced
        if blocks != self.blocks:
            cycles = self.brick_cycles(bricks, blocks.step)
        return *cheapest_brick(bricks, elapsed(cycles, counts * blocks.total, threads)), blocks


class FilterGradientDesign(Design):
    """A design for a filter gradient.

    Bricks and splits set the order of the sum, so only the blocks depend on the threads.
    """

    @abstractmethod
    def collect_cycles(self, step: PerChannelAxis) -> float:
        """The cycles that bring a task's sums into the filter's shape."""

    @property
    def cycles(self) -> float:
        return self._cheapest[0]

    def cut_for(self, threads: int) -> Cut:
        _, brick, splits = self._cheapest
        bricks, blocks = self._bricks(brick), self.blocks

        def time(blocks: Blocks) -> Any:
            summing = ceil_div(bricks.total, splits) * self.brick_cycles(brick, blocks.step)
            return elapsed(
                summing + self._split_cycles(blocks.step), splits * blocks.total, threads
            )

        if not self.is_small or elapsed(threads, tasks := splits * blocks.total, threads) > tasks:
            blocks = min([blocks, *self._smaller_blocks()], key=time)
        return Cut(brick, bricks, blocks, self.cycles, splits)

    def _smaller_blocks(self) -> Iterator[Blocks]:
        return self.blocks.ever_smaller(self.block_multiples)

    @cached_property
    def _cheapest(self) -> tuple[float, Shape, int]:
        """The least cycles, and the brick and number of splits that take them."""
        bricks, step = self.candidates, self.blocks.step
        counts, each = self._brick_count(bricks), self.brick_cycles(bricks, step)
        splits = self._splits(counts, each)
        tasks = np.ceil(counts / splits) * each + self._split_cycles(step)
        cycles = tasks * splits * self.blocks.total
        return *cheapest_brick(bricks, cycles), int(splits.flat[cycles.argmin()])

    def _split_cycles(self, step: PerChannelAxis) -> float:
        """What a task costs besides its bricks."""
        return prices().task + self.collect_cycles(step) + writing_cycles(self.geometry, step)

    def _splits(self, count: Any, brick_cycles: Any) -> Any:
        """A power of two that weighs each split's cost against threads that have too few tasks."""
        ratio = count * brick_cycles / self._split_cycles(self.blocks.step)
        room = _MOST_PARTIAL_BYTES / (4 * self.geometry.filter.size)
        cheap = np.minimum(ratio * _CHEAP_SPLITS, _MOST_SPLITS / self.blocks.total)
        wanted = np.minimum(np.maximum(np.sqrt(ratio / (4 * self.blocks.total)), cheap), count)
        most = max(min(room, _MOST_SPLITS), 1)
        return np.exp2(np.floor(np.log2(np.minimum(np.maximum(wanted, 1), most))))
