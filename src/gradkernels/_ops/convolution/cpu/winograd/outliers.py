"""The tiles of a filter gradient in which x has an outlier, and which are summed directly.

Winograd multiplies all of a tile's x with all of its dy, and what is no term cancels only up to
rounding. So a fill value would leave its rounding error in the sums, even where dy masks it. An
*outlier* is a value far above the largest in some window of its tile, or one that could overflow.

It is looked for among a *set* of inputs: those of the design's largest block. A block that is cut
smaller for more threads must find the same tiles, so it takes them from an earlier step.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import blocks, ceil_div, fill_zeros, unravel
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, outlined, select, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.view import CHANNEL, View
from gradkernels._ops.convolution.cpu.tasks import Bricks
from gradkernels._ops.convolution.cpu.winograd.levels import Levels
from gradkernels._ops.convolution.cpu.winograd.tiles import LARGEST
from gradkernels._ops.convolution.cpu.winograd.windows import Windows, measure, note

_BESIDE_ZEROS, _ANYWHERE = 150.0, 1500.0
"""What makes an outlier: a tile's largest magnitude over a window's, times that result's gain. With
the roughest tiles, a fill value of 15 among standard normal ones reaches the first, and doubles the
error. But so do 5% of a video decoder's tiles, so it counts only where dy has a zero."""


@dataclass(frozen=True)
class Outliers:
    """Lists of tiles, each a count and then their numbers: [group][brick][set of inputs]."""

    windows: Windows
    lists: Pointer
    is_own: bool
    """Each task finds its own, and there is only one list, in scratch."""
    bricks: int
    set_size: int
    inputs: int
    outputs: int
    """Both of a group."""
    dy: View

    @property
    def sets(self) -> int:
        """Of a group."""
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
        largest, allowed = windows.largest[tile], windows.allowed[tile]
        with when(~(largest <= minimum(allowed * _BESIDE_ZEROS, LARGEST))):
            counts = Var(~(largest <= minimum(allowed * _ANYWHERE, LARGEST)))
            for place, _ in windows.results(origin, tile):
                position = [start + offset for start, offset in zip(origin, place, strict=True)]
                dy = outliers.dy.at((*position, group * outliers.outputs))
                for output in loop(select(counts.value, 0, outliers.outputs)):
                    counts.value |= dy.memory[output * dy.strides[CHANNEL]] == 0.0
            with when(counts.value):
                count.value += 1
                tiles[count.value] = tile
    tiles[0] = count.value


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
    """A task fills one list. It packs x in parts of `step` inputs."""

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
