"""The tiles of a filter gradient that have an outlier, and which are summed directly.

Winograd multiplies all of a tile's x with all of its dy, and what is no term cancels only up to
rounding. So a fill value would leave its rounding error in the sums, even where dy masks it. An
*outlier* is an x far above the largest in some window of its tile, or one that could overflow, or a
large dy over a window of zeros.

It is looked for among a *set* of inputs: those of the design's largest block. A block that is cut
smaller for more threads must find the same tiles, so it takes them from an earlier step.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import blocks, ceil_div, fill_zeros, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    loop,
    maximum,
    minimum,
    outlined,
    select,
    when,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.view import CHANNEL, View
from gradkernels._ops.convolution.cpu.tasks import Bricks
from gradkernels._ops.convolution.cpu.winograd.levels import Levels
from gradkernels._ops.convolution.cpu.winograd.tiles import LARGEST
from gradkernels._ops.convolution.cpu.winograd.windows import Windows, measure, note

_BESIDE_ZEROS, _ANYWHERE = 100.0, 1500.0
"""What makes an outlier: a tile's largest magnitude over a window's, times that result's gain. With
the roughest tiles, a fill value of 10 among standard normal ones reaches the first, and doubles the
error. But so do many of a video decoder's tiles, so it counts only where it meets a zero of dy."""

_OVER_ZEROS = 3.0
"""The ratio to the largest dy over other windows from which a dy over zeros is an outlier.
Ordinary ones seldom reach it, so the edge of a zero background stays with Winograd."""


@dataclass(frozen=True)
class Outliers:
    """Lists of tiles, each a count and then their numbers: [group][brick][set of inputs]."""

    windows: Windows
    lists: Pointer
    is_own: bool
    """Whether each task finds its own outliers. Then there is only one list, in scratch."""
    bricks: int
    set_size: int
    inputs: int
    outputs: int
    """The channels of a group."""
    dy: View

    @property
    def sets(self) -> int:
        """How many sets a group's inputs make."""
        return ceil_div(self.inputs, self.set_size)

    def list_for(self, group: int, brick: int, input: int) -> Pointer:
        if self.is_own:
            return self.lists
        number = (group * self.bricks + brick) * self.sets + input // self.set_size
        return self.lists + number * (self.windows.tiles + 1)


@outlined
def find(outliers: Outliers, group: int, origin: Shape, tiles: Pointer) -> None:
    """List the `tiles` of a brick that have an outlier, once all of its x is noted."""
    windows, count = outliers.windows, Var(0)
    measure(windows, origin)
    for tile in loop(windows.tiles):
        beside = Var(math.inf)
        for other in maximum(tile - 1, 0), minimum(tile + 1, windows.tiles - 1):
            allowed = windows.allowed[other]
            beside.value = minimum(beside.value, select(allowed > 0.0, allowed, math.inf))
        most = minimum(minimum(windows.allowed[tile], beside.value) * _BESIDE_ZEROS, LARGEST)
        with when(~(windows.largest[tile] <= most)):
            with when(_has_outlier(outliers, group, origin, tile, beside.value)):
                count.value += 1
                tiles[count.value] = tile
    tiles[0] = count.value


def _has_outlier(outliers: Outliers, group: int, origin: Shape, tile: int, beside: float) -> Any:
    """Look at each window of a tile that may have one, and at dy where that decides.

    A value in the middle of a small tile is in all of its windows. Then the quietest window of the
    tiles `beside` it counts.
    """
    windows, largest = outliers.windows, outliers.windows.largest[tile]
    least, is_met, meets_zero = Var(math.inf), Var(False), Var(False)
    is_in_all, dy_over_zeros, dy_elsewhere = Var(True), Var(0.0), Var(0.0)
    for place, allowed in windows.results(origin, tile):
        magnitude = windows.magnitudes[windows.offset(place)]
        least.value = minimum(least.value, select(magnitude == 0.0, math.inf, allowed))
        is_met.value |= magnitude == largest
        is_in_all.value &= magnitude == largest
        with when((magnitude == largest) | (windows.allowed[tile] == 0.0)):
            position = [start + offset for start, offset in zip(origin, place, strict=True)]
            dy, high = outliers.dy.at((*position, group * outliers.outputs)), Var(0.0)
            for output in loop(outliers.outputs):
                size = abs(dy.memory[output * dy.strides[CHANNEL]])
                meets_zero.value |= (size == 0.0) & (magnitude == largest)
                high.value = larger(high.value, size)
            for is_zero in branch(magnitude == 0.0):
                own = dy_over_zeros if is_zero else dy_elsewhere
                own.value = larger(own.value, high.value)
    least.value = minimum(least.value, select(is_in_all.value, beside, math.inf))
    ratio = select(meets_zero.value | ~is_met.value, _BESIDE_ZEROS, _ANYWHERE)
    is_in_x = ~(largest <= minimum(least.value * ratio, LARGEST))
    return is_in_x | (dy_over_zeros.value > dy_elsewhere.value * _OVER_ZEROS)


def listed(tiles: Pointer) -> Iterator[int]:
    """A run-time loop over a list."""
    for index in loop(tiles[0]):
        yield tiles[index + 1]


def leave_out(tiles: Pointer, x: Pointer, pitch: int) -> None:
    """Zero the listed tiles in x at one point."""
    for tile in listed(tiles):
        fill_zeros(x + tile * pitch, pitch)


@dataclass(frozen=True)
class FindOutliers(Kernel):
    """Fills the lists of `Outliers`, one in each task. It packs x in parts of `step` inputs."""

    outliers: Outliers
    x: Levels
    bricks: Bricks
    step: int

    def run(self, task: int) -> None:
        outliers, windows = self.outliers, self.outliers.windows
        group, brick, number = unravel(task, [outliers.bricks, outliers.sets])
        origin, first = self.bricks.origin(brick), number * outliers.set_size
        windows.clear()
        for input, count in blocks(minimum(outliers.set_size, outliers.inputs - first), self.step):
            self.x.clear_unless_filled(count)
            channels = group * outliers.inputs + first + input, count
            self.x.inspect(origin, channels, functools.partial(note, windows))
        find(outliers, group, origin, outliers.list_for(group, brick, first))
