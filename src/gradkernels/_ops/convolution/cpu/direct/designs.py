"""The blocks of the direct algorithm, and what a brick of it costs."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import pairs, target
from gradkernels._cpu.indexing import ceil_div, even_step, round_up
from gradkernels._cpu.product import Lanes, panel_width
from gradkernels._ops.convolution.cpu.costs import (
    least_moving_cycles,
    overflow,
    packing_cycles,
    product_cycles,
)
from gradkernels._ops.convolution.cpu.designs import Design, FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.direct.costs import patch_costs
from gradkernels._ops.convolution.cpu.direct.dots import MOST_DOTTED, dot_cycles
from gradkernels._ops.convolution.cpu.direct.layout import Along, Layout
from gradkernels._ops.convolution.cpu.direct.routes import Route, filter_gradient_route, routes
from gradkernels._ops.convolution.cpu.direct.runs import terms
from gradkernels._ops.convolution.cpu.direct.sliding import sliding_cycles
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
"""The most positions that are a few bricks, so that a task can pack the filter which it uses. A
filter that fits the cache is cheap to share, and is packed by the tasks only up to half as many."""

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


def _sliding_cycles(route: Route, sides: Brick, step: PerChannelAxis) -> Any:
    channels = min(step.outputs, route.geometry.channels.outputs)
    return sliding_cycles(route.geometry, route.runs[-1], sides, channels)


class DirectForwardDesign(ForwardDesign):
    """A direct forward, whose block has all of a group's inputs and some panels of its outputs.

    If it `packs_in_task`, a block is one panel, and the packed filter never leaves the caches. It
    takes the route that has so many `axes_apart`, or else the cheapest.
    """

    def __init__(
        self, geometry: Geometry, along: Along, packs_in_task: bool = False, axes_apart: int = -1
    ) -> None:
        has_panels = along in (Along.OUTPUTS, Along.POSITIONS)
        self.in_pairs = has_panels and geometry.gains_from_pairs
        geometry = geometry.in_pairs() if self.in_pairs else geometry
        self.geometry, self.along, self.layout = geometry, along, Layout(geometry, along)
        self.packs_in_task = packs_in_task
        whole, thin = geometry.channels, self.layout.thin
        self.lanes = Lanes.ROWS if thin else Lanes.COLUMNS
        self.panel_width = self._panel_width() if has_panels else 1
        self.panel = self.panel_width * self.layout.column
        most = _THIN_CHANNELS if thin else _WIDE_CHANNELS
        most = self.panel if packs_in_task and has_panels else most
        outputs = even_step(whole.outputs, most, self.panel)
        groups = 1 if packs_in_task else _block_groups(self.layout)
        self.blocks = Blocks(whole, PerChannelAxis(groups, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        weights = geometry.taps * whole.groups * whole.inputs * round_up(whole.outputs, self.panel)
        weights *= along is not Along.INPUTS
        has_step = weights and not packs_in_task
        self.filter_cycles = 500 * whole.groups + packing_cycles(weights) if has_step else 0.0
        ways = list(routes(geometry, along))
        has_chunks = has_panels and groups == 1 and ways[0].segments == 1
        self.chunk = self._chunk() if has_chunks else whole.inputs
        ways = [route for route in ways if route.axes_apart == axes_apart] or ways
        self.route = min(ways, key=self._least_cycles) if len(ways) > 1 else ways[0]
        self._least_packing = self.filter_cycles or weights * prices().packed_weight
        notes = {
            f"{self.route.run_count} runs, ": self.route.run_count > 1,
            "read in place, ": self.route.reads_in_place,
            "written in place, ": self.route.writes_in_place,
            "inputs in pairs, ": self.in_pairs,
            "dot products, ": along is Along.INPUTS,
            "filter packed by each task, ": packs_in_task,
        }
        self.label = "".join(filter(notes.__getitem__, notes))

    def choices(self) -> tuple[Any, ...]:
        return self.along, self.packs_in_task, self.route.axes_apart

    def _panel_width(self) -> int:
        """The widest, unless each panel is a task, and two threads share narrower ones better."""
        columns = ceil_div(self.geometry.channels.outputs, self.layout.column)
        width = panel_width(self.lanes, columns)
        if not self.packs_in_task or columns <= 2 * width or width < 4:
            return width
        halves = {it: ceil_div(columns, 2 * it) * it for it in range(width, 1, -1)}
        best = min(halves, key=halves.__getitem__)
        return best if halves[best] < 0.85 * halves[width] else width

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
        if self.along is Along.INPUTS:
            product = dot_cycles(rows, columns, depth)
        else:
            product = product_cycles(self.lanes, rows, columns, depth)
        return count * (step.groups * product + prices().listed_row * rows)

    def _least_cycles(self, route: Route) -> float:
        """What a route takes without packing the filter, and as if all positions were one brick."""
        geometry = self.geometry
        rows = geometry.positions[0] * math.prod(map(terms, route.runs)) / geometry.taps
        rows *= self.layout.column / self.layout.vector
        moving = least_moving_cycles(geometry, route.reads_in_place, route.writes_in_place)
        if self.along is Along.GROUPS:
            return float(_sliding_cycles(route, geometry.positions, geometry.channels) + moving)
        return float(self._product_cycles(route, rows, geometry.channels) + moving)

    def least_cycles(self) -> float:
        return self._least_cycles(self.route) + self._least_packing

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        geometry, route = self.geometry, self.route
        part, chunks, rows = step._replace(inputs=self.chunk), step.inputs // self.chunk, 1.0
        costs = patch_costs(self.layout, brick, part, route)
        meeting = 1.0  # The share of the runs that have positions in a brick.
        for runs, taps, side in zip(route.runs, geometry.axes, brick[1:], strict=True):
            if (length := max(terms(runs) / len(taps.shifts), 1)) < taps.positions:
                meets = np.minimum((length + side - 1) / taps.positions, 1)
                meeting, rows = meeting * meets, rows * length / taps.positions / meets
        if self.along is Along.GROUPS:
            products = _sliding_cycles(route, brick, step)
        else:
            products = self._product_cycles(route, rows * costs.positions, step)
        weights = geometry.taps * math.prod(step)
        fetching = weights * prices().reread_weight * min(1 + overflow(weights), 3)
        packing = chunks * packing_cycles(weights // chunks) if self.packs_in_task else 0
        moving = chunks * costs.source_cycles + route.segments * costs.result_cycles
        return moving + packing + meeting * (fetching + costs.slowdown * products)


def _repays_packing_in_tasks(design: DirectForwardDesign) -> bool:
    """Whether each task should pack its own panel of the filter, and so the source for each panel.

    A filter beyond the cache then never goes to memory and back. That is worth packing four
    elements of the source for each weight, as measured on ViT's patches and pointwise layers.
    """
    geometry, reads_in_place = design.geometry, design.route.reads_in_place
    weights, source = geometry.taps * math.prod(geometry.channels), geometry.source
    if overflow(weights) > 0:
        packed = design.blocks.counts[-1] * math.prod(source.sizes) * source.channels
        return reads_in_place or packed < 4 * weights
    is_few = 2 * math.prod(geometry.positions) <= _FEW_POSITIONS
    return is_few and geometry.channels.groups == 1 and (reads_in_place or design.blocks.total == 1)


def direct_forward_designs(geometry: Geometry, along: Along) -> Iterator[Design]:
    """The direct forwards. Where positions are few, the tasks pack the filter or need not."""
    positions, has_rows = math.prod(geometry.positions), geometry.filter.strides.inputs == 1
    is_pointwise = geometry.taps == 1 and geometry.filter.size == math.prod(geometry.channels)
    if along is Along.OUTPUTS and has_rows and is_pointwise and positions <= MOST_DOTTED:
        design = DirectForwardDesign(geometry, Along.INPUTS)
        if not design.route.adds_up:
            yield design
    if along is not Along.POSITIONS and positions <= _FEW_POSITIONS:
        design = DirectForwardDesign(geometry, along, packs_in_task=True)
        fits = 4 * geometry.taps * design.chunk * design.panel <= _MOST_PANEL_BYTES
        if fits and (along is Along.GROUPS or _repays_packing_in_tasks(design)):
            yield design
    yield DirectForwardDesign(geometry, along)


class DirectFilterGradientDesign(FilterGradientDesign):
    """A direct filter gradient, in blocks whose sums stay in the second-level cache."""

    def __init__(self, geometry: Geometry, along: Along, is_strict: bool) -> None:
        if is_strict and along is Along.POSITIONS:
            raise DeclinedError("its vectors run on past the ends of rows, through zeros")
        self.geometry, self.along, self.layout = geometry, along, Layout(geometry, along)
        self.is_strict, self.lanes = is_strict, Lanes.DEPTH if self.layout.thin else Lanes.COLUMNS
        self._pairs_pay = along is Along.OUTPUTS and pairs.pays_for(geometry.source.dtype)
        self.route = filter_gradient_route(geometry, along)
        step = self._thin_step() if self.layout.thin else self._wide_step()
        self.blocks = Blocks(geometry.channels, step)
        self.block_multiples = PerChannelAxis(1, self.layout.column, self.layout.column)

    def choices(self) -> tuple[Any, ...]:
        return self.along, self.is_strict

    def _wide_step(self) -> PerChannelAxis:
        whole, vector = self.geometry.channels, self.layout.vector
        channel_pairs = max(_MOST_SUMS // (self.geometry.taps * vector), 1) * vector
        most = (
            _WIDE_CHANNELS
            if self.along is Along.GROUPS or self.route.writes_in_place
            else _MOST_SUMMED_OUTPUTS
        )
        outputs = even_step(whole.outputs, min(most, channel_pairs), vector)
        most_inputs = channel_pairs // outputs
        in_vectors = 2 * most_inputs >= vector and whole.inputs > vector
        inputs = min(
            even_step(whole.inputs, most_inputs, vector if in_vectors else 1), whole.inputs
        )
        is_short = inputs * math.prod(self.geometry.positions) < _SHORT_RUN_TERMS
        # Cutting up a few inputs, as under a ViT's patches, would pack dy again for each part.
        are_few = inputs < whole.inputs <= min(2 * channel_pairs // _MOST_SUMMED_OUTPUTS, vector)
        if are_few or (is_short and inputs < vector and self.geometry.filter.strides.inputs == 1):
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
        route = self.route
        moving = least_moving_cycles(self.geometry, route.reads_in_place, route.writes_in_place)
        if self.along is Along.GROUPS:
            return float(_sliding_cycles(route, self.sizes, self.geometry.channels) + moving)
        (groups, inputs, outputs), layout = self.geometry.channels, self.layout
        depth = math.prod(self.geometry.positions) / (layout.vector if layout.thin else 1)
        depth /= 2 if self._pairs_pay else 1
        rows, columns = self.geometry.taps * inputs, ceil_div(outputs, layout.column)
        products = groups * product_cycles(self.lanes, rows, columns, depth)
        return float(products + moving)

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        costs, in_pairs = patch_costs(self.layout, brick, step, self.route), self.in_pairs(brick)
        rows, columns = self.geometry.taps * step.inputs, step.outputs // self.layout.column
        depth = np.where(in_pairs, costs.positions / 2, costs.positions)
        packing = (costs.source_cycles + costs.result_cycles) * np.where(in_pairs, _PAIRING, 1)
        if self.along is Along.GROUPS:
            return packing + costs.slowdown * _sliding_cycles(self.route, brick, step)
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
