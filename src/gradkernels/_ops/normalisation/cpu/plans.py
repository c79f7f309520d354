"""Plans for normalisation on the CPU.

Groups that fit in cache are "resident": a task makes both passes over them, and the gradient keeps
its sigmoids in between. Larger ones stream through every thread twice, and the sigmoids are
recomputed. So do groups that are too few for the threads. Both ways cut the sums into the same
pieces, by the problem alone, so results do not depend on the thread count. A pool is the samples
that share statistics: one sample, or for batch norm all of them.
"""

import math
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, round_up
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu import kernels, parameters, sweeps
from gradkernels._ops.normalisation.cpu import positions as by_position
from gradkernels._ops.normalisation.cpu.elements import AHEAD
from gradkernels._ops.normalisation.cpu.parameters import MOST_PARTIAL_SUMS
from gradkernels._ops.normalisation.cpu.passes import (
    MOST_COEFFICIENTS,
    ForwardPasses,
    GradientPasses,
    Passes,
    Running,
    Saved,
)
from gradkernels._ops.normalisation.cpu.sweeps import Extent
from gradkernels._ops.normalisation.problem import Normalisation, NormForward

_TASK_ELEMENTS = 1 << 14
"""The elements of a task. x, dy, g and dx then take 256 KiB, and stay in the L2 cache."""

_ALWAYS_RESIDENT = 1 << 17
_LARGEST_RESIDENT = 1 << 19
"""A resident group's most elements: always, and if there are `_ENOUGH_TASKS` groups to share."""
_ENOUGH_TASKS = 32

_TASKS_EACH = 3
"""With fewer resident tasks for each thread beyond two, idle threads cost more than streaming."""

_SHORTEST_RUN = 512
"""The fewest elements that a task takes from each sample, so that it uses whole cache lines."""

_CYCLES_PER_ELEMENT = 2


@dataclass(frozen=True)
class _Planner:
    problem: Normalisation
    memory: Memory
    extent: Extent
    channels_last: bool

    @property
    def _size(self) -> int:
        return math.prod(self.problem.shape)

    @property
    def unit(self) -> int:
        """The fewest channels that can go through both passes by themselves."""
        return self.extent.channels if self.channels_last else self.extent.group_channels

    def _passes(self) -> Passes:
        problem, memory = self.problem, self.memory
        pools, samples, channels, positions, group_channels = self.extent
        statistics: Saved | Running
        if problem.statistics.is_given:
            mean, variance = memory.array("running_mean"), memory.array("running_variance")
            statistics = Running(mean, variance, problem.added_eps)
        else:
            statistics = Saved(memory.array("mean"), memory.array("rstd"))
        first, second = (memory.shared(pools * problem.groups, DType.FLOAT64) for _ in range(2))
        inputs = parameters.inputs(problem, memory)
        shared = *inputs, statistics, (first, second), samples * group_channels * positions
        run = positions
        if self.channels_last:
            run = math.gcd(positions * channels, sweeps.period(channels, target.current().lanes))
        if isinstance(problem, NormForward):
            results = memory.written_once("y", self._size, run), memory.optional_array("variance")
            around = map(memory.optional_array, ("residual", "z"))
            return ForwardPasses(*shared, *results, problem.added_eps, *around)
        dx = memory.written_once("dx", self._size, run)
        around = map(memory.optional_array, ("z", "dresidual"))
        return GradientPasses(*shared, memory.array("dy"), dx, *around)

    def _sweep(self, passes: Passes, channels: int, samples: int) -> sweeps.Sweep:
        """The sweep over regions of at most `channels` channels and `samples` samples."""
        extent, memory = self.extent, self.memory
        line = sweeps.period(channels, target.current().lanes) if self.channels_last else channels
        pitch, ahead = round_up(line, 16) + 16, AHEAD // passes.x.dtype.size
        if samples > 1 and channels * extent.positions < 4 * ahead:
            ahead = extent.channels * extent.positions  # What lies in between is another task's.
        table = memory.scratch(MOST_COEFFICIENTS * pitch)
        shared = extent, extent.group_channels == 1, ahead, table, pitch
        if self.channels_last:
            short_sums = memory.scratch(passes.sum_count * pitch, passes.sum_type)
            return sweeps.ChannelsLast(*shared, line, short_sums)
        return sweeps.ChannelsFirst(*shared)

    def _channel_step(self, elements: int, multiple: int) -> int:
        """The channels of a region of about `elements` elements, with all samples and positions."""
        _, samples, channels, positions, _ = self.extent
        least = ceil_div(_SHORTEST_RUN, positions) if samples > 1 else 1
        return even_step(channels, max(elements // (samples * positions), least), multiple)

    def _streamed(self) -> tuple[int, kernels.Pieces]:
        """The channels of a streaming task, and the pieces."""
        (_, samples, channels, positions, _), elements = self.extent, 4 * _TASK_ELEMENTS
        channel_step = self._channel_step(elements, channels if self.channels_last else 1)
        sample_step = even_step(samples, elements // (channel_step * positions))
        sample_step = max(sample_step, ceil_div(samples, MOST_PARTIAL_SUMS))
        sample_blocks = ceil_div(samples, sample_step)
        least = ceil_div(positions * sample_blocks, MOST_PARTIAL_SUMS)
        position_step = even_step(positions, max(elements // channel_step, least), 32)
        stretches = ceil_div(positions, position_step)
        pieces = kernels.Pieces(sample_step, position_step, stretches, sample_blocks * stretches)
        return channel_step, pieces

    def resident(self) -> Program:
        pools, samples, channels, positions, _ = self.extent
        channel_step = self._channel_step(_TASK_ELEMENTS, self.unit)
        elements = samples * channel_step * positions
        pool_step = max(_TASK_ELEMENTS // elements, ceil_div(pools, MOST_PARTIAL_SUMS))
        pool_blocks = ceil_div(pools, pool_step)
        tasks, (streamed, pieces) = pool_blocks * ceil_div(channels, channel_step), self._streamed()
        is_finer = pools * ceil_div(channels, streamed) * pieces.number >= 2 * tasks
        if is_finer and pool_step == 1 and tasks < _TASKS_EACH * (self.memory.setting.threads - 2):
            return self.streaming()
        memory, passes, sums = self.memory, self._passes(), pieces.number * channel_step
        partial, finish = parameters.gradient_steps(self.problem, memory, pool_blocks)
        would_recompute = isinstance(passes, GradientPasses) and not passes.kept
        is_costly = would_recompute and passes.activation.function.is_costly
        kernel = kernels.Resident(
            passes,
            self._sweep(passes, channel_step, samples),
            tuple(memory.scratch(sums, DType.FLOAT64) for _ in range(passes.sum_count)),
            partial,
            channel_step,
            pieces,
            pool_step,
            memory.scratch(elements) if is_costly and samples == 1 else None,
        )
        tiling = f"{tasks} tasks of {pool_step * samples} samples × {channel_step} channels"
        step = Step(kernel, tasks, _CYCLES_PER_ELEMENT * self._size)
        return Program(f"resident: {tiling}", memory, [step, *finish])

    def streaming(self) -> Program:
        memory, passes, (channel_step, pieces) = self.memory, self._passes(), self._streamed()
        pools, _, channels, _, group_channels = self.extent
        if not self.channels_last:  # There a channel's sums do not depend on its neighbours.
            blocks = ceil_div(_TASKS_EACH * memory.setting.threads, pools * pieces.number)
            least = self._channel_step(_TASK_ELEMENTS, 1)
            channel_step = min(channel_step, max(channels // blocks, least))
        partial, finish = parameters.gradient_steps(self.problem, memory, pools)
        sum_count = pools * pieces.number * channels
        sums = tuple(memory.shared(sum_count, DType.FLOAT64) for _ in range(passes.sum_count))
        shared = passes, self._sweep(passes, channel_step, pieces.sample_step), sums, partial
        cuts = channel_step, pieces
        tasks = pools * ceil_div(channels, channel_step) * pieces.number
        cycles, steps = _CYCLES_PER_ELEMENT * self._size, []
        if sums:
            whole = round_up(64, group_channels)
            reduce = kernels.ReducePieces(*shared, whole, pieces)
            steps.append(Step(kernels.AddUpPieces(*shared, *cuts), tasks, cycles))
            steps.append(Step(reduce, pools * ceil_div(channels, whole), sum_count))
        if passes.has_second_pass:
            steps.append(Step(kernels.WritePieces(*shared, *cuts), tasks, cycles))
        tiling = f"{tasks} tasks of {channel_step} channels × {pieces.position_step} positions"
        return Program(f"streaming: {tiling}", memory, [*steps, *finish])


def plan(problem: Normalisation, setting: Setting) -> Program:
    """Plan any normalisation: resident if a group, or channels-last a pool, fits in cache."""
    memory, channels, positions = Memory(setting), problem.channels, problem.positions
    last = problem.has_channels_innermost(setting.buffers["x"].channels_last)
    if problem.statistics.over == "position":
        return by_position.plan(problem, memory, last)
    pools = problem.batch if problem.statistics.over == "group" else 1
    samples = problem.batch // pools
    if last:
        samples, positions = 1, samples * positions
    extent = Extent(pools, samples, channels, positions, channels // problem.groups)
    planner = _Planner(problem, memory, extent, last)
    elements, units = samples * planner.unit * positions, pools * channels // planner.unit
    fits = elements <= (_LARGEST_RESIDENT if units >= _ENOUGH_TASKS else _ALWAYS_RESIDENT)
    has_two_passes = not problem.statistics.is_given
    return planner.resident() if fits and has_two_passes else planner.streaming()
