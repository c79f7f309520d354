"""Prefetch lists: cache lines that a matrix product fetches as it computes, for the next step.

Packing alone waits for memory and a product alone leaves it idle.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, cast

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dot, grid
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, module, outlined, select, splat
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.pairs import Apart
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import View

_AT_ONCE = 8
"""The number of addresses that one vector store appends to a list."""


class Ahead(NamedTuple):
    """Cache lines to prefetch: `listed` ones at `addresses`, and `following` ones from `start`."""

    addresses: Pointer
    listed: int
    start: int
    following: int

    def fetch(self, line: int) -> None:
        """Prefetch one of the listed lines."""
        Pointer.to(DType.FLOAT32, self.addresses[line]).prefetch(0, level=2)

    def then(self, start: Pointer, floats: int) -> "Ahead":
        """These lines and a run of `floats` from `start`, cut to a quarter of the cache."""
        size = minimum(4 * floats, module.current().target.cache_bytes // 4)
        return self._replace(start=start.integer(), following=ceil_div(size, CACHE_LINE))

    def after(self, lines: int) -> "Ahead":
        """These lines but for so many of the first that are listed."""
        return self._replace(addresses=self.addresses + lines, listed=self.listed - lines)

    def share(self, index: int, parts: int, count: int = 1) -> "Ahead":
        """The lines in `count` of `parts` equal shares, from the share at `index`."""

        def part(lines: int) -> tuple[int, int]:
            size = ceil_div(lines, parts)
            first = minimum(index * size, lines)
            return first, minimum(count * size, lines - first)

        (first, listed), (line, following) = part(self.listed), part(self.following)
        return Ahead(self.addresses + first, listed, self.start + line * CACHE_LINE, following)


class Fetcher:
    """Prefetches the listed lines, `rate` of them at a time. Too many at once would stall."""

    def __init__(self, ahead: Ahead, rate: int) -> None:
        self._ahead, self._rate, self._done = ahead, rate, Var(0)

    def fetch(self) -> None:
        first = self._done.value
        self._done.value = end = minimum(first + self._rate, self._ahead.listed)
        for line in loop(first, end):
            self._ahead.fetch(line)


@dataclass(frozen=True)
class PrefetchList:
    """Scratch in which a task lists the cache lines to prefetch, up to `capacity` of them."""

    length: Pointer
    addresses: Pointer
    capacity: int

    @staticmethod
    def of(memory: Memory, floats: int, caches: float = 0.5) -> "PrefetchList":
        """A list for about `floats` elements, and at most that many second-level `caches`."""
        capacity = min(floats // 4, int(target.current().cache_bytes * caches) // CACHE_LINE)
        length, addresses = (memory.scratch(n, DType.INT64) for n in (1, capacity + _AT_ONCE))
        return PrefetchList(length, addresses, capacity)

    def clear(self) -> None:
        self.length[0] = 0

    def ahead(self) -> Ahead:
        return Ahead(self.addresses, self.length[0], 0, 0)


@outlined
def wish_for(wishes: PrefetchList, box: View, sizes: tuple[int, ...]) -> None:
    """List a box's cache lines in memory order. Inner axes that skip no line form one run."""
    if isinstance(pairs := cast("object", box.memory), Apart):
        box, sizes = View(pairs.memory, (*box.strides, pairs.distance)), (*sizes, 2)
    counts, strides = list(sizes), list(box.strides)
    for a, b in itertools.combinations(range(len(counts)), 2):  # Sort by falling stride.
        swaps = strides[a] < strides[b]
        for values in counts, strides:
            first, second = values[a], values[b]
            values[a], values[b] = select(swaps, second, first), select(swaps, first, second)
    element = box.memory.dtype
    run, joins = 1, True
    for axis in reversed(range(len(counts))):
        joins &= (counts[axis] == 1) | (strides[axis] < run + CACHE_LINE // element.size)
        run = select(joins, run + (counts[axis] - 1) * strides[axis], run)
        counts[axis] = select(joins, 1, counts[axis])
    length = Var(wishes.length[0])
    following = constant(range(0, _AT_ONCE * CACHE_LINE, CACHE_LINE), "i64")
    for index in grid(*counts):
        start = (box.memory + dot(index, strides)).integer()
        lines = ceil_div(start % CACHE_LINE + run * element.size, CACHE_LINE)
        lines = minimum(lines, wishes.capacity - length.value)
        for line in loop(0, lines, _AT_ONCE):
            addresses = splat(start + line * CACHE_LINE, _AT_ONCE) + following
            wishes.addresses.store(length.value + line, addresses)
        length.value += lines
    wishes.length[0] = length.value
