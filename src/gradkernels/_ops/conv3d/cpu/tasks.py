"""How a convolution is cut up: its positions into bricks, and its channels into blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import minimum
from gradkernels._ops.conv3d.cpu.geometry import PerChannelAxis

Brick = Sequence[Any]
"""Sizes along samples, depth, height and width. A cost model takes arrays of them."""

_AXES = PerChannelAxis._fields

_SIDES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 2048)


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


def cheapest_brick(sizes: Shape, cycles: Callable[[Brick], Any]) -> tuple[float, Shape]:
    """The least `cycles` among the shapes that cut `sizes` about evenly, and that shape."""
    sides = [sorted({even_step(size, most) for most in _SIDES}) for size in sizes]
    costs = cycles(np.ix_(*(np.array(along, float) for along in sides)))
    best = np.unravel_index(np.argmin(costs), costs.shape)
    return float(costs[best]), tuple(along[i] for along, i in zip(sides, best, strict=True))


class Block(NamedTuple):
    """One task's channels. A block of several groups has all of their channels."""

    first: PerChannelAxis
    size: PerChannelAxis
    whole: PerChannelAxis

    @property
    def source(self) -> tuple[int, int]:
        """Its first channel in the source, and how many it has."""
        first = self.first.groups * self.whole.inputs + self.first.inputs
        return first, self.size.groups * self.size.inputs

    @property
    def result(self) -> tuple[int, int]:
        """The same in the result."""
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
        """These blocks, then with the groups or else the longer side halved, again and again."""
        yield self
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
            yield from Blocks(self.whole, step).ever_smaller(multiples)


def elapsed(task_cycles: Any, tasks: Any, threads: int) -> Any:
    """The cycles until the last of `threads` finishes."""
    return task_cycles * ceil_div(tasks, threads)
