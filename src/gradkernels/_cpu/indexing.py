"""Index arithmetic that works on Python's integers and traced ones alike, and run-time loops."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._cpu.jit import Pointer, branch, loop, minimum, splat, vector_lanes, when


def ceil_div(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    """The first multiple of `step` that is at least `size`."""
    return ceil_div(size, step) * step


def odd_lines(floats: int) -> int:
    """`floats` rounded up to an odd number of cache lines: a stride that uses every cache set."""
    return (ceil_div(floats, 16) | 1) * 16


def even_step(size: int, most: int, multiple: int = 1) -> int:
    """The step, a multiple of `multiple`, that cuts `size` into equal parts of about `most`."""
    return round_up(ceil_div(size, ceil_div(size, max(most, 1))), multiple)


def unravel(index: int, sizes: Sequence[int]) -> list[int]:
    """The coordinates of a row-major `index`. `sizes` are those of all axes but the first."""
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]


def dense_strides(sizes: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    """The strides of a row-major array whose elements are `unit` apart."""
    strides = [unit]
    for size in reversed(sizes[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    """The offset of an element."""
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def outer_sum(offsets: Sequence[NumpyArray]) -> NumpyArray:
    """For a plan: the offset of each element of a box, from the offsets along each of its axes."""
    return functools.reduce(np.add.outer, offsets).ravel()


def grid(*sizes: int) -> Iterator[tuple[int, ...]]:
    """Nested run-time loops, the last innermost."""
    if not sizes:
        yield ()
        return
    for index in loop(sizes[0]):
        for inner in grid(*sizes[1:]):
            yield index, *inner


def blocks(size: int, step: int) -> Iterator[tuple[int, int]]:
    """A run-time loop over the start and length of each block; the last may be short."""
    for start in loop(0, size, step):
        yield start, minimum(size - start, step)


def vectors(size: int, start: int = 0) -> Iterator[tuple[int, int | None]]:
    """A run-time loop over the vectors in [start, size): offset, and lanes in use (None if all)."""
    lanes = vector_lanes()
    rest = (size - start) % lanes
    for offset in loop(start, size - rest, lanes):
        yield offset, None
    with when(rest > 0):
        yield size - rest, rest


def overlapping(size: int, step: int) -> Iterator[int]:
    """A run-time loop over whole blocks' starts, for `size >= step`. The last two may overlap."""
    for start in loop(0, size, step):
        yield minimum(start, size - step)


def covering_vectors(size: int) -> Iterator[tuple[int, int | None]]:
    """Like `vectors`, but the last two may overlap, so only a `size` below a vector is masked."""
    for is_long in branch(size >= vector_lanes()):
        if is_long:
            for offset in overlapping(size, vector_lanes()):
                yield offset, None
        else:
            yield 0, size


def fill_zeros(memory: Pointer, size: int) -> None:
    """Clear `size` elements."""
    for offset, count in covering_vectors(size):
        memory.store(offset, splat(0.0), count)
