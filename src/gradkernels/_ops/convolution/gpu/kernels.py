# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The filter gradient's kernels: a correlation of a fixed array with a sliding one.

    sum[tap, s, f] = Σ fixed[n, p, f] · sliding[n, p · stride + tap · dilation - before, s]

over samples n and the fixed array's positions p, for its channels f and the sliding one's s. Each
array is dense, with channels first or last, and read in place. A step takes a box of POSITIONS
positions, which may span samples. A program adds up a split, a run of boxes, for one tile of sums.

Offsets and coordinates within a box are computed once. A step adds only its box's corner to them.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import ceiling, dot, kernel, multiple, program, sum_partials


@triton.jit
def _within_box(box_depth, box_height, box_width, POSITIONS: tl.constexpr, INDEX: tl.constexpr):
    """The sample, depth, height and width of each of a box's positions, from its corner."""
    position = tl.arange(0, POSITIONS).to(INDEX)
    row = position // box_width
    plane = row // box_height
    return plane // box_depth, plane % box_depth, row % box_height, position % box_width


@triton.jit
def _corner(box, depth, height, width, box_batch, box_depth, box_height, box_width):
    """The corner of a box, by its number. Boxes are numbered in the order of memory."""
    across, down = ceiling(width, box_width), ceiling(height, box_height)
    deep, row = ceiling(depth, box_depth), box // across
    n, d = row // down // deep * box_batch, row // down % deep * box_depth
    return n, d, row % down * box_height, box % across * box_width


@triton.jit
def _next_corner(n, d, h, w, depth, height, width, box_batch, box_depth, box_height, box_width):
    """`_corner` of the following box, by carrying instead of dividing."""
    w += box_width
    h, w = tl.where(w < width, h, h + box_height), tl.where(w < width, w, 0)
    d, h = tl.where(h < height, d, d + box_depth), tl.where(h < height, h, 0)
    return tl.where(d < depth, n, n + box_batch), tl.where(d < depth, d, 0), h, w


@triton.jit
def _offset(
    n, channel, d, h, w, channels, depth, height, width,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """The offset of an element of a dense activation. It is linear in the coordinates."""
    if CHANNELS_LAST:
        offset = (((n * depth + d) * height + h) * width + w) * multiple(channels, VECTOR) + channel
    else:
        offset = (((n * channels + channel) * depth + d) * height + h) * multiple(width, VECTOR) + w
    return offset


@triton.jit
def _inside(coordinate, size):
    """0 <= coordinate < size. LLVM, told that `size` is not negative, makes one comparison."""
    return (coordinate >= 0) & (coordinate < tl.maximum(size, 0))


@triton.jit
def _load(elements_ptr, wanted, values_ptr):
    """Elements, or zero where not `wanted`. HiFloat8 codes are looked up in `values_ptr`."""
    if values_ptr is None:
        elements = tl.load(elements_ptr, wanted, 0.0)
    else:
        elements = tl.load(values_ptr + tl.load(elements_ptr, wanted, 0).to(tl.int32))
    return elements


@triton.jit
def _deposit(partial_ptr, total, wanted, first_box):
    """Start a split's partial sums, or add to those that an earlier launch left."""
    if first_box > 0:
        total += tl.load(partial_ptr, wanted, 0.0)
    tl.store(partial_ptr, total, wanted)


@kernel
def correlate_on_matrix_units(
    first_program,
    fixed_ptr, sliding_ptr, partials_ptr, values_ptr,
    batch, depth, height, width, sliding_depth, sliding_height, sliding_width,
    depth_stride, height_stride, width_stride, depth_dilation, height_dilation, width_dilation,
    depth_before, height_before, width_before, taps, height_taps, width_taps,
    box_batch, box_depth, box_height, box_width, first_box, end_box, split_boxes,
    bundles, fixed_channels, sliding_channels,
    FIXED_LAST: tl.constexpr, FIXED_VECTOR: tl.constexpr,
    SLIDING_LAST: tl.constexpr, SLIDING_VECTOR: tl.constexpr, SAME_COLUMNS: tl.constexpr,
    FIXED: tl.constexpr, SLIDING: tl.constexpr, TAPS: tl.constexpr,
    POSITIONS: tl.constexpr, RUN: tl.constexpr, CHAIN: tl.constexpr,
    TF32: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """An implicit GEMM: [TAPS · SLIDING, positions] × [positions, FIXED], within one bundle.

    The channel counts are a bundle's, and RUN divides the widths of the fixed array and of a box.
    The partial sums are [split, tap, bundle, s, f]. Matrix units truncate as they add, which biases
    a long sum of one sign. So they add chains of CHAIN boxes, and the chains are added in order
    with proper rounding.
    """
    width, box_width = multiple(width, RUN), multiple(box_width, RUN)
    if FIXED_LAST:
        fixed_channels = multiple(fixed_channels, FIXED_VECTOR)
    if SLIDING_LAST:
        sliding_channels = multiple(sliding_channels, SLIDING_VECTOR)
    if SAME_COLUMNS:
        width_stride, width_dilation, width_before = 1, 0, 0
    # Neighbouring programs read the same boxes, which keeps those in the L2 cache.
    rest = program(first_program, INDEX)
    tap_block, rest = rest % ceiling(taps, TAPS), rest // ceiling(taps, TAPS)
    f_block, rest = rest % ceiling(fixed_channels, FIXED), rest // ceiling(fixed_channels, FIXED)
    s_blocks = ceiling(sliding_channels, SLIDING)
    s_block, rest = rest % s_blocks, rest // s_blocks
    bundle, split = rest % bundles, rest // bundles
    row = tl.arange(0, TAPS * SLIDING)[:, None]
    tap, s = tap_block * TAPS + row // SLIDING, s_block * SLIDING + row % SLIDING
    f = f_block * FIXED + tl.arange(0, FIXED)
    row_exists = (tap < taps) & (s < sliding_channels)

    n, d, h, w = _within_box(box_depth, box_height, box_width, POSITIONS, INDEX)
    slid_d = d * depth_stride + tap // width_taps // height_taps * depth_dilation - depth_before
    slid_h = h * height_stride + tap // width_taps % height_taps * height_dilation - height_before
    slid_w = w * width_stride + tap % width_taps * width_dilation - width_before
    all_fixed, all_sliding = bundles * fixed_channels, bundles * sliding_channels
    fixed_offset = _offset(
        n, bundle * fixed_channels + f[:, None], d, h, w,
        all_fixed, depth, height, width, FIXED_LAST, FIXED_VECTOR,
    )  # fmt: skip
    sliding_offset = _offset(
        n, bundle * sliding_channels + s, slid_d, slid_h, slid_w,
        all_sliding, sliding_depth, sliding_height, sliding_width, SLIDING_LAST, SLIDING_VECTOR,
    )  # fmt: skip

    begin = first_box + split * split_boxes
    n0, d0, h0, w0 = _corner(
        begin, depth, height, width, box_batch, box_depth, box_height, box_width
    )
    total = tl.zeros((TAPS * SLIDING, FIXED), tl.float32)
    chain = tl.zeros((TAPS * SLIDING, FIXED), tl.float32)
    for step in range(tl.minimum(split_boxes, end_box - begin)):
        exists = (n < batch - n0) & (d < depth - d0) & (h < height - h0) & (w < width - w0)
        at = _offset(n0, 0, d0, h0, w0, all_fixed, depth, height, width, FIXED_LAST, FIXED_VECTOR)
        wanted = exists & (f < fixed_channels)[:, None]
        fixed = _load(fixed_ptr + (at + fixed_offset), wanted, values_ptr)

        slid_d0, slid_h0, slid_w0 = d0 * depth_stride, h0 * height_stride, w0 * width_stride
        inside = exists & _inside(slid_d0 + slid_d, sliding_depth)
        inside &= _inside(slid_h0 + slid_h, sliding_height)
        if not SAME_COLUMNS:
            inside &= _inside(slid_w0 + slid_w, sliding_width)
        at = _offset(
            n0, 0, slid_d0, slid_h0, slid_w0,
            all_sliding, sliding_depth, sliding_height, sliding_width, SLIDING_LAST, SLIDING_VECTOR,
        )  # fmt: skip
        sliding = _load(sliding_ptr + (at + sliding_offset), inside & row_exists, values_ptr)

        chain = dot(sliding, tl.trans(fixed), chain, TF32)
        if step % CHAIN == CHAIN - 1:
            total += chain
            chain = tl.zeros((TAPS * SLIDING, FIXED), tl.float32)
        n0, d0, h0, w0 = _next_corner(
            n0, d0, h0, w0, depth, height, width, box_batch, box_depth, box_height, box_width
        )

    line = ((split * taps + tap) * bundles + bundle) * sliding_channels + s
    stored = row_exists & (f < fixed_channels)[None, :]
    _deposit(partials_ptr + line * fixed_channels + f[None, :], total + chain, stored, first_box)


@kernel
def correlate_channelwise(
    first_program,
    fixed_ptr, sliding_ptr, partials_ptr, values_ptr,
    batch, depth, height, width, sliding_depth, sliding_height, sliding_width,
    depth_stride, height_stride, width_stride, depth_dilation, height_dilation, width_dilation,
    depth_before, height_before, width_before, taps, height_taps, width_taps,
    box_batch, box_depth, box_height, box_width, first_box, end_box, split_boxes,
    groups, fixed_channels, sliding_channels,
    FIXED_LAST: tl.constexpr, FIXED_VECTOR: tl.constexpr,
    SLIDING_LAST: tl.constexpr, SLIDING_VECTOR: tl.constexpr, DEPTHWISE: tl.constexpr,
    LANES: tl.constexpr, TAPS: tl.constexpr, POSITIONS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Multiply-adds on a [TAPS, LANES, POSITIONS] tile, where groups are too thin for a matrix.

    The channel counts are a group's. A lane is one of all the fixed channels, paired with channel s
    of its own group. The partial sums are [split, tap, s, lane]. Each of a box's positions has a
    running sum over the split's boxes, and these meet in a tree.
    """
    if DEPTHWISE:
        fixed_channels, sliding_channels = 1, 1
    lanes, all_sliding = groups * fixed_channels, groups * sliding_channels
    if FIXED_LAST:
        lanes = multiple(lanes, FIXED_VECTOR)
    rest = program(first_program, INDEX)
    tap_block, rest = rest % ceiling(taps, TAPS), rest // ceiling(taps, TAPS)
    lane_block, rest = rest % ceiling(lanes, LANES), rest // ceiling(lanes, LANES)
    s, split = rest % sliding_channels, rest // sliding_channels
    tap = tap_block * TAPS + tl.arange(0, TAPS)[:, None, None]
    lane = lane_block * LANES + tl.arange(0, LANES)[None, :, None]
    partner = lane if DEPTHWISE else lane // fixed_channels * sliding_channels + s

    n, d, h, w = _within_box(box_depth, box_height, box_width, POSITIONS, INDEX)
    depth_shift = tap // width_taps // height_taps * depth_dilation - depth_before
    height_shift = tap // width_taps % height_taps * height_dilation - height_before
    width_shift = tap % width_taps * width_dilation - width_before
    slid_d, slid_h = d * depth_stride + depth_shift, h * height_stride + height_shift
    slid_w = w * width_stride + width_shift
    fixed_offset = _offset(n, lane, d, h, w, lanes, depth, height, width, FIXED_LAST, FIXED_VECTOR)
    sliding_offset = _offset(
        n, partner, slid_d, slid_h, slid_w,
        all_sliding, sliding_depth, sliding_height, sliding_width, SLIDING_LAST, SLIDING_VECTOR,
    )  # fmt: skip

    begin = first_box + split * split_boxes
    n0, d0, h0, w0 = _corner(
        begin, depth, height, width, box_batch, box_depth, box_height, box_width
    )
    totals = tl.zeros((TAPS, LANES, POSITIONS), tl.float32)
    for _ in range(tl.minimum(split_boxes, end_box - begin)):
        exists = (n < batch - n0) & (d < depth - d0) & (h < height - h0) & (w < width - w0)
        wanted = exists & (lane < lanes)
        at = _offset(n0, 0, d0, h0, w0, lanes, depth, height, width, FIXED_LAST, FIXED_VECTOR)
        fixed = _load(fixed_ptr + (at + fixed_offset), wanted, values_ptr)

        slid_d0, slid_h0, slid_w0 = d0 * depth_stride, h0 * height_stride, w0 * width_stride
        inside = _inside(slid_d0 + slid_d, sliding_depth) & _inside(
            slid_h0 + slid_h, sliding_height
        )
        inside &= _inside(slid_w0 + slid_w, sliding_width)
        at = _offset(
            n0, 0, slid_d0, slid_h0, slid_w0,
            all_sliding, sliding_depth, sliding_height, sliding_width, SLIDING_LAST, SLIDING_VECTOR,
        )  # fmt: skip
        sliding = _load(sliding_ptr + (at + sliding_offset), inside & wanted, values_ptr)

        totals = tl.fma(sliding.to(tl.float32), fixed.to(tl.float32), totals)
        n0, d0, h0, w0 = _next_corner(
            n0, d0, h0, w0, depth, height, width, box_batch, box_depth, box_height, box_width
        )

    line = (split * taps + tap) * sliding_channels + s
    stored = (tap < taps) & (lane < lanes)
    _deposit(partials_ptr + line * lanes + lane, tl.sum(totals, 2)[:, :, None], stored, first_box)


@kernel
def sum_splits(
    first_program,
    partials_ptr, dw_ptr, splits, split_elements, weights, groups, bundled,
    fixed_channels, sliding_channels, tap_step, group_step, sliding_step, fixed_step,
    VECTOR: tl.constexpr, WEIGHTS: tl.constexpr, PARTIALS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dw[tap · tap_step + group · group_step + s · sliding_step + f · fixed_step] = Σ over splits.

    The channel counts are a group's. A bundle of `bundled` groups holds the sums of all its pairs
    of channels, and only the blocks on its diagonal belong to the filter.
    """
    fixed_channels = multiple(fixed_channels, VECTOR)
    index = program(first_program, INDEX) * WEIGHTS + tl.arange(0, WEIGHTS)
    exists = index < multiple(weights, VECTOR)
    line, f = index // fixed_channels, index % fixed_channels
    s, group = line % sliding_channels, line // sliding_channels % groups
    tap = line // sliding_channels // groups
    first = (line * bundled + group % bundled) * fixed_channels + f
    stride = multiple(split_elements, VECTOR)
    total = sum_partials(partials_ptr, first, exists, splits, stride, PARTIALS)
    offset = tap * tap_step + group * group_step + s * sliding_step + f * fixed_step
    tl.store(dw_ptr + offset, total, exists)


@kernel
def to_channels_last(
    first_program,
    source_ptr, result_ptr, values_ptr, channels, positions,
    SOURCE_LAST: tl.constexpr, SOURCE_VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copy a dense activation of halves or HiFloat8 codes to channels-last halves, a tile each.

    Its channels are a multiple of 8.
    """
    channels = multiple(channels, 8)
    rest = program(first_program, INDEX)
    across, rest = rest % ceiling(channels, CHANNELS), rest // ceiling(channels, CHANNELS)
    down, n = rest % ceiling(positions, POSITIONS), rest // ceiling(positions, POSITIONS)
    channel = across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    position = down * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    inside = (channel < channels) & (
        position < multiple(positions, 1 if SOURCE_LAST else SOURCE_VECTOR)
    )
    at = _offset(n, channel, 0, 0, position, channels, 1, 1, positions, SOURCE_LAST, SOURCE_VECTOR)
    elements = _load(source_ptr + at, inside, values_ptr)
    tl.store(result_ptr + (n * positions + position) * channels + channel, elements, inside)
