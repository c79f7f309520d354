"""Layer norm and RMS norm, whose statistics belong to positions. RMS norm's mean counts as zero.

The work is cut into sheets: blocks of positions with all their channels, in either layout. A first
pass over a sheet adds up along the channels, and the second, which writes, finds it in cache.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import ceil_div, even_step, fill_zeros, unravel, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Vector,
    convert,
    fma,
    loop,
    maximum,
    minimum,
    select,
    splat,
    sqrt,
)
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu import parameters
from gradkernels._ops.normalisation.cpu.elements import AHEAD, FixedActivator
from gradkernels._ops.normalisation.cpu.sheets import Cell, Sheet
from gradkernels._ops.normalisation.problem import Normalisation, NormForward

_SHEET_ELEMENTS = 1 << 14
"""For each statistic. With x, dy, g and dx, a quarter of a megabyte: it stays in the L2 cache."""

_SHORTEST_ROW = 256
"""The positions of a channels-first sheet. Memory is slow to deliver shorter runs."""

_TASK_POSITIONS = 16
"""For each statistic, so many share a row of partial sums, which would otherwise outgrow x."""


@dataclass(frozen=True)
class _OverChannels(Kernel):
    """A task is `task_sheets` sheets of `step` positions. Channels-last, all are of one sample."""

    x: Pointer
    gamma: Pointer | None
    beta: Pointer | None
    activation: FixedActivator
    statistics: tuple[Pointer, ...]
    """rstd, and a layer norm's mean: (N, positions)."""
    sums: tuple[Pointer, ...]
    """For each statistic, scratch in float64 with an element for each of a sheet's positions."""
    terms: tuple[Pointer, ...]
    """Likewise in float32: what the second pass needs of the sums."""
    channels_last: bool
    channels: int
    positions: int
    step: int
    sheets: int
    task_sheets: int

    @abstractmethod
    def _both_passes(self, task: int, sheet: Sheet, statistics: Sequence[Pointer]) -> None:
        """`statistics` start at the sheet's first position, and `sums` at zero."""

    def run(self, task: int) -> None:
        by_channel = tuple(it for it in (self.gamma, self.beta, self.activation.slopes) if it)
        first_sheet, channels, positions = task * self.task_sheets, self.channels, self.positions
        for number in loop(first_sheet, minimum(first_sheet + self.task_sheets, self.sheets)):
            sample, block = unravel(number, [ceil_div(positions, self.step)])
            first = block * self.step
            count = minimum(self.step, positions - first)
            if self.channels_last:
                place = first * channels, channels, maximum(channels, AHEAD // self.x.dtype.size)
            else:
                place = sample * channels * positions + first, positions, 2 * positions
            for sums in self.sums:
                fill_zeros(sums, count)
            sheet = Sheet(self.channels_last, *place, count, channels, by_channel=by_channel)
            self._both_passes(
                task, sheet, [it + (sample * positions + first) for it in self.statistics]
            )

    def _weighted(self, cell: Cell, value: Vector) -> Vector:
        return value * cell.of_channel[0] if self.gamma else value

    def _z(self, cell: Cell, normalised: Vector) -> Vector:
        z = self._weighted(cell, normalised)
        return z + cell.of_channel[1 if self.gamma else 0] if self.beta else z

    def _slopes(self, cell: Cell) -> list[Vector]:
        return cell.of_channel[-1:] if self.activation.slopes else []


@dataclass(frozen=True)
class Forward(_OverChannels):
    """y = activation(gamma · (x - mean) · rstd + beta); rstd = min(largest, 1 / √(variance + eps)).

    The moments are added in float64, so they cannot overflow. A layer norm takes them about each
    position's first channel, its pivot, so that neither a large mean nor constant data cancels.
    """

    y: Pointer
    eps: float
    largest: float
    pivots: Pointer | None
    """Scratch like `terms`. For the second pass it holds what rounding the mean has lost."""

    def _moments(self, cell: Cell) -> tuple[Sequence[Vector], Sequence[Vector]]:
        cell.at.prefetch(self.x)
        cell.at._replace(ahead=0).prefetch(self.y)  # The second pass then waits for nothing.
        x = convert(cell.at.load(self.x), "double")
        if not self.pivots:
            return [x * x], []
        deviation = x - convert(cell.of_position[0], "double")
        return [deviation * deviation, deviation], []

    def _both_passes(self, task: int, sheet: Sheet, statistics: Sequence[Pointer]) -> None:
        pivots = (self.pivots,) if self.pivots else ()
        if self.pivots and self.channels_last:
            for position in loop(sheet.positions):
                self.pivots[position] = self.x[sheet.start + position * sheet.pitch]
        elif self.pivots:
            for first, count in vectors(sheet.positions):
                self.pivots.store(first, self.x.load(sheet.start + first, count), count)
        sheet._replace(by_position=pivots).add_up(self._moments, DType.FLOAT64, self.sums, [])
        share, eps = 1.0 / convert(self.channels, "double"), convert(self.eps, "double")
        for first, count in vectors(sheet.positions):
            squares, means = self.sums[0].load(first, count), []
            if self.pivots:
                shift = (total := self.sums[1].load(first, count)) / convert(
                    self.channels, "double"
                )
                mean = convert(self.pivots.load(first, count), "double") + shift
                squares, means = maximum(fma(total, -shift, squares), 0.0), [convert(mean, "float")]
            rstd = minimum(convert(1.0 / sqrt(fma(squares, share, eps)), "float"), self.largest)
            if self.pivots:
                self.pivots.store(
                    first, convert(convert(means[0], "double") - mean, "float") * rstd, count
                )
            for results in statistics, self.terms:
                for result, value in zip(results, (rstd, *means), strict=True):
                    result.store(first, value, count)
        for cell in sheet._replace(by_position=(*self.terms, *pivots)).cells():
            x, (rstd, *centre) = cell.at.load(self.x), cell.of_position
            z = self._z(cell, fma(x - centre[0], rstd, centre[1]) if centre else x * rstd)
            cell.at.store(self.y, self.activation.apply(z, self._slopes(cell)))


@dataclass(frozen=True)
class Gradient(_OverChannels):
    """dx = rstd · (s - n · avg(s · n) - avg(s)), where n = (x - mean) · rstd and s = gamma · g.

    g is z's gradient, and RMS norm lacks the last term. A task adds its positions' g, g · n and a
    PReLU's dy · min(z, 0) into its row of `partial`.
    """

    dy: Pointer
    dx: Pointer
    partial: tuple[Pointer, ...]
    kept: Pointer | None
    """Carries g from the first pass to the second."""
    clamped_from: float

    def _normalised(self, cell: Cell) -> Vector:
        x, (rstd, *mean) = cell.at.load(self.x), cell.of_position[: len(self.statistics)]
        return (x - mean[0] if mean else x) * rstd

    def _g(self, cell: Cell, normalised: Vector) -> list[Vector]:
        """g, and the slopes' summand."""
        dy, t = cell.at.load(self.dy), self.activation.scaled(self._z(cell, normalised))
        g = self.activation.gradient(dy, t, self._slopes(cell))
        return [g, *self.activation.slope_summands(dy, t)]

    def _summands(self, cell: Cell) -> tuple[Sequence[Vector], Sequence[Vector]]:
        normalised = self._normalised(cell)
        g, *further = self._g(cell, normalised)
        cell.at.prefetch(self.x, self.dy)
        cell.at._replace(ahead=0).prefetch(self.dx)
        if self.kept:
            self.kept.store(cell.place, g, cell.at.used)
        along = g * normalised
        of_position = [self._weighted(cell, it) for it in (along, g)[: len(self.sums)]]
        return of_position, [g, along, *further] if self.partial else []

    def run(self, task: int) -> None:
        for row in self.partial:
            fill_zeros(row + task * self.channels, self.channels)
        super().run(task)

    def _both_passes(self, task: int, sheet: Sheet, statistics: Sequence[Pointer]) -> None:
        rows = [row + task * self.channels for row in self.partial]
        sheet._replace(by_position=(*statistics,)).add_up(
            self._summands, DType.FLOAT32, self.sums, rows
        )
        share = 1.0 / convert(self.channels, "double")
        for first, count in vectors(sheet.positions):
            along, *offset = (-convert(it.load(first, count) * share, "float") for it in self.sums)
            is_clamped = statistics[0].load(first, count) >= self.clamped_from
            for term, value in zip(
                self.terms, (select(is_clamped, splat(0.0), along), *offset), strict=True
            ):
                term.store(first, value, count)
        for cell in sheet._replace(by_position=(*statistics, *self.terms)).cells():
            at, normalised = cell.at, self._normalised(cell)
            along, *offset = cell.of_position[len(statistics) :]
            if self.kept:
                g = self.kept.load(cell.place, at.used, at.lanes)
            else:
                g = self._g(cell, normalised)[0]
            scaled = self._weighted(cell, g) + offset[0] if offset else self._weighted(cell, g)
            at.store(self.dx, fma(normalised, along, scaled) * cell.of_position[0])


def plan(problem: Normalisation, memory: Memory, channels_last: bool) -> Program:
    """Cut the positions into sheets, and share those among a limited number of tasks."""
    samples, channels, positions = problem.batch, problem.channels, problem.positions
    statistics = tuple(map(memory.array, ("rstd", "mean")[: 1 + problem.statistics.is_centred]))
    size, step = samples * channels * positions, len(statistics) * _SHEET_ELEMENTS // channels
    if channels_last:
        samples, positions = 1, samples * positions
        step, run = even_step(positions, step), channels
    else:
        step, run = even_step(positions, max(step, _SHORTEST_ROW), 32), positions
    sheets = samples * ceil_div(positions, step)
    most = min(
        parameters.MOST_PARTIAL_SUMS,
        max(samples * positions // (len(statistics) * _TASK_POSITIONS), 4),
    )
    task_sheets = ceil_div(sheets, most)
    tasks = ceil_div(sheets, task_sheets)
    sums, terms = (
        tuple(memory.scratch(step, it) for _ in statistics) for it in (DType.FLOAT64, DType.FLOAT32)
    )
    cuts = channels_last, channels, positions, step, sheets, task_sheets
    shared = *parameters.inputs(problem, memory), statistics, sums, terms, *cuts
    partial, finish = parameters.gradient_steps(problem, memory, tasks)
    kernel: Kernel
    if isinstance(problem, NormForward):
        y = memory.written_once("y", size, run)
        pivots = memory.scratch(step) if problem.statistics.is_centred else None
        kernel = Forward(*shared, y, problem.added_eps, problem.largest_rstd, pivots)
    else:
        arrays = memory.array("dy"), memory.written_once("dx", size, run), partial
        kept = (
            memory.scratch(channels * min(step, positions))
            if problem.activation.function.is_costly
            else None
        )
        kernel = Gradient(*shared, *arrays, kept, problem.clamped_from)
    tiling = f"{tasks} tasks of {task_sheets} sheets of {min(step, positions)} positions"
    return Program(tiling, memory, [Step(kernel, tasks, 2 * size), *finish])
