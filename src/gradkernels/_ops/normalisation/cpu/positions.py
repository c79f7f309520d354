"""RMS norm, whose statistics belong to positions. Both passes over a sheet find it in cache."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import ceil_div, even_step, fill_zeros, unravel, vectors
from gradkernels._cpu.jit import Pointer, Vector, convert, fma, loop, minimum, select, splat, sqrt
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu import parameters
from gradkernels._ops.normalisation.cpu.elements import AHEAD, FixedActivator
from gradkernels._ops.normalisation.cpu.sheets import Cell, Sheet
from gradkernels._ops.normalisation.problem import Normalisation, NormForward

_SHEET_ELEMENTS = 1 << 14
"""With x, dy, g and dx, a quarter of a megabyte: it stays in the second-level cache."""

_SHORTEST_ROW = 256
"""Positions, channels-first. Memory is slow to deliver shorter runs."""

_TASK_POSITIONS = 16
"""At least so many share a row of partial sums, which would otherwise outgrow x."""


@dataclass(frozen=True)
class _Rms(Kernel):
    """A task is `task_sheets` sheets of `step` positions. Channels-last, all are of one sample."""

    x: Pointer
    gamma: Pointer | None
    beta: Pointer | None
    activation: FixedActivator
    rstd: Pointer
    sums: Pointer
    """In float64, for each of a sheet's positions."""
    factors: Pointer
    """What the second pass needs of those."""
    channels_last: bool
    channels: int
    positions: int
    step: int
    sheets: int
    task_sheets: int

    @abstractmethod
    def _both_passes(self, task: int, sheet: Sheet, rstd: Pointer) -> None:
        """`rstd` starts at the sheet's first position, and `sums` at zero."""

    def run(self, task: int) -> None:
        by_channel = tuple(it for it in (self.gamma, self.beta, self.activation.slopes) if it)
        first_sheet, channels, positions = task * self.task_sheets, self.channels, self.positions
        for number in loop(first_sheet, minimum(first_sheet + self.task_sheets, self.sheets)):
            sample, block = unravel(number, [ceil_div(positions, self.step)])
            first = block * self.step
            count = minimum(self.step, positions - first)
            if self.channels_last:
                place = first * channels, channels, AHEAD // self.x.dtype.size
            else:
                place = sample * channels * positions + first, positions, 2 * positions
            fill_zeros(self.sums, count)
            sheet = Sheet(self.channels_last, *place, count, channels, by_channel=by_channel)
            self._both_passes(task, sheet, self.rstd + (sample * positions + first))

    def _weighted(self, cell: Cell, value: Vector) -> Vector:
        return value * cell.of_channel[0] if self.gamma else value

    def _z(self, cell: Cell, normalised: Vector) -> Vector:
        z = self._weighted(cell, normalised)
        return z + cell.of_channel[1 if self.gamma else 0] if self.beta else z

    def _slopes(self, cell: Cell) -> list[Vector]:
        return cell.of_channel[-1:] if self.activation.slopes else []


@dataclass(frozen=True)
class RmsForward(_Rms):
    """y = activation(gamma · x · rstd + beta), where rstd = min(largest, 1 / √(avg(x²) + eps)).

    The squares are added in float64, so they cannot overflow.
    """

    y: Pointer
    eps: float
    largest: float

    def _square(self, cell: Cell) -> tuple[Sequence[Vector], Sequence[Vector]]:
        cell.at.prefetch(self.x)
        x = convert(cell.at.load(self.x), "double")
        return [x * x], []

    def _both_passes(self, task: int, sheet: Sheet, rstd: Pointer) -> None:
        sheet.add_up(self._square, DType.FLOAT64, [self.sums], [])
        share, eps = 1.0 / convert(self.channels, "double"), convert(self.eps, "double")
        for first, count in vectors(sheet.positions):
            exact = 1.0 / sqrt(fma(self.sums.load(first, count), share, eps))
            for result in rstd, self.factors:
                result.store(first, minimum(convert(exact, "float"), self.largest), count)
        for cell in sheet._replace(by_position=(self.factors,)).cells():
            z = self._z(cell, cell.at.load(self.x) * cell.of_position[0])
            cell.at.prefetch(self.y)
            cell.at.store(self.y, self.activation.apply(z, self._slopes(cell)))


@dataclass(frozen=True)
class RmsGradient(_Rms):
    """dx = rstd · (gamma · g - n · avg(gamma · g · n)), where n = x · rstd and g is z's gradient.

    A task adds its positions' g, g · n and a PReLU's dy · min(z, 0) into its row of `partial`.
    """

    dy: Pointer
    dx: Pointer
    partial: tuple[Pointer, ...]
    kept: Pointer | None
    """Carries g from the first pass to the second."""
    clamped_from: float

    def _g(self, cell: Cell, normalised: Vector) -> list[Vector]:
        """g, and the slopes' summand."""
        dy, t = cell.at.load(self.dy), self.activation.scaled(self._z(cell, normalised))
        g = self.activation.gradient(dy, t, self._slopes(cell))
        return [g, *self.activation.slope_summands(dy, t)]

    def _summands(self, cell: Cell) -> tuple[Sequence[Vector], Sequence[Vector]]:
        normalised = cell.at.load(self.x) * cell.of_position[0]
        g, *further = self._g(cell, normalised)
        cell.at.prefetch(self.x, self.dy)
        if self.kept:
            self.kept.store(cell.place, g, cell.at.used)
        along = g * normalised
        return [self._weighted(cell, along)], [g, along, *further] if self.partial else []

    def run(self, task: int) -> None:
        for row in self.partial:
            fill_zeros(row + task * self.channels, self.channels)
        super().run(task)

    def _both_passes(self, task: int, sheet: Sheet, rstd: Pointer) -> None:
        rows = [row + task * self.channels for row in self.partial]
        sheet._replace(by_position=(rstd,)).add_up(self._summands, DType.FLOAT32, [self.sums], rows)
        share = 1.0 / convert(self.channels, "double")
        for first, count in vectors(sheet.positions):
            average = convert(self.sums.load(first, count) * share, "float")
            is_clamped = rstd.load(first, count) >= self.clamped_from
            self.factors.store(first, select(is_clamped, splat(0.0), -average), count)
        for cell in sheet._replace(by_position=(rstd, self.factors)).cells():
            at, (factor, along) = cell.at, cell.of_position
            normalised = at.load(self.x) * factor
            at.prefetch(self.dx)
            if self.kept:
                g = self.kept.load(cell.place, at.used, at.lanes)
            else:
                g = self._g(cell, normalised)[0]
            at.store(self.dx, fma(normalised, along, self._weighted(cell, g)) * factor)


def plan(problem: Normalisation, memory: Memory, channels_last: bool) -> Program:
    """Cut the positions into sheets, and share those among a limited number of tasks."""
    samples, channels, positions = problem.batch, problem.channels, problem.positions
    size, step = samples * channels * positions, _SHEET_ELEMENTS // channels
    if channels_last:
        samples, positions = 1, samples * positions
        step, run = even_step(positions, step), channels
    else:
        step, run = even_step(positions, max(step, _SHORTEST_ROW), 32), positions
    sheets = samples * ceil_div(positions, step)
    most = min(parameters.MOST_PARTIAL_SUMS, max(samples * positions // _TASK_POSITIONS, 4))
    task_sheets = ceil_div(sheets, most)
    tasks = ceil_div(sheets, task_sheets)
    inputs, scratch = parameters.inputs(problem, memory), memory.scratch(step, DType.FLOAT64)
    cuts = channels_last, channels, positions, step, sheets, task_sheets
    shared = *inputs, memory.array("rstd"), scratch, memory.scratch(step), *cuts
    partial, finish = parameters.gradient_steps(problem, memory, tasks)
    kernel: Kernel
    if isinstance(problem, NormForward):
        y = memory.written_once("y", size, run)
        kernel = RmsForward(*shared, y, problem.added_eps, problem.largest_rstd)
    else:
        arrays = memory.array("dy"), memory.written_once("dx", size, run), partial
        kept = (
            memory.scratch(channels * min(step, positions))
            if problem.activation.function.is_costly
            else None
        )
        kernel = RmsGradient(*shared, *arrays, kept, problem.clamped_from)
    tiling = f"{tasks} tasks of {task_sheets} sheets of {min(step, positions)} positions"
    return Program(tiling, memory, [Step(kernel, tasks, 2 * size), *finish])
