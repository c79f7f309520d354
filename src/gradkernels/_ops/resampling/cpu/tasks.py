"""Cutting a result's rows into tasks, for the kernels that write it in order."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradkernels._cpu.indexing import ceil_div, even_step, unravel
from gradkernels._cpu.jit import Var, loop, minimum, select, when


class Row(NamedTuple):
    """Columns `start` to `stop` of the result's row `number`, and that row's coordinates."""

    number: int
    plane: int
    depth: int
    height: int
    start: int
    stop: int


class RowTasks(NamedTuple):
    """A result cut into tasks of `rows` rows by `columns` columns."""

    sizes: tuple[int, int, int, int]
    """The result's planes, depth, height and width. A plane is a sample, or one channel of it."""
    rows: int
    columns: int

    @staticmethod
    def of(sizes: tuple[int, int, int, int], positions: int, multiple: int = 1) -> "RowTasks":
        """Tasks of about `positions` results each. A row is cut only at a `multiple` of columns."""
        rows = even_step(math.prod(sizes[:3]), positions // sizes[3])
        return RowTasks(sizes, rows, even_step(sizes[3], positions, multiple))

    @property
    def tasks(self) -> int:
        rows, columns = math.prod(self.sizes[:3]), self.sizes[3]
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def __str__(self) -> str:
        return f"{self.tasks} tasks of {self.rows}×{min(self.columns, self.sizes[3])} positions"

    def rows_of(self, task: int) -> Iterator[Row]:
        """A run-time loop over a task's rows. It increments coordinates, as dividing is slow."""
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
