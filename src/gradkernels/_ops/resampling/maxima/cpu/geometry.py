"""Max pooling as the kernels see it: planes of three axes, and how windows meet x's cells.

A cell is a position of x. A plane is one sample, or in channels-first memory one channel of it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.jit import Pointer, Var, loop_down, maximum, minimum, when
from gradkernels._ops.resampling.maxima.problem import Axis, Windows

_ABSENT = Axis(input=1, output=1, kernel=1, stride=1, padding=0, dilation=1)


class Geometry(NamedTuple):
    """Arrays are (planes, depth, height, width, channels). Channels-first ones have one channel."""

    planes: int
    depth: Axis
    height: Axis
    width: Axis
    channels: int

    @staticmethod
    def of(problem: Windows, setting: Setting) -> "Geometry":
        return Geometry.laid_out(problem, setting.buffers[problem.inputs[0].name].channels_last)

    @staticmethod
    def laid_out(problem: Windows, channels_last: bool) -> "Geometry":
        channels = problem.x.channels if channels_last else 1
        axes = list(problem.axes)
        while len(axes) > 1 and (joined := _joined(*axes[-2:])):
            axes[-2:] = [joined]
        planes = math.prod(problem.x.batch) * problem.x.channels // channels
        depth, height, width = [_ABSENT] * (3 - len(axes)) + axes
        return Geometry(planes, depth, height, width, channels)

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def cells(self) -> int:
        """The number of cells in a plane."""
        return self.depth.input * self.height.input * self.width.input

    @property
    def windows(self) -> int:
        """The number of windows in a plane."""
        return self.depth.output * self.height.output * self.width.output

    @property
    def elements(self) -> int:
        """The number of elements in x."""
        return self.planes * self.cells * self.channels

    @property
    def results(self) -> int:
        """The number of elements in y."""
        return self.planes * self.windows * self.channels

    @property
    def overlaps(self) -> tuple[int, ...]:
        return tuple(axis.overlap for axis in self.axes)

    @property
    def index_type(self) -> str:
        """The narrowest lanes for an index, or for any lane's place along the padded width."""
        width = self.width
        farthest = self.cells + width.reach + (target.current().lanes + 1) * width.stride
        return "i32" if farthest < 2**31 else "i64"

    def rows_under(self, front: int, top: int) -> Iterator[int]:
        """The first cell of each row under the windows at this depth and height, the last first."""
        slices, rows = cells_under(self.depth, front), cells_under(self.height, top)
        for depth in loop_down(*slices):
            for height in loop_down(*rows):
                yield (depth * self.height.input + height) * self.width.input


def _joined(rows: Axis, width: Axis) -> Axis | None:
    """Two axes as one, if each window covers whole rows, which are one run of cells."""
    size = width.input
    if (width.kernel, width.padding, width.output, width.reach) != (size, 0, 1, size - 1):
        return None
    if size > 1 and rows.dilation > 1:
        return None
    stride = rows.stride * size if rows.output > 1 else 1
    window = rows.kernel * size, stride, rows.padding * size, rows.dilation
    return Axis(rows.input * size, rows.output, *window)


def cells_under(axis: Axis, window: int) -> tuple[int, int, int]:
    """The cells of a window, padding left out, as `loop_down` takes them: last, lowest, step."""
    start = window * axis.stride - axis.padding
    last = Var(start + axis.reach)
    with when(last.value >= axis.input):
        last.value -= ceil_div(last.value + 1 - axis.input, axis.dilation) * axis.dilation
    return last.value, maximum(start, 0), axis.dilation


def windows_over(axis: Axis, start: int, stop: int) -> tuple[int, int]:
    """The range of the windows that may have a tap among these cells."""
    first = ceil_div(maximum(start + axis.padding - axis.reach, 0), axis.stride)
    end = minimum((stop - 1 + axis.padding) // axis.stride + 1, axis.output)
    return minimum(first, end), end


def narrowest_lanes(length: int) -> int:
    """The lanes of the narrowest vector, of 4 or more, that suits a run of this length."""
    return min(max(1 << (length - 1).bit_length(), 4), target.current().lanes)


_CELLS_AHEAD = 1024
_WINDOWS_AHEAD = 256
"""The prefetch distances in x and in dy: the elements that a core reads while memory answers.

The kernels read several rows at once, and so outrun the processor's own prefetcher."""


def _fetch(array: Pointer, offset: int, count: int, level: int) -> None:
    for element in range(0, count, CACHE_LINE // array.dtype.size):
        array.prefetch(offset + element, level)


def fetch_cells(x: Pointer, offset: int, count: int) -> None:
    """Prefetch x for a loop that reads `count` elements at each `offset`."""
    _fetch(x, offset + _CELLS_AHEAD, count, level=2)


def fetch_windows(dy: Pointer, indices: Pointer, offset: int, count: int) -> None:
    """Prefetch dy and the indices for a loop that reads `count` of each at each `offset`."""
    for array in dy, indices:
        _fetch(array, offset + _WINDOWS_AHEAD, count, level=1)
