"""GroupNorm+Swish on a GPU: how its two passes are cut into programs, Triton's thread blocks.

Its phases are summing, reducing the sums to statistics, and writing. A *fused* program holds whole
groups and runs all three. *Split* programs share a group, with a launch for each phase.
"""

import math
from typing import Any, NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Plan, Setting
from gradkernels._gpu.chips import Chip
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.staging import Triton
from gradkernels._gpu.tiles import PROCESSORS, SHORT_SUM, ceiling, covering, fitting, vector
from gradkernels._ops.activations import Function, Swish
from gradkernels._ops.normalisation.gpu import kernels
from gradkernels._ops.normalisation.problem import Normalisation, NormForward, NormGradient

_WARPS = 8

_REGISTERS = 128
"""The most registers of a thread, so that two programs share a multiprocessor."""

_TILE_BYTES = 8192
"""The bytes of x in a tile: two loads for each thread, which keeps a multiprocessor busy."""

_RUN_BYTES = 128
"""A cache line: the run of channels-last memory that a tile takes from one position."""

_SECTOR_BYTES = 32
"""The smallest transfer from a GPU's memory."""

_FUSED_BYTES = 96 << 10
"""The most bytes of x for a fused program. All running ones' x and dy fill a 50 MB L2 cache."""

_LAUNCH_BYTES = 1 << 20
"""An x up to this size takes less time than the two launches that fusing saves."""

_PROGRAMS = 8 * PROCESSORS
"""The number of split programs: enough rounds on the chip that a partly idle one costs little."""

_LEAST_STEPS = 4
"""The fewest steps over which a split program spreads the cost of reducing its tile."""


class _Schedule(NamedTuple):
    """A program takes `share_channels` × `share_positions` of a sample, a tile at a time."""

    fused: bool
    share_channels: int
    share_positions: int
    tile_channels: int
    tile_positions: int
    vector: int

    def programs(self, problem: Normalisation) -> int:
        channel_blocks = ceiling(problem.channels, self.share_channels)
        return problem.batch * channel_blocks * ceiling(problem.positions, self.share_positions)


def _tile(
    channels: int, positions: int, channels_last: bool, dtype: DType, chip: Chip
) -> tuple[int, int]:
    elements = chip.tile(_TILE_BYTES // dtype.size, channels_last)
    if channels_last:
        rows = fitting(channels, _RUN_BYTES // dtype.size, covering(channels, 16))
        # What few positions leave of a tile goes to further channels.
        rows = max(rows, covering(channels, elements // covering(positions, elements)))
        return rows, elements // rows
    columns = fitting(positions, elements, 32)
    return elements // columns, columns


def _fused(
    problem: Normalisation, channels_last: bool, dtype: DType, chip: Chip
) -> _Schedule | None:
    """One launch, whose programs hold whole groups: the second pass then reads from the cache."""
    channels = problem.channels // problem.groups
    width = vector(dtype, problem.channels if channels_last else problem.positions)
    if channels_last:
        whole_vectors = math.lcm(channels, width)
        sectors = whole_vectors * ceiling(_SECTOR_BYTES // dtype.size, whole_vectors)
        channels = min(sectors, problem.channels)
    tile = _tile(channels, problem.positions, channels_last, dtype, chip)
    schedule = _Schedule(True, channels, problem.positions, *tile, width)
    # Powers of two are common, and 128 programs all but fill the chip.
    fills_chip = 8 * schedule.programs(problem) >= 7 * PROCESSORS
    is_tiny = math.prod(problem.shape) * dtype.size <= _LAUNCH_BYTES
    fits = channels * problem.positions * dtype.size <= _FUSED_BYTES
    is_accurate = problem.positions <= SHORT_SUM * schedule.tile_positions
    return schedule if fits and is_accurate and (fills_chip or is_tiny) else None


def _split(problem: Normalisation, channels_last: bool, dtype: DType, chip: Chip) -> _Schedule:
    """A launch for each phase, with a group spread over any number of programs."""
    rows, columns = _tile(problem.channels, problem.positions, channels_last, dtype, chip)
    splits = max(_PROGRAMS // (problem.batch * ceiling(problem.channels, rows)), 1)
    steps = min(max(ceiling(problem.positions, splits * columns), _LEAST_STEPS), SHORT_SUM)
    width = vector(dtype, problem.channels if channels_last else problem.positions)
    return _Schedule(False, rows, steps * columns, rows, columns, width)


def _phases(
    kernel: Any,
    problem: Normalisation,
    schedule: _Schedule,
    arguments: dict[str, Any],
    writes: bool = True,
) -> list[TritonLaunch]:
    def launch(shares: _Schedule, *phases: str, **changes: Any) -> TritonLaunch:
        chosen = {phase: phase in phases for phase in ("SUM", "REDUCE", "WRITE")}
        sizes = {"share_channels": shares.share_channels, "share_positions": shares.share_positions}
        own = arguments | chosen | sizes | changes
        return TritonLaunch(kernel, shares.programs(problem), own, _WARPS, registers=_REGISTERS)

    last = ["WRITE"] if writes else []
    if schedule.fused:
        return [launch(schedule, "SUM", "REDUCE", *last, PARTIALS=1, MEMBERS=64)]
    groups = schedule._replace(
        share_channels=arguments["group_channels"], share_positions=problem.positions
    )
    unused = {"PARTIALS": None, "MEMBERS": None}
    reducing = {"PARTIALS": 128, "MEMBERS": 8, "CHANNELS": None, "POSITIONS": None, "VECTOR": 1}
    return [
        launch(schedule, "SUM", **unused),
        launch(groups, "REDUCE", **reducing),
        *[launch(schedule, phase, **unused) for phase in last],
    ]


def _parameter_gradients(
    problem: Normalisation, memory: TritonMemory, partials: Extent, rows: int
) -> list[TritonLaunch]:
    results = {f"{name}_ptr": memory.optional_array(name) for name in ("dgamma", "dbeta")}
    channels = _SECTOR_BYTES // partials.dtype.size
    arguments = results | {
        "partials_ptr": partials,
        "channels": problem.channels,
        "rows": rows,
        "CHANNELS": channels,
        "PARTIALS": 128,
        "INDEX": index_type(memory.most_elements),
    }
    launch = TritonLaunch(kernels.sum_parameters, ceiling(problem.channels, channels), arguments)
    return [launch] if any(results.values()) else []


def _plan(problem: NormForward | NormGradient, setting: Setting) -> Plan:
    if problem.statistics.over != "group" or problem.activation.function not in (Function, Swish):
        raise DeclinedError("it has only GroupNorm, alone or with Swish")
    memory, x = TritonMemory(problem, setting), setting.buffers["x"]
    channels_last = problem.has_channels_innermost(x.channels_last)
    storage = problem, channels_last, x.dtype, memory.chip
    schedule = _fused(*storage) or _split(*storage)
    rows = problem.batch * ceiling(problem.positions, schedule.share_positions)
    is_forward = isinstance(problem, NormForward)
    sum_type = DType.FLOAT64 if is_forward and memory.chip.has_float64 else DType.FLOAT32
    terms = kernels.FORWARD_TERMS if is_forward else kernels.GRADIENT_TERMS
    partials = memory.scratch(rows * 2 * problem.channels, sum_type)
    ports = (*problem.inputs, *problem.results[: 3 if is_forward else 1])
    arguments: dict[str, Any] = {f"{p.name}_ptr": memory.optional_array(p.name) for p in ports if p}
    arguments |= {
        "partials_ptr": partials,
        "terms_ptr": memory.scratch(terms * problem.batch * problem.groups),
        "channels": problem.channels,
        "positions": problem.positions,
        "group_channels": problem.channels // problem.groups,
        "split_positions": schedule.share_positions,
        "swish_scale": problem.activation.slope,
        "ACTIVATE": not problem.activation.is_identity,
        "CHANNELS_LAST": channels_last,
        "VECTOR": schedule.vector,
        "CHANNELS": schedule.tile_channels,
        "POSITIONS": schedule.tile_positions,
        "INDEX": index_type(memory.most_elements),
    }
    if isinstance(problem, NormForward):
        launches = []
        for rough in (False,) if memory.chip.has_float64 else (True, False):
            own = arguments | {"eps": problem.added_eps, "ROUGH": rough}
            launches += _phases(kernels.normalise, problem, schedule, own, writes=not rough)
    else:
        launches = _phases(kernels.differentiate, problem, schedule, arguments)
        launches += _parameter_gradients(problem, memory, partials, rows)
    tiling = (
        f"{schedule.programs(problem)} {'fused' if schedule.fused else 'split'} programs of "
        f"{schedule.share_channels} channels × {schedule.share_positions} positions, "
        f"in tiles of {schedule.tile_channels} × {schedule.tile_positions}"
    )
    return TritonProgram(tiling, memory.device, launches, memory.workspace_bytes)


BACK_END = Triton({"direct": _plan})
