"""The scratch memory, the tables and the steps of Winograd's algorithm.

An array's *ladder* is the three passes, one for each axis, that take it to the points or back.
"""

import math
from collections.abc import Callable

import numpy as np

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Caution, Setting
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.indexing import ceil_div, dense_strides, odd_lines, round_up
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.product import Arithmetic, Gathered, Lanes, Panels, Product, panel_width
from gradkernels._cpu.program import Memory, Program, Step, table
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.filters import Filter, Staging, packing_step, staged_inputs
from gradkernels._ops.convolution.cpu.geometry import PerChannelAxis
from gradkernels._ops.convolution.cpu.plans import (
    bricks_per_carry,
    filter_gradient_program,
    forward_program,
)
from gradkernels._ops.convolution.cpu.tasks import Bricks, Cut
from gradkernels._ops.convolution.cpu.winograd.designs import (
    StoredFilterGradientDesign,
    StoredForwardDesign,
    WinogradDesign,
    WinogradFilterGradientDesign,
    WinogradForwardDesign,
)
from gradkernels._ops.convolution.cpu.winograd.direct_sums import DirectSums, tap_offsets
from gradkernels._ops.convolution.cpu.winograd.kernels import (
    FilterTransform,
    Gradient,
    Result,
    TransformedFilter,
    WinogradFilterGradient,
    WinogradForward,
)
from gradkernels._ops.convolution.cpu.winograd.ladders import filter_ladder
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.outliers import FindOutliers, Outliers
from gradkernels._ops.convolution.cpu.winograd.precheck import filter_check, terms_check
from gradkernels._ops.convolution.cpu.winograd.repair import Norms, Repair
from gradkernels._ops.convolution.cpu.winograd.review import GradientReview
from gradkernels._ops.convolution.cpu.winograd.stored import (
    Store,
    Stored,
    StoredFilterGradient,
    StoredForward,
)
from gradkernels._ops.convolution.cpu.winograd.windows import Windows

_FETCHED_CACHES = 2.0
"""The second-level caches that a brick may prefetch for the next. Spilling from it still gains."""

_COLLECTED = 512
"""Sums of each point that go back to the taps together."""


def _prechecks(design: WinogradDesign, memory: Memory, check: Callable[..., Step]) -> list[Step]:
    """The step that sends whole numbers and the like to a direct kernel; none if forced."""
    if memory.setting.forced:
        return []
    return [check(design.geometry, memory, memory.objection(Caution.DIRECT))]


def _wishes(memory: Memory, *both: LevelSizes) -> PrefetchList:
    floats = sum(math.prod(sizes.sides) * sizes.pitch for sizes in both)
    return PrefetchList.of(memory, floats, _FETCHED_CACHES)


def _forward_product(
    design: WinogradDesign, source: LevelSizes, panel: int, result: Panels
) -> Product:
    """Tiles × inputs × outputs, for matrices that the kernel places."""
    tiles = np.arange(math.prod(source.tiles)) * source.pitch
    left = Gathered.of(result.memory, tiles, np.arange(source.channels))
    right = Panels(result.memory, source.channels * panel, panel, design.vector)
    return Product(Arithmetic(Lanes.COLUMNS), left, right, result, panel // design.vector)


def _result(
    design: WinogradDesign,
    memory: Memory,
    sizes: tuple[LevelSizes, LevelSizes],
    point_stride: int | None = None,
) -> Result:
    levels = sizes[1].allocate(memory, point_stride)
    repair = Repair.of(memory, design.geometry, *sizes, levels.slab, design.panel)
    return Result(levels, repair)


def forward(design: WinogradForwardDesign, cut: Cut, setting: Setting) -> Program:
    """Plan the filter's transform, and a product at each point of each brick."""
    geometry, panel, memory = design.geometry, design.panel, Memory(setting)
    groups, inputs, outputs = geometry.channels
    steps = _prechecks(design, memory, filter_check)
    group_stride = math.prod(design.points) * design.point_stride
    packed = memory.shared(groups * group_stride)
    staging = Staging.of(geometry, memory, staged_inputs(geometry, panel), panel)
    chunks, pitch = ceil_div(inputs, staging.inputs), round_up(outputs, panel)
    norms = Norms(memory.shared(groups * chunks * 2 * pitch), chunks, pitch)
    strides = group_stride, design.point_stride, inputs * panel
    weights = TransformedFilter(packed, *strides, panel, norms)
    block = staging.memory, staging.tap_stride, staging.inputs * panel
    ladder = filter_ladder(memory, design.tilings, *block, design.point_stride)
    transform = FilterTransform(weights, design.points, ladder)
    steps.append(packing_step(geometry, staging, transform, staging.inputs, design.filter_cycles))

    x, y = design.levels(cut.brick, inputs, min(cut.blocks.step.outputs, outputs))
    source, result = x.allocate(memory), _result(design, memory, (x, y))
    product = _forward_product(design, x, panel, Panels(packed, panel, y.pitch, design.vector))
    parts = source, result, design.points, product, weights, _wishes(memory, x, y)
    return forward_program(design, cut, memory, steps, WinogradForward(*parts))


def _store(
    design: WinogradDesign,
    memory: Memory,
    sizes: LevelSizes,
    bricks: Bricks,
    windows: Windows | None = None,
    outliers: Outliers | None = None,
) -> tuple[Stored, Step]:
    """Room for an activation at the points, in chunks of `sizes`, and the step that fills it."""
    groups, brick_stride = design.geometry.channels.groups, sizes.point_sizes[-1]
    channels, point_stride = sizes.tensor.channels // groups, odd_lines(bricks.total * brick_stride)
    chunks = ceil_div(channels, sizes.channels)
    chunk_stride = math.prod(design.points) * point_stride
    shared = memory.shared(groups * chunks * chunk_stride)
    stored = Stored(shared, channels, sizes.channels, chunk_stride, point_stride, brick_stride)
    levels = sizes.allocate(memory, point_stride)
    kernel = Store(levels, design.points, bricks, stored, windows, outliers)
    return stored, Step(kernel, groups * bricks.total * chunks, groups * chunks * chunk_stride / 2)


def stored_forward(design: StoredForwardDesign, cut: Cut, setting: Setting) -> Program:
    """Plan the source's transform, and for each panel a filter's transform and its products."""
    geometry, memory = design.geometry, Memory(setting)
    (groups, inputs, _), panel = geometry.channels, cut.blocks.step.outputs
    steps = _prechecks(design, memory, filter_check)
    x, y = design.levels(cut.brick, design.chunk, panel)
    point_stride, chunks = odd_lines(y.point_sizes[-1]), ceil_div(inputs, design.chunk)
    result = _result(design, memory, (x, y), point_stride)
    magnitudes = memory.shared(groups * cut.bricks.total * chunks * result.repair.windows.size)
    source, step = _store(design, memory, x, cut.bricks, result.repair.windows.at(magnitudes))
    staging = Staging.of(geometry, memory, design.chunk, panel)
    block = staging.memory, staging.tap_stride, design.chunk * panel
    sums = memory.scratch(math.prod(design.points) * point_stride)
    algorithm = StoredForward(
        source,
        magnitudes,
        Norms(memory.scratch(chunks * 2 * panel), chunks, panel),
        cut.bricks.total,
        staging,
        filter_ladder(memory, design.tilings, *block),
        result,
        design.points,
        _forward_product(design, x, panel, Panels(sums, panel, y.pitch, design.vector)),
        point_stride,
        PrefetchList.of(memory, geometry.taps * design.chunk * panel),
    )
    return forward_program(design, cut, memory, [*steps, step], algorithm)


def _gradient(
    design: WinogradDesign, memory: Memory, step: PerChannelAxis, point_stride: int | None = None
) -> Gradient:
    """Lay out a block of dw. Its ladder's top is [tile's tap][phase][input][output]."""
    (_, inputs, outputs), taps = step, [tiling.tile.taps for tiling in design.tilings]
    size, run = inputs * outputs, design.phases * inputs * outputs
    tap_stride = odd_lines(run)
    top = memory.scratch(math.prod(taps) * tap_stride)
    run = min(run, _COLLECTED) if point_stride else run
    ladder = filter_ladder(memory, design.tilings, top, tap_stride, run, point_stride)
    if design.phases == 1:
        strides = design.geometry.taps * tap_stride, tap_stride, outputs, 1
        return Gradient(ladder, table([0]), View(top, strides))
    offsets = tap_offsets(design.geometry, dense_strides(taps, tap_stride), size)
    count = design.geometry.taps * size
    sums = View(memory.scratch(count), (count, size, outputs, 1))
    return Gradient(ladder, table(offsets), sums)


def _gradient_product(
    x: LevelSizes, dy: LevelSizes, tiles: int, sums: Pointer, vector: int
) -> Product:
    """Phases and inputs × tiles × outputs, for matrices that the kernel places."""
    left = Gathered.of(sums, np.arange(x.phases * x.channels), np.arange(tiles) * x.pitch)
    width = panel_width(Lanes.COLUMNS, dy.pitch // vector)
    panels = Panels(sums, width * vector, dy.pitch, vector)
    return Product(Arithmetic(Lanes.COLUMNS), left, panels, panels, width)


def _outliers(
    design: WinogradDesign, memory: Memory, x: LevelSizes, bricks: Bricks, is_own: bool
) -> Outliers:
    windows = Windows.of(memory, x, design.geometry)
    (groups, sets, _), size = design.blocks.counts, windows.tiles + 1
    if is_own:
        lists = memory.scratch(size, DType.INT64)
    else:
        lists = memory.shared(groups * bricks.total * sets * size, DType.INT64)
    dy = View(memory.array(design.geometry.result.name), design.geometry.result.strides)
    sizes = bricks.total, design.blocks.step.inputs, *design.geometry.channels[1:]
    return Outliers(windows, lists, is_own, *sizes, dy)


def _review(
    design: WinogradDesign,
    memory: Memory,
    sizes: tuple[LevelSizes, LevelSizes],
    product: Product,
    bricks: int,
) -> GradientReview:
    """The check of sums that take the `product` of so many `bricks` in float32."""
    direct = DirectSums.of(memory, design.geometry, *sizes, product.result)
    return GradientReview.of(
        memory, design.geometry, sizes[0], direct, (bricks, product.left.depth)
    )


def filter_gradient(design: WinogradFilterGradientDesign, cut: Cut, setting: Setting) -> Program:
    """Plan sums at each point over the tiles of all bricks."""
    memory = Memory(setting)
    steps = _prechecks(design, memory, terms_check)
    x, dy = design.levels(cut.brick, *cut.blocks.step[1:])
    size, tiles = x.phases * x.channels * dy.pitch, math.prod(x.tiles)
    point_stride = odd_lines(size)
    sums = memory.scratch(math.prod(design.points) * point_stride)
    gradient = _gradient(design, memory, cut.blocks.step, point_stride)
    product = _gradient_product(x, dy, tiles, sums, design.vector)
    bricks = min(bricks_per_carry(tiles), ceil_div(cut.bricks.total, cut.splits))
    review, levels = _review(design, memory, (x, dy), product, bricks), x.allocate(memory)
    outliers = _outliers(design, memory, x, cut.bricks, x.channels == design.blocks.step.inputs)
    if not outliers.is_own:
        tasks = design.geometry.channels.groups * cut.bricks.total * outliers.sets
        kernel = FindOutliers(outliers, levels, cut.bricks, x.channels)
        steps.append(Step(kernel, tasks, tasks * outliers.windows.size * outliers.set_size / 2))
    algorithm = WinogradFilterGradient(
        levels,
        dy.allocate(memory),
        design.points,
        product,
        point_stride,
        size,
        gradient,
        outliers,
        review,
        _wishes(memory, x, dy),
    )
    parts = algorithm, gradient.sums, tiles, review
    return filter_gradient_program(design, cut, memory, steps, *parts)


def stored_filter_gradient(
    design: StoredFilterGradientDesign, cut: Cut, setting: Setting
) -> Program:
    """Plan both activations' transforms, and for each block one product at each point."""
    geometry, memory = design.geometry, Memory(setting)
    steps = _prechecks(design, memory, terms_check)
    sizes = design.levels(cut.brick, *cut.blocks.step[1:])
    outliers = _outliers(design, memory, sizes[0], cut.bricks, False)
    x, x_step = _store(design, memory, sizes[0], cut.bricks, outliers=outliers)
    dy, dy_step = _store(design, memory, sizes[1], cut.bricks)
    tiles = cut.bricks.total * math.prod(sizes[0].tiles)
    gradient = _gradient(design, memory, cut.blocks.step)
    product = _gradient_product(*sizes, tiles, gradient.sums.memory, design.vector)
    review = _review(design, memory, sizes, product, 1)
    algorithm = StoredFilterGradient(
        x,
        dy,
        design.points,
        product,
        gradient,
        cut.bricks,
        outliers,
        review,
        Filter.of(geometry, memory.array("dw")),
        PrefetchList.of(memory, gradient.sums.strides[0]),
    )
    whole = cut._replace(bricks=Bricks(geometry.positions, (1, 1, 1, 1)))
    steps += x_step, dy_step
    parts = algorithm, gradient.sums, tiles, review
    return filter_gradient_program(design, whole, memory, steps, *parts)
