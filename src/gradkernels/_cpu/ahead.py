"""Lists of cache lines that a matrix product fetches while it computes, for whatever runs next.

Packing alone waits for memory and a product alone leaves it idle.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, dot, grid
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, outlined, select, splat
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import CHANNEL, View

_AT_ONCE = 8
"""Addresses in one store."""


@functools.cache
def _consecutive_lines(size: int) -> Pointer:
    return table(np.arange(0, size, CACHE_LINE))


class Ahead(NamedTuple):
    """The lines at `base + offsets[i]` bytes, for i below `lines`."""

    base: int
    offsets: Pointer
    lines: int

    @staticmethod
    def contiguous(floats: int) -> "Ahead":
        """A plan's list for a run of float32, to be given a start with `at`."""
        most = target.current().cache_bytes // 4
        return Ahead(0, _consecutive_lines(most), ceil_div(min(4 * floats, most), CACHE_LINE))

    def at(self, start: Pointer) -> "Ahead":
        """The same lines, counted from `start`."""
        return self._replace(base=start.integer())

    def share(self, index: int, parts: int) -> "Ahead":
        """One of so many equal parts."""
        size = ceil_div(self.lines, parts)
        first = minimum(index * size, self.lines)
        return Ahead(self.base, self.offsets + first, minimum(size, self.lines - first))


@dataclass(frozen=True)
class Wishlist:
    """Scratch in which a task lists boxes of tensors. What exceeds half the cache is left out."""

    length: Pointer
    addresses: Pointer
    capacity: int

    @staticmethod
    def of(memory: Memory, floats: int) -> "Wishlist":
        """With room for about so many elements."""
        capacity = min(floats // 4, target.current().cache_bytes // 2 // CACHE_LINE)
        length, addresses = (memory.scratch(n, DType.INT64) for n in (1, capacity + _AT_ONCE))
        return Wishlist(length, addresses, capacity)

    def clear(self) -> None:
        self.length[0] = 0

    def ahead(self) -> Ahead:
        return Ahead(0, self.addresses, self.length[0])


@outlined
def wish_for(wishes: Wishlist, box: View, sizes: tuple[int, ...]) -> None:
    """Append a box's lines in order of memory. Axes that leave no line out make up one run."""
    channels_last = box.strides[CHANNEL] == 1

    def in_memory_order(values: tuple[int, ...]) -> list[int]:
        channels_first = values[0], values[CHANNEL], *values[1:CHANNEL]
        return [select(channels_last, *pair) for pair in zip(values, channels_first, strict=True)]

    counts = in_memory_order(sizes)
    strides = in_memory_order(box.strides)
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
