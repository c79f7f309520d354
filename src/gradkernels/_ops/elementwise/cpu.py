"""A chain on the CPU.

Axes merge wherever all arrays allow. The last two that remain are the *rows* and the *columns*, and
a task is a tile of them. A reduction leaves partial sums, which a second step adds up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Setting
from gradkernels._cpu import program
from gradkernels._cpu.indexing import ceil_div, even_step, unravel, vectors
from gradkernels._cpu.jit import Const, Pointer, Var, Vector, loop, minimum, select, splat
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import total
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.view import View
from gradkernels._ops.elementwise.formulas import evaluate, rounded
from gradkernels._ops.elementwise.problem import Chain, Step

_TILE = 8192
"""The elements of a task."""

_SUMMED_ROWS, _SUMMED_COLUMNS = 128, 2048
"""The largest tile of a reduction, which bounds the terms that are added up in float32."""


class _Array(NamedTuple):
    """An array as the tasks see it. Its strides are for a task's coordinates, and then for rows."""

    view: View
    has_columns: bool
    """Whether its elements differ along the columns, and so lie side by side."""

    def row(self, index: Sequence[int]) -> Pointer:
        return self.view.at(index).memory


@dataclass(frozen=True)
class _Target:
    """A result, or its partial sums."""

    array: _Array
    value: Const[int]
    is_sum: bool

    def put(self, index: Sequence[int], column: int, count: int | None, value: Vector) -> None:
        """Store a vector or a scalar, added to that of the row before if the rows are summed."""
        memory = self.array.row(index)
        if self.is_sum:
            has_terms = (index[-1] > 0) & (self.array.view.strides[-1] == 0)
            value += select(has_terms, memory.load(column, count) if value.lanes else memory[0], 0)
        memory.store(column, value, count)


@dataclass(frozen=True)
class Elementwise(Kernel):
    """Computes a chain's steps in registers, a vector of columns at a time."""

    sources: tuple[_Array, ...]
    numbers: tuple[float, ...]
    steps: Const[tuple[Step, ...]]
    targets: tuple[_Target, ...]
    grid: Shape
    """The number of tasks along the outer axes, the rows and the columns."""
    sizes: tuple[int, int]
    tile: tuple[int, int]

    def _values(self, index: Sequence[int], column: int, count: int | None) -> list[Vector]:
        values = [
            it.row(index).load(column, count) if it.has_columns else splat(it.row(index)[0])
            for it in self.sources
        ]
        values += map(splat, self.numbers)
        for expression, dtype in self.steps:
            values.append(rounded(evaluate(expression, values), dtype))
        return values

    def run(self, task: int) -> None:
        place = unravel(task, self.grid[1:])
        along = zip(self.sizes, self.tile, place[-2:], strict=True)
        rows, columns = (minimum(size - at * step, step) for size, step, at in along)
        for row in loop(rows):
            index = [*place, row]
            sums = [(it, Var(splat(0.0))) for it in self.targets if not it.array.has_columns]
            for column, count in vectors(columns):
                values = self._values(index, column, count)
                for target in self.targets:
                    if target.array.has_columns:
                        target.put(index, column, count, values[target.value])
                for target, running in sums:
                    term = values[target.value]
                    is_used: Any = count is None or first_lanes(count, term.lanes)
                    running.value += select(is_used, term, 0.0)
            for target, running in sums:
                target.put(index, 0, None, total(running.value))


def _merged(problem: Chain) -> tuple[Shape, list[Shape]]:
    """The sizes of the axes that remain, at least three; and each array's strides along them."""
    arrays = [it.strides for it in problem.sources] + [it.strides for it in problem.stored]
    axes: list[tuple[int, list[int]]] = []
    for size, *strides in zip(problem.shape, *arrays, strict=True):
        if size > 1:
            merges = axes and axes[-1][1] == [size * it for it in strides]
            axes.append((size * axes.pop()[0] if merges else size, strides))
    axes[:0] = [(1, [int(not axes)] * len(arrays))] * (3 - len(axes))
    return tuple(size for size, _ in axes), list(zip(*(it for _, it in axes), strict=True))


def _partial_strides(strides: Shape, counts: Shape, size: int) -> tuple[Shape, int]:
    """The strides of a reduction's partial sums, and how many arrays of `size` they fill.

    Each index that has `counts` values and no stride in the result gets partial sums of its own.
    """
    found, parts = [], 1
    for stride, count in zip(strides, counts, strict=True):
        found.append(stride or parts * size * (count > 1))
        parts *= 1 if stride else count
    return tuple(found), parts


def plan(problem: Chain, setting: Setting) -> program.Program:
    """The plan for a chain. It declines arrays that have gaps between their columns."""
    (*outer, rows, columns), strides = _merged(problem)
    if any(it[-1] > 1 for it in strides):
        raise DeclinedError("layouts that differ")
    reduces = any(it.reduction for it in problem.stored)
    width = even_step(columns, _SUMMED_COLUMNS if reduces else _TILE, 16)
    height = min(rows, max(_TILE // width, 16), _SUMMED_ROWS) if reduces else _TILE // width
    grid = *outer, ceil_div(rows, height), ceil_div(columns, width)
    tiled = [(*it[:-2], it[-2] * height, it[-1] * width, it[-2]) for it in strides]

    memory, elements = program.Memory(setting), math.prod(problem.shape)
    sources = tuple(
        _Array(View(memory.array(port.name), own), bool(own[-2]))
        for port, own in zip(problem.inputs, tiled, strict=False)
    )
    targets, adding = [], []
    for port, it, own in zip(problem.results, problem.stored, tiled[len(sources) :], strict=True):
        result, has_columns = memory.written_once(port.name, elements, columns), bool(own[-2])
        if it.reduction:
            (size,) = port.shape
            own, parts = _partial_strides(own, (*grid, 1), size)
            result, divisor = memory.shared(parts * size), elements // size
            pair = result, memory.array(port.name)
            mean = divisor if it.reduction == "mean" else None
            adding.append(adding_step(parts, size, size, pair, divisor=mean))
        targets.append(
            _Target(_Array(View(result, own), has_columns), it.value, bool(it.reduction))
        )
    numbers = tuple(map(float.fromhex, problem.numbers))
    shape = grid, (rows, columns), (height, width)
    kernel = Elementwise(sources, numbers, problem.steps, tuple(targets), *shape)
    cycles = elements * (len(strides) + len(problem.steps)) / 8
    steps = [program.Step(kernel, math.prod(grid), cycles), *adding]
    return program.Program(f"tiles of {height}×{width}", memory, steps)
