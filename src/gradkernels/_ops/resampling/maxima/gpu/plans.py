"""The GPU implementations of max pooling, its gradient and that gradient's transpose."""

import math
from typing import Any

import numpy as np
import triton.language as tl

from gradkernels._core import workspace
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import named
from gradkernels._core.plan import Plan, Setting
from gradkernels._gpu.launch import TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.staging import Triton
from gradkernels._gpu.tables import Table
from gradkernels._gpu.tiles import SHORT_SUM, ceiling, covering, fitting, vector
from gradkernels._ops.resampling.bands import Band, identity
from gradkernels._ops.resampling.gpu import tables
from gradkernels._ops.resampling.maxima.gpu import kernels
from gradkernels._ops.resampling.maxima.problem import Axis, Gradient, Lookup, Maxima, Windows

_TABLE_BYTES = 128
"""The most bytes that the tables, and building them, take for each element along an axis."""

_TILE, _WARPS = 2048, 8
"""Each thread has 8 results: one vector of a half type, whose indices take 16 registers."""

_MOST_UNROLLED = 3
"""The most taps that are loaded before the first is used: a row of the usual windows."""

_SEARCHERS = 32
"""The programs that look for strays. Each reads all tiles' counts, so more would slow each call."""


def _taps(axis: Axis) -> Band:
    """Each window's first tap in x, and how many it has there. They lie a dilation apart."""
    first = np.arange(axis.output) * axis.stride - axis.padding
    start = np.where(first < 0, first % axis.dilation, first)
    end = np.minimum(first + axis.reach + 1, axis.input)
    count = np.maximum(-((start - end) // axis.dilation), 0)
    return Band(axis.input, np.where(count, start, 0), count, 0 * start, np.ones(1), weight_step=0)


def _reaching(axis: Axis) -> Band:
    """For each cell, the windows that have it between their first tap and their last."""
    first = np.arange(axis.output) * axis.stride - axis.padding
    count = np.full(axis.output, axis.reach + 1)
    return Band(axis.input, first, count, 0 * first, np.ones(1), weight_step=0).transposed()


def _inner(problem: Windows, setting: Setting) -> int:
    """The elements from one cell of a channel to the next."""
    return problem.x.channels if setting.buffers[problem.inputs[0].name].channels_last else 1


def _tile(elements: int, lanes: int, places: int, is_last: bool) -> tuple[int, int]:
    """A tile's lanes and places: a run of channels, or of places.

    Places stay below the threads, or Triton would pass their windows round through shared memory.
    """
    if is_last:
        rows = fitting(lanes, 64, covering(lanes, 8))
    else:
        rows = covering(lanes, ceiling(elements, 16 * _WARPS))
        rows = max(rows, elements // covering(places, elements, 16))
    return rows, elements // rows


def _plan(problem: Maxima | Gradient, setting: Setting) -> Plan:
    lengths = sum(axis.input + axis.output for axis in problem.axes)
    workspace.check_fits(f"the tables for {named('x')}", _TABLE_BYTES * lengths)
    memory, inner = TritonMemory(problem, setting), _inner(problem, setting)
    is_forward, missing = isinstance(problem, Maxima), 3 - len(problem.axes)
    bands = [identity(1)] * missing + list(map(_taps if is_forward else _reaching, problem.axes))
    steps = [1] * missing + [axis.dilation if is_forward else 1 for axis in problem.axes]
    taps = [max(int(band.count.max()), 1) for band in bands]
    maps = math.prod(problem.x.batch) * problem.x.channels
    columns = tables.Columns(maps // inner, bands[0], bands[1], bands[2], 1, inner)
    entries = tables.windows(columns)[0]
    index = index_type(memory.most_elements, entries.size)
    counter = DType.INT32 if index is tl.int32 else DType.INT64

    lanes = inner if inner > 1 else maps
    places = math.prod(problem.results[0].shape) // lanes
    # With one tap, finding the windows is most of the work, so more results share it.
    elements = memory.chip.tile(_TILE * (2 if math.prod(taps) == 1 else 1), is_strided=True)
    tile = _tile(elements, lanes, places, inner > 1)
    programs = math.prod(map(ceiling, (lanes, places), tile))
    width_loops = ceiling(taps[2], _MOST_UNROLLED)
    source, result = (memory.array(port.name) for port in (problem.inputs[0], problem.results[0]))
    shared: dict[str, Any] = tables.sizes(columns) | {
        "source_ptr": source,
        "result_ptr": result,
        "indices_ptr": memory.optional_array("indices"),
        "taken_ptr": None if is_forward else memory.scratch(programs, counter),
        "windows_ptr": Table(entries, counter),
        "entries": entries.shape[1],
        "INDEX": index,
    }
    arguments = shared | {
        "lanes": lanes,
        "places": places,
        **dict(zip(("depth_step", "height_step", "width_step"), steps, strict=True)),
        "depth_loops": taps[0],
        "height_loops": taps[1],
        "width_loops": width_loops,
        "CHANNELS_LAST": inner > 1,
        "VECTOR": vector(result.dtype, inner),
        **dict(zip(("LANES", "PLACES"), tile, strict=True)),
        "UNROLL": ceiling(taps[2], width_loops),
        "LONG": not is_forward and math.prod(taps) > SHORT_SUM,
    }
    launches = [TritonLaunch(kernels.visit_windows, programs, arguments, memory.chip.warps(_WARPS))]
    if not is_forward:
        searchers = min(_SEARCHERS, programs)
        arguments = shared | {"tiles": programs, "maps": maps, "inner": inner}
        arguments |= {"programs": searchers, "COUNTS": memory.chip.tile(4 * _TILE), "BLOCK": 32}
        launches.append(TritonLaunch(kernels.add_strays, searchers, arguments, _WARPS))
    tiling = "{} tiles of {} channels × {} positions".format(programs, *tile)
    return TritonProgram(tiling, memory.device, launches, memory.workspace_bytes)


def _lookup(problem: Lookup, setting: Setting) -> Plan:
    memory, elements = TritonMemory(problem, setting), math.prod(problem.results[0].shape)
    block = memory.chip.tile(_TILE)
    arguments = {f"{name}_ptr": memory.array(name) for name in ("x", "indices", "y")} | {
        "elements": elements,
        "windows": math.prod(axis.output for axis in problem.axes),
        "cells": problem.cells,
        "inner": _inner(problem, setting),
        "BLOCK": block,
        "INDEX": index_type(memory.most_elements),
    }
    launch = TritonLaunch(kernels.look_up, ceiling(elements, block), arguments, _WARPS)
    return TritonProgram(f"{launch.programs} programs of {block} windows", memory.device, [launch])


BACK_ENDS: dict[type[Windows], Triton] = {
    Maxima: Triton({"direct": _plan}),
    Gradient: Triton({"direct": _plan}),
    Lookup: Triton({"direct": _lookup}),
}
