"""The direct forward and input gradient.

    y[position][output] = Σ x[position + tap, input] · w[tap, input][output]

The rows of the product are a brick's positions, and its depth is the taps and inputs. The input
gradient of a strided convolution is one such product for each phase, over that phase's taps.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import Wishlist
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.indexing import (
    ceil_div,
    covering_vectors,
    dense_strides,
    even_step,
    outer_sum,
    unravel,
)
from gradkernels._cpu.jit import Pointer, loop
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import CHANNEL, WIDTH, View, move
from gradkernels._cpu.product import (
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
    panel_width,
    product_cycles,
)
from gradkernels._cpu.program import Memory, Step, table
from gradkernels._ops.conv3d.cpu.correlation import Correlation, Correlator, Work
from gradkernels._ops.conv3d.cpu.direct.canvas import Canvas, add_phase, canvas_sides
from gradkernels._ops.conv3d.cpu.direct.layout import Layout, source_channels
from gradkernels._ops.conv3d.cpu.filters import packing_step
from gradkernels._ops.conv3d.cpu.geometry import Activation, Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.patches import (
    Patch,
    add_bias,
    moving_cycles,
    overflow,
    pack,
    unpack,
    wish_for_patch,
)
from gradkernels._ops.conv3d.cpu.tasks import Block, Blocks, Brick

_WIDE_OUTPUTS = 256
_THIN_CHANNELS = 32
"""Of a block."""

_CANVAS_ELEMENTS = 1 << 15
"""Of the smallest canvas of a block, if a panel allows: it stays in the second-level cache."""


@dataclass(frozen=True)
class Weights:
    """The filter as [group][panel][tap][input][panel's outputs], the taps in order of phase."""

    memory: Pointer
    group_stride: int
    panel_stride: int
    panel: int
    """The outputs in one."""
    taps: int
    slots: Pointer
    """The place of each tap."""

    def start(self, group: int, output: int) -> Pointer:
        return self.memory + (group * self.group_stride + output // self.panel * self.panel_stride)

    def place(self, staged: Pointer, tap_stride: int, block: Block) -> None:
        panel = self.start(block.first.groups, block.first.outputs)
        for tap in loop(self.taps):
            rows = panel + (self.slots[tap] * block.whole.inputs + block.first.inputs) * self.panel
            for offset, count in covering_vectors(block.size.inputs * self.panel):
                rows.store(offset, staged.load(tap * tap_stride + offset, count), count)


@dataclass(frozen=True)
class DirectCorrelator:
    """Packs the source once, then computes and unpacks each phase."""

    source: Patch
    result: Patch
    product: Product
    phase_edges: Pointer
    """Where each phase starts along the product's depth, and where the last ends."""
    weights: Weights
    wishes: Wishlist
    canvas: Canvas | None
    """If the phases overlap, they are added up here and unpacked together."""

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        source, result, weights, (origin, block) = self.source, self.result, self.weights, work
        pack(source, origin, *source_channels(block, self.product.lanes))
        self.wishes.clear()
        written = self.canvas.patch if self.canvas else result
        wish_for_patch(self.wishes, written, origin, *block.result)
        next_channels = source_channels(following.block, self.product.lanes)
        wish_for_patch(self.wishes, source, following.origin, *next_channels)
        groups, inputs, outputs = block.size

        def write(segment: int) -> None:
            if bias:
                add_bias(written.packed, written.storage, bias, block.result[1])
            unpack(written, origin, segment, *block.result)

        if self.canvas:
            written.clear()
            result.clear()  # What the spare lanes hold could be subnormal, and slow.
        for phase in loop(result.segments):
            first, end = self.phase_edges[phase], self.phase_edges[phase + 1]
            left = self.product.left._replace(
                steps=self.product.left.steps + first, depth=end - first
            )
            for group in loop(groups):
                product = self.product._replace(left=left).on(
                    source.packed + group * inputs * source.storage.strides[CHANNEL],
                    weights.start(block.first.groups + group, block.first.outputs)
                    + first * weights.panel,
                    result.packed + group * outputs * result.storage.strides[CHANNEL],
                    outputs,
                )
                ahead = self.wishes.ahead().share(phase * groups + group, result.segments * groups)
                multiply(product, True, ahead)
            if self.canvas:
                add_phase(self.canvas, phase, result.packed)
            else:
                write(phase)
        if self.canvas:
            write(0)


@dataclass(frozen=True)
class FillWithBias(Kernel):
    """A task is a row of the result."""

    result: View
    sizes: Shape
    channels: int
    bias: Pointer

    def run(self, task: int) -> None:
        row = self.result.at(unravel(task, self.sizes[1:WIDTH]))
        move(View(self.bias, (0, 0, 0, 0, 1)), row, (1, 1, 1, self.sizes[WIDTH], self.channels))


def _background_step(result: Activation, view: View, memory: Memory) -> Step:
    """The step that gives every element of the result the value that a sum of no terms has."""
    size, bias = math.prod(result.sizes) * result.channels, memory.optional_array("bias")
    if bias is None:
        return clearing_step(view.memory, size)
    kernel = FillWithBias(view, result.sizes, result.channels, bias)
    return Step(kernel, math.prod(result.sizes[:WIDTH]), size / 2)


class DirectCorrelation(Correlation):
    """The design of "direct", "thin" or "depthwise"."""

    def __init__(self, geometry: Geometry, lanes: Lanes) -> None:
        self.geometry, self._lanes, self._layout = geometry, lanes, Layout(geometry, lanes)
        self._phases = math.prod(len(set(axis.phases)) for axis in geometry.axes)
        self._scatters = any(axis.is_scattered for axis in geometry.axes)
        self.units = 1, *(axis.positions if axis.is_scattered else 1 for axis in geometry.axes)
        self.label = "scattered, " if self._scatters else ""
        whole, thin = geometry.channels, self._layout.thin
        self._width = panel_width(lanes, ceil_div(whole.outputs, self._layout.column))
        self._panel = self._width * self._layout.column
        most = _THIN_CHANNELS if thin else _WIDE_OUTPUTS
        if self._scatters:
            most = min(most, _CANVAS_ELEMENTS // math.prod(canvas_sides(geometry, self.units)))
        outputs = even_step(whole.outputs, most, self._panel)
        groups = even_step(whole.groups, _THIN_CHANNELS // max(whole[1:])) if thin else 1
        self.blocks = Blocks(whole, PerChannelAxis(groups, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self._panel)
        self.filter_cycles = 500 * whole.groups + geometry.taps * math.prod(whole) / 2

    def _product_cycles(self, rows: Any, step: PerChannelAxis) -> Any:
        """Of all phases, for so many rows and a block."""
        columns = ceil_div(min(step.outputs, self.blocks.whole.outputs), self._layout.column)
        depth = self.geometry.taps * step.inputs / self._phases
        return self._phases * step.groups * product_cycles(self._lanes, rows, columns, depth)

    def least_cycles(self) -> float:
        rows = math.prod(self.geometry.positions) / (self._layout.lanes / self._layout.column)
        products = self._product_cycles(rows, self.blocks.whole)
        return float(self.filter_cycles + products + self.least_moving_cycles())

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        brick = [side * unit for side, unit in zip(brick, self.units, strict=True)]
        costs = self._layout.model(brick, step)
        outputs = min(step.outputs, self.blocks.whole.outputs)
        weights = step.groups * self.geometry.taps * step.inputs * outputs
        fetching = weights * 0.1 * min(1 + overflow(weights), 3)
        if self._scatters:
            sides = canvas_sides(self.geometry, brick)
            vectors = ceil_div(outputs, self._layout.lanes)
            per_vector = 3 + 2 * overflow(math.prod(sides) * vectors * self._layout.lanes)
            adding = self._phases * (30 + costs.positions * (2 + vectors * per_vector))
            writing = adding + moving_cycles(self.geometry.result, sides, outputs, False)
        else:
            writing = self._phases * costs.result_cycles
        products = costs.slowdown * self._product_cycles(costs.positions, step)
        return costs.source_cycles + fetching + products + writing

    def build(
        self, memory: Memory, brick: Shape, step: PerChannelAxis
    ) -> tuple[Correlator, list[Step]]:
        geometry, lanes, whole = self.geometry, self._layout.lanes, self.geometry.channels
        brick = self.bricks(brick).shape
        source, result, positions, taps = self._layout.patches(memory, brick, step)
        phases = [sorted(set(axis.phases)) for axis in geometry.axes]
        along = zip(geometry.axes, phases, dense_strides(list(map(len, phases))), strict=True)
        phase = outer_sum([np.searchsorted(all_, axis.phases) * n for axis, all_, n in along])
        order = np.argsort(phase, kind="stable")
        left = Gathered.of(source.packed, positions, taps.reshape(len(order), -1)[order].ravel())
        edges = table(np.cumsum(np.bincount(phase + 1)) * whole.inputs)
        panel_stride = left.depth * self._panel
        group_stride = ceil_div(whole.outputs, self._panel) * panel_stride
        packed, slots = memory.shared(whole.groups * group_stride), table(np.argsort(order))
        weights = Weights(packed, group_stride, panel_stride, self._panel, geometry.taps, slots)
        strides = result.storage.strides
        row, column = (lanes, strides[CHANNEL]) if self._layout.thin else (strides[WIDTH], lanes)
        products = Panels(result.packed, self._width * column, row, column)
        steps = [packing_step(geometry, memory, self._panel, weights, self.filter_cycles)]
        canvas = Canvas.of(memory, geometry, brick, row) if self._scatters else None
        # Where a stride exceeds the filter, some phases of the input gradient have no taps.
        if not canvas and result.segments < math.prod(axis.result_stride for axis in geometry.axes):
            steps.append(_background_step(geometry.result, result.tensor, memory))
        right = Panels(packed, panel_stride, self._panel, self._layout.column)
        product = Product(self._lanes, left, right, products, self._width)
        wishes = Wishlist.of(memory, source.storage.size + result.segments * result.storage.size)
        return DirectCorrelator(source, result, product, edges, weights, wishes, canvas), steps
