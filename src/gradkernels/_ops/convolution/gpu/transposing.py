"""Copying a filter gradient's inputs to channels-last halves first, where Hopper repays that.

Only those go straight from memory to its matrix units, which then run while the next ones load.
Padding shifts channels-first rows off their alignment, and HiFloat8 has to be looked up.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from gradkernels._core import hifloat8
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Plan, Setting
from gradkernels._core.problem import Port
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.tables import Table
from gradkernels._gpu.tiles import ceiling, vector
from gradkernels._ops.convolution.gpu import kernels
from gradkernels._ops.convolution.problem import FilterGradient

_SIDE = 64
"""The side of a tile: a cache line of halves either way."""

_FEWEST_FLOPS = 512
"""The operations for each element of x and dy from which copying pays. An H100 does about 1,000
while it copies one, and without the copy is expected to multiply at a third of its rate."""


def _transpose(port: Port, memory: TritonMemory, is_last: bool) -> tuple[TritonLaunch, Extent]:
    """The launch that copies an input to channels-last halves, and that copy."""
    source, positions = memory.array(port.name), math.prod(port.spatial)
    batch, channels = (port.shape[axis] for axis in port.order(channels_last=False)[:2])
    is_encoded = source.dtype is DType.HIFLOAT8
    copy = memory.scratch(math.prod(port.shape), DType.BFLOAT16 if is_encoded else source.dtype)
    arguments = {
        "source_ptr": source,
        "result_ptr": copy,
        "values_ptr": Table(hifloat8.VALUES, DType.BFLOAT16) if is_encoded else None,
        "channels": channels,
        "positions": positions,
        "SOURCE_LAST": is_last,
        "SOURCE_VECTOR": vector(copy.dtype, channels if is_last else positions),
        "CHANNELS": _SIDE,
        "POSITIONS": _SIDE,
        "INDEX": index_type(memory.most_elements),
    }
    programs = batch * ceiling(channels, _SIDE) * ceiling(positions, _SIDE)
    return TritonLaunch(kernels.to_channels_last, programs, arguments), copy


def transposing_first(
    planner: Callable[[FilterGradient, Setting], TritonProgram],
    problem: FilterGradient,
    setting: Setting,
) -> Plan:
    """`planner`'s plan, on copies of the inputs if those are worth making."""
    memory, dtype = TritonMemory(problem, setting), setting.buffers["x"].dtype
    elements = sum(math.prod(port.shape) for port in problem.inputs)
    has_vectors = problem.group_inputs % 8 == problem.group_outputs % 8 == 0
    if (
        not (memory.chip.is_hopper and dtype.size < 4 and has_vectors)
        or problem.flops < _FEWEST_FLOPS * elements
    ):
        return planner(problem, setting)
    buffers, launches, copies = dict(setting.buffers), [], {}
    for port in problem.inputs:
        if not (given := buffers[port.name]).channels_last or dtype is DType.HIFLOAT8:
            launch, copies[given.slot] = _transpose(port, memory, given.channels_last)
            buffers[port.name] = given._replace(dtype=copies[given.slot].dtype, channels_last=True)
            launches.append(launch)
    main = planner(problem, replace(setting, buffers=buffers)).on_copies(
        copies, memory.workspace_bytes
    )
    tiling = f"{main.tiling}, on channels-last copies" if copies else main.tiling
    return replace(main, tiling=tiling, launches=[*launches, *main.launches])
