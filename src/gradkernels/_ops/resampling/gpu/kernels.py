# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels of pooling and resizing. Each result is gathered by one program and written once.

Both arrays are dense [outer, depth, height, columns, inner], and a row is one (outer, depth,
height). Memory runs along `inner` with CHANNELS_LAST. Without, `inner` is 1.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import ceiling, compensated_add, dot, kernel, multiple, program


@triton.jit
def window(windows_ptr, entries, entry, wanted):
    """A result's first source element, its taps, and its first weight. No taps if not `wanted`."""
    start = tl.load(windows_ptr + entry, wanted, 0)
    count = tl.load(windows_ptr + (entry + entries), wanted, 0)
    first = tl.load(windows_ptr + (entry + entries + entries), wanted, 0)
    return start, count, first


@triton.jit
def row_entries(row, result_depth, result_height, result_columns):
    """A row's place along `outer`, and the entries of its depth and its height in the windows."""
    plane = row // result_height
    depth_entry = result_columns + result_height + plane % result_depth
    return plane // result_depth, depth_entry, result_columns + row % result_height


@triton.jit
def _divided(total, divisors_ptr, depth_entry, height_entry, column, exists):
    """Sums over their windows' divisors, correctly rounded. Without divisors, the sums."""
    if divisors_ptr is not None:
        by_row = tl.load(divisors_ptr + depth_entry) * tl.load(divisors_ptr + height_entry)
        total = tl.div_rn(total, by_row * tl.load(divisors_ptr + column, exists, 1.0))
    return total


@triton.jit
def _add_product(total, excess, value, weight, LONG: tl.constexpr):
    if LONG:
        total, excess = compensated_add(total, excess, value * weight)
    else:
        total = tl.fma(value, weight, total)
    return total, excess


@triton.jit
def _sum_rows(
    source_ptr, corner, wanted, weights_ptr,
    depth_count, depth_first, depth_loops, depth_stride,
    height_count, height_first, height_loops, height_stride,
    WEIGHT_STEP: tl.constexpr, UNROLL: tl.constexpr, LONG: tl.constexpr,
):  # fmt: skip
    """The depth and height passes over a tile of source columns, whose windows start at `corner`.

    A tap past a window's end is masked, not multiplied by zero. UNROLL rows are loaded at once.
    """
    total, excess = tl.zeros(corner.shape, tl.float32), tl.zeros(corner.shape, tl.float32)
    for depth in range(depth_loops):
        in_depth = depth < depth_count
        depth_weight = tl.load(weights_ptr + (depth_first + depth * WEIGHT_STEP), in_depth, 0.0)
        for loop in range(height_loops):
            for step in tl.static_range(UNROLL):
                height = loop * UNROLL + step
                inside = in_depth & (height < height_count)
                weight = tl.load(weights_ptr + (height_first + height * WEIGHT_STEP), inside, 0.0)
                offset = corner + (depth * depth_stride + height * height_stride)
                value = tl.load(source_ptr + offset, inside & wanted, 0.0).to(tl.float32)
                total, excess = _add_product(total, excess, value, depth_weight * weight, LONG)
    return total


@kernel
def apply_bands(
    first_program,
    source_ptr, result_ptr, windows_ptr, weights_ptr, divisors_ptr, spans_ptr, blocks_ptr,
    rows, inner, interleaved, entries, span,
    source_depth, source_height, source_columns,
    result_depth, result_height, result_columns,
    depth_loops, height_loops, width_loops,
    CHANNELS_LAST: tl.constexpr, SOURCE_VECTOR: tl.constexpr, RESULT_VECTOR: tl.constexpr,
    ROWS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr, GATHERED: tl.constexpr, WEIGHT_STEP: tl.constexpr, UNROLL: tl.constexpr,
    LONG: tl.constexpr, TF32: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """result = Σ width weight · (Σ depth weight · height weight · source), over three windows.

    A program makes one [ROWS, INNER, COLUMNS] tile. `windows_ptr` is [start, count, first weight] ×
    `entries`, for the columns, then the heights, then the depths. A column's taps lie `interleaved`
    apart. Each sum runs in the order of its taps, and LONG ones are compensated. Pooling
    divides last, by the product of three of `divisors_ptr`'s `entries`.

    With `blocks_ptr`, the width pass is a matrix product. A tile reads the source columns between
    its two `spans_ptr` entries, CHUNK at a time and contiguously, and multiplies their row sums by
    its dense [span, COLUMNS] block of the band. The block's zeros would spread a NaN or an infinity
    along the tile, so a tile that comes out non-finite is gathered again tap by tap, GATHERED
    columns at a time. Without `blocks_ptr`, every tile is gathered.
    """
    if CHANNELS_LAST:
        inner = multiple(inner, SOURCE_VECTOR)
    else:
        inner = 1
        source_columns = multiple(source_columns, SOURCE_VECTOR)
        result_columns = multiple(result_columns, RESULT_VECTOR)
    entries = multiple(entries, 4)
    slices, blocks = ceiling(inner, INNER), ceiling(result_columns, COLUMNS)
    number = program(first_program, INDEX)
    channel = number % slices * INNER + tl.arange(0, INNER)[None, :, None]
    block = number // slices % blocks
    # Even one row is an axis: Triton's interpreter cannot broadcast a scalar comparison to a mask.
    row = number // slices // blocks * ROWS + tl.arange(0, ROWS)[:, None, None]
    outer, depth_entry, height_entry = row_entries(row, result_depth, result_height, result_columns)
    height, height_count, height_first = window(windows_ptr, entries, height_entry, row < rows)
    depth, depth_count, depth_first = window(windows_ptr, entries, depth_entry, row < rows)

    height_stride = source_columns.to(INDEX) * inner
    depth_stride = height_stride * source_height
    source_row = (outer * source_depth + depth) * source_height + height
    source_line = source_row * height_stride + channel
    result_line = row * result_columns * inner + channel
    live = (row < rows) & (channel < inner)

    gather = True
    if blocks_ptr is not None:
        begin = tl.load(spans_ptr + 2 * block)
        end = tl.load(spans_ptr + 2 * block + 1)
        if not CHANNELS_LAST:
            begin, end = multiple(begin, SOURCE_VECTOR), multiple(end, SOURCE_VECTOR)
        product = tl.zeros((ROWS * INNER, COLUMNS), tl.float32)
        for done in range(0, end - begin, CHUNK):
            source_column = begin + done + tl.arange(0, CHUNK)[None, None, :]
            sums = _sum_rows(
                source_ptr, source_line + source_column * inner,
                (source_column < end) & (channel < inner), weights_ptr,
                depth_count, depth_first, depth_loops, depth_stride,
                height_count, height_first, height_loops, height_stride,
                WEIGHT_STEP, UNROLL, False,
            )  # fmt: skip
            band_row = block * span + done + tl.arange(0, CHUNK)[:, None]
            band = tl.load(blocks_ptr + band_row * COLUMNS + tl.arange(0, COLUMNS)[None, :])
            product = dot(tl.reshape(sums, (ROWS * INNER, CHUNK)), band, product, TF32)
        # Zero times a sum is NaN if any term is not finite. If it only overflows, no harm is done.
        gather = tl.sum(tl.sum(product, 1), 0) * 0.0 != 0.0
        if not gather:
            tile = tl.reshape(product, (ROWS, INNER, COLUMNS))
            tile_column = block * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
            stored = tile_column < result_columns
            tile = _divided(tile, divisors_ptr, depth_entry, height_entry, tile_column, stored)
            tl.store(result_ptr + result_line + tile_column * inner, tile, live & stored)

    if gather:
        for part in range(COLUMNS // GATHERED):
            column = block * COLUMNS + part * GATHERED + tl.arange(0, GATHERED)[None, None, :]
            exists = column < result_columns
            start, count, first = window(windows_ptr, entries, column, exists)
            total = tl.zeros((ROWS, INNER, GATHERED), tl.float32)
            excess = tl.zeros((ROWS, INNER, GATHERED), tl.float32)
            for tap in range(width_loops):
                inside = tap < count
                weight = tl.load(weights_ptr + (first + tap * WEIGHT_STEP), inside, 0.0)
                taken = _sum_rows(
                    source_ptr, source_line + (start + tap * interleaved) * inner,
                    inside & (channel < inner), weights_ptr,
                    depth_count, depth_first, depth_loops, depth_stride,
                    height_count, height_first, height_loops, height_stride,
                    WEIGHT_STEP, UNROLL, LONG,
                )  # fmt: skip
                total, excess = _add_product(total, excess, taken, weight, LONG)
            total = _divided(total, divisors_ptr, depth_entry, height_entry, column, exists)
            tl.store(result_ptr + result_line + column * inner, total, live & exists)


@kernel
def spread(
    first_program,
    source_ptr, result_ptr, elements, plane, line, inner, weight,
    depth_loops, height_loops, width_loops,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, REPEAT: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Write weight · source to a whole window each: the gradient where windows tile the input.

    `plane`, `line` and `inner` count the source's elements. A window is depth_loops × height_loops
    × width_loops · REPEAT. With channels first, its REPEAT neighbours are made in registers, and
    `inner` is then a whole line. VECTOR divides `inner` · REPEAT.
    """
    index = program(first_program, INDEX) * BLOCK + tl.arange(0, BLOCK)
    SOURCE_VECTOR: tl.constexpr = (VECTOR + REPEAT - 1) // REPEAT
    value = tl.load(source_ptr + index, index < multiple(elements, SOURCE_VECTOR), 0.0)
    repeated = tl.broadcast_to(value.to(tl.float32)[:, None] * weight, (BLOCK, REPEAT))
    value = tl.reshape(repeated, (BLOCK * REPEAT,)).to(result_ptr.dtype.element_ty)

    index = program(first_program, INDEX) * (BLOCK * REPEAT) + tl.arange(0, BLOCK * REPEAT)
    inside = index < multiple(elements.to(INDEX) * REPEAT, VECTOR)
    inner = multiple(inner.to(INDEX) * REPEAT, VECTOR)
    line = multiple(line.to(INDEX) * REPEAT, VECTOR)
    plane = multiple(plane.to(INDEX) * REPEAT, VECTOR)
    result_line, result_plane = line * width_loops, plane * width_loops * height_loops
    corner = index + index // inner * inner * (width_loops - 1)
    corner += index // line * result_line * (height_loops - 1)
    corner += index // plane * result_plane * (depth_loops - 1)
    for depth in range(depth_loops):
        for height in range(height_loops):
            for width in range(width_loops):
                shift = depth * result_plane + height * result_line + width * inner
                tl.store(result_ptr + corner + shift, value, inside)


@kernel
def average_whole(
    first_program,
    source_ptr, result_ptr, lanes, positions, inner, split_positions, weight, divisor,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, LANES: tl.constexpr, POSITIONS: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """result[outer, split, inner] = Σ weight · source[outer, position, inner] / divisor.

    That is global pooling. A program adds up one split, a run of positions. Position p goes to
    running sum p mod POSITIONS, and these meet in a tree. A further launch adds up the splits, if
    there are several.
    """
    if CHANNELS_LAST:
        inner = multiple(inner, VECTOR)
        lanes = multiple(lanes, VECTOR)
    else:
        inner = 1
        positions = multiple(positions, VECTOR)
    number, splits = program(first_program, INDEX), ceiling(positions, split_positions)
    lane = number % ceiling(lanes, LANES) * LANES + tl.arange(0, LANES)
    split = number // ceiling(lanes, LANES)
    line = (lane // inner * positions * inner + lane % inner)[:, None]
    begin = split * multiple(split_positions, POSITIONS)
    totals = tl.zeros((LANES, POSITIONS), tl.float32)
    for done in range(0, tl.minimum(split_positions, positions - begin), POSITIONS):
        position = begin + done + tl.arange(0, POSITIONS)[None, :]
        inside = (lane < lanes)[:, None] & (position < positions)
        totals += tl.load(source_ptr + line + position * inner, inside, 0.0).to(tl.float32) * weight
    place = (lane // inner * splits + split) * inner + lane % inner
    tl.store(result_ptr + place, tl.div_rn(tl.sum(totals, 1), divisor), lane < lanes)
