"""The scratch memory and the passes of Winograd's algorithm."""

import math

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._core.plan import Caution, Setting
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.indexing import dense_strides, odd_lines, outer_sum
from gradkernels._cpu.product import Gathered, Lanes, Panels, Product, panel_width
from gradkernels._cpu.program import Memory, Program, table
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.filters import packing_step, staged_inputs
from gradkernels._ops.convolution.cpu.plans import filter_gradient_program, forward_program
from gradkernels._ops.convolution.cpu.winograd.blanks import Occupancy
from gradkernels._ops.convolution.cpu.winograd.designs import (
    WinogradDesign,
    WinogradFilterGradientDesign,
    WinogradForwardDesign,
)
from gradkernels._ops.convolution.cpu.winograd.kernels import (
    FilterTransform,
    TransformedFilter,
    WinogradFilterGradient,
    WinogradForward,
)
from gradkernels._ops.convolution.cpu.winograd.survey import filter_survey, terms_survey
from gradkernels._ops.convolution.cpu.winograd.tiles import Role
from gradkernels._ops.convolution.cpu.winograd.transforms import Pass, Steps


def _filter_transform(
    design: WinogradDesign, memory: Memory, weights: TransformedFilter
) -> FilterTransform:
    """G along each axis in turn. The axes that are done have points, and the others taps."""
    run = staged_inputs(design.geometry, weights.panel) * weights.panel
    taps = [tiling.tile.taps for tiling in design.tilings]
    shapes = [(*design.points[:done], *taps[done:]) for done in range(4)]
    units = run, odd_lines(run), odd_lines(run), weights.point_stride
    strides = list(map(dense_strides, shapes, units))
    passes, first_taps = [], []
    for axis, tiling in enumerate(design.tilings):
        elements, points = (Steps.along(axis, strides[axis + done]) for done in (0, 1))
        first_taps.append((taps[axis] - 1) * elements.within if tiling.is_flipped else 0)
        if tiling.is_flipped:
            elements = elements._replace(within=-elements.within)
        first, second = (*design.points[:axis], *taps[axis + 1 :])
        passes.append(Pass.of(tiling.tile, Role.FILTER, (first, second), run, elements, points))
    near, far = (memory.scratch(math.prod(shapes[done]) * units[done]) for done in (1, 2))
    return FilterTransform(weights, tuple(passes), tuple(first_taps), (near, far))


def forward(design: WinogradForwardDesign, setting: Setting) -> Program:
    """Plan a survey of the filter, its transform, and a product at each point of each brick."""
    geometry, panel, vector = design.geometry, design.panel, design.vector
    memory, cut = Memory(setting), design.cut_for(setting.threads)
    (groups, inputs, outputs), step = geometry.channels, cut.blocks.step
    sizes = design.levels(cut.brick, inputs, min(step.outputs, outputs))
    source, result = (levels.allocate(memory) for levels in sizes)
    group_stride = math.prod(design.points) * design.point_stride
    packed = memory.shared(groups * group_stride)
    weights = TransformedFilter(packed, group_stride, design.point_stride, inputs * panel, panel)
    transform = _filter_transform(design, memory, weights)
    steps = [packing_step(geometry, memory, panel, transform, design.filter_cycles)]
    tiles = np.arange(math.prod(sizes[0].tiles)) * source.pitch
    product = Product(
        Lanes.COLUMNS,
        Gathered.of(source.buffers[2], tiles, np.arange(inputs)),
        Panels(packed, weights.panel_stride, panel, vector),
        Panels(result.buffers[2], panel, result.pitch, vector),
        panel // vector,
    )
    ahead = Ahead.contiguous(inputs * step.outputs)
    occupancy = Occupancy.of(memory, tuple(sizes[0].sides), design.tilings)
    if objection := None if setting.forced else memory.objection(Caution.DIRECT):
        steps.insert(0, filter_survey(geometry, memory, objection))
    parts = source, result, design.points, product, weights, ahead, occupancy, objection
    return forward_program(design, cut, memory, steps, WinogradForward(*parts))


def _passes_back(design: WinogradDesign, point_stride: int, run: int) -> tuple[Pass, ...]:
    """Gᵀ along each axis in turn, in place: an axis's taps take the places of its first points."""
    taps, passes = [tiling.tile.taps for tiling in design.tilings], []
    for axis, tiling in enumerate(design.tilings):
        first, second = (*taps[:axis], *design.points[axis + 1 :])
        steps = Steps.along(axis, dense_strides(design.points, point_stride))
        passes.append(Pass.of(tiling.tile, Role.FILTER, (first, second), run, steps, steps))
    return tuple(passes)


def _tap_offsets(design: WinogradDesign, point_stride: int, phase_stride: int) -> NumpyArray:
    """Where those leave each tap. Tap k is the tile's tap k // stride in phase k % stride."""
    points = dense_strides(design.points, point_stride)
    rows = dense_strides([len(tiling.shifts) for tiling in design.tilings], phase_stride)
    offsets = []
    for axis, taps in enumerate(design.geometry.axes):
        tap, phase = np.divmod(np.arange(len(taps.shifts)), taps.source_stride)
        offsets.append(tap * points[axis] + phase * rows[axis])
    return outer_sum(offsets)


def filter_gradient(design: WinogradFilterGradientDesign, setting: Setting) -> Program:
    """Plan a survey of the terms, and then sums at each point over the tiles of all bricks."""
    geometry, memory, cut = design.geometry, Memory(setting), design.cut_for(setting.threads)
    (_, inputs, outputs), vector = cut.blocks.step, design.vector
    x_sizes, dy_sizes = design.levels(cut.brick, inputs, outputs)
    x, tiles = x_sizes.allocate(memory), math.prod(x_sizes.tiles)
    rows, width = design.phases * inputs, panel_width(Lanes.COLUMNS, outputs // vector)
    left = Gathered.of(x.buffers[2], np.arange(rows), np.arange(tiles) * x.pitch)
    point_stride, size = odd_lines(left.row_count * outputs), geometry.taps * inputs * outputs
    products = memory.scratch(math.prod(design.points) * point_stride)
    sums = View(memory.scratch(size), (size, inputs * outputs, outputs, 1))
    dy = dy_sizes.allocate(memory)
    right = Panels(dy.buffers[2], width * vector, dy.pitch, vector)
    result = Panels(products, width * vector, outputs, vector)
    algorithm = WinogradFilterGradient(
        x,
        dy,
        design.points,
        Product(Lanes.COLUMNS, left, right, result, width),
        point_stride,
        Ahead.contiguous(rows * outputs),
        _passes_back(design, point_stride, rows * outputs),
        table(_tap_offsets(design, point_stride, inputs * outputs)),
        sums,
    )
    objection = None if setting.forced else memory.objection(Caution.DIRECT)
    steps = [terms_survey(geometry, memory, objection)] if objection else []
    return filter_gradient_program(design, cut, memory, steps, algorithm, sums, tiles)
