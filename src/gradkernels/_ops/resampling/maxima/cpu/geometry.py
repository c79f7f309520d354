"""Max pooling as the kernels see it: planes of three axes, and how windows and cells meet."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Var, loop, loop_down, maximum, minimum, select, when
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
        """Of a plane."""
        return self.depth.input * self.height.input * self.width.input

    @property
    def windows(self) -> int:
        """Of a plane."""
        return self.depth.output * self.height.output * self.width.output

    @property
    def elements(self) -> int:
        """Of x."""
        return self.planes * self.cells * self.channels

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
    """Where each window covers whole rows, those are one run of cells, and so one axis."""
    size = width.input
    if (width.kernel, width.padding, width.output, width.reach) != (size, 0, 1, size - 1):
        return None
    if size > 1 and rows.dilation > 1:
        return None
    stride = rows.stride * size if rows.output > 1 else 1
    window = rows.kernel * size, stride, rows.padding * size, rows.dilation
    return Axis(rows.input * size, rows.output, *window)


def cells_under(axis: Axis, window: int) -> tuple[int, int, int]:
    """For `loop_down`: the taps of a window that meet cells."""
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
    """For vectors along a run of this length."""
    return min(max(1 << (length - 1).bit_length(), 4), target.current().lanes)


class Row(NamedTuple):
    """Columns `start` to `stop` of a result's row, which is the `number`-th of all."""

    number: int
    plane: int
    depth: int
    height: int
    start: int
    stop: int


class RowTasks(NamedTuple):
    """Cuts a result into tasks, each of which has some whole rows, or a part of one."""

    sizes: tuple[int, int, int, int]
    """Planes, depth, height and width."""
    rows: int
    columns: int

    @staticmethod
    def of(sizes: tuple[int, int, int, int], positions: int, multiple: int = 1) -> "RowTasks":
        """With about so many `positions` in each. A row is cut at a `multiple` of columns."""
        rows = even_step(math.prod(sizes[:3]), positions // sizes[3])
        return RowTasks(sizes, rows, even_step(sizes[3], positions, multiple))

    @property
    def tasks(self) -> int:
        rows, columns = math.prod(self.sizes[:3]), self.sizes[3]
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def __str__(self) -> str:
        return f"{self.tasks} tasks of {self.rows}×{min(self.columns, self.sizes[3])} positions"

    def rows_of(self, task: int) -> Iterator[Row]:
        """Coordinates are counted on, since dividing would cost as much as a short row."""
        planes, depths, heights, width = self.sizes
        block, part = unravel(task, [ceil_div(width, self.columns)])
        first, start = block * self.rows, part * self.columns
        plane, depth, height = map(Var, unravel(first, [depths, heights]))
        stop = minimum(start + self.columns, width)
        for number in loop(first, minimum(first + self.rows, planes * depths * heights)):
            yield Row(number, plane.value, depth.value, height.value, start, stop)
            height.value += 1
            with when(height.value == heights):
                is_last = depth.value + 1 == depths
                plane.value += select(is_last, 1, 0)
                depth.value, height.value = select(is_last, 0, depth.value + 1), 0
