"""The Winograd forward and input gradient: y = Aᵀ Σ (Bx ⊙ Gw), the sum running over inputs.

At each point, the rows of the product are a brick's tiles and its depth is the inputs.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.indexing import ceil_div, dense_strides, even_step, odd_lines
from gradkernels._cpu.jit import Pointer, loop, vector_lanes, when
from gradkernels._cpu.product import (
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
    panel_width,
    product_cycles,
)
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.conv3d.cpu.correlation import Correlation, Correlator, Work
from gradkernels._ops.conv3d.cpu.filters import packing_step, staged_inputs
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.patches import Patch
from gradkernels._ops.conv3d.cpu.tasks import Block, Blocks, Brick
from gradkernels._ops.conv3d.cpu.winograd import blanks, costs
from gradkernels._ops.conv3d.cpu.winograd.levels import Levels, Staircase, tile_counts
from gradkernels._ops.conv3d.cpu.winograd.survey import filter_survey
from gradkernels._ops.conv3d.cpu.winograd.tiles import Role, Tiling
from gradkernels._ops.conv3d.cpu.winograd.transforms import Pass, Side, to_points

_MOST_OUTPUTS = 256
"""Of a block."""

_MOST_WEIGHT_BYTES = 128 << 20
"""Of the transformed filter. A larger one may take 2.5 times the float32 filter: the least tile."""


@dataclass(frozen=True)
class Weights:
    """The filter at the points: [group][point][panel][input][panel's outputs]."""

    memory: Pointer
    group_stride: int
    point_stride: int
    panel_stride: int
    panel: int
    """The outputs in one."""

    def start(self, block: Block) -> Pointer:
        panel = block.first.outputs // self.panel
        return self.memory + (block.first.groups * self.group_stride + panel * self.panel_stride)


@dataclass(frozen=True)
class FilterTransform:
    """G along the depth, the height and the width, through two buffers."""

    weights: Weights
    passes: tuple[Pass, ...]
    first_taps: Shape
    """For each pass, where the tap lies that G takes first."""
    between: tuple[Pointer, Pointer]

    def place(self, staged: Pointer, tap_stride: int, block: Block) -> None:
        result = self.weights.start(block) + block.first.inputs * self.weights.panel
        arrays, run = (staged, *self.between, result), block.size.inputs * self.weights.panel
        for axis, along in enumerate(self.passes):
            source = arrays[axis] + self.first_taps[axis]
            to_points(along._replace(run=run), source, arrays[axis + 1])


@dataclass(frozen=True)
class WinogradCorrelator:
    """The source descends through its levels while the result ascends through its own."""

    source: Levels
    result: Levels
    points: Shape
    product: Product
    weights: Weights
    ahead: Ahead
    occupancy: blanks.Occupancy
    objection: Pointer | None

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        # After an objection the call starts anew, so the remaining tasks have nothing to do.
        with when(self.objection[0] == 0 if self.objection else True):
            self._compute(work, bias)

    def _compute(self, work: Work, bias: Pointer | None) -> None:
        source, result, weights, (origin, block) = self.source, self.result, self.weights, work
        depth, height, width = self.points
        with when(block.size.inputs % vector_lanes() > 0):
            source.slab.clear()  # What the spare lanes hold could be subnormal, and slow.
        source.load(origin, block.source, functools.partial(blanks.note, self.occupancy))
        blanks.add_windows(self.occupancy)
        for d in loop(depth):
            source.descend(0, d)
            for h in loop(height):
                source.descend(1, h)
                for w in loop(width):
                    point = (d * height + h) * width + w
                    right = weights.start(block) + point * weights.point_stride
                    matrices = source.at(2, w), right, result.at(2, w)
                    product = self.product.on(*matrices, block.size.outputs)
                    multiply(product, True, self.ahead.at(right + weights.point_stride))
                result.ascend(1, h)
            result.ascend(0, d)

        def finish(corner: Shape, slab: Patch) -> None:
            blanks.finish(self.occupancy, corner, slab, block.size.outputs, bias, self.objection)

        result.store(origin, block.result, finish)


class WinogradCorrelation(Correlation):
    """The design for one choice of tiles."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        if any(tiling.stride > 1 for tiling in tilings):
            raise DeclinedError("the convolution is strided")
        self.geometry, self._tilings, self._lanes = geometry, tilings, target.current().lanes
        self._points = tuple(tiling.tile.points for tiling in tilings)
        self.units = 1, *(tiling.stretch for tiling in tilings)
        self.label = costs.label(tilings)
        whole = geometry.channels
        self._panel = panel_width(Lanes.COLUMNS, ceil_div(whole.outputs, self._lanes)) * self._lanes
        outputs = even_step(whole.outputs, _MOST_OUTPUTS, self._panel)
        self.blocks = Blocks(whole, PerChannelAxis(1, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self._panel)
        weights = math.prod(self._points) * math.prod(whole)
        self._fetching_cycles = costs.fetching_cycles(weights)
        writing = weights / self._lanes * (2 + costs.cycles_per_vector(weights))
        self.filter_cycles = 1000 * whole.groups + writing
        padded_outputs = ceil_div(whole.outputs, self._panel) * self._panel
        self._point_stride = odd_lines(whole.inputs * padded_outputs)
        stored = whole.groups * math.prod(self._points) * self._point_stride
        if 4 * stored > max(_MOST_WEIGHT_BYTES, 10 * geometry.filter.size):
            self.filter_cycles = math.inf

    def _staircases(self, brick: Brick, step: PerChannelAxis) -> tuple[Staircase, Staircase]:
        outputs = min(step.outputs, self.geometry.channels.outputs)
        return (
            Staircase(self.geometry.source, Role.SOURCE, self._tilings, brick, step.inputs),
            Staircase(self.geometry.result, Role.RESULT, self._tilings, brick, outputs),
        )

    def least_cycles(self) -> float:
        groups, inputs, outputs = self.geometry.channels
        tiles = costs.total_tiles(self.geometry, self._tilings)
        columns = ceil_div(outputs, self._lanes)
        product = product_cycles(Lanes.COLUMNS, tiles, columns, inputs)
        vectors = tiles * (ceil_div(inputs, self._lanes) + columns)
        at_a_point = product + vectors * costs.LEAST_CYCLES_PER_VECTOR
        arithmetic = groups * math.prod(self._points) * at_a_point
        return float(self.filter_cycles + arithmetic + self.least_moving_cycles())

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        source, result = self._staircases(brick, step)
        tiles, columns = math.prod(tile_counts(self._tilings, brick)), result.pitch // self._lanes
        product = product_cycles(Lanes.COLUMNS, tiles, columns, step.inputs)
        fetching = step.inputs * columns * self._fetching_cycles
        transforms = costs.transform_cycles(source, result) + costs.refusal(source, result)
        return transforms + math.prod(self._points) * (product + fetching)

    def build(
        self, memory: Memory, brick: Shape, step: PerChannelAxis
    ) -> tuple[Correlator, list[Step]]:
        groups, inputs, _ = self.geometry.channels
        staircases = self._staircases(brick, step)
        source, result = (staircase.levels(memory) for staircase in staircases)
        tiles = math.prod(tile_counts(self._tilings, brick))
        left = Gathered.of(source.buffers[2], np.arange(tiles) * source.pitch, np.arange(inputs))
        panel_stride = inputs * self._panel
        group_stride = math.prod(self._points) * self._point_stride
        packed = memory.shared(groups * group_stride)
        weights = Weights(packed, group_stride, self._point_stride, panel_stride, self._panel)
        transform = self._filter_transform(memory, weights)
        packing = packing_step(self.geometry, memory, self._panel, transform, self.filter_cycles)
        right = Panels(packed, panel_stride, self._panel, self._lanes)
        products = Panels(result.buffers[2], self._panel, result.pitch, self._lanes)
        width, ahead = self._panel // self._lanes, Ahead.contiguous(inputs * step.outputs)
        product = Product(Lanes.COLUMNS, left, right, products, width)
        occupancy = blanks.Occupancy.of(memory, tuple(staircases[0].sides), self._tilings)
        objection = None if memory.setting.forced else memory.objection(Caution.DIRECT)
        survey = [filter_survey(self.geometry, memory, objection)] if objection else []
        parts = source, result, self._points, product, weights, ahead, occupancy, objection
        return WinogradCorrelator(*parts), [*survey, packing]

    def _filter_transform(self, memory: Memory, weights: Weights) -> FilterTransform:
        run = staged_inputs(self.geometry, self._panel) * self._panel
        taps = [tiling.tile.taps for tiling in self._tilings]
        shapes = [(*self._points[:done], *taps[done:]) for done in range(4)]
        units = run, odd_lines(run), odd_lines(run), weights.point_stride
        strides = list(map(dense_strides, shapes, units))
        passes, first_taps = [], []
        for axis, tiling in enumerate(self._tilings):
            elements, points = (Side.along(axis, strides[axis + done]) for done in (0, 1))
            first_taps.append((taps[axis] - 1) * elements.step if tiling.is_flipped else 0)
            if tiling.is_flipped:
                elements = elements._replace(step=-elements.step)
            first, second = (*self._points[:axis], *taps[axis + 1 :])
            passes.append(Pass.of(tiling.tile, Role.FILTER, (first, second), run, elements, points))
        near, far = (memory.scratch(math.prod(shapes[done]) * units[done]) for done in (1, 2))
        return FilterTransform(weights, tuple(passes), tuple(first_taps), (near, far))
