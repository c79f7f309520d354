"""The scratch memory and the tables of the direct algorithm."""

import math
import operator

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Caution, Setting
from gradkernels._cpu.ahead import PrefetchList
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.indexing import ceil_div, dense_strides, even_step
from gradkernels._cpu.product import SHORT_SUM, Arithmetic, Gathered, Panels, Product, panel_width
from gradkernels._cpu.program import Memory, Program, Step, table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.direct.designs import (
    DirectFilterGradientDesign,
    DirectForwardDesign,
)
from gradkernels._ops.convolution.cpu.direct.kernels import (
    DirectFilterGradient,
    DirectForward,
    FillWithBias,
)
from gradkernels._ops.convolution.cpu.direct.layout import Along, Layout, SourcePatch
from gradkernels._ops.convolution.cpu.direct.placement import AT_ONCE, Placed, Rows
from gradkernels._ops.convolution.cpu.direct.routes import Route
from gradkernels._ops.convolution.cpu.direct.runs import EVERYWHERE, AxisRun, Runs, Span, TapOrder
from gradkernels._ops.convolution.cpu.direct.sliding import Sliding
from gradkernels._ops.convolution.cpu.direct.weights import PackedFilter
from gradkernels._ops.convolution.cpu.filters import Staging, packing_step, staged_inputs
from gradkernels._ops.convolution.cpu.geometry import FeatureMap
from gradkernels._ops.convolution.cpu.kernels import FiniteReview
from gradkernels._ops.convolution.cpu.patches import Patch
from gradkernels._ops.convolution.cpu.plans import filter_gradient_program, forward_program
from gradkernels._ops.convolution.cpu.tasks import Cut

_PACKED_INPUTS, _PACKED_ELEMENTS = 256, 1 << 18
"""The most inputs and weights in a task that packs the filter. Short pieces are slow to fetch."""

_MOST_TAPS_IN_TURN = 9
"""The most taps whose rows are written in turn, if they are innermost. More are staged."""


def _depth_order(design: DirectForwardDesign) -> tuple[NumpyArray, NumpyArray]:
    """The place of each tap's first input along the products' depth, and the step to the next."""
    starts, sizes, within = TapOrder.of(design.route.runs)
    if design.layout.thin:
        return starts * design.chunk + within, sizes
    return (starts + within) * design.chunk, np.ones_like(sizes)


def _packed_filter(
    design: DirectForwardDesign, memory: Memory, panel: int, firsts: NumpyArray, steps: NumpyArray
) -> PackedFilter:
    """The product's right matrix, with its rows in the order of the depth."""
    (groups, inputs, outputs), taps = design.geometry.channels, design.geometry.taps
    chunk, filter = design.chunk, design.geometry.filter
    is_in_order = (firsts == np.arange(taps) * chunk).all() and (chunk == 1 or steps.max() == 1)
    is_crowded = filter.tap_stride == 1 and taps > _MOST_TAPS_IN_TURN
    rows = panel, chunk, table(np.c_[firsts, steps]), int(is_in_order and not is_crowded)
    if design.along is Along.INPUTS:
        across = panel * filter.strides.outputs
        return PackedFilter(memory.array("filter"), filter.strides.groups, across, 1, *rows)
    if design.packs_in_task:
        return PackedFilter(memory.scratch(taps * chunk * panel), 0, 0, 0, *rows)
    group, across, down = dense_strides((groups, ceil_div(outputs, panel), inputs), taps * panel)
    return PackedFilter(memory.shared(groups * group), group, across, down, *rows)


def _placed(
    layout: Layout, route: Route, chunk: int, memory: Memory, cut: Cut
) -> tuple[SourcePatch, Placed, Placed]:
    brick, step = cut.bricks.shape, cut.blocks.step._replace(inputs=chunk)
    x = layout.source(memory, brick, step, route.reads_in_place)
    channels = step.groups * step.outputs
    y = layout.result(memory, x, brick, channels, route.interleaved, route.writes_in_place)
    along = zip(y.storage.strides, y.origin_scales, y.steps, strict=False)
    strides = tuple([stride * scale // spacing for stride, scale, spacing in along])
    if layout.thin:
        strides = *strides[:2], 0, layout.vector
    source, result = (
        Rows(memory.scratch(math.prod(x.sides) + AT_ONCE, DType.INT64), between)
        for between in (x.strides, strides)
    )
    return (
        x,
        Placed(x.patch, int(route.reads_in_place), source),
        Placed(y, int(route.writes_in_place), result),
    )


def _runs(design: DirectForwardDesign, result: Patch) -> Runs:
    """The runs as tables. A thin layer's rows are vectors that cover planes of the brick."""
    axes = [[AxisRun((0,), 0, Span(0, design.geometry.positions[0]))], *design.route.runs]
    for axis in (2, WIDTH) if design.layout.thin else ():
        axes[axis] = [run._replace(positions=EVERYWHERE) for run in axes[axis]]
    interleaved = False, *design.route.interleaved
    return Runs.of(axes, tuple(map(operator.mul, result.storage.strides, interleaved)))


def _background_step(result: FeatureMap, view: View, memory: Memory) -> Step:
    """The step that gives every element of the result the value that a sum of no terms has."""
    size, bias = math.prod(result.sizes) * result.channels, memory.optional_array("bias")
    if bias is None:
        return clearing_step(view.memory, size)
    kernel = FillWithBias(view, result.sizes, result.channels, bias)
    return Step(kernel, math.prod(result.sizes[:WIDTH]), size / 2)


def forward(design: DirectForwardDesign, cut: Cut, setting: Setting) -> Program:
    """Plan a forward or an input gradient as a matrix product for each brick and run.

    The left matrix is the source, seen through two tables: it has a row for each position, and a
    column for each tap and input. The right one is the filter, which a first step packs, or each
    task. Phases of the result that have no taps, and no place in a patch, are filled beforehand.
    """
    geometry, layout, memory = design.geometry, design.layout, Memory(setting)
    inputs = design.chunk
    x, source, result = _placed(layout, design.route, inputs, memory, cut)
    firsts, between = _depth_order(design)
    depth = np.empty(x.taps.size, int)
    depth[firsts[:, None] + between[:, None] * np.arange(inputs)] = x.taps
    panel = cut.blocks.step.outputs if design.along is Along.GROUPS else design.panel
    weights = _packed_filter(design, memory, panel, firsts, between)
    staging = Staging.of(geometry, memory, staged_inputs(geometry, panel), panel)
    steps = []
    if design.filter_cycles:
        most = min(_PACKED_INPUTS, _PACKED_ELEMENTS // (geometry.taps * panel))
        part = even_step(inputs, most, staging.inputs)
        if inputs < geometry.channels.inputs:  # A task must stay within a chunk.
            part = math.gcd(part, inputs) if part % 16 == inputs % 16 == 0 else inputs
        steps.append(packing_step(geometry, staging, weights, part, design.filter_cycles))
    if design.route.leaves_gaps:
        steps.append(_background_step(geometry.result, result.patch.tensor, memory))

    terms: Product | Sliding
    if design.along is Along.GROUPS:
        terms = Sliding.of(memory, geometry, design.route.runs, depth, panel)
    else:
        # A thin layer's rows are vectors of positions, and its columns are planes of one channel.
        column = result.patch.storage.strides[CHANNEL] if layout.thin else layout.vector
        across = geometry.filter.strides.outputs if design.along is Along.INPUTS else layout.column
        terms = Product(
            Arithmetic(design.lanes, design.in_pairs),
            Gathered(x.patch.packed, source.rows.offsets, result.rows.offsets, 0, table(depth), 0),
            Panels(weights.memory, weights.panel_stride, panel, across),
            Panels(result.patch.packed, design.panel_width * column, 1, column),
            design.panel_width,
        )
    groups, _, outputs = cut.blocks.step
    channels = groups * max(inputs, outputs)
    wished = channels * (x.patch.points + result.patch.points)
    wished += design.packs_in_task * geometry.taps * inputs * panel
    algorithm = DirectForward(
        source,
        result,
        x.sides,
        _runs(design, result.patch),
        design.along,
        terms,
        weights,
        staging if design.packs_in_task else None,
        int(design.route.reads_padding),
        int(design.route.adds_up),
        memory.scratch(groups * outputs + layout.vector),
        PrefetchList.of(memory, wished),
    )
    return forward_program(design, cut, memory, steps, algorithm)


def _summing_product(
    design: DirectFilterGradientDesign, memory: Memory, cut: Cut, x: SourcePatch, dy: Patch
) -> tuple[Product, Shape, Shape]:
    """A filter gradient's product, its strides between groups, and any distances between pairs."""
    layout, (groups, inputs, outputs) = design.layout, cut.blocks.step
    positions, taps, vector = x.positions, x.taps.ravel(), layout.vector
    halves: Shape = ()
    if design.in_pairs(cut.brick):
        half = len(positions) // 2
        halves = (int(positions[half]), half * dy.storage.strides[WIDTH])
        positions = positions[:half]
    left, columns = Gathered.of(x.patch.packed, taps, positions), outputs // layout.column
    width, channel = panel_width(design.lanes, columns), dy.storage.strides[CHANNEL]
    products = memory.scratch(groups * (group_products := len(taps) * columns * vector))
    if layout.thin:  # Each product is a vector, whose lanes are then added up.
        right = Panels(dy.packed, width * channel, vector, channel)
    else:
        right = Panels(dy.packed, width * vector, dy.storage.strides[WIDTH], vector)
    result = Panels(products, width * vector, columns * vector, vector)
    product = Product(Arithmetic(design.lanes, bool(halves)), left, right, result, width)
    strides = inputs * x.patch.storage.strides[CHANNEL], outputs * channel, group_products
    return product, strides, halves


def filter_gradient(design: DirectFilterGradientDesign, cut: Cut, setting: Setting) -> Program:
    """Plan sums += x's patch × dy's patch. The forward's two tables change places."""
    geometry, route, memory = design.geometry, design.route, Memory(setting)
    groups, inputs, outputs = cut.blocks.step
    source, x, dy = _placed(design.layout, route, inputs, memory, cut)
    group_sums, slides = geometry.taps * inputs * outputs, design.along is Along.GROUPS
    terms: Product | Sliding
    if slides:
        offsets, strides, halves = source.taps.ravel(), Shape(), Shape()
        terms = Sliding.of(memory, geometry, route.runs, offsets, outputs, design.is_strict)
        tiles = math.prod(cut.brick[:WIDTH]) * ceil_div(cut.brick[WIDTH], terms.windows.lengths[0])
        sums, depth = memory.scratch(group_sums), tiles * SHORT_SUM
    else:
        terms, strides, halves = _summing_product(design, memory, cut, source, dy.patch)
        sums = memory.scratch(groups * group_sums) if design.layout.thin else terms.result.memory
        depth = terms.left.depth
    is_one_row = geometry.is_one_row and design.along is Along.OUTPUTS and not halves
    wished = design.layout.block_sources(cut.blocks.step) * x.patch.points
    algorithm = DirectFilterGradient(
        x,
        dy,
        cut.brick,
        geometry.positions,
        terms,
        strides,
        sums,
        groups * group_sums,
        (int(route.reads_padding), int(not slides)),
        int(is_one_row),
        PrefetchList.of(memory, wished + groups * outputs * dy.patch.points),
        halves,
    )
    overhangs = any(size % side for size, side in zip(design.sizes, cut.brick, strict=True))
    review = None
    if not design.is_strict and (
        design.along is not Along.OUTPUTS or (overhangs and not is_one_row)
    ):
        # The zeros past the positions could meet an infinity.
        review = FiniteReview(geometry.taps, memory.objection(Caution.STRICT))
    view = View(sums, (group_sums, inputs * outputs, outputs, 1))
    return filter_gradient_program(design, cut, memory, [], algorithm, view, depth, review)
