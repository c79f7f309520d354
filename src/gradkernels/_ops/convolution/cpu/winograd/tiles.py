"""Winograd tiles and their matrices, by the Toom-Cook construction.

For a tile of source x, results y and taps w, the sum Σ x[i + k] · y[i] · w[k] equals
Σ (Bx)[p] · (Ay)[p] · (Gw)[p] over the points p. Leaving out y gives the forward, Aᵀ(Bx ⊙ Gw), and
leaving out w the filter gradient, Gᵀ(Bx ⊙ Ay).
"""

import functools
import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.convolution.cpu.geometry import Geometry, Taps

Matrix = tuple[tuple[Fraction, ...], ...]

_FINITE_POINTS = {
    1: "",
    4: "0 1 -1",
    5: "1/2 -1/2 4/3 -4/3",
    6: "0 2/3 -2/3 3/2 -3/2",
    7: "1/4 -1/4 7/8 -7/8 7/4 -7/4",
    8: "0 1/2 -1/2 1 -1 2 -2",
}
"""The points besides infinity, by the count of all. Among small fractions, these amplify rounding
errors least."""

_MOST_AMPLIFICATION = 15
"""The limit on the `amplification` of all axes together. A direct sum is off by 3e-7, so this uses
under half of the 1e-5 that is allowed. It admits 8 × 7 points, or 7 × 6 × 6."""

LARGEST = 1e30
"""The largest magnitude that is sure not to overflow in a transform."""

_MOST_PHASES = 64
"""The limit on the product of the strides: 4 along each of three axes."""

_CANDIDATES = 5
"""The choices of tiles that the cost model is asked about, besides the smallest."""

_TILES_PER_FILTER = 8
"""The tiles whose products with a weight cost as much as taking that weight to a point."""


class Role(Enum):
    """The three matrices. Each has a row for each point."""

    SOURCE = auto()
    RESULT = auto()
    FILTER = auto()


class Tile(NamedTuple):
    """F(results, taps) along one axis."""

    results: int
    taps: int

    @property
    def points(self) -> int:
        return self.results + self.taps - 1

    def columns(self, role: Role) -> int:
        """The elements that a matrix takes."""
        return {Role.SOURCE: self.points, Role.RESULT: self.results, Role.FILTER: self.taps}[role]


_RESULTS = {1: [1], 2: [3, 4, 5], 3: [2, 3, 4, 5, 6], 4: [2, 3, 4, 5], 5: [2, 3, 4], 7: [2]}
"""The numbers of results that a tile may have, for each number of taps."""

TILES = tuple(Tile(results, taps) for taps, counts in _RESULTS.items() for results in counts)


def _with_roots(roots: list[Fraction], size: int) -> tuple[Fraction, ...]:
    """The `size` lowest coefficients of the monic polynomial that has these roots."""
    coefficients = [Fraction(power == 0) for power in range(size)]
    for root in roots:
        shifted = [Fraction(0), *coefficients]
        coefficients = [a - root * b for a, b in zip(shifted, coefficients, strict=False)]
    return tuple(coefficients)


@functools.cache
def matrix(tile: Tile, role: Role) -> Matrix:
    """A tile's matrix. B has the monic Lagrange polynomials; A and G evaluate, and G rescales."""
    points, size = list(map(Fraction, _FINITE_POINTS[tile.points].split())), tile.columns(role)
    others = [[other for other in points if other != point] for point in points]
    if role is Role.SOURCE:
        return tuple(_with_roots(roots, size) for roots in (*others, points))
    rows = []
    for point, rest in zip(points, others, strict=True):
        scale = math.prod(point - other for other in rest) if role is Role.FILTER else 1
        rows.append(tuple(point**power / scale for power in range(size)))
    return *rows, tuple(Fraction(power == size - 1) for power in range(size))


@functools.cache
def amplification(tile: Tile) -> float:
    """How much larger the terms at the points are than those of a direct sum, and so its errors."""
    norms = [[sum(w * w for w in row) for row in matrix(tile, role)] for role in Role]
    return math.sqrt(sum(map(math.prod, zip(*norms, strict=True))) / (tile.results * tile.taps))


@functools.cache
def gains(tile: Tile, role: Role) -> NumpyArray:
    """`amplification` for each of a tile's results, or for each tap of a filter gradient.

    The two ends have the most: for F(6, 3), three times as much as the middle.
    """
    squares = {each: np.array(matrix(tile, each), float) ** 2 for each in Role}
    other = squares[Role.FILTER if role is Role.RESULT else Role.RESULT]
    return np.asarray(np.sqrt(squares[Role.SOURCE].sum(1) * other.mean(1) @ squares[role]))


@functools.cache
def point_weights(tile: Tile, role: Role) -> NumpyArray:
    """The most with which each point enters any result or tap, over the gain of that."""
    return np.asarray((abs(np.array(matrix(tile, role), float)) / gains(tile, role)).max(1))


def rounding(additions: int) -> float:
    """The typical error of a sum at the points, relative to it. The transforms count as 10."""
    return math.sqrt(additions + 10) * 2.0**-24


class Tiling(NamedTuple):
    """An axis in tiles. A dilated axis has `dilation` tiles interleaved in each stretch.

    A strided axis is split into phases, each of every `stride`-th source element and tap. They act
    as further input channels of a convolution with stride 1 and a shorter filter.
    """

    tile: Tile
    dilation: int
    stride: int
    shifts: tuple[int, ...]
    """Each phase's source element under the first result's first tap."""
    is_flipped: bool
    """The filter's last tap comes first, as in the input gradient."""

    @property
    def stretch(self) -> int:
        """The results of one set of interleaved tiles."""
        return self.tile.results * self.dilation

    def tiles(self, positions: int) -> int:
        """How many cover an axis."""
        return ceil_div(positions, self.stretch) * self.dilation


def _axis_tilings(taps: Taps) -> list[Tiling]:
    count, stride = len(taps.shifts), taps.source_stride
    if taps.result_stride > 1:
        raise DeclinedError("the convolution is strided")
    gap = taps.shifts[1] - taps.shifts[0] if count > 1 else 1
    if stride > 1 and gap > 1:
        raise DeclinedError("an axis is both strided and dilated")
    tiles = [tile for tile in TILES if tile.taps == ceil_div(count, stride)]
    if not tiles:
        raise DeclinedError("an axis has 6 taps, or more than 7, for each step of its stride")
    shifts = tuple(sorted(taps.shifts)[:stride])
    return [Tiling(tile, abs(gap), stride, shifts, gap < 0) for tile in tiles]


def phases(tilings: Sequence[Tiling]) -> int:
    """How many phases the three axes have together."""
    return math.prod(len(tiling.shifts) for tiling in tilings)


@functools.lru_cache(maxsize=64)
def _accurate(taps: Shape) -> NumpyArray:
    """Whether the errors are small enough, for each choice of a tile along the three axes."""
    factors: list[Any] = [
        [amplification(tile) for tile in TILES if tile.taps == count] for count in taps
    ]
    return np.asarray(functools.reduce(np.multiply.outer, factors) <= _MOST_AMPLIFICATION)


def tilings(geometry: Geometry) -> Iterator[tuple[Tiling, ...]]:
    """The tiles for the three axes that are worth modelling, those with fewest products first."""
    along = list(map(_axis_tilings, geometry.axes))
    smallest = tuple(axis[0] for axis in along)
    if all(tiling.tile.taps == 1 for tiling in smallest):
        raise DeclinedError("neighbouring windows share nothing")
    if phases(smallest) > _MOST_PHASES:
        raise DeclinedError("the strides are too large")
    accurate = _accurate(tuple(tiling.tile.taps for tiling in smallest))
    if not accurate.any():
        raise DeclinedError("tiles for so many taps would round too much")
    samples, *sizes = geometry.positions
    points, tiles = (
        functools.reduce(np.multiply.outer, list[Any](counts))
        for counts in (
            [[tiling.tile.points for tiling in axis] for axis in along],
            [[t.tiles(size) for t in axis] for axis, size in zip(along, sizes, strict=True)],
        )
    )
    products = np.where(accurate, points * (samples * tiles + _TILES_PER_FILTER), np.inf)
    fewest = np.argsort(products, axis=None, kind="stable")[: min(_CANDIDATES, accurate.sum())]
    # The first has the smallest tiles, which need the least memory.
    return (
        tuple(axis[i] for axis, i in zip(along, np.unravel_index(n, products.shape), strict=True))
        for n in dict.fromkeys([*fewest, 0])
    )
