# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of max pooling. Each result is gathered, so no two programs add to one.

Arrays are dense [outer, depth, height, columns, inner], and `windows_ptr` is that of average
pooling's `apply_bands`. The forward's source is x. The gradient's is dy, which has the indices'
shape. A *map* is one channel of one sample.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import ceiling, compensated_add, kernel, multiple, program
from gradkernels._ops.resampling.gpu.kernels import row_entries, window
from gradkernels._ops.resampling.maxima import problem

_NO_CELL = tl.constexpr(problem.NO_CELL)


@kernel
def visit_windows(
    first_program,
    source_ptr, result_ptr, indices_ptr, taken_ptr, windows_ptr, lanes, places, entries,
    source_depth, source_height, source_columns, result_depth, result_height, result_columns,
    depth_step, height_step, width_step, depth_loops, height_loops, width_loops,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr,
    UNROLL: tl.constexpr, LONG: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each result from its window of the source, in row-major order: maxima, or their gradient.

    A tile is [LANES, PLACES], whose lanes share the work of finding a place's window. With
    CHANNELS_LAST, lanes are channels and places run through all samples. Without, lanes are maps.

    In the forward, a tap replaces the maximum if it is greater or NaN. Taps lie a step apart, and
    UNROLL along the width are loaded at once.

    The gradient has `taken_ptr`. Its result is a cell, whose taps are the windows that reach over
    it. It adds the dy of those whose index names it; LONG sums are compensated. A program leaves in
    `taken_ptr` how many it has added.
    """
    number = program(first_program, INDEX)
    volume = source_depth.to(INDEX) * source_height * source_columns
    if CHANNELS_LAST:
        lanes = multiple(lanes, VECTOR)
        lane_block, place_block = number % ceiling(lanes, LANES), number // ceiling(lanes, LANES)
    else:
        place_block = number % ceiling(places, PLACES)
        lane_block = number // ceiling(places, PLACES)
    lane = lane_block * LANES + tl.arange(0, LANES)[:, None]
    place = place_block * PLACES + tl.arange(0, PLACES)[None, :]
    outer, depth_entry, height_entry = row_entries(
        place // result_columns, result_depth, result_height, result_columns
    )
    depth, depth_count, _ = window(windows_ptr, entries, depth_entry, place < places)
    height, height_count, _ = window(windows_ptr, entries, height_entry, place < places)
    width, width_count, _ = window(windows_ptr, entries, place % result_columns, place < places)
    corner = (depth.to(INDEX) * source_height + height) * source_columns + width
    if CHANNELS_LAST:
        line, pitch, stored = outer * volume * lanes + lane, lanes, place * lanes + lane
    else:
        line, pitch, stored = lane * volume, 1, lane * places + place

    if taken_ptr is None:
        result = tl.full((LANES, PLACES), float("-inf"), tl.float32)
        has_taps = (depth_count > 0) & (height_count > 0) & (width_count > 0)
        winner = tl.broadcast_to(tl.where(has_taps, corner, _NO_CELL), (LANES, PLACES))
    else:
        result = tl.zeros((LANES, PLACES), tl.float32)
        excess, taken = result, tl.zeros((LANES, PLACES), tl.int32)
        cell = place - outer * result_depth * result_height * result_columns
    for plane in range(depth_loops):
        for row in range(height_loops):
            in_rows = (plane < depth_count) & (row < height_count)
            down = depth_step.to(INDEX) * plane * source_height + height_step.to(INDEX) * row
            for loop in range(width_loops):
                for step in tl.static_range(UNROLL):
                    column = loop * UNROLL + step
                    inside = (in_rows & (column < width_count)) & (lane < lanes)
                    tap = corner + (down * source_columns + width_step.to(INDEX) * column)
                    at = line + tap * pitch
                    if taken_ptr is None:
                        value = tl.load(source_ptr + at, inside, float("-inf")).to(tl.float32)
                        leads = (value > result) | (value != value)
                        result = tl.where(leads, value, result)
                        winner = tl.where(leads, tap, winner)
                    else:
                        value = tl.load(source_ptr + at, inside, 0.0).to(tl.float32)
                        is_named = tl.load(indices_ptr + at, inside, _NO_CELL) == cell
                        taken += tl.where(is_named, 1, 0)
                        if LONG:
                            term = tl.where(is_named, value, 0.0)
                            result, excess = compensated_add(result, excess, term)
                        else:
                            result += tl.where(is_named, value, 0.0)

    exists = (lane < lanes) & (place < places)
    tl.store(result_ptr + stored, result, exists)
    if taken_ptr is not None:
        tl.store(taken_ptr + number, tl.sum(tl.sum(taken.to(INDEX), 0), 0))
    elif indices_ptr is not None:
        tl.store(indices_ptr + stored, winner, exists)


@triton.jit
def _reaches(windows_ptr, entries, entry, place, wanted):
    """Whether, along one axis, the window at `place` reaches over the cell that has `entry`."""
    start, count, _ = window(windows_ptr, entries, entry, wanted)
    return (place >= start) & (place < start + count)


@triton.jit
def _named(indices_ptr, exists, cells, INDEX: tl.constexpr):
    """The cells that indices name, and which lie outside x. Those count as the first cell."""
    index = tl.load(indices_ptr, exists, _NO_CELL)
    is_outside = (index < _NO_CELL) | (index >= cells)
    return tl.where(is_outside, 0, index).to(INDEX), is_outside


@kernel
def add_strays(
    first_program,
    source_ptr, result_ptr, indices_ptr, taken_ptr, windows_ptr, tiles, maps, inner, entries,
    source_depth, source_height, source_columns, result_depth, result_height, result_columns,
    programs, COUNTS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Mend the gradient's cells that strays name: indices that lie outside their own windows.

    Pooling gives no strays, and the counts in `taken_ptr` then add up to all windows, which ends
    the launch. Otherwise the programs search each map, BLOCK windows at a time.
    A stray's cell is summed anew over the whole map, so all who write a cell write the same. An
    index outside x adds NaN to its map's first cell.
    """
    windows = source_depth.to(INDEX) * source_height * source_columns
    cells = result_depth.to(INDEX) * result_height * result_columns
    taken = tl.zeros((COUNTS,), INDEX)
    for counted in range(0, tiles, COUNTS):
        tile = counted + tl.arange(0, COUNTS)
        taken += tl.load(taken_ptr + tile, tile < tiles, 0)
    if tl.sum(taken, 0) != windows * maps:
        blocks = ceiling(windows, BLOCK)
        for task in range(program(first_program, INDEX), blocks * maps, programs):
            outer, channel = task // blocks // inner, task // blocks % inner
            line = outer * windows * inner + channel
            own = task % blocks * BLOCK + tl.arange(0, BLOCK)
            cell, is_outside = _named(indices_ptr + line + own * inner, own < windows, cells, INDEX)
            has_cell, row, own_row = cell != _NO_CELL, cell // result_columns, own // source_columns
            _, depth, height = row_entries(row, result_depth, result_height, result_columns)
            is_near = (
                _reaches(windows_ptr, entries, depth, own_row // source_height, has_cell)
                & _reaches(windows_ptr, entries, height, own_row % source_height, has_cell)
                & _reaches(
                    windows_ptr, entries, cell % result_columns, own % source_columns, has_cell
                )
            )
            is_stray = is_outside | (has_cell & ~is_near)
            if tl.sum(tl.where(is_stray, 1.0, 0.0), 0) > 0.0:
                total = tl.zeros((BLOCK,), tl.float32)
                excess = total
                for done in range(0, windows, BLOCK):
                    other = done + tl.arange(0, BLOCK).to(INDEX)
                    at = line + other * inner
                    theirs, is_bad = _named(indices_ptr + at, other < windows, cells, INDEX)
                    dy = tl.load(source_ptr + at, other < windows, 0.0).to(tl.float32)
                    dy = tl.where(is_bad, float("nan"), dy)
                    terms = tl.where(theirs[None, :] == cell[:, None], dy[None, :], 0.0)
                    total, excess = compensated_add(total, excess, tl.sum(terms, 1))
                tl.store(result_ptr + (outer * cells + cell) * inner + channel, total, is_stray)


@kernel
def look_up(
    first_program,
    x_ptr, indices_ptr, y_ptr, elements, windows, cells, inner,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y[outer, window, inner] = x[outer, its index, inner]: 0 for no cell, and NaN outside x."""
    at = program(first_program, INDEX) * BLOCK + tl.arange(0, BLOCK)
    cell, is_outside = _named(indices_ptr + at, at < elements, cells, INDEX)
    place = (at // inner // windows * cells + cell) * inner + at % inner
    value = tl.load(x_ptr + place, cell != _NO_CELL, 0.0).to(tl.float32)
    tl.store(y_ptr + at, tl.where(is_outside, float("nan"), value), at < elements)
