"""The blocks of the direct algorithm, and what a brick of it costs."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import pairs, target
from gradkernels._cpu.indexing import ceil_div, even_step, round_up
from gradkernels._cpu.product import MOST_ROWS, Lanes, panel_width
from gradkernels._ops.convolution.cpu.costs import (
    least_moving_cycles,
    overflow,
    packing_cycles,
    product_cycles,
)
from gradkernels._ops.convolution.cpu.designs import Design, FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.direct.costs import patch_costs
from gradkernels._ops.convolution.cpu.direct.layout import Layout
from gradkernels._ops.convolution.cpu.direct.routes import Route, routes
from gradkernels._ops.convolution.cpu.direct.runs import terms
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.prices import prices
from gradkernels._ops.convolution.cpu.tasks import Blocks, Brick

_WIDE_CHANNELS = 256
"""The most outputs in a wide forward's block, and the most inputs in its chunk."""

_MOST_SUMMED_OUTPUTS = 128
"""The most outputs in a wide filter gradient's block."""

_GROUPED_CHANNELS = 128
"""The most channels in a wide block that has several groups."""

_THIN_CHANNELS = 32
"""The channels in a thin layer's block or chunk. Fewer would use only parts of a channels-last
tensor's cache lines."""

_FEW_POSITIONS = 1024
"""The most positions that are about one brick, so that a task can pack the filter which it uses."""

_MOST_PANEL_BYTES = 8 << 20
"""The limit on the part of the filter that a task packs for itself at a time."""

_MOST_SUMS = 1 << 16
"""float32 elements that a task accumulates in: a quarter of a megabyte."""

_PAIRING = 1.15
"""What pairing up bfloat16 multiplies the cost of packing by."""

_SHORT_RUN_TERMS = 4096
"""The terms behind a contiguous piece of a block in the filter, below which writing that piece
costs more than its sums do. A block then takes a whole vector of inputs, if they are the filter's
innermost axis."""


def _block_groups(layout: Layout) -> int:
    """The groups in a block. Narrow ones share it, for long pieces of a channels-last tensor."""
    (groups, *channels), source = layout.geometry.channels, layout.geometry.source
    if layout.thin:
        return even_step(groups, _THIN_CHANNELS // max(channels))
    are_vectors = source.channels_last and channels[1] % layout.vector == 0
    return even_step(groups, _GROUPED_CHANNELS // max(channels)) if are_vectors else 1


class DirectForwardDesign(ForwardDesign):
    """A direct forward, whose block has all of a group's inputs and some panels of its outputs.

    If it `packs_in_task`, a block is one panel, and the packed filter never leaves the caches. It
    takes the route that has so many `axes_apart`, or else the cheapest.
    """

    def __init__(
        self, geometry: Geometry, lanes: Lanes, packs_in_task: bool = False, axes_apart: int = -1
    ) -> None:
        self.geometry, self.lanes, self.layout = geometry, lanes, Layout(geometry, lanes)
        self.packs_in_task = packs_in_task
        whole, thin = geometry.channels, self.layout.thin
        self.panel_width = panel_width(lanes, ceil_div(whole.outputs, self.layout.column))
        self.panel = self.panel_width * self.layout.column
        most = self.panel if packs_in_task else _THIN_CHANNELS if thin else _WIDE_CHANNELS
        outputs = even_step(whole.outputs, most, self.panel)
        groups = 1 if packs_in_task else _block_groups(self.layout)
        self.blocks = Blocks(whole, PerChannelAxis(groups, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        weights = geometry.taps * whole.groups * whole.inputs * round_up(whole.outputs, self.panel)
        self.filter_cycles = 0.0 if packs_in_task else 500 * whole.groups + packing_cycles(weights)
        ways = list(routes(geometry, lanes))
        self.chunk = self._chunk() if groups == 1 and ways[0].segments == 1 else whole.inputs
        ways = [route for route in ways if route.axes_apart == axes_apart] or ways
        self.route = min(ways, key=self._least_cycles) if len(ways) > 1 else ways[0]
        self._least_packing = self.filter_cycles or weights * prices().packed_weight
        self.units = 1, 1, 1, MOST_ROWS if self.route.window > 1 else 1
        notes = {
            f"{self.route.run_count} runs, ": self.route.run_count > 1,
            "read in place, ": self.route.reads_in_place,
            "written in place, ": self.route.writes_in_place,
            "filter packed by each task, ": packs_in_task,
        }
        self.label = "".join(filter(notes.__getitem__, notes))

    def choices(self) -> tuple[Any, ...]:
        return self.lanes, self.packs_in_task, self.route.axes_apart

    def _chunk(self) -> int:
        """The inputs that are packed together: a divisor of all, so that one table serves."""
        inputs = self.blocks.whole.inputs
        most = _THIN_CHANNELS if self.layout.thin else _WIDE_CHANNELS
        if self.packs_in_task:
            floats = target.current().cache_bytes // 4
            fitting = floats // 4 // (self.geometry.taps * self.panel)
            most = min(max(fitting, _THIN_CHANNELS), most)
        sizes = range(most, most // 3, -1) if 2 * inputs > 3 * most else ()
        divisors = [size for size in sizes if inputs % size == 0]
        return max(divisors, key=lambda size: size % self.layout.vector == 0, default=inputs)

    def _product_cycles(self, route: Route, rows: Any, step: PerChannelAxis) -> Any:
        """What the products of all runs take for a block, each with so many rows."""
        columns = ceil_div(min(step.outputs, self.blocks.whole.outputs), self.layout.column)
        depth = self.geometry.taps * self.chunk / route.run_count
        count = route.run_count * step.inputs // self.chunk
        product = product_cycles(self.lanes, rows, columns, depth, route.window)
        return count * (step.groups * product + prices().listed_row * rows)

    def _least_cycles(self, route: Route) -> float:
        """What a route takes without packing the filter, and as if all positions were one brick."""
        geometry = self.geometry
        rows = geometry.positions[0] * math.prod(map(terms, route.runs)) / geometry.taps
        rows *= self.layout.column / self.layout.vector
        moving = least_moving_cycles(geometry, route.reads_in_place, route.writes_in_place)
        return float(self._product_cycles(route, rows, geometry.channels) + moving)

    def least_cycles(self) -> float:
        return self._least_cycles(self.route) + self._least_packing

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        brick = [side * unit for side, unit in zip(brick, self.units, strict=True)]
        geometry, route = self.geometry, self.route
        part, chunks, rows = step._replace(inputs=self.chunk), step.inputs // self.chunk, 1.0
        costs = patch_costs(self.layout, brick, part, route)
        meeting = 1.0  # The share of the runs that have positions in a brick.
        for runs, taps, side in zip(route.runs, geometry.axes, brick[1:], strict=True):
            if (length := max(terms(runs) / len(taps.shifts), 1)) < taps.positions:
                meets = np.minimum((length + side - 1) / taps.positions, 1)
                meeting, rows = meeting * meets, rows * length / taps.positions / meets
        products = costs.slowdown * self._product_cycles(route, rows * costs.positions, step)
        weights = geometry.taps * math.prod(step)
        fetching = weights * prices().reread_weight * min(1 + overflow(weights), 3)
        packing = chunks * packing_cycles(weights // chunks) if self.packs_in_task else 0
        moving = chunks * costs.source_cycles + route.segments * costs.result_cycles
        return moving + packing + meeting * (fetching + products)


def direct_forward_designs(geometry: Geometry, lanes: Lanes) -> Iterator[Design]:
    """The direct forwards. In one, the tasks pack a filter that outweighs the activations."""
    is_heavy = overflow(geometry.taps * math.prod(geometry.channels)) > 0
    if is_heavy and lanes is Lanes.COLUMNS and math.prod(geometry.positions) <= _FEW_POSITIONS:
        design = DirectForwardDesign(geometry, lanes, packs_in_task=True)
        if 4 * geometry.taps * design.chunk * design.panel <= _MOST_PANEL_BYTES:
            yield design
    yield DirectForwardDesign(geometry, lanes)


class DirectFilterGradientDesign(FilterGradientDesign):
    """A direct filter gradient, in blocks whose sums stay in the second-level cache."""

    def __init__(self, geometry: Geometry, lanes: Lanes, is_strict: bool) -> None:
        if is_strict and lanes is Lanes.DEPTH:
            raise DeclinedError("its vectors run on past the ends of rows, through zeros")
        self.geometry, self.lanes, self.layout = geometry, lanes, Layout(geometry, lanes)
        self.is_strict = is_strict
        self._pairs_pay = lanes is Lanes.COLUMNS and pairs.pays_for(geometry.source.dtype)
        step = self._thin_step() if self.layout.thin else self._wide_step()
        self.blocks = Blocks(geometry.channels, step)
        self.block_multiples = PerChannelAxis(1, self.layout.column, self.layout.column)

    def choices(self) -> tuple[Any, ...]:
        return self.lanes, self.is_strict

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
        fitting = channel_pairs // (inputs * outputs) if (inputs, outputs) == whole[1:] else 1
        groups = even_step(whole.groups, min(_block_groups(self.layout), fitting))
        return PerChannelAxis(groups, inputs, outputs)

    def _thin_step(self) -> PerChannelAxis:
        """A thin layer's block. Each sum is a vector, and if a group's fit, it has several."""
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
        costs, in_pairs = patch_costs(self.layout, brick, step), self.in_pairs(brick)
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
