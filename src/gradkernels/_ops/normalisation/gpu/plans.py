"""The normalisations on a GPU: how their passes are cut into programs, Triton's thread blocks.

Group, instance and batch norm have three phases: summing, reducing the sums to statistics, and
writing. A *fused* program holds whole groups and runs all three. *Split* programs share a group,
with a launch for each phase. In layer norm and RMS norm, a program holds whole positions.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradkernels._core.plan import Plan, Setting
from gradkernels._gpu.language import device_function
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.staging import Triton
from gradkernels._gpu.tiles import PROCESSORS, SHORT_SUM, ceiling, covering, fitting, vector
from gradkernels._ops.normalisation.gpu import kernels, positions
from gradkernels._ops.normalisation.gpu.elements import SUMMANDS
from gradkernels._ops.normalisation.problem import Blending, NormForward, NormGradient

_WARPS = 8
"""A program's warps of 32 threads, unless it holds too little for so many."""

_REGISTERS = 128
"""The most registers of a thread, so that two programs share a multiprocessor."""

_TILE_BYTES = 8192
"""The bytes that 8 warps load at once: for each thread, two vectors of x, or one of x and dy."""

_WHOLE_CHANNELS = 4096
"""The most elements of a tile that has whole positions. Its gradient takes 16 warps' registers."""

_STAGES = 3
"""The depth of a loop's pipeline on NVIDIA's chips. A multiprocessor then has 32 KiB in flight:
about twice its share of an H100's bandwidth times the latency."""

_RUN_BYTES = 128
"""A cache line: the run of memory that a tile takes from one position or one channel."""

_SECTOR_BYTES = 32
"""The smallest transfer from a GPU's memory."""

_FUSED_BYTES = 96 << 10
"""The most bytes of x for 8 fused warps. All running ones' x and dy fill a 50 MB L2 cache."""

_LAUNCH_BYTES = 1 << 20
"""An x up to this size takes less time than the two launches that fusing saves."""

_PROGRAMS = 8 * PROCESSORS
"""The number of split programs: enough rounds on the chip that a partly idle one costs little."""

_LEAST_STEPS = 4
"""About what setting up and reducing a tile costs, in steps. No split program has fewer."""

_FEW_PARTS = 16
"""The partial sums that one step reduces of each of several groups. Larger groups go one by one."""


class _Norm:
    """A problem as the kernels see it, with what all of its launches share."""

    def __init__(self, problem: NormForward | NormGradient, setting: Setting) -> None:
        x = setting.buffers["x"]
        self.problem, self.memory = problem, TritonMemory(problem, setting)
        self.is_last = problem.has_channels_innermost(x.channels_last)
        self.batch = problem.batch if problem.statistics.over == "group" else 1
        self.channels, self.group_channels = problem.channels, problem.channels // problem.groups
        self.positions = problem.batch // self.batch * problem.positions
        self.element_bytes = x.dtype.size
        self.vector = vector(x.dtype, problem.channels if self.is_last else problem.positions)

    def tile_elements(self, is_strided: bool, warps: int = _WARPS) -> int:
        # Each narrow load has an address and a mask of its own, which take registers.
        halving = 2 if isinstance(self.problem, NormGradient) or self.vector < 4 else 1
        elements = _TILE_BYTES * warps // (_WARPS * halving * self.element_bytes)
        return self.memory.chip.tile(elements, is_strided)

    def partial_sums(self, rows: int) -> Extent:
        return self.memory.scratch(rows * SUMMANDS.value * self.channels)

    def launch(
        self, kernel: Any, programs: int, own: dict[str, Any], warps: int = _WARPS
    ) -> TritonLaunch:
        """A launch with its `own` arguments. Other pointers are the call's arrays of their name."""
        problem, memory = self.problem, self.memory
        function, is_joined = problem.activation.function, self.batch < problem.batch
        shared = {
            "channels": self.channels,
            "positions": self.positions,
            "run": problem.positions,
            "group_channels": self.group_channels,
            "slope": problem.activation.slope,
            "root_eps": math.sqrt(problem.added_eps),
            "largest_rstd": problem.largest_rstd,
            "clamped_from": problem.clamped_from,
            "ACTIVATION": device_function(
                function.value if isinstance(problem, NormForward) else function.gradient
            ),
            "LAYOUT": "last" if self.is_last else "joined" if is_joined else "first",
            "VECTOR": self.vector,
            "STAGES": _STAGES if memory.chip.vendor == "cuda" else 1,
            "INDEX": index_type(memory.most_elements),
        }
        pointers = [name for name in kernel.arg_names if name.endswith("_ptr")]
        known = {name: memory.optional_array(name[:-4]) for name in pointers} | shared | own
        arguments = {name: known[name] for name in kernel.arg_names if name != "first_program"}
        warps = memory.chip.warps(warps)
        return TritonLaunch(kernel, programs, arguments, warps, registers=_REGISTERS)

    def parameter_gradients(self, partials: Extent, rows: int) -> list[TritonLaunch]:
        if not (isinstance(self.problem, NormGradient) and any(self.problem.wanted)):
            return []
        block = _SECTOR_BYTES // partials.dtype.size
        own = {"partials_ptr": partials, "rows": rows, "CHANNELS": block, "PARTIALS": 128}
        return [self.launch(kernels.sum_parameters, ceiling(self.channels, block), own)]

    def program(self, tiling: str, launches: list[TritonLaunch]) -> TritonProgram:
        return TritonProgram(tiling, self.memory.device, launches, self.memory.workspace_bytes)


class _Schedule(NamedTuple):
    """A program takes `share_channels` × `share_positions` of a sample, a tile at a time."""

    fused: bool
    share_channels: int
    share_positions: int
    tile_channels: int
    tile_positions: int
    warps: int = _WARPS

    def programs(self, norm: _Norm) -> int:
        channel_blocks = ceiling(norm.channels, self.share_channels)
        return norm.batch * channel_blocks * ceiling(norm.positions, self.share_positions)


def _fused_schedules(norm: _Norm) -> Iterator[_Schedule]:
    """Each number of warps and shape of a tile with which a program can hold whole groups."""
    bundle, sector = norm.group_channels, _SECTOR_BYTES // norm.element_bytes
    if norm.is_last:
        whole_vectors = math.lcm(bundle, norm.vector)
        bundle = whole_vectors * ceiling(sector, whole_vectors)
    fewest = norm.memory.chip.warp_threads // 32
    for warps, shift in itertools.product((_WARPS, _WARPS // 2, fewest), range(8)):
        rows, elements = 1 << shift, norm.tile_elements(norm.is_last, warps)
        channels, columns = min(bundle * max(rows // bundle, 1), norm.channels), elements // rows
        has_runs = rows >= covering(channels, sector) if norm.is_last else columns >= 2 * sector
        fits = channels * norm.positions * norm.element_bytes * _WARPS <= _FUSED_BYTES * warps
        if has_runs and fits and norm.positions <= SHORT_SUM * columns:
            yield _Schedule(True, channels, norm.positions, rows, columns, warps)


def _fused(norm: _Norm) -> _Schedule | None:
    """One launch, whose programs hold whole groups: the second pass then reads from the cache."""

    def steps(it: _Schedule) -> int:
        rounds = ceiling(it.programs(norm) * it.warps, 2 * _WARPS * PROCESSORS)
        of_a_block = _LEAST_STEPS + ceiling(norm.positions, it.tile_positions)
        return rounds * (_LEAST_STEPS + ceiling(it.share_channels, it.tile_channels) * of_a_block)

    is_tiny = math.prod(norm.problem.shape) * norm.element_bytes <= _LAUNCH_BYTES
    # Powers of two are common, and 128 programs all but fill the chip.
    fewest = 0 if is_tiny else PROCESSORS * 7 // 8
    schedules = [it for it in _fused_schedules(norm) if it.programs(norm) >= fewest]
    return min(schedules, key=steps, default=None)


def _split_positions(norm: _Norm, tile_channels: int, tile_positions: int, programs: int) -> int:
    """The positions of each of about so many `programs`, which have one tile's channels."""
    splits = max(programs // (norm.batch * ceiling(norm.channels, tile_channels)), 1)
    steps = max(ceiling(norm.positions, splits * tile_positions), _LEAST_STEPS)
    return min(steps, SHORT_SUM) * tile_positions


def _split(norm: _Norm) -> _Schedule:
    """A launch for each phase, with a group spread over any number of programs."""
    channels, elements = norm.channels, norm.tile_elements(norm.is_last)
    if norm.is_last:
        rows = fitting(channels, _RUN_BYTES // norm.element_bytes, covering(channels, 16))
        # What few positions leave of a tile goes to further channels.
        rows = max(rows, covering(channels, elements // covering(norm.positions, elements)))
    else:
        rows = elements // fitting(norm.positions, elements, 32)
    tile = rows, elements // rows
    return _Schedule(False, rows, _split_positions(norm, *tile, _PROGRAMS), *tile)


def _by_channel(norm: _Norm) -> TritonProgram:
    """The plan of a group, instance or batch norm."""
    problem, memory = norm.problem, norm.memory
    is_forward, is_given = isinstance(problem, NormForward), problem.statistics.is_given
    schedule = (not is_given and _fused(norm)) or _split(norm)
    splits = ceiling(norm.positions, schedule.share_positions)
    partials = norm.partial_sums(0 if is_given and is_forward else norm.batch * splits)
    terms = None if is_given else memory.scratch(kernels.TERMS.value * norm.batch * problem.groups)

    def launch(shares: _Schedule, *phases: str, **own: Any) -> TritonLaunch:
        own = {phase: phase in phases for phase in ("SUM", "REDUCE", "WRITE")} | {
            "partials_ptr": partials if partials.size else None,
            "terms_ptr": terms,
            "split_positions": schedule.share_positions,
            "share_channels": shares.share_channels,
            "share_positions": shares.share_positions,
            "CHANNELS": shares.tile_channels,
            "POSITIONS": shares.tile_positions,
            "GROUPS": None,
            "PARTS": None,
            **own,
        }
        if "WRITE" not in phases and (is_forward or "SUM" not in phases):
            own["ACTIVATION"] = None  # One compilation then serves all activations.
        kernel = kernels.normalise if is_forward else kernels.differentiate
        return norm.launch(kernel, shares.programs(norm), own, shares.warps)

    parts, threads = splits * norm.group_channels, 32 * schedule.warps
    step = 1 if parts == 1 else _FEW_PARTS if parts <= 4 * _FEW_PARTS else 4 * threads
    reducing = {"GROUPS": max(threads // step, 1), "PARTS": memory.chip.tile(step, True)}
    if is_given:
        launches = [launch(schedule, "WRITE" if is_forward else "SUM")]
    elif schedule.fused:
        launches = [launch(schedule, "SUM", "REDUCE", "WRITE", **reducing)]
    else:
        channels = min(reducing["GROUPS"] * norm.group_channels, norm.channels)
        groups = _Schedule(False, channels, norm.positions, 1, 1)
        reduce = launch(groups, "REDUCE", LAYOUT="last", VECTOR=1, **reducing)
        launches = [launch(schedule, "SUM"), reduce, launch(schedule, "WRITE")]
    tiling = (
        f"{schedule.programs(norm)} {'fused' if schedule.fused else 'split'} programs of "
        f"{schedule.share_channels} channels × {schedule.share_positions} positions, "
        f"in tiles of {schedule.tile_channels} × {schedule.tile_positions}"
    )
    return norm.program(tiling, launches + norm.parameter_gradients(partials, norm.batch * splits))


def _position_tile(norm: _Norm) -> tuple[int, int, int]:
    """A tile's channels, positions and warps. If it has all channels, x is read only once."""
    warps = _WARPS // 2 if norm.is_last else _WARPS
    usual = norm.tile_elements(not norm.is_last, warps)
    most = max(norm.memory.chip.tile(_WHOLE_CHANNELS, not norm.is_last), usual)
    shortest_run = 1 if norm.is_last else _SECTOR_BYTES // norm.element_bytes
    # Channels first, a forward is better off with long runs, which it reads again from the cache.
    prefers_all = norm.is_last or isinstance(norm.problem, NormGradient)
    if prefers_all and norm.channels * shortest_run <= most:
        channels = covering(norm.channels, most)
        run = max(usual // channels, shortest_run)
    else:
        beside_a_run = max(usual * norm.element_bytes // _RUN_BYTES, 1)
        channels = usual if norm.is_last else fitting(norm.channels, beside_a_run, 8)
        channels = covering(ceiling(norm.channels, SHORT_SUM), most, channels)
        run = max(usual // channels, 1)
    return channels, run, min(warps * channels * run // usual, 2 * _WARPS)


def _by_position(norm: _Norm) -> TritonProgram:
    """The plan of a layer norm or an RMS norm."""
    *tile, warps = _position_tile(norm)
    blocks, tiles = ceiling(norm.channels, tile[0]), ceiling(norm.positions, tile[1])
    own: dict[str, Any] = {"CHANNELS": tile[0], "POSITIONS": tile[1], "channel_loops": blocks}
    # Ascend's compiler refuses a load whose rows are all the same.
    own["COPIES"] = tile[1] if norm.is_last and norm.memory.chip.vendor != "npu" else 1
    if blocks > 1 and tile[0] == _WHOLE_CHANNELS:
        own["STAGES"] = 1  # With the parameters, further tiles would not fit shared memory.
    if isinstance(norm.problem, NormForward):
        launches = [norm.launch(positions.normalise_positions, tiles, own, warps)]
    else:
        # Each program leaves a row of partial sums as long as its channels, so there are fewer.
        split_positions = _split_positions(norm, tile[0], tile[1], _PROGRAMS // 2)
        splits = ceiling(norm.positions, split_positions)
        partials = norm.partial_sums(splits)
        terms = norm.memory.scratch(2 * norm.positions) if blocks > 1 else None
        own |= {"partials_ptr": partials, "terms_ptr": terms, "split_positions": split_positions}
        launches = [norm.launch(positions.sum_positions, tiles, own, warps)] if terms else []
        launches.append(norm.launch(positions.differentiate_positions, blocks * splits, own, warps))
        launches += norm.parameter_gradients(partials, splits)
    tiling = "{} programs, in tiles of {} channels × {} positions"
    return norm.program(tiling.format(launches[0].programs, *tile), launches)


def _plan(problem: NormForward | NormGradient, setting: Setting) -> Plan:
    planner = _by_position if problem.statistics.over == "position" else _by_channel
    return planner(_Norm(problem, setting))


def _blending(problem: Blending, setting: Setting) -> Plan:
    memory, block = TritonMemory(problem, setting), 256
    arguments = {
        "found_ptr": memory.array("found"),
        "running_ptr": memory.array("running"),
        "channels": problem.channels,
        "taken": float(problem.share),
        "kept": float(problem.kept or 0),
        "KEEPS": problem.kept is not None,
        "CHANNELS": block,
        "INDEX": index_type(problem.channels),
    }
    launch = TritonLaunch(kernels.blend, ceiling(problem.channels, block), arguments)
    return TritonProgram(f"{launch.programs} programs", memory.device, [launch])


BACK_END, BLENDING = Triton({"direct": _plan}), Triton({"direct": _blending})
