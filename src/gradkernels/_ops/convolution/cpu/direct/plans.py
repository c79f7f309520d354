"""The scratch memory and the tables of the direct algorithm."""

import math

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.plan import Caution, Setting
from gradkernels._cpu.ahead import Wishlist
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.indexing import ceil_div, dense_strides, outer_sum
from gradkernels._cpu.product import Gathered, Panels, Product, panel_width
from gradkernels._cpu.program import Memory, Program, Step, table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.direct.canvas import Canvas
from gradkernels._ops.convolution.cpu.direct.designs import (
    DirectFilterGradientDesign,
    DirectForwardDesign,
)
from gradkernels._ops.convolution.cpu.direct.kernels import (
    DirectFilterGradient,
    DirectForward,
    FillWithBias,
    PackedFilter,
)
from gradkernels._ops.convolution.cpu.filters import Staging, packing_step, staged_inputs
from gradkernels._ops.convolution.cpu.geometry import Activation, Geometry
from gradkernels._ops.convolution.cpu.plans import filter_gradient_program, forward_program


def _taps_by_phase(geometry: Geometry) -> tuple[NumpyArray, NumpyArray]:
    """The taps' numbers in order of phase; and where in that each phase starts, and the last ends.

    A phase of the result sums over its own taps only. In this order those are neighbouring
    columns of the left matrix. Without a stride there is one phase.
    """
    phases = [sorted(set(axis.phases)) for axis in geometry.axes]
    along = zip(geometry.axes, phases, dense_strides(list(map(len, phases))), strict=True)
    phase_of_tap = outer_sum([np.searchsorted(all_, axis.phases) * n for axis, all_, n in along])
    return np.argsort(phase_of_tap, kind="stable"), np.cumsum(np.bincount(phase_of_tap + 1))


def _packed_filter(design: DirectForwardDesign, memory: Memory, order: NumpyArray) -> PackedFilter:
    """The product's right matrix, with its taps in `order`."""
    (groups, inputs, outputs), taps = design.geometry.channels, design.geometry.taps
    panel_stride = taps * inputs * design.panel
    group_stride = ceil_div(outputs, design.panel) * panel_stride
    packed, places = memory.shared(groups * group_stride), table(np.argsort(order))
    return PackedFilter(packed, group_stride, panel_stride, design.panel, taps, places)


def _background_step(result: Activation, view: View, memory: Memory) -> Step:
    """The step that gives every element of the result the value that a sum of no terms has."""
    size, bias = math.prod(result.sizes) * result.channels, memory.optional_array("bias")
    if bias is None:
        return clearing_step(view.memory, size)
    kernel = FillWithBias(view, result.sizes, result.channels, bias)
    return Step(kernel, math.prod(result.sizes[:WIDTH]), size / 2)


def forward(design: DirectForwardDesign, setting: Setting) -> Program:
    """Plan a forward or an input gradient as one matrix product for each brick.

    The left matrix is the source's patch, seen through two tables: it has a row for each position,
    and a column for each tap and input. The right one is the filter, which a first step packs.

    With a stride, each phase of the result takes the columns between two `edges`. Phases that have
    no taps are filled beforehand, and ones that overlap are added up on a `canvas`. In `wishes` a
    task lists the memory that the product fetches ahead.
    """
    geometry, layout, memory = design.geometry, design.layout, Memory(setting)
    cut = design.cut_for(setting.threads)
    source, result, positions, taps = layout.patches(memory, cut.bricks.shape, cut.blocks.step)
    order, phase_starts = _taps_by_phase(geometry)
    weights = _packed_filter(design, memory, order)
    staging = Staging.of(geometry, memory, staged_inputs(geometry, design.panel), design.panel)
    steps = [packing_step(geometry, staging, weights, design.filter_cycles)]

    # A thin layer's rows are vectors of positions, and its columns are planes of one channel.
    row, column = result.storage.strides[WIDTH], layout.vector
    if layout.thin:
        row, column = layout.vector, result.storage.strides[CHANNEL]
    product = Product(
        design.lanes,
        Gathered.of(source.packed, positions, taps.reshape(len(order), -1)[order].ravel()),
        Panels(weights.memory, weights.panel_stride, design.panel, layout.column),
        Panels(result.packed, design.panel_width * column, row, column),
        design.panel_width,
    )
    canvas = Canvas.of(memory, geometry, cut.bricks.shape, row) if design.scatters else None
    # Where a stride exceeds the filter, some phases of the input gradient have no taps.
    if not canvas and result.segments < math.prod(axis.result_stride for axis in geometry.axes):
        steps.append(_background_step(geometry.result, result.tensor, memory))
    wishes = Wishlist.of(memory, source.storage.size + result.segments * result.storage.size)
    edges = table(phase_starts * geometry.channels.inputs)
    algorithm = DirectForward(source, result, product, edges, weights, wishes, canvas)
    return forward_program(design, cut, memory, steps, algorithm)


def filter_gradient(design: DirectFilterGradientDesign, setting: Setting) -> Program:
    """Plan sums += x's patch × dy's patch. The forward's two tables change places."""
    layout, memory, cut = design.layout, Memory(setting), design.cut_for(setting.threads)
    (groups, inputs, outputs), vector = cut.blocks.step, layout.vector
    x, dy, positions, taps = layout.patches(memory, cut.brick, cut.blocks.step)
    halves: Shape = ()
    if design.in_pairs(cut.brick):
        half = len(positions) // 2
        halves = (int(positions[half]), half * dy.storage.strides[WIDTH])
        positions = positions[:half]
    left, columns = Gathered.of(x.packed, taps, positions), outputs // layout.column
    width, group_sums = panel_width(design.lanes, columns), left.row_count * outputs
    products = memory.scratch(groups * left.row_count * columns * vector)
    channel = dy.storage.strides[CHANNEL]
    if layout.thin:  # Each product is a vector, whose lanes are then added up.
        right = Panels(dy.packed, width * channel, vector, channel)
        sums = memory.scratch(groups * group_sums)
    else:
        right, sums = Panels(dy.packed, width * vector, dy.storage.strides[WIDTH], vector), products
    result = Panels(products, width * vector, columns * vector, vector)
    product = Product(design.lanes, left, right, result, width, in_pairs=bool(halves))
    group_strides = inputs * x.storage.strides[CHANNEL], outputs * channel, group_sums * vector
    wishes = Wishlist.of(memory, x.storage.size + dy.storage.size)
    algorithm = DirectFilterGradient(
        x, dy, product, group_strides, sums, groups * group_sums, wishes, halves
    )
    if layout.thin or any(size % side for size, side in zip(design.sizes, cut.brick, strict=True)):
        memory.fallback = Caution.STRICT  # The zeros past the positions could meet an infinity.
    view = View(sums, (group_sums, inputs * outputs, outputs, 1))
    return filter_gradient_program(design, cut, memory, [], algorithm, view, left.depth)
