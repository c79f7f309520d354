"""How a convolution is cut up: its positions into bricks, and its channels into blocks."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import minimum
from gradkernels._ops.convolution.cpu.geometry import PerChannelAxis

Brick = Sequence[Any]
"""Sizes along samples, depth, height and width. A cost model takes arrays of them."""

_AXES = PerChannelAxis._fields

_SIDES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 2048)
"""The longest sides that bricks are tried with. Near the best, time changes little."""


class Bricks(NamedTuple):
    """Boxes of positions, all of one shape. The last along an axis may reach past its end."""

    shape: Shape
    counts: Shape

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def origin(self, number: int) -> Shape:
        """A brick's first position."""
        index = unravel(number, self.counts[1:])
        return tuple(i * side for i, side in zip(index, self.shape, strict=True))


@functools.lru_cache(maxsize=1024)
def _sides(size: int, axis: int, exactly: bool) -> NumpyArray:
    sides = sorted({even_step(size, most) for most in _SIDES})
    if exactly:
        divisors = [side for side in range(1, min(size, _SIDES[-1]) + 1) if size % side == 0]
        sides = sorted({divisors[bisect.bisect(divisors, most) - 1] for most in _SIDES})
    return np.array(sides, float).reshape(-1, *[1] * (3 - axis))


def candidate_bricks(sizes: Shape, exactly: bool = False) -> Brick:
    """The shapes that cut `sizes` about evenly, or `exactly`, as four arrays that broadcast."""
    return [_sides(size, axis, exactly) for axis, size in enumerate(sizes)]


def cheapest_brick(candidates: Brick, cycles: NumpyArray) -> tuple[float, Shape]:
    """The least of the candidates' `cycles`, and the shape that has it."""
    best = np.unravel_index(cycles.argmin(), cycles.shape)
    brick = tuple([int(sides.flat[i]) for sides, i in zip(candidates, best, strict=True)])
    return float(cycles[best]), brick


class Block(NamedTuple):
    """One task's channels. A block of several groups has all of their channels."""

    first: PerChannelAxis
    size: PerChannelAxis
    whole: PerChannelAxis

    def with_inputs(self, first: int, count: int) -> "Block":
        """A block of the same outputs, and other inputs."""
        return Block(
            self.first._replace(inputs=first), self.size._replace(inputs=count), self.whole
        )

    @property
    def source(self) -> tuple[int, int]:
        """The block's first channel in the source, and how many it has."""
        first = self.first.groups * self.whole.inputs + self.first.inputs
        return first, self.size.groups * self.size.inputs

    @property
    def result(self) -> tuple[int, int]:
        """The block's first channel in the result, and how many it has."""
        first = self.first.groups * self.whole.outputs + self.first.outputs
        return first, self.size.groups * self.size.outputs


class Blocks(NamedTuple):
    """The channels in blocks of at most `step`."""

    whole: PerChannelAxis
    step: PerChannelAxis

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.whole, self.step))

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def block(self, number: int) -> Block:
        index = unravel(number, self.counts[1:])
        first = [i * step for i, step in zip(index, self.step, strict=True)]
        size = [minimum(s, n - f) for s, n, f in zip(self.step, self.whole, first, strict=True)]
        return Block(PerChannelAxis(*first), PerChannelAxis(*size), self.whole)

    def ever_smaller(self, multiples: PerChannelAxis) -> Iterator["Blocks"]:
        """These blocks with the groups or else the longer side halved, again and again."""
        halves = {
            axis: half
            for axis, whole, step, multiple in zip(
                _AXES, self.whole, self.step, multiples, strict=True
            )
            if (half := even_step(whole, ceil_div(step, 2), multiple)) < step
        }
        if halves:
            axis = "groups" if "groups" in halves else max(halves, key=halves.__getitem__)
            step = self.step._replace(**{axis: halves[axis]})
            yield Blocks(self.whole, step)
            yield from Blocks(self.whole, step).ever_smaller(multiples)


def elapsed(task_cycles: Any, tasks: Any, threads: int) -> Any:
    """The cycles until the last of `threads` finishes.

    The more threads there are, the likelier one is late or slow, by up to a task. Others can make
    up for that only if they have several.
    """
    return task_cycles * (ceil_div(tasks, threads) + max(1 - 2 / threads, 0))


class Cut(NamedTuple):
    """How a plan divides a problem among tasks."""

    brick: Shape
    """The sides of one, in its design's `units`."""
    bricks: Bricks
    blocks: Blocks
    cycles: float
    """The modelled work on one thread."""
    splits: int = 1
    """A filter gradient's bricks are added up in so many parts."""
