"""The Winograd filter gradient: dw = Gᵀ Σ (Bx ⊙ A dy), the sum running over tiles.

At each point, the rows of the product are inputs and its depth is a brick's tiles. The sums stay at
the points, [point][phase][input][output], and only they are transformed back.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.plan import Caution
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.indexing import ceil_div, dense_strides, even_step, odd_lines, outer_sum
from gradkernels._cpu.jit import Pointer, loop, vector_lanes
from gradkernels._cpu.product import (
    SHORT_SUM,
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
    panel_width,
    product_cycles,
)
from gradkernels._cpu.program import Memory, table
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.summation import Built, Summation, Sums
from gradkernels._ops.conv3d.cpu.tasks import Block, Blocks, Brick
from gradkernels._ops.conv3d.cpu.winograd import costs
from gradkernels._ops.conv3d.cpu.winograd.levels import Levels, Staircase, tile_counts
from gradkernels._ops.conv3d.cpu.winograd.survey import terms_survey
from gradkernels._ops.conv3d.cpu.winograd.tiles import Role, Tiling, phases
from gradkernels._ops.conv3d.cpu.winograd.transforms import Pass, Side, from_points

_MOST_CHANNELS = 64
"""On each side of a block with a 3-D filter. Larger ones repeat fewer transforms, but their sums
leave the caches."""


@dataclass(frozen=True)
class WinogradAccumulator:
    """The product's result has a matrix for each point."""

    x: Levels
    dy: Levels
    points: Shape
    product: Product
    point_stride: int
    ahead: Ahead
    back: tuple[Pass, ...]
    taps: Pointer
    """Where the passes `back` leave each tap."""
    sums: Sums

    def begin(self) -> None:
        self.x.slab.clear()
        self.dy.slab.clear()

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        x, dy, (depth, height, width) = self.x, self.dy, self.points
        x.load(origin, block.source)
        dy.load(origin, block.result)
        for d in loop(depth):
            x.descend(0, d)
            dy.descend(0, d)
            for h in loop(height):
                x.descend(1, h)
                dy.descend(1, h)
                for w in loop(width):
                    point = (d * height + h) * width + w
                    sums = self.product.result.memory + point * self.point_stride
                    product = self.product.on(x.at(2, w), dy.at(2, w), sums, block.size.outputs)
                    multiply(product, fresh, self.ahead.at(sums + self.point_stride))

    def collect(self) -> None:
        products = self.product.result.memory
        for along in self.back:
            from_points(along, products, products)
        _, size, _, _ = self.sums.strides
        for tap in loop(self.sums.size // size):
            for offset in loop(0, size, vector_lanes()):
                self.sums.memory.store(tap * size + offset, products.load(self.taps[tap] + offset))


class WinogradSummation(Summation):
    """The design for one choice of tiles."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        self.geometry, self._tilings, self._lanes = geometry, tilings, target.current().lanes
        self._points = tuple(tiling.tile.points for tiling in tilings)
        self.units = 1, *(tiling.stretch for tiling in tilings)
        self.label = costs.label(tilings)
        whole, points = geometry.channels, math.prod(self._points)
        most = _MOST_CHANNELS * (1 if points > 36 else 2 if points > 6 else 4)
        self._phases = phases(tilings)
        multiple = self._lanes if self._phases * self._lanes <= 2 * most else 1
        inputs = min(even_step(whole.inputs, most // self._phases, multiple), whole.inputs)
        outputs = even_step(whole.outputs, most, self._lanes)
        self.blocks = Blocks(whole, PerChannelAxis(1, inputs, outputs))
        self.block_multiples = PerChannelAxis(1, self._lanes, self._lanes)

    def _staircases(self, brick: Brick, step: PerChannelAxis) -> tuple[Staircase, Staircase]:
        return (
            Staircase(self.geometry.source, Role.SOURCE, self._tilings, brick, step.inputs),
            Staircase(self.geometry.result, Role.RESULT, self._tilings, brick, step.outputs),
        )

    def _sum_vectors(self, step: PerChannelAxis) -> int:
        return math.prod(self._points) * self._phases * step.inputs * step.outputs // self._lanes

    def least_cycles(self) -> float:
        (groups, inputs, outputs), lanes = self.geometry.channels, self._lanes
        tiles, rows = costs.total_tiles(self.geometry, self._tilings), self._phases * inputs
        columns = ceil_div(outputs, lanes)
        product = product_cycles(Lanes.COLUMNS, rows, columns, tiles)
        vectors = tiles * (ceil_div(rows, lanes) + columns) + rows * columns
        at_a_point = product + vectors * costs.LEAST_CYCLES_PER_VECTOR
        return float(groups * math.prod(self._points) * at_a_point + self.least_moving_cycles())

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        tiles, vectors = math.prod(tile_counts(self._tilings, brick)), self._sum_vectors(step)
        rows, columns = self._phases * step.inputs, step.outputs // self._lanes
        product = product_cycles(Lanes.COLUMNS, rows, columns, tiles)
        x, dy = self._staircases(brick, step)
        transforms = costs.transform_cycles(x, dy) + costs.refusal(x, dy, vectors * self._lanes)
        fetching = vectors * costs.fetching_cycles(vectors * self._lanes)
        return transforms + math.prod(self._points) * product + fetching

    def collect_cycles(self, step: PerChannelAxis) -> float:
        vectors = self._sum_vectors(step)
        return float(vectors * costs.cycles_per_vector(vectors * self._lanes))

    def build(self, memory: Memory, brick: Shape, step: PerChannelAxis) -> Built:
        (_, inputs, outputs), lanes = step, self._lanes
        x, dy = self._staircases(brick, step)
        x_levels, tiles = x.levels(memory), math.prod(tile_counts(self._tilings, brick))
        rows, width = self._phases * inputs, panel_width(Lanes.COLUMNS, outputs // lanes)
        left = Gathered.of(x_levels.buffers[2], np.arange(rows), np.arange(tiles) * x.pitch)
        point_stride = odd_lines(left.row_count * outputs)
        products = memory.scratch(math.prod(self._points) * point_stride)
        size = self.geometry.taps * inputs * outputs
        sums = Sums(memory.scratch(size), (0, inputs * outputs, outputs, 1), size)
        dy_levels = dy.levels(memory)
        right = Panels(dy_levels.buffers[2], width * lanes, dy.pitch, lanes)
        result = Panels(products, width * lanes, outputs, lanes)
        accumulator = WinogradAccumulator(
            x_levels,
            dy_levels,
            self._points,
            Product(Lanes.COLUMNS, left, right, result, width),
            point_stride,
            Ahead.contiguous(rows * outputs),
            self._back(point_stride, rows * outputs),
            table(self._tap_offsets(point_stride, inputs * outputs)),
            sums,
        )
        objection = None if memory.setting.forced else memory.objection(Caution.DIRECT)
        survey = [terms_survey(self.geometry, memory, objection)] if objection else []
        return Built(accumulator, sums, ceil_div(tiles, SHORT_SUM), survey, objection)

    def _back(self, point_stride: int, run: int) -> tuple[Pass, ...]:
        """Gᵀ along each axis in turn, in place."""
        taps, passes = [tiling.tile.taps for tiling in self._tilings], []
        for axis, tiling in enumerate(self._tilings):
            first, second = (*taps[:axis], *self._points[axis + 1 :])
            side = Side.along(axis, dense_strides(self._points, point_stride))
            passes.append(Pass.of(tiling.tile, Role.FILTER, (first, second), run, side, side))
        return tuple(passes)

    def _tap_offsets(self, point_stride: int, phase_stride: int) -> NumpyArray:
        """Along an axis, tap k is the tile's tap k // stride in phase k % stride."""
        points = dense_strides(self._points, point_stride)
        rows = dense_strides([len(tiling.shifts) for tiling in self._tilings], phase_stride)
        offsets = []
        for axis, taps in enumerate(self.geometry.axes):
            tap, phase = np.divmod(np.arange(len(taps.shifts)), taps.source_stride)
            offsets.append(tap * points[axis] + phase * rows[axis])
        return outer_sum(offsets)
