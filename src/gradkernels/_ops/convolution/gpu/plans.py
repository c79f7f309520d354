"""The filter gradient on a GPU: tiles of sums, and how the long sum is split over programs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton.language as tl

from gradkernels._core import hifloat8
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Plan, Setting
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonMemory, TritonProgram, index_type
from gradkernels._gpu.staging import Triton
from gradkernels._gpu.tables import Table
from gradkernels._gpu.tiles import PROCESSORS, SHORT_SUM, ceiling, covering, fitting, vector
from gradkernels._ops.convolution.gpu import kernels
from gradkernels._ops.convolution.gpu.sliding import Factor, SlidingSum, sliding_sum
from gradkernels._ops.convolution.gpu.transposing import transposing_first
from gradkernels._ops.convolution.problem import FilterGradient

_WARPS = 8

_ROWS = 128
"""The rows of a matrix tile: 64 for each of Hopper's two groups of 4 warps. With as many columns, a
thread holds 128 sums in its 255 registers."""

_CHAIN_TERMS = 512
"""The terms that a matrix unit adds up in a row, with 1e-8 of the sum allowed for each that it
truncates. A float32 product is three terms, and counts as four."""

_BUNDLE_CHANNELS = 32
"""The width up to which narrow groups share a tile. A position's halves then fill two sectors."""

_THIN_OUTPUTS = 4
"""The most outputs of a thin group. With one input, they would leave a matrix tile unused."""

_LEAST_STEPS = 8
"""The boxes in the shortest split. Less would go on filling the pipeline and writing its sums."""

_MOST_PARTIAL_BYTES = 64 << 20
"""The limit on the workspace that the partial sums of all splits take."""


class _Cover(NamedTuple):
    """How one of the two kernels covers the sum."""

    kernel: Any
    arguments: dict[str, Any]
    """The kernel's arguments that the other kernel lacks, or takes in another sense."""
    description: str
    tiles: int
    split_elements: int
    """The partial sums of one split."""
    resident: int
    """Programs that a multiprocessor runs at once."""
    most_steps: int
    """The most boxes that a program can add up within the accuracy rule."""
    stages: int = 1


def _splits(cover: _Cover, boxes: int) -> int:
    """The fewest splits that fill the chip's waves and keep each sum short, as memory allows."""
    allowed = max(_MOST_PARTIAL_BYTES // (4 * cover.split_elements), 1)
    fewest = min(ceiling(boxes, cover.most_steps), allowed)
    wave = PROCESSORS * cover.resident
    most = min(fewest + ceiling(4 * wave, cover.tiles), max(boxes // _LEAST_STEPS, 1), allowed)

    def steps(splits: int) -> int:
        return ceiling(cover.tiles * splits, wave) * (ceiling(boxes, splits) + _LEAST_STEPS)

    return min(range(fewest, max(most, fewest) + 1), key=steps)


def _sum_splits(
    layout: SlidingSum, bundled: int, partials: Extent, splits: int, memory: TritonMemory
) -> TritonLaunch:
    fixed, sliding = layout.fixed, layout.sliding
    weights = layout.taps * layout.groups * sliding.channels * fixed.channels
    # Few weights mean many splits, which then have to supply the parallelism.
    block = 512 if weights >= 512 * PROCESSORS else 32
    arguments = {
        "partials_ptr": partials,
        "dw_ptr": memory.array("dw"),
        "splits": splits,
        "split_elements": weights * bundled,
        "weights": weights,
        "groups": layout.groups,
        "bundled": bundled,
        "fixed_channels": fixed.channels,
        "sliding_channels": sliding.channels,
        "tap_step": layout.tap_step,
        "group_step": layout.group_step,
        "sliding_step": sliding.filter_step,
        "fixed_step": fixed.filter_step,
        "VECTOR": vector(partials.dtype, fixed.channels),
        "WEIGHTS": block,
        "PARTIALS": 2048 // block,
        "INDEX": index_type(memory.most_elements),
    }
    return TritonLaunch(kernels.sum_splits, ceiling(weights, block), arguments)


def _program(
    work: SlidingSum, cover: _Cover, layout: SlidingSum, bundled: int, memory: TritonMemory
) -> TritonProgram:
    """Plan the launches. `layout` and `bundled` say how the partial sums lie for `sum_splits`."""
    positions = cover.arguments["POSITIONS"]
    box = work.best_box(positions, cover.arguments.get("RUN", 1))
    boxes = work.boxes(box)
    splits = _splits(cover, boxes)
    # Where the memory allows too few splits for short sums, further launches add to them.
    rounds = ceiling(boxes, splits * cover.most_steps)
    split_boxes = ceiling(boxes, splits * rounds)
    splits = min(splits, ceiling(boxes, split_boxes))
    partials = memory.scratch(splits * cover.split_elements)
    index = index_type(memory.most_elements, 2 * work.reach(positions), 2 * boxes)
    fixed = memory.array(work.fixed.name)
    encoded = fixed.dtype is DType.HIFLOAT8
    arguments = cover.arguments | {
        "fixed_ptr": fixed,
        "sliding_ptr": memory.array(work.sliding.name),
        "partials_ptr": partials,
        "values_ptr": Table(hifloat8.VALUES, DType.BFLOAT16) if encoded else None,
        "batch": work.batch,
        "box_batch": box[0],
        "taps": work.taps,
        "height_taps": work.axes[1].taps,
        "width_taps": work.axes[2].taps,
        "end_box": boxes,
        "split_boxes": split_boxes,
        "FIXED_LAST": work.fixed.channels_last,
        "SLIDING_LAST": work.sliding.channels_last,
        "INDEX": index,
    }
    for name, axis, side in zip(("depth", "height", "width"), work.axes, box[1:], strict=True):
        arguments[name], arguments[f"sliding_{name}"] = axis.output, axis.input
        arguments[f"{name}_stride"], arguments[f"box_{name}"] = axis.stride, side
        arguments[f"{name}_dilation"], arguments[f"{name}_before"] = axis.dilation, axis.before
    programs = cover.tiles * splits
    options: dict[str, Any] = {"stages": cover.stages, "takes_tf32": fixed.dtype is DType.FLOAT32}
    launches = [
        TritonLaunch(cover.kernel, programs, arguments | {"first_box": first}, _WARPS, **options)
        for first in range(0, boxes, splits * split_boxes)
    ]
    description = (
        f"{cover.tiles} tiles of {cover.description}; {splits} splits of "
        f"{len(launches)} × {split_boxes} boxes of {'×'.join(map(str, box))} positions"
    )
    launches.append(_sum_splits(layout, bundled, partials, splits, memory))
    return TritonProgram(description, memory.device, launches, memory.workspace_bytes)


def _vector(side: Factor, channels: int, row: int, dtype: DType) -> int:
    """The loads' width for an array whose tiles start at multiples of `channels` and `row`."""
    return vector(dtype, channels if side.channels_last else row)


def _direct(problem: FilterGradient, setting: Setting) -> TritonProgram:
    work, dtype = sliding_sum(problem, setting), setting.buffers["x"].dtype
    # Every tap reads the sliding array again, so that had better be the narrower one.
    unit_strides = all(axis.stride == 1 for axis in work.axes)
    if unit_strides and work.fixed.channels < work.sliding.channels:
        work = work.exchanged()
    widest = max(work.fixed.channels, work.sliding.channels)
    candidates = range(1, max(_BUNDLE_CHANNELS // widest, 1) + 1)
    bundled = max(count for count in candidates if work.groups % count == 0)
    bundles = work.groups // bundled
    fixed, sliding = bundled * work.fixed.channels, bundled * work.sliding.channels

    width = work.axes[2].output
    fixed_vector = _vector(work.fixed, fixed, width, dtype)
    sliding_vector = _vector(work.sliding, sliding, width if work.same_columns else 1, dtype)
    along_rows = [(work.fixed, fixed_vector), (work.sliding, sliding_vector)]
    run = max(1 if side.channels_last else elements for side, elements in along_rows)
    memory = TritonMemory(problem, setting)
    positions, most_columns = _step(work, dtype, fixed_vector, sliding_vector, memory)
    columns = _columns(fixed, most_columns)
    least = sliding_vector if work.sliding.channels_last else 1
    taps, channels = _rows(
        work.taps, sliding, least, memory.chip.tile(_ROWS * positions) // positions
    )
    arguments = {
        "bundles": bundles,
        "fixed_channels": fixed,
        "sliding_channels": sliding,
        "FIXED_VECTOR": fixed_vector,
        "SLIDING_VECTOR": sliding_vector,
        "SAME_COLUMNS": work.same_columns,
        "FIXED": columns,
        "SLIDING": channels,
        "TAPS": taps,
        "POSITIONS": positions,
        "RUN": run,
        "CHAIN": _CHAIN_TERMS // (positions * (4 if dtype is DType.FLOAT32 else 1)),
    }
    tiles = ceiling(work.taps, taps) * ceiling(sliding, channels) * ceiling(fixed, columns)
    cover = _Cover(
        kernels.correlate_on_matrix_units,
        arguments,
        f"{taps} taps × {channels} × {columns} channels, with {work.sliding.name} sliding",
        tiles=bundles * tiles,
        split_elements=work.taps * bundles * sliding * fixed,
        resident=1 if columns > 32 else 2,
        most_steps=SHORT_SUM * arguments["CHAIN"],
        stages=3 if positions == 64 or dtype.size == 4 else 4,
    )
    return _program(work, cover, work, bundled, memory)


def _step(
    work: SlidingSum, dtype: DType, fixed_vector: int, sliding_vector: int, memory: TritonMemory
) -> tuple[int, int]:
    """The positions of a box and the most columns of a tile, as large as compile without spills."""
    if memory.chip.buffer_bytes:
        return 16, 32
    if work.sliding.channels_last and sliding_vector < 4:
        return 16, 64  # A thread holds the coordinates of each of its positions.
    if dtype.size == 4 and max(fixed_vector, sliding_vector) < 4 and not memory.chip.is_hopper:
        return 16, 64  # Each short load has its own address, beside the operands' registers.
    # Halves in whole vectors go straight to shared memory. Anything else passes through registers.
    if dtype.size != 2 or min(fixed_vector, sliding_vector) < 8:
        return 32, 64
    is_lean = work.fixed.channels_last and index_type(memory.most_elements) is tl.int32
    return 64 if memory.chip.is_hopper else 32, 128 if is_lean else 64


def _columns(channels: int, most: int) -> int:
    """The fixed channels of a tile: as many as make the tiles load least."""
    blocks = [block for block in (16, 32, 64, 128) if block <= most]
    return min(blocks, key=lambda block: ceiling(channels, block) * (_ROWS + block))


def _rows(taps: int, channels: int, least: int, most: int) -> tuple[int, int]:
    """The taps and sliding channels of a tile: the most channels that take the fewest tiles."""
    rows = covering(covering(taps, _ROWS) * covering(channels, _ROWS), most, 32)
    blocks = [rows >> shift for shift in range((rows // least).bit_length())]
    tiles = {block: ceiling(channels, block) * ceiling(taps, rows // block) for block in blocks}
    # Longer runs of channels are worth a few more tiles.
    block = next(block for block in blocks if 8 * tiles[block] <= 9 * min(tiles.values()))
    return rows // block, block


def _thin(problem: FilterGradient, setting: Setting) -> Plan:
    if not setting.forced and (problem.group_inputs > 1 or problem.group_outputs > _THIN_OUTPUTS):
        raise DeclinedError(
            f"{problem.group_inputs} × {problem.group_outputs} channels suit the matrix units"
        )
    work, dtype = sliding_sum(problem, setting), setting.buffers["x"].dtype
    lanes, depthwise = problem.out_channels, problem.group_inputs == problem.group_outputs == 1
    # Vectors of 4 keep a thread's sums for 8 taps within 32 registers.
    across = min(vector(dtype, lanes), 4) if work.fixed.channels_last else 1
    block = fitting(lanes, 32, across) if work.fixed.channels_last else 1
    memory, taps = TritonMemory(problem, setting), covering(work.taps, 8)
    positions = memory.chip.tile(min(256 * across, 256 * block) * taps) // (taps * block)
    arguments = {
        "groups": work.groups,
        "fixed_channels": work.fixed.channels,
        "sliding_channels": work.sliding.channels,
        "FIXED_VECTOR": across,
        "SLIDING_VECTOR": across if depthwise and work.sliding.channels_last else 1,
        "DEPTHWISE": depthwise,
        "LANES": block,
        "TAPS": taps,
        "POSITIONS": positions,
    }
    cover = _Cover(
        kernels.correlate_channelwise,
        arguments,
        f"{taps} taps × {block} channels",
        tiles=ceiling(work.taps, taps) * ceiling(lanes, block) * work.sliding.channels,
        split_elements=work.taps * work.sliding.channels * lanes,
        resident=2,
        most_steps=SHORT_SUM,
    )
    one_group = work._replace(groups=1, fixed=work.fixed._replace(channels=lanes))
    return _program(work, cover, one_group, 1, memory)


def _zero_padded(planner: Callable[..., Plan], problem: FilterGradient, setting: Setting) -> Plan:
    if problem.copies_padding or problem.joint:
        raise DeclinedError("its x is one array, padded with zeros")
    return planner(problem, setting)


_PLANNERS: dict[str, Callable[..., Plan]] = {
    "thin": _thin,
    "direct": partial(transposing_first, _direct),
}
BACK_END = Triton({name: partial(_zero_padded, it) for name, it in _PLANNERS.items()})
