"""An array on its way to or from the points, one axis at a time: its *ladder* of three levels.

Transformed along all three axes, an array is several times its size. So only the depth is done for
all of it (level 0). The height is done for one depth point at a time (level 1), and the width for
one height point (level 2), and the products find their operands in cache.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import odd_lines
from gradkernels._cpu.jit import Pointer, loop, select, when
from gradkernels._cpu.program import Memory, table
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, Tiling, point_weights
from gradkernels._ops.convolution.cpu.winograd.transforms import (
    Pass,
    Peaks,
    Steps,
    from_points,
    to_points,
)


class Level(NamedTuple):
    """The points along one axis, and the pass that links them with a point of the level above."""

    along: Pass
    buffer: Pointer
    is_skipped: int
    """1 if the level is the memory above it, as along an axis of one tap."""
    kept: int = 0
    """The distance between the points of the axes above, if it has room for each of them."""


class Gauge(NamedTuple):
    """The `Peaks` of an array that comes back from the points, over all three axes."""

    peaks: Pointer
    weights: Pointer
    """The weight of each point of the depth and the height together."""

    @staticmethod
    def of(memory: Memory, tilings: Sequence[Tiling], role: Role, size: int) -> "Gauge":
        """Lay out the peaks of an array that has `size` elements at each point."""
        weights = np.outer(*(point_weights(tiling.tile, role) for tiling in tilings[:2]))
        return Gauge(memory.scratch(size), table(weights, DType.FLOAT32))


class Ladder(NamedTuple):
    """An array, and the levels below it."""

    top: Pointer
    levels: tuple[Level, ...]

    def keeping(self, points: Pointer) -> "Ladder":
        """The same ladder with its last level, which keeps all its points, at `points`."""
        *upper, last = self.levels
        return Ladder(self.top, (*upper, last._replace(buffer=points)))

    def with_run(self, run: int) -> "Ladder":
        """A filter's ladder for only the first `run` elements of each tap."""
        levels = (level._replace(along=level.along._replace(run=run)) for level in self.levels)
        return Ladder(self.top, tuple(levels))

    def _below(self, outer: int) -> Pointer:
        level = self.levels[0]
        own = level.buffer + outer * level.kept
        return own.moved(select(level.is_skipped > 0, self.top.address, own.address))


def sweep(
    points: Shape,
    down: Sequence[Ladder],
    up: Sequence[Ladder] = (),
    gauge: Gauge | None = None,
    outer: int = 0,
) -> Iterator[tuple[int, list[Pointer]]]:
    """A run-time loop over the points, each with its number and its matrix in every ladder.

    The ladders `down` are transformed just before they are needed, and `up` back just after.
    The `gauge` measures what goes up.
    """
    ladders = (*down, *up)
    if not points:
        yield outer, [ladder.top for ladder in ladders]
        return
    below = [ladder._below(outer) for ladder in ladders]
    for (top, (level, *_)), memory in zip(down, below, strict=False):
        with when(level.is_skipped == 0):
            to_points(level.along, top, memory)
    for point in loop(points[0]):
        lower = [
            Ladder(memory + point * levels[0].along.points.within, levels[1:])
            for (_, levels), memory in zip(ladders, below, strict=True)
        ]
        number = outer * points[0] + point
        yield from sweep(points[1:], lower[: len(down)], lower[len(down) :], gauge, number)
    for (top, (level, *_)), memory in zip(up, below[len(down) :], strict=True):
        if gauge and len(points) == 1:  # If the level is skipped, this copies it onto itself.
            from_points(level.along, memory, top, Peaks(gauge.peaks, gauge.weights[outer]))
        else:
            with when(level.is_skipped == 0):
                from_points(level.along, memory, top)


def transform(
    points: Shape, down: Sequence[Ladder], up: Sequence[Ladder] = (), gauge: Gauge | None = None
) -> None:
    """Take ladders that keep their points all the way."""
    for _ in sweep(points, down, up, gauge):
        pass


def level(memory: Memory, along: Pass, points: int, keeps: bool = False) -> Level:
    """A level in scratch. One that `keeps` its points is given its memory by `Ladder.keeping`."""
    size = points * along.points.within
    buffer = memory.scratch(0 if keeps or points == 1 else size)
    return Level(along, buffer, int(points == 1 and not keeps), size if keeps else 0)


def filter_ladder(
    memory: Memory,
    tilings: Sequence[Tiling],
    top: Pointer,
    tap_stride: int,
    run: int,
    point_stride: int | None = None,
) -> Ladder:
    """The ladder of a block of the filter, [tap][`run`]. A level is [point][taps to come][run].

    With a `point_stride`, the last level keeps its points, that far apart.
    """
    levels, above, unit = [], tap_stride, min(tap_stride, odd_lines(run))
    for axis, (tile, *_, is_flipped) in enumerate(tilings):
        later = math.prod(tiling.tile.taps for tiling in tilings[axis + 1 :])
        elements = Steps(later * above, (0, above))
        if is_flipped:
            elements = Steps(-elements.within, (0, above), (tile.taps - 1) * elements.within)
        above = above if tile.points == 1 else unit
        kept = point_stride if axis == len(tilings) - 1 else None
        points = Steps(kept or later * above, (0, above))
        along = Pass.of(tile, Role.FILTER, (1, later), run, elements, points)
        levels.append(level(memory, along, tile.points, keeps=bool(kept)))
    return Ladder(top, tuple(levels))
