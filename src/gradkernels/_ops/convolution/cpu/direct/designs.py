"""The blocks of the direct algorithm, and what a brick of it costs."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import pairs
from gradkernels._cpu.indexing import ceil_div, even_step
from gradkernels._cpu.product import Lanes, panel_width
from gradkernels._ops.convolution.cpu.costs import (
    Cycles,
    least_moving_cycles,
    moving_cycles,
    overflow,
    product_cycles,
)
from gradkernels._ops.convolution.cpu.designs import FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.direct.canvas import canvas_sides
from gradkernels._ops.convolution.cpu.direct.layout import Layout
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Blocks, Brick

_WIDE_OUTPUTS = 256
_MOST_SUMMED_OUTPUTS = 128
_THIN_CHANNELS = 32
"""Of a block. Fewer would use only parts of the cache lines of a channels-last tensor."""

_CANVAS_ELEMENTS = 1 << 15
"""Of the smallest canvas of a block, if a panel allows: it stays in the second-level cache."""

_MOST_SUMS = 1 << 16
"""float32 elements that a task accumulates in: a quarter of a megabyte."""

_PAIRING = 1.15
"""What pairing up bfloat16 multiplies the cost of packing by."""

_SHORT_RUN_TERMS = 4096
"""With fewer terms behind each run of a block in the filter, writing that run costs more than its
sums do. A block then takes a whole vector of inputs, if they are the filter's innermost axis."""


class _PatchCosts(NamedTuple):
    positions: Any
    """The length of `BrickPatches.positions`."""
    source_cycles: Any
    result_cycles: Any
    slowdown: Any
    """Of the arithmetic, once the patches outgrow the cache."""


def _patch_costs(layout: Layout, brick: Brick, step: PerChannelAxis) -> _PatchCosts:
    geometry, (segments, lengths) = layout.geometry, layout.source_extent(brick)
    sources = min(layout.block_sources(step), geometry.source.channels)
    results = min(step.groups * step.outputs, geometry.result.channels)
    positions = math.prod(brick)
    if layout.thin:
        positions = brick[0] * brick[1] * layout.plane_vectors(brick, lengths[-1])
    source = moving_cycles(geometry.source, lengths, sources, layout.is_planar(sources))
    result = moving_cycles(geometry.result, brick, results, layout.thin)
    held = segments * math.prod(lengths) * sources + math.prod(brick) * results
    # What is being fetched for the next brick takes as much of the cache again.
    slowdown = 1 + Cycles.crowding * overflow(2 * held) ** 1.5
    return _PatchCosts(positions, segments * source, result, slowdown)


class DirectForwardDesign(ForwardDesign):
    """A block has all of a group's inputs, and some panels of its outputs."""

    def __init__(self, geometry: Geometry, lanes: Lanes) -> None:
        self.geometry, self.lanes, self.layout = geometry, lanes, Layout(geometry, lanes)
        self._phases = math.prod(len(set(axis.phases)) for axis in geometry.axes)
        self.scatters = any(axis.is_scattered for axis in geometry.axes)
        self.units = 1, *(axis.positions if axis.is_scattered else 1 for axis in geometry.axes)
        self.label = "scattered, " if self.scatters else ""
        whole, thin = geometry.channels, self.layout.thin
        self.panel_width = panel_width(lanes, ceil_div(whole.outputs, self.layout.column))
        self.panel = self.panel_width * self.layout.column
        most = _THIN_CHANNELS if thin else _WIDE_OUTPUTS
        if self.scatters:
            most = min(most, _CANVAS_ELEMENTS // math.prod(canvas_sides(geometry, self.units)))
        outputs = even_step(whole.outputs, most, self.panel)
        groups = even_step(whole.groups, _THIN_CHANNELS // max(whole[1:])) if thin else 1
        self.blocks = Blocks(whole, PerChannelAxis(groups, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        weights = geometry.taps * math.prod(whole)
        self.filter_cycles = 500 * whole.groups + weights * Cycles.packed_weight

    def _product_cycles(self, rows: Any, step: PerChannelAxis) -> Any:
        """Of all phases, for so many rows and a block."""
        columns = ceil_div(min(step.outputs, self.blocks.whole.outputs), self.layout.column)
        depth = self.geometry.taps * step.inputs / self._phases
        return self._phases * step.groups * product_cycles(self.lanes, rows, columns, depth)

    def least_cycles(self) -> float:
        rows = math.prod(self.geometry.positions) / (self.layout.vector / self.layout.column)
        products = self._product_cycles(rows, self.blocks.whole)
        return float(self.filter_cycles + products + least_moving_cycles(self.geometry))

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        brick = [side * unit for side, unit in zip(brick, self.units, strict=True)]
        costs = _patch_costs(self.layout, brick, step)
        outputs = min(step.outputs, self.blocks.whole.outputs)
        weights = step.groups * self.geometry.taps * step.inputs * outputs
        fetching = weights * Cycles.reread_weight * min(1 + overflow(weights), 3)
        if self.scatters:
            sides = canvas_sides(self.geometry, brick)
            vectors = ceil_div(outputs, self.layout.vector)
            canvas = math.prod(sides) * vectors * self.layout.vector
            per_vector = Cycles.scattered_vector + 2 * overflow(canvas)
            adding = self._phases * (30 + costs.positions * (2 + vectors * per_vector))
            writing = adding + moving_cycles(self.geometry.result, sides, outputs, False)
        else:
            writing = self._phases * costs.result_cycles
        products = costs.slowdown * self._product_cycles(costs.positions, step)
        return costs.source_cycles + fetching + products + writing


class DirectFilterGradientDesign(FilterGradientDesign):
    """A block has as many channels as leave its sums in the second-level cache."""

    def __init__(self, geometry: Geometry, lanes: Lanes, is_strict: bool) -> None:
        if is_strict and lanes is Lanes.DEPTH:
            raise DeclinedError("its vectors run on past the ends of rows, through zeros")
        self.geometry, self.lanes, self.layout = geometry, lanes, Layout(geometry, lanes)
        self.is_strict = is_strict
        self._pairs_pay = lanes is Lanes.COLUMNS and pairs.pays_for(geometry.source.dtype)
        step = self._thin_step() if self.layout.thin else self._wide_step()
        self.blocks = Blocks(geometry.channels, step)
        self.block_multiples = PerChannelAxis(1, self.layout.column, self.layout.column)

    def _wide_step(self) -> PerChannelAxis:
        whole, vector = self.geometry.channels, self.layout.vector
        channel_pairs = max(_MOST_SUMS // (self.geometry.taps * vector), 1) * vector
        outputs = even_step(whole.outputs, min(_MOST_SUMMED_OUTPUTS, channel_pairs), vector)
        most_inputs = channel_pairs // outputs
        in_vectors = 2 * most_inputs >= vector and whole.inputs > vector
        inputs = even_step(whole.inputs, most_inputs, vector if in_vectors else 1)
        is_short = inputs * math.prod(self.geometry.positions) < _SHORT_RUN_TERMS
        if is_short and inputs < vector and self.geometry.filter.strides.inputs == 1:
            inputs = min(vector, whole.inputs)
            outputs = even_step(whole.outputs, channel_pairs // inputs, vector)
        return PerChannelAxis(1, inputs, outputs)

    def _thin_step(self) -> PerChannelAxis:
        """Each sum is a whole vector. If a group's fit, a block takes several groups."""
        whole = self.geometry.channels
        channel_pairs = max(_MOST_SUMS // (self.geometry.taps * self.layout.vector), 1)
        outputs = even_step(whole.outputs, min(_THIN_CHANNELS, channel_pairs))
        inputs = even_step(whole.inputs, min(channel_pairs // outputs, _THIN_CHANNELS))
        if (inputs, outputs) != whole[1:]:
            return PerChannelAxis(1, inputs, outputs)
        most_groups = min(
            _THIN_CHANNELS // max(inputs, outputs), channel_pairs // outputs // inputs
        )
        return PerChannelAxis(even_step(whole.groups, most_groups), inputs, outputs)

    def least_cycles(self) -> float:
        (groups, inputs, outputs), layout = self.geometry.channels, self.layout
        depth = math.prod(self.geometry.positions) / (layout.vector if layout.thin else 1)
        depth /= 2 if self._pairs_pay else 1
        rows, columns = self.geometry.taps * inputs, ceil_div(outputs, layout.column)
        products = groups * product_cycles(self.lanes, rows, columns, depth)
        return float(products + least_moving_cycles(self.geometry))

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        costs, in_pairs = _patch_costs(self.layout, brick, step), self.in_pairs(brick)
        rows, columns = self.geometry.taps * step.inputs, step.outputs // self.layout.column
        depth = np.where(in_pairs, costs.positions / 2, costs.positions)
        packing = (costs.source_cycles + costs.result_cycles) * np.where(in_pairs, _PAIRING, 1)
        products = step.groups * product_cycles(self.lanes, rows, columns, depth)
        return packing + costs.slowdown * products

    def in_pairs(self, brick: Brick) -> Any:
        """Whether bfloat16 dot instructions pair the positions of the brick's two halves."""
        if not self._pairs_pay:
            return False
        return functools.reduce(lambda side, inner: np.where(side > 1, side, inner), brick) % 2 == 0

    def collect_cycles(self, step: PerChannelAxis) -> float:
        sums = self.geometry.taps * step.groups * step.inputs * step.outputs
        return 4 * sums if self.layout.thin else 0
