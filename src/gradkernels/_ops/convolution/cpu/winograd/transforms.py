"""One of a tile's matrices, or its transpose, applied along one axis of an array."""

import functools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import dot, grid
from gradkernels._cpu.jit import Pointer, Vector, cases, fma, loop, outlined, vector_lanes
from gradkernels._ops.convolution.cpu.winograd.tiles import (
    TILES,
    Matrix,
    Role,
    Tile,
    matrix,
    point_weights,
)

_AHEAD = 64
"""Elements by which fetching runs ahead of the stores."""


class Steps(NamedTuple):
    """The strides of one of a pass's two arrays."""

    within: int
    """The stride between the elements of a tile, or between points."""
    loops: tuple[int, int]
    """The strides between tiles, in each of the pass's two loops."""
    first: int = 0
    """Where a tile's first element lies."""


class Pass(NamedTuple):
    """A transform of all tiles along one axis. Each element of a tile is a run of whole vectors."""

    role: Role
    number: int
    """Which of its role's matrices it applies."""
    counts: tuple[int, int]
    run: int
    elements: Steps
    points: Steps

    @staticmethod
    def of(
        tile: Tile, role: Role, counts: tuple[int, int], run: int, elements: Steps, points: Steps
    ) -> "Pass":
        return Pass(role, _number(tile, role), counts, run, elements, points)


class Peaks(NamedTuple):
    """Where a pass from the points notes their largest weighted magnitude, laid out like one point.

    Rounding errors are in proportion to it, whereas the results may have cancelled.
    """

    memory: Pointer
    weight: float
    """The `point_weights` of the other axes. The pass applies those of its own."""


@functools.cache
def _matrices(role: Role) -> dict[Matrix, Tile]:
    return {matrix(tile, role): tile for tile in TILES}


@functools.cache
def _number(tile: Tile, role: Role) -> int:
    return list(_matrices(role)).index(matrix(tile, role))


def to_points(along: Pass, elements: Pointer, points: Pointer) -> None:
    """Apply the matrix."""
    _transform(along, elements, points, False, None)


def from_points(
    along: Pass, points: Pointer, elements: Pointer, peaks: Peaks | None = None
) -> None:
    """Apply its transpose, and raise the `peaks`."""
    _transform(along, points, elements, True, peaks)


@outlined
def _transform(
    along: Pass, source: Pointer, result: Pointer, transposed: bool, peaks: Peaks | None
) -> None:
    """The matrix is chosen at run time, so that a layer with other tiles compiles nothing."""
    matrices, tiles = zip(*_matrices(along.role).items(), strict=True)
    old, new = (along.points, along.elements) if transposed else (along.elements, along.points)
    for number in cases(along.number, range(len(matrices))):
        rows = tuple(zip(*matrices[number], strict=True)) if transposed else matrices[number]
        for index in grid(*along.counts):
            inputs = source + (old.first + dot(index, old.loops))
            outputs = result + (new.first + dot(index, new.loops))
            for offset in loop(0, along.run, vector_lanes()):
                for i in range(len(rows)):
                    outputs.prefetch_store(offset + i * new.within + _AHEAD)
                values = [inputs.load(offset + i * old.within) for i in range(len(rows[0]))]
                for i, row in enumerate(rows):
                    value = _weighted(row, values) if transposed else _by_parity(row, values)
                    outputs.store(offset + i * new.within, value)
                if peaks:
                    peak = _peak(point_weights(tiles[number], along.role).tolist(), values)
                    place = peaks.memory + (dot(index, old.loops) + offset)
                    place.store(0, larger(place.load(0), peak * peaks.weight))


def _peak(weights: Sequence[float], values: Sequence[Vector]) -> Vector:
    """The largest weight · |value|. Values of one weight share their multiplication."""
    by_weight: dict[float, list[Vector]] = {}
    for weight, value in zip(weights, values, strict=True):
        by_weight.setdefault(weight, []).append(abs(value))
    weighted = (functools.reduce(larger, alike) * weight for weight, alike in by_weight.items())
    return functools.reduce(larger, weighted)


# The points come in pairs ±p. The two functions below write what a pair has in common in the same
# words for both, and the compiler computes it once.


def _by_parity(row: Sequence[Fraction], values: Sequence[Vector]) -> Vector:
    """The rows of p and -p have the same even part and the same odd part, but for their signs."""
    return _sum(_weighted(row[odd::2], values[odd::2]) for odd in (0, 1) if any(row[odd::2]))


def _weighted(weights: Sequence[Fraction], values: Sequence[Vector]) -> Vector:
    """Values whose weights differ only in sign are added first, and a weight of 0 has no term."""
    if next(filter(None, weights)) < 0:
        return -_weighted([-weight for weight in weights], values)
    by_size: dict[Fraction, list[Vector]] = {}
    for weight, value in zip(weights, values, strict=True):
        if weight:
            by_size.setdefault(abs(weight), []).append(value if weight > 0 else -value)
    first, *others = sorted(by_size, key=lambda size: size != 1)
    total = _sum(by_size[first]) * float(first)
    for size in others:
        total = fma(_sum(by_size[size]), float(size), total)
    return total


def _sum(values: Iterable[Vector]) -> Vector:
    return functools.reduce(lambda a, b: a + b, values)
