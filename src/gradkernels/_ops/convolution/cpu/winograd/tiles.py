"""Winograd tiles and their matrices, by the Toom-Cook construction.

For a tile of source x, results y and taps w, the sum Σ x[i + k] · y[i] · w[k] equals
Σ (Bx)[p] · (Ay)[p] · (Gw)[p] over the points p. Leaving out y gives the forward, Aᵀ(Bx ⊙ Gw), and
leaving out w the filter gradient, Gᵀ(Bx ⊙ Ay).
"""

import functools
import itertools
import math
from collections.abc import Sequence
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple

from gradkernels._core.errors import DeclinedError
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.convolution.cpu.costs import overflow
from gradkernels._ops.convolution.cpu.geometry import Geometry, Taps

Matrix = tuple[tuple[Fraction, ...], ...]

_FINITE_POINTS = {1: "", 4: "0 1 -1", 5: "1/2 -1/2 4/3 -4/3", 6: "0 2/3 -2/3 3/2 -3/2"}
"""Besides infinity. These amplify rounding errors least among small fractions: 1.3, 1.7 and 2.2
times along an axis. Six points on each of three axes use a third of the 1e-5 that is allowed."""

_MOST_PHASES = 64

_CANDIDATES = 5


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


TILES = tuple(
    Tile(*sizes)
    for sizes in ((1, 1), (3, 2), (4, 2), (2, 3), (3, 3), (4, 3), (2, 4), (3, 4), (2, 5))
)


def _with_roots(roots: list[Fraction], size: int) -> tuple[Fraction, ...]:
    """The `size` lowest coefficients of the monic polynomial that has these roots."""
    coefficients = [Fraction(power == 0) for power in range(size)]
    for root in roots:
        shifted = [Fraction(0), *coefficients]
        coefficients = [a - root * b for a, b in zip(shifted, coefficients, strict=False)]
    return tuple(coefficients)


@functools.cache
def matrix(tile: Tile, role: Role) -> Matrix:
    """B holds the Lagrange polynomials, made monic; A and G evaluate, and G takes B's scale."""
    points, size = list(map(Fraction, _FINITE_POINTS[tile.points].split())), tile.columns(role)
    others = [[other for other in points if other != point] for point in points]
    if role is Role.SOURCE:
        return tuple(_with_roots(roots, size) for roots in (*others, points))
    rows = []
    for point, rest in zip(points, others, strict=True):
        scale = math.prod(point - other for other in rest) if role is Role.FILTER else 1
        rows.append(tuple(point**power / scale for power in range(size)))
    return *rows, tuple(Fraction(power == size - 1) for power in range(size))


class Tiling(NamedTuple):
    """An axis in tiles. A dilated axis has `dilation` tiles interleaved in each stretch.

    A strided axis is split into phases, each of every `stride`-th source element and tap. They act
    as further input channels of a convolution with stride 1 and a shorter filter.
    """

    tile: Tile
    dilation: int
    stride: int
    shifts: tuple[int, ...]
    """For each phase, the source element under the first result's first tap."""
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
        raise DeclinedError("an axis has more than 5 taps for each step of its stride")
    shifts = tuple(sorted(taps.shifts)[:stride])
    return [Tiling(tile, abs(gap), stride, shifts, gap < 0) for tile in tiles]


def phases(tilings: Sequence[Tiling]) -> int:
    """How many phases the three axes have together."""
    return math.prod(len(tiling.shifts) for tiling in tilings)


def tilings(geometry: Geometry) -> list[tuple[Tiling, ...]]:
    """The tiles for the three axes that are worth modelling, those with fewest products first."""
    along = list(map(_axis_tilings, geometry.axes))
    choices = list(itertools.product(*along))
    if all(tiling.tile.taps == 1 for tiling in choices[0]):
        raise DeclinedError("neighbouring windows share nothing")
    if phases(choices[0]) > _MOST_PHASES:
        raise DeclinedError("the strides are too large")
    samples, *sizes = geometry.positions
    counts = (
        [(tiling.tile.points, tiling.tiles(size)) for tiling in axis]
        for axis, size in zip(along, sizes, strict=True)
    )
    # For each pair of channels. Transforming the filter costs as much as some tiles do.
    filter = 10 + 5 * float(overflow(125 * math.prod(geometry.channels)))
    products = [
        p * q * r * (samples * a * b * c + filter)
        for (p, a), (q, b), (r, c) in itertools.product(*counts)
    ]
    fewest = sorted(range(len(choices)), key=products.__getitem__)[:_CANDIDATES]
    # The first has the smallest tiles, which need the least memory.
    return [choices[number] for number in dict.fromkeys([*fewest, 0])]
