"""Layer norm and RMS norm, whose statistics belong to positions. RMS norm's mean counts as zero.

The work is cut into tiles: blocks of positions with all their channels, in either layout. A first
pass over a tile adds up along the channels, and the second, which writes, finds it in cache.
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
from gradkernels._ops.normalisation.cpu.tiles import Operands, Tile
from gradkernels._ops.normalisation.problem import Normalisation, NormForward

_TILE_ELEMENTS = 1 << 14
"""The elements of a tile for each statistic. x, dy, g and dx take 256 KiB, and stay in L2 cache."""

_SHORTEST_ROW = 256
"""The fewest positions of a channels-first tile. Memory is slow to deliver shorter runs."""

_TASK_POSITIONS = 16
"""The fewest positions of a task for each statistic, or the tasks' partial sums would outgrow x."""


@dataclass(frozen=True)
class _OverChannels(Kernel):
    """A task is `task_tiles` tiles of `step` positions. Channels-last, all are of one sample."""

    x: Pointer
    gamma: Pointer | None
    beta: Pointer | None
    activation: FixedActivator
    statistics: tuple[Pointer, ...]
    """rstd, and a layer norm's mean: (N, positions)."""
    sums: tuple[Pointer, ...]
    """For each statistic, scratch in float64 with an element for each of a tile's positions."""
    terms: tuple[Pointer, ...]
    """Scratch like `sums`, but in float32: what the second pass needs of the sums."""
    channels_last: bool
    channels: int
    positions: int
    step: int
    tiles: int
    task_tiles: int

    @abstractmethod
    def _both_passes(self, task: int, tile: Tile, statistics: Sequence[Pointer]) -> None:
        """Work through a tile. `statistics` start at its first position, and `sums` are zero."""

    def run(self, task: int) -> None:
        by_channel = tuple(it for it in (self.gamma, self.beta, self.activation.slopes) if it)
        first_tile, channels, positions = task * self.task_tiles, self.channels, self.positions
        for number in loop(first_tile, minimum(first_tile + self.task_tiles, self.tiles)):
            sample, block = unravel(number, [ceil_div(positions, self.step)])
            first = block * self.step
            count = minimum(self.step, positions - first)
            if self.channels_last:
                place = first * channels, channels, maximum(channels, AHEAD // self.x.dtype.size)
            else:
                place = sample * channels * positions + first, positions, 2 * positions
            for sums in self.sums:
                fill_zeros(sums, count)
            tile = Tile(self.channels_last, *place, count, channels, by_channel=by_channel)
            origin = sample * positions + first
            self._both_passes(task, tile, [it + origin for it in self.statistics])

    def _weighted(self, here: Operands, value: Vector) -> Vector:
        return value * here.of_channel[0] if self.gamma else value

    def _z(self, here: Operands, normalised: Vector) -> Vector:
        z = self._weighted(here, normalised)
        return z + here.of_channel[1 if self.gamma else 0] if self.beta else z

    def _slopes(self, here: Operands) -> list[Vector]:
        return here.of_channel[-1:] if self.activation.slopes else []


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

    def _moments(self, here: Operands) -> tuple[Sequence[Vector], Sequence[Vector]]:
        here.at.prefetch(self.x)
        here.at._replace(ahead=0).prefetch(self.y)  # The second pass then waits for nothing.
        x = convert(here.at.load(self.x), "double")
        if not self.pivots:
            return [x * x], []
        deviation = x - convert(here.of_position[0], "double")
        return [deviation * deviation, deviation], []

    def _both_passes(self, task: int, tile: Tile, statistics: Sequence[Pointer]) -> None:
        pivots = (self.pivots,) if self.pivots else ()
        if self.pivots and self.channels_last:
            for position in loop(tile.positions):
                self.pivots[position] = self.x[tile.start + position * tile.pitch]
        elif self.pivots:
            for first, count in vectors(tile.positions):
                self.pivots.store(first, self.x.load(tile.start + first, count), count)
        tile._replace(by_position=pivots).add_up(self._moments, DType.FLOAT64, self.sums, [])
        share, eps = 1.0 / convert(self.channels, "double"), convert(self.eps, "double")
        for first, count in vectors(tile.positions):
            squares, means = self.sums[0].load(first, count), []
            if self.pivots:
                total = self.sums[1].load(first, count)
                shift = total / convert(self.channels, "double")
                mean = convert(self.pivots.load(first, count), "double") + shift
                squares, means = maximum(fma(total, -shift, squares), 0.0), [convert(mean, "float")]
            rstd = minimum(convert(1.0 / sqrt(fma(squares, share, eps)), "float"), self.largest)
            if self.pivots:
                lost = convert(convert(means[0], "double") - mean, "float")
                self.pivots.store(first, lost * rstd, count)
            for results in statistics, self.terms:
                for result, value in zip(results, (rstd, *means), strict=True):
                    result.store(first, value, count)
        for here in tile._replace(by_position=(*self.terms, *pivots)).operands():
            x, (rstd, *centre) = here.at.load(self.x), here.of_position
            z = self._z(here, fma(x - centre[0], rstd, centre[1]) if centre else x * rstd)
            here.at.store(self.y, self.activation.apply(z, self._slopes(here)))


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
    """Scratch that carries a tile's g from the first pass to the second."""
    clamped_from: float

    def _normalised(self, here: Operands) -> Vector:
        x, (rstd, *mean) = here.at.load(self.x), here.of_position[: len(self.statistics)]
        return (x - mean[0] if mean else x) * rstd

    def _g(self, here: Operands, normalised: Vector) -> list[Vector]:
        """g, and the slopes' summand."""
        dy, t = here.at.load(self.dy), self.activation.scaled(self._z(here, normalised))
        g = self.activation.gradient(dy, t, self._slopes(here))
        return [g, *self.activation.slope_summands(dy, t)]

    def _summands(self, here: Operands) -> tuple[Sequence[Vector], Sequence[Vector]]:
        normalised = self._normalised(here)
        g, *further = self._g(here, normalised)
        here.at.prefetch(self.x, self.dy)
        here.at._replace(ahead=0).prefetch(self.dx)
        if self.kept:
            self.kept.store(here.place, g, here.at.used)
        along = g * normalised
        of_position = [self._weighted(here, it) for it in (along, g)[: len(self.sums)]]
        return of_position, [g, along, *further] if self.partial else []

    def run(self, task: int) -> None:
        for row in self.partial:
            fill_zeros(row + task * self.channels, self.channels)
        super().run(task)

    def _both_passes(self, task: int, tile: Tile, statistics: Sequence[Pointer]) -> None:
        rows = [row + task * self.channels for row in self.partial]
        tile = tile._replace(by_position=tuple(statistics))
        tile.add_up(self._summands, DType.FLOAT32, self.sums, rows)
        share = 1.0 / convert(self.channels, "double")
        for first, count in vectors(tile.positions):
            along, *offset = (-convert(it.load(first, count) * share, "float") for it in self.sums)
            is_clamped = statistics[0].load(first, count) >= self.clamped_from
            along = select(is_clamped, splat(0.0), along)
            for term, value in zip(self.terms, (along, *offset), strict=True):
                term.store(first, value, count)
        for here in tile._replace(by_position=(*statistics, *self.terms)).operands():
            at, normalised = here.at, self._normalised(here)
            along, *offset = here.of_position[len(statistics) :]
            if self.kept:
                g = self.kept.load(here.place, at.used, at.lanes)
            else:
                g = self._g(here, normalised)[0]
            scaled = self._weighted(here, g) + offset[0] if offset else self._weighted(here, g)
            at.store(self.dx, fma(normalised, along, scaled) * here.of_position[0])


def plan(problem: Normalisation, memory: Memory, channels_last: bool) -> Program:
    """Cut the positions into tiles, and share those among a limited number of tasks."""
    samples, channels, positions = problem.batch, problem.channels, problem.positions
    statistics = tuple(map(memory.array, ("rstd", "mean")[: 1 + problem.statistics.is_centred]))
    size, step = samples * channels * positions, len(statistics) * _TILE_ELEMENTS // channels
    if channels_last:
        samples, positions = 1, samples * positions
        step, run = even_step(positions, step), channels
    else:
        step, run = even_step(positions, max(step, _SHORTEST_ROW), 32), positions
    tiles = samples * ceil_div(positions, step)
    most = max(samples * positions // (len(statistics) * _TASK_POSITIONS), 4)
    task_tiles = ceil_div(tiles, min(most, parameters.MOST_PARTIAL_SUMS))
    tasks = ceil_div(tiles, task_tiles)
    sums = tuple(memory.scratch(step, DType.FLOAT64) for _ in statistics)
    terms = tuple(memory.scratch(step) for _ in statistics)
    cuts = channels_last, channels, positions, step, tiles, task_tiles
    shared = *parameters.inputs(problem, memory), statistics, sums, terms, *cuts
    partial, finish = parameters.gradient_steps(problem, memory, tasks)
    kernel: Kernel
    if isinstance(problem, NormForward):
        y = memory.written_once("y", size, run)
        pivots = memory.scratch(step) if problem.statistics.is_centred else None
        kernel = Forward(*shared, y, problem.added_eps, problem.largest_rstd, pivots)
    else:
        arrays = memory.array("dy"), memory.written_once("dx", size, run), partial
        is_costly = problem.activation.function.is_costly
        kept = memory.scratch(channels * min(step, positions)) if is_costly else None
        kernel = Gradient(*shared, *arrays, kept, problem.clamped_from)
    tiling = f"{tasks} tasks of {task_tiles} tiles of {min(step, positions)} positions"
    return Program(tiling, memory, [Step(kernel, tasks, 2 * size), *finish])
