"""Plans for GroupNorm+Swish on the CPU.

Groups that fit in cache are "resident": a task makes both passes over them, and the gradient keeps
its sigmoids in between. Larger ones stream through every thread twice, and the sigmoids are
recomputed. Every cut depends on the problem alone, so sums do not depend on the thread count.
"""

import math

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, round_up
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu import kernels, sweeps
from gradkernels._ops.normalisation.cpu.passes import (
    MOST_COEFFICIENTS,
    ForwardPasses,
    GradientPasses,
    Passes,
    Sums,
)
from gradkernels._ops.normalisation.problem import Normalisation, NormForward

_TASK_ELEMENTS = 1 << 14
"""With x, dy, g and dx, a quarter of a megabyte: it stays in the second-level cache."""

_ALWAYS_RESIDENT = 1 << 17
_LARGEST_RESIDENT = 1 << 19
"""Elements. Between the two, groups are resident if there are enough to share among threads."""
_ENOUGH_TASKS = 32

_MOST_PARTIAL_SUMS = 128
"""For each channel: pieces of a sample, and blocks of samples."""

_CYCLES_PER_ELEMENT = 2


def _passes(problem: Normalisation, memory: Memory) -> Passes:
    group_channels = problem.channels // problem.groups
    shared = (
        memory.array("x"),
        memory.optional_array("gamma"),
        memory.optional_array("beta"),
        memory.array("mean"),
        memory.array("rstd"),
        memory.shared(2 * problem.batch * problem.groups, DType.FLOAT64),
        problem.swish_scale,
        group_channels,
        group_channels * problem.positions,
    )
    size = problem.batch * problem.channels * problem.positions
    run = problem.positions
    if _is_channels_last(problem, memory):
        line = sweeps.period(problem.channels, target.current().lanes)
        run = math.gcd(problem.positions * problem.channels, line)
    if isinstance(problem, NormForward):
        return ForwardPasses(*shared, memory.written_once("y", size, run), problem.eps)
    return GradientPasses(*shared, memory.array("dy"), memory.written_once("dx", size, run))


def _is_channels_last(problem: Normalisation, memory: Memory) -> bool:
    """With one position or one channel the layouts coincide; take the one with long lines."""
    if 1 in (problem.positions, problem.channels):
        return problem.positions == 1
    return memory.setting.buffers["x"].channels_last


def _sweep(problem: Normalisation, memory: Memory, passes: Passes, channels: int) -> sweeps.Sweep:
    """The sweep over regions of at most `channels` channels."""
    lanes, last = target.current().lanes, _is_channels_last(problem, memory)
    line = sweeps.period(channels, lanes) if last else channels
    pitch = round_up(line, 16) + 16
    table = memory.scratch(MOST_COEFFICIENTS * pitch)
    shared = problem.channels, problem.positions, passes.group_channels, table, pitch
    if last:
        return sweeps.ChannelsLast(*shared, line, memory.scratch(2 * pitch, passes.sum_type))
    return sweeps.ChannelsFirst(*shared)


def _shared_sums(memory: Memory, count: int) -> Sums:
    return Sums(memory.shared(count, DType.FLOAT64), memory.shared(count, DType.FLOAT64))


def _parameter_steps(
    problem: Normalisation, memory: Memory, rows: int
) -> tuple[Sums | None, list[Step]]:
    """`rows` of partial sums of dbeta and dgamma, and the step that adds them up, if wanted."""
    results = memory.optional_array("dbeta"), memory.optional_array("dgamma")
    if not any(results):
        return None, []
    partial, channels = _shared_sums(memory, rows * problem.channels), problem.channels
    wanted = [(sums, result) for sums, result in zip(partial, results, strict=True) if result]
    return partial, [adding_step(rows, channels, channels, *wanted)]


def _cycles(problem: Normalisation) -> int:
    return _CYCLES_PER_ELEMENT * problem.batch * problem.channels * problem.positions


def _resident(problem: Normalisation, memory: Memory, least_channels: int) -> Program:
    passes = _passes(problem, memory)
    channel_step = even_step(problem.channels, _TASK_ELEMENTS // problem.positions, least_channels)
    elements = channel_step * problem.positions
    sample_step = max(_TASK_ELEMENTS // elements, ceil_div(problem.batch, _MOST_PARTIAL_SUMS))
    sample_blocks = ceil_div(problem.batch, sample_step)
    partial, finish = _parameter_steps(problem, memory, sample_blocks)
    keeps = isinstance(passes, GradientPasses) and problem.swish_scale is not None
    kernel = kernels.Resident(
        passes,
        _sweep(problem, memory, passes, channel_step),
        Sums(*(memory.scratch(channel_step, DType.FLOAT64) for _ in range(2))),
        partial,
        channel_step,
        problem.batch,
        sample_step,
        memory.scratch(elements) if keeps else None,
    )
    tasks = sample_blocks * ceil_div(problem.channels, channel_step)
    tiling = f"resident: {tasks} tasks of {sample_step} samples × {channel_step} channels"
    return Program(tiling, memory, [Step(kernel, tasks, _cycles(problem)), *finish])


def _streaming(problem: Normalisation, memory: Memory, least_channels: int) -> Program:
    passes = _passes(problem, memory)
    elements = 4 * _TASK_ELEMENTS
    channel_step = even_step(problem.channels, elements // problem.positions, least_channels)
    positions = max(elements // channel_step, ceil_div(problem.positions, _MOST_PARTIAL_SUMS))
    position_step = even_step(problem.positions, positions, 32)
    pieces = ceil_div(problem.positions, position_step)
    partial, finish = _parameter_steps(problem, memory, problem.batch)
    sum_count = problem.batch * pieces * problem.channels
    sweep = _sweep(problem, memory, passes, channel_step)
    stage = passes, sweep, _shared_sums(memory, sum_count), partial, channel_step
    cuts = position_step, pieces
    tasks = problem.batch * ceil_div(problem.channels, channel_step) * pieces
    steps = [
        Step(kernels.AddUpPieces(*stage, *cuts), tasks, _cycles(problem)),
        Step(kernels.ReducePieces(*stage, *cuts), problem.batch * problem.groups, sum_count),
        Step(kernels.WritePieces(*stage, *cuts), tasks, _cycles(problem)),
    ]
    tiling = f"streaming: {tasks} tasks of {channel_step} channels × {position_step} positions"
    return Program(tiling, memory, [*steps, *finish])


def plan(problem: Normalisation, setting: Setting) -> Program:
    """The resident schedule if a group, or channels-last a sample, fits in cache."""
    memory = Memory(setting)
    last = _is_channels_last(problem, memory)
    unit = problem.channels if last else problem.channels // problem.groups
    elements, units = unit * problem.positions, problem.batch * problem.channels // unit
    if elements <= (_LARGEST_RESIDENT if units >= _ENOUGH_TASKS else _ALWAYS_RESIDENT):
        return _resident(problem, memory, unit)
    return _streaming(problem, memory, problem.channels if last else 1)
