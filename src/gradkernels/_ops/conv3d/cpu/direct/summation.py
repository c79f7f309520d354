"""The direct filter gradient.

    dw[tap, input][output] = Σ x[position + tap, input] · dy[position][output]

The rows of the product are taps and inputs, and its depth is a brick's positions.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution
from gradkernels._cpu import pairs
from gradkernels._cpu.ahead import Wishlist
from gradkernels._cpu.indexing import blocks, ceil_div, even_step
from gradkernels._cpu.jit import Pointer, loop, minimum, outlined, vector_lanes
from gradkernels._cpu.lanes import totals
from gradkernels._cpu.move import CHANNEL, WIDTH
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
from gradkernels._cpu.program import Memory
from gradkernels._ops.conv3d.cpu.direct.layout import Layout, source_channels
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.patches import Patch, pack, wish_for_patch
from gradkernels._ops.conv3d.cpu.summation import Built, Summation, Sums
from gradkernels._ops.conv3d.cpu.tasks import Block, Blocks, Brick

_MOST_SUMS = 1 << 16
"""float32 elements that a task accumulates in: a quarter of a megabyte."""

_PAIRING = 1.15
"""What pairing up bfloat16 multiplies the cost of packing by."""

_SHORT_RUN_TERMS = 4096
"""With fewer terms behind each run of a block in the filter, writing that run costs more than its
sums do. A block then takes a whole vector of inputs, if they are the filter's innermost axis."""

_WIDE_OUTPUTS = 128
_THIN_CHANNELS = 32
"""Of a block. Fewer would use only parts of the cache lines of a channels-last tensor."""


@dataclass(frozen=True)
class DirectAccumulator:
    """The product's result is [group][tap and input][column] of vectors."""

    x: Patch
    dy: Patch
    product: Product
    group_strides: Shape
    """In the product's three matrices."""
    sums: Sums
    wishes: Wishlist
    halves: Shape
    """If the product is in pairs: how far apart the brick's two halves are in `x` and in `dy`."""

    def begin(self) -> None:
        self.x.clear()
        self.dy.clear()

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        self.wishes.clear()
        product, (groups, _, outputs) = self.product, block.size
        sides = (self.x, source_channels(block, product.lanes)), (self.dy, block.result)
        for side, (patch, channels) in enumerate(sides):
            pack(patch, origin, *channels)
            if product.in_pairs:
                pairs.pair_up(patch.packed, patch.storage.size, self.halves[side])
            wish_for_patch(self.wishes, patch, following, *channels)
        for group in loop(groups):
            x, dy, sums = (group * stride for stride in self.group_strides)
            matrices = self.x.packed + x, self.dy.packed + dy, product.result.memory + sums
            ahead = self.wishes.ahead().share(group, groups)
            multiply(product.on(*matrices, outputs), fresh, ahead)

    def collect(self) -> None:
        if self.product.lanes is Lanes.DEPTH:
            _add_lanes(self.product.result.memory, self.sums.memory, self.sums.size)


@outlined
def _add_lanes(products: Pointer, sums: Pointer, size: int) -> None:
    lanes = vector_lanes()
    for first, count in blocks(size, lanes):
        vectors = [products.load((first + minimum(i, count - 1)) * lanes) for i in range(lanes)]
        sums.store(first, totals(vectors), count)


class DirectSummation(Summation):
    """The design of "direct", "thin" or "depthwise"."""

    def __init__(self, geometry: Geometry, lanes: Lanes, is_strict: bool) -> None:
        if is_strict and lanes is Lanes.DEPTH:
            raise DeclinedError("its vectors run on past the ends of rows, through zeros")
        self.geometry, self._lanes, self._layout = geometry, lanes, Layout(geometry, lanes)
        self.is_strict = is_strict
        self._pairs_pay = lanes is Lanes.COLUMNS and pairs.pays_for(geometry.source.dtype)
        self.blocks = Blocks(geometry.channels, self._largest_step())
        self.block_multiples = PerChannelAxis(1, self._layout.column, self._layout.column)

    def _largest_step(self) -> PerChannelAxis:
        whole, layout = self.geometry.channels, self._layout
        pairs_of_channels = (
            max(_MOST_SUMS // (self.geometry.taps * layout.lanes), 1) * layout.column
        )
        most = _THIN_CHANNELS if layout.thin else _WIDE_OUTPUTS
        outputs = even_step(whole.outputs, min(most, pairs_of_channels), layout.column)
        most_inputs = pairs_of_channels // outputs
        if not layout.thin:
            in_vectors = 2 * most_inputs >= layout.lanes and whole.inputs > layout.lanes
            inputs = even_step(whole.inputs, most_inputs, layout.lanes if in_vectors else 1)
            is_short = inputs * math.prod(self.geometry.positions) < _SHORT_RUN_TERMS
            if is_short and inputs < layout.lanes and self.geometry.filter.strides.inputs == 1:
                inputs = min(layout.lanes, whole.inputs)
                outputs = even_step(whole.outputs, pairs_of_channels // inputs, layout.lanes)
            return PerChannelAxis(1, inputs, outputs)
        inputs = even_step(whole.inputs, min(most_inputs, most))
        if (inputs, outputs) != whole[1:]:
            return PerChannelAxis(1, inputs, outputs)
        groups = even_step(whole.groups, min(most // max(inputs, outputs), most_inputs // inputs))
        return PerChannelAxis(groups, inputs, outputs)

    def least_cycles(self) -> float:
        (groups, inputs, outputs), layout = self.geometry.channels, self._layout
        depth = math.prod(self.geometry.positions) / (layout.lanes if layout.thin else 1)
        depth /= 2 if self._pairs_pay else 1
        rows, columns = self.geometry.taps * inputs, ceil_div(outputs, layout.column)
        products = groups * product_cycles(self._lanes, rows, columns, depth)
        return float(products + self.least_moving_cycles())

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        costs, in_pairs = self._layout.model(brick, step), self._in_pairs(brick)
        rows, columns = self.geometry.taps * step.inputs, step.outputs // self._layout.column
        depth = np.where(in_pairs, costs.positions / 2, costs.positions)
        packing = (costs.source_cycles + costs.result_cycles) * np.where(in_pairs, _PAIRING, 1)
        products = step.groups * product_cycles(self._lanes, rows, columns, depth)
        return packing + costs.slowdown * products

    def _in_pairs(self, brick: Brick) -> Any:
        """Each position goes with one in the brick's other half, if its outermost side is even."""
        if not self._pairs_pay:
            return False
        return functools.reduce(lambda side, inner: np.where(side > 1, side, inner), brick) % 2 == 0

    def collect_cycles(self, step: PerChannelAxis) -> float:
        sums = self.geometry.taps * step.groups * step.inputs * step.outputs
        return 4 * sums if self._layout.thin else 0

    def build(self, memory: Memory, brick: Shape, step: PerChannelAxis) -> Built:
        (groups, inputs, outputs), lanes = step, self._layout.lanes
        x, dy, positions, taps = self._layout.patches(memory, brick, step)
        halves: Shape = ()
        if self._in_pairs(brick):
            half = len(positions) // 2
            halves = int(positions[half]), half * dy.storage.strides[WIDTH]
            positions = positions[:half]
        left, columns = Gathered.of(x.packed, taps, positions), outputs // self._layout.column
        width, group_sums = panel_width(self._lanes, columns), left.row_count * outputs
        products = memory.scratch(groups * left.row_count * columns * lanes)
        channel = dy.storage.strides[CHANNEL]
        if self._layout.thin:
            right = Panels(dy.packed, width * channel, lanes, channel)
        else:
            right = Panels(dy.packed, width * lanes, dy.storage.strides[WIDTH], lanes)
        sums = Sums(
            memory.scratch(groups * group_sums) if self._layout.thin else products,
            (group_sums, inputs * outputs, outputs, 1),
            groups * group_sums,
        )
        group_strides = inputs * x.storage.strides[CHANNEL], outputs * channel, group_sums * lanes
        result = Panels(products, width * lanes, columns * lanes, lanes)
        product = Product(self._lanes, left, right, result, width, in_pairs=bool(halves))
        wishes = Wishlist.of(memory, x.storage.size + dy.storage.size)
        accumulator = DirectAccumulator(x, dy, product, group_strides, sums, wishes, halves)
        overhangs = any(size % side for size, side in zip(self.sizes, brick, strict=True))
        objection = memory.objection(Caution.STRICT) if overhangs or self._layout.thin else None
        return Built(accumulator, sums, ceil_div(left.depth, SHORT_SUM), [], objection)
