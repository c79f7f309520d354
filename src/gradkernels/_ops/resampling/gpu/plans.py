"""The GPU implementations of average pooling and resizing.

A program is Triton's word for a thread block. Most here compute a tile of the result's rows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Plan, Setting
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.staging import Triton
from gradkernels._gpu.tables import Table
from gradkernels._gpu.tiles import PROCESSORS, SHORT_SUM, ceiling, covering, fitting, vector
from gradkernels._ops.resampling.bands import Band, Separable
from gradkernels._ops.resampling.gpu import kernels, tables
from gradkernels._ops.resampling.gpu.tables import Columns
from gradkernels._ops.resampling.problem import Resampling
from gradkernels._ops.resampling.weights import separable

_TABLE_BYTES = 1024
"""The most bytes that the tables, and building them, take for each element along an axis."""

_TILE = 4096
"""A tile's elements: 16 for each thread of 8 warps, so two sums and four rows fit in registers."""

_MATRIX_ROWS = 64
"""The rows of Hopper's matrix instruction, which 4 warps issue together."""

_CHUNK = 32
"""The source columns of one matrix product, which gives each thread 16 elements."""

_SPREAD_TILE = 2048
"""The results of one store by 4 warps: two half-precision vectors for each thread."""

_LEAST_STEPS = 4
"""The fewest steps of a program of global pooling, over which it spreads its final reduction."""

_LARGEST_SPREAD = 64
"""The most elements of a window that `spread` takes: 4×4×4."""

_MOST_UNROLLED = 4
"""The most source rows that are loaded before the first is used."""

_LONGEST_SPAN = 1024
"""The most source columns of a tile. Its chunks run in turn, so more leave too few programs."""

_MOST_BLOCK_BYTES = 4 << 20
"""The most bytes of the band's dense blocks, which have to stay in the L2 cache beside the data."""


def _taps(band: Band) -> int:
    return int(band.count.max())


def _common_weight(bands: tuple[Band, ...]) -> float:
    return math.prod(float(band.weights[band.first[0]]) for band in bands)


def _has_long_sums(columns: Columns) -> bool:
    return max(_taps(columns.depth) * _taps(columns.height), _taps(columns.width)) > SHORT_SUM


def _vectors(mapping: Separable, columns: Columns, memory: TritonMemory) -> tuple[int, int]:
    """The elements of one load and of one store."""
    inner, width = columns.inner, columns.width
    runs = (inner, inner) if inner > 1 else (width.source_size, width.size)
    types = (memory.array(name).dtype for name in (mapping.source, mapping.result))
    source, result = map(vector, types, runs)
    return source, result


def _is_ragged(mapping: Separable, columns: Columns, memory: TritonMemory) -> bool:
    """Whether the map is a resizing of rows that are not whole vectors.

    Each variant costs a compilation, and images come in all sizes. So such rows, which are slower
    anyway, share a few variants.
    """
    widest = (vector(memory.array(name).dtype) for name in (mapping.source, mapping.result))
    is_narrow = _vectors(mapping, columns, memory) != tuple(widest)
    return is_narrow and columns.inner == 1 and columns.width.weight_step == 1


def _arguments(mapping: Separable, columns: Columns, memory: TritonMemory) -> dict[str, Any]:
    """What `apply_bands` takes, apart from its tile and the dense blocks."""
    source, result = memory.array(mapping.source), memory.array(mapping.result)
    entries, weights, weight_step = tables.windows(columns)
    index = index_type(memory.most_elements, entries.size, len(weights))
    source_vector, result_vector = _vectors(mapping, columns, memory)
    if is_ragged := _is_ragged(mapping, columns, memory):
        source_vector = source_vector if source_vector == vector(source.dtype) else 1
        result_vector = 1
    # Each narrow load has an address and a mask of its own, which take registers.
    unrolled = _MOST_UNROLLED if source_vector >= 4 else _MOST_UNROLLED // 2
    height_loops = max(ceiling(_taps(columns.height), unrolled), 2 if is_ragged else 1)
    if not (is_ragged or (columns.height.weight_step and _taps(columns.height) > 1)):
        unrolled = ceiling(_taps(columns.height), height_loops)
    divisors = columns.divisors
    return tables.sizes(columns) | {
        "source_ptr": source,
        "result_ptr": result,
        "windows_ptr": Table(entries, DType.INT32 if index is tl.int32 else DType.INT64),
        "weights_ptr": Table(weights if len(weights) else [0], DType.FLOAT32),
        "divisors_ptr": None if divisors is None else Table(divisors, DType.FLOAT32),
        "rows": columns.rows,
        "inner": columns.inner,
        "interleaved": columns.interleaved,
        "entries": entries.shape[1],
        "depth_loops": _taps(columns.depth),
        "height_loops": height_loops,
        "width_loops": _taps(columns.width),
        "CHANNELS_LAST": columns.inner > 1,
        "SOURCE_VECTOR": source_vector,
        "RESULT_VECTOR": result_vector,
        "WEIGHT_STEP": weight_step,
        "UNROLL": unrolled,
        "LONG": _has_long_sums(columns),
        "INDEX": index,
    }


def _program(
    how: str, arguments: dict[str, Any], memory: TritonMemory, warps: int
) -> TritonProgram:
    tile = [arguments[name] for name in ("ROWS", "INNER", "COLUMNS")]
    sizes = [arguments[name] for name in ("rows", "inner", "result_columns")]
    programs = math.prod(map(ceiling, sizes, tile))
    registers = None if memory.chip.is_hopper else 255
    launch = TritonLaunch(kernels.apply_bands, programs, arguments, warps, registers=registers)
    tiling = "{} tiles of {} rows × {} channels × {} columns".format(programs, *tile)
    return TritonProgram(f"{tiling}, {how}", memory.device, [launch])


def _tile_channels(inner: int) -> int:
    """The channels of a tile: up to a cache line of a half type."""
    return fitting(inner, 64, 8) if inner > 1 else 1


def _direct(mapping: Separable, memory: TritonMemory, forced: bool) -> TritonProgram:
    """The plan in which every result gathers its own taps."""
    columns = tables.in_columns(mapping)
    # Compensated sums take half a tile on half the threads, which keeps each one's vector whole.
    halving = 2 if _has_long_sums(columns) else 1
    tile = memory.chip.tile(_TILE // halving, columns.inner > 1)
    inner = _tile_channels(columns.inner)
    # A tile's sides stay below the 256 threads, so that each thread reads the tables for itself.
    # Triton would pass a longer vector of weights round through shared memory.
    size = columns.width.size
    block = fitting(size, min(tile // inner, 128), covering(size, ceiling(32, inner)))
    block = 64 if _is_ragged(mapping, columns, memory) else block
    arguments = _arguments(mapping, columns, memory) | {
        "spans_ptr": None,
        "blocks_ptr": None,
        "span": 0,
        "ROWS": min(tile // inner // block, 128),
        "INNER": inner,
        "COLUMNS": block,
        "CHUNK": None,
        "GATHERED": block,
    }
    return _program("gathered", arguments, memory, warps=8 // halving)


def _matrix(mapping: Separable, memory: TritonMemory, forced: bool) -> TritonProgram:
    """The plan with the width pass on the matrix units, where taps cost no loads of their own."""
    columns = tables.in_columns(mapping)
    band = columns.width
    if _has_long_sums(columns):
        raise DeclinedError(f"sums of more than {SHORT_SUM} taps have to be compensated")
    if memory.chip.buffer_bytes and columns.inner > 1:
        raise DeclinedError("its tiles would not fit the buffer")
    if not forced and _taps(band) <= 1:
        raise DeclinedError("a result has one tap along the width")
    if not forced and columns.inner > 1 and band.count.sum() <= band.source_size:
        raise DeclinedError("a gather already loads each element once, in whole vectors")
    arguments = _arguments(mapping, columns, memory)
    alignment = 1 if columns.inner > 1 else arguments["SOURCE_VECTOR"]

    def cost(block: int) -> int:
        """The columns that tiles of this width load and store in a row."""
        chunks = np.ceil(np.diff(tables.spans(columns, block, alignment)) / _CHUNK)
        return int(chunks.sum()) * _CHUNK + len(chunks) * block

    block = 32 if _is_ragged(mapping, columns, memory) else min((64, 32, 16), key=cost)
    if np.diff(tables.spans(columns, block, alignment)).max() > _LONGEST_SPAN:
        block = 16
    spans = tables.spans(columns, block, alignment)
    span = max(ceiling(int(np.diff(spans).max()), _CHUNK), 1) * _CHUNK
    if span > _LONGEST_SPAN or 4 * len(spans) * span * block > _MOST_BLOCK_BYTES:
        raise DeclinedError(f"{len(spans)} dense blocks of {span} × {block} weights are too large")
    arguments |= {
        "spans_ptr": Table(spans, arguments["windows_ptr"].dtype),
        "blocks_ptr": Table(tables.dense_blocks(columns, block, spans[:, 0], span), DType.FLOAT32),
        "span": span,
        "ROWS": _MATRIX_ROWS // _tile_channels(columns.inner),
        "INNER": _tile_channels(columns.inner),
        "COLUMNS": block,
        "CHUNK": _CHUNK,
        "GATHERED": 8,
    }
    warps = 4 if arguments["SOURCE_VECTOR"] >= 4 else 8
    return _program(f"each from up to {span} source columns", arguments, memory, warps)


def _whole(mapping: Separable, memory: TritonMemory, forced: bool) -> TritonProgram:
    """The plan for global pooling, in which the threads of a program share the one window's sum."""
    bands, inner = mapping.bands, mapping.inner
    is_partial = any(b.size > 1 or b.count[0] < b.source_size for b in bands)
    if is_partial or any(b.weight_step * b.count[0] > 1 for b in bands):
        raise DeclinedError("the window is not the whole input")
    source, positions = memory.array(mapping.source), math.prod(b.source_size for b in bands)
    lanes, weight, launches = mapping.outer * inner, _common_weight(bands), list[TritonLaunch]()
    divisor = float(np.prod(mapping.division.divisors, dtype=float)) if mapping.division else 1.0
    while positions > 1 or not launches:
        arguments = _summing(source, lanes, positions, inner, memory, fills_chip=not launches)
        positions = ceiling(positions, arguments["split_positions"])
        is_last = positions == 1
        source = memory.array(mapping.result) if is_last else memory.scratch(lanes * positions)
        arguments |= {"result_ptr": source, "weight": 1.0 if launches else weight}
        arguments["divisor"] = divisor if is_last else 1.0
        programs = ceiling(lanes, arguments["LANES"]) * positions
        launches.append(TritonLaunch(kernels.average_whole, programs, arguments))
    first = launches[0].arguments
    tiling = (
        f"{launches[0].programs} programs of {first['LANES']} results × "
        f"{first['split_positions']} positions, {first['POSITIONS']} a step"
    )
    return TritonProgram(tiling, memory.device, launches, memory.workspace_bytes)


def _summing(
    source: Extent, lanes: int, positions: int, inner: int, memory: TritonMemory, fills_chip: bool
) -> dict[str, Any]:
    """Most of `average_whole`'s arguments. With `fills_chip`, sums are split over many programs."""
    tile = memory.chip.tile(_TILE // 2)
    # 32 channels fill whole memory transactions, and leave more programs than all channels would.
    block = tile // covering(inner, 32) if inner > 1 else covering(positions, tile, 32)
    splits = max(4 * PROCESSORS // ceiling(lanes, tile // block), 1) if fills_chip else 1
    steps = min(max(ceiling(positions, splits * block), _LEAST_STEPS), SHORT_SUM)
    return {
        "source_ptr": source,
        "lanes": lanes,
        "positions": positions,
        "inner": inner,
        "split_positions": steps * block,
        "CHANNELS_LAST": inner > 1,
        "VECTOR": vector(source.dtype, inner if inner > 1 else positions),
        "LANES": tile // block,
        "POSITIONS": block,
        "INDEX": index_type(memory.most_elements),
    }


def _spread(mapping: Separable, memory: TritonMemory, forced: bool) -> TritonProgram:
    """The plan for windows that tile the result: each source is read once, with no tables."""
    bands, inner = mapping.bands, mapping.inner
    window = [band.size // band.source_size for band in bands]
    for band, taps in zip(bands, window, strict=True):
        tiled = np.array_equal(band.start, np.repeat(np.arange(band.source_size), taps))
        if not tiled or (band.count != 1).any() or np.ptp(band.weights[band.first]) != 0:
            raise DeclinedError("the results are not equal windows that each take one element")
    if mapping.division:
        raise DeclinedError("it only multiplies, and these results have to be divided")
    if not forced and math.prod(window) > _LARGEST_SPREAD:
        raise DeclinedError(f"windows of {math.prod(window)} would leave too few programs")
    repeat = window[2] if inner == 1 and window[2] in (2, 4, 8) else 1
    if not forced and inner < tables.FEW_CHANNELS and repeat < window[2]:
        raise DeclinedError("its stores would be scattered")
    line = bands[2].source_size * inner
    plane, run = bands[1].source_size * line, line if repeat == window[2] else inner
    elements, result = mapping.outer * bands[0].source_size * plane, memory.array(mapping.result)
    block = memory.chip.tile(_SPREAD_TILE) // repeat
    arguments = {
        "source_ptr": memory.array(mapping.source),
        "result_ptr": result,
        "elements": elements,
        "plane": plane,
        "line": line,
        "inner": run,
        "weight": _common_weight(bands),
        "depth_loops": window[0],
        "height_loops": window[1],
        "width_loops": window[2] // repeat,
        "VECTOR": vector(result.dtype, run * repeat),
        "BLOCK": block,
        "REPEAT": repeat,
        "INDEX": index_type(memory.most_elements),
    }
    launch = TritonLaunch(kernels.spread, ceiling(elements, block), arguments)
    return TritonProgram(f"{launch.programs} programs of {block} windows", memory.device, [launch])


_PLANNERS = {"spread": _spread, "whole": _whole, "matrix": _matrix, "direct": _direct}


def _plan(name: str, problem: Resampling, setting: Setting) -> Plan:
    # A gradient multiplies by reciprocals: to be exact it would have to divide each tap.
    mapping = separable(problem, setting, _TABLE_BYTES, exact=not problem.backward)
    return _PLANNERS[name](mapping, TritonMemory(problem, setting), setting.forced)


def back_end(names: Sequence[str]) -> Triton:
    """The back end with the implementations that have one of `names`."""
    return Triton({name: partial(_plan, name) for name in _PLANNERS if name in names})
