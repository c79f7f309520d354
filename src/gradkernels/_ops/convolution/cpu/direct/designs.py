"""The blocks of the direct algorithm, and what a brick of it costs."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import pairs
from gradkernels._cpu.indexing import ceil_div, even_step
from gradkernels._cpu.product import MOST_ROWS, Lanes, panel_width
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.costs import (
    Cycles,
    least_moving_cycles,
    moving_cycles,
    overflow,
    product_cycles,
)
from gradkernels._ops.convolution.cpu.designs import Design, FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.direct.layout import Layout
from gradkernels._ops.convolution.cpu.direct.placement import fits_in_place
from gradkernels._ops.convolution.cpu.direct.runs import AxisRun, runs_apart, runs_together, terms
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Blocks, Brick

_WIDE_OUTPUTS = 256
_MOST_SUMMED_OUTPUTS = 128
_THIN_CHANNELS = 32
"""Of a block. Fewer would use only parts of the cache lines of a channels-last tensor."""

_WIDEST_WINDOW = 7
"""Its weights and a tile's sums fit in 16 registers."""

_MOST_GAPS = 8
"""The longest stride whose phases share a patch although some have no taps."""

_FEW_POSITIONS = 1024

_MOST_SUMS = 1 << 16
"""float32 elements that a task accumulates in: a quarter of a megabyte."""

_PAIRING = 1.15
"""What pairing up bfloat16 multiplies the cost of packing by."""

_SHORT_RUN_TERMS = 4096
"""With fewer terms behind each run of a block in the filter, writing that run costs more than its
sums do. A block then takes a whole vector of inputs, if they are the filter's innermost axis."""


class _PatchCosts(NamedTuple):
    positions: Any
    """The length of `SourcePatch.positions`."""
    source_cycles: Any
    result_cycles: Any
    slowdown: Any
    """Of the arithmetic, once the patches outgrow the cache."""


def _patch_costs(
    layout: Layout,
    brick: Brick,
    step: PerChannelAxis,
    spreads: Shape = (1, 1, 1, 1),
    in_place: tuple[bool, bool] = (False, False),
    with_padding: bool = True,
) -> _PatchCosts:
    """The result's patch has `spreads` elements for each position."""
    geometry, (segments, lengths) = layout.geometry, layout.source_extent(brick)
    sources = min(layout.block_sources(step), geometry.source.channels)
    results = min(step.groups * step.outputs, geometry.result.channels)
    positions, sides = math.prod(brick), list(map(operator.mul, brick, spreads))
    if layout.thin:
        positions = brick[0] * brick[1] * layout.plane_vectors(brick, lengths[-1])
    if not with_padding:
        lengths = list(map(np.minimum, lengths, geometry.source.sizes))
    is_planar = layout.is_planar(sources)
    source = moving_cycles(geometry.source, lengths, sources, is_planar, in_place=in_place[0])
    result = moving_cycles(geometry.result, sides, results, layout.thin, in_place=in_place[1])
    held = segments * math.prod(lengths) * sources + math.prod(sides) * results
    # What is being fetched for the next brick takes as much of the cache again.
    slowdown = 1 + Cycles.crowding * overflow(2 * held) ** 1.5
    return _PatchCosts(positions, segments * source, result, slowdown)


class DirectForwardDesign(ForwardDesign):
    """A block has all of a group's inputs, and some panels of its outputs.

    If it `packs_in_task`, a block is one panel, and the packed filter never leaves the caches.
    """

    def __init__(self, geometry: Geometry, lanes: Lanes, packs_in_task: bool = False) -> None:
        self.geometry, self.lanes, self.layout = geometry, lanes, Layout(geometry, lanes)
        self.packs_in_task = packs_in_task
        whole, thin = geometry.channels, self.layout.thin
        self.panel_width = panel_width(lanes, ceil_div(whole.outputs, self.layout.column))
        self.panel = self.panel_width * self.layout.column
        most = self.panel if packs_in_task else _THIN_CHANNELS if thin else _WIDE_OUTPUTS
        outputs = even_step(whole.outputs, most, self.panel)
        groups = even_step(whole.groups, _THIN_CHANNELS // max(whole[1:])) if thin else 1
        self.blocks = Blocks(whole, PerChannelAxis(groups, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        weights = geometry.taps * math.prod(whole)
        per_weight = Cycles.packed_weight + Cycles.spilled_weight * min(overflow(weights), 3)
        self.filter_cycles = 0.0 if packs_in_task else 500 * whole.groups + weights * per_weight
        self.window = self._window()
        self.units = 1, 1, 1, MOST_ROWS if self.window > 1 else 1
        self.writes_in_place = (
            lanes is Lanes.COLUMNS
            and fits_in_place(geometry.result)
            and whole.outputs % self.layout.vector == 0
        )
        self._choose_runs()

    def _window(self) -> int:
        """In a depthwise layer, neighbouring positions share all but one of a row's elements."""
        _, stride, shifts, result_stride, _ = self.geometry.axes[-1]
        is_dense = max(shifts) - min(shifts) + 1 == len(shifts) and stride == result_stride == 1
        fits = self.lanes is Lanes.DIAGONAL and is_dense and len(shifts) <= _WIDEST_WINDOW
        return len(shifts) if fits else 1

    def _choose_runs(self) -> None:
        """The taps are apart along as many of the outer axes as pays."""
        geometry, source = self.geometry, self.geometry.source
        together = [
            runs_together(taps, size if self.writes_in_place else None)
            for taps, size in zip(geometry.axes, geometry.result.sizes[1:], strict=True)
        ]
        if self.window > 1:  # The window slides forwards.
            (run,), shifts = together[-1], geometry.axes[-1].shifts
            together[-1] = [run._replace(taps=tuple(sorted(run.taps, key=shifts.__getitem__)))]
        self.runs, self.reads_padding, self.reads_in_place = together, True, False
        if self.lanes is not Lanes.COLUMNS or source.padded_axes:
            return
        apart = list(map(runs_apart, geometry.axes, together, source.sizes[1:]))
        padded = [axis for axis in range(3) if terms(apart[axis]) < terms(together[axis])]
        packing = math.prod(source.sizes) * ceil_div(geometry.channels.inputs, self.layout.vector)
        options = []
        for count in 0, *(axis + 1 for axis in padded):
            runs, is_exact = apart[:count] + together[count:], count > max(padded, default=-1)
            in_place = is_exact and fits_in_place(source)
            cycles = self._all_products(runs) + (not in_place) * packing * Cycles.copied_vector * 2
            options.append((cycles, count, runs, not is_exact, in_place))
        _, _, self.runs, self.reads_padding, self.reads_in_place = min(options)

    @property
    def label(self) -> str:  # type: ignore[override]
        notes = {
            f"{math.prod(map(len, self.runs))} runs": math.prod(map(len, self.runs)) > 1,
            "read in place": self.reads_in_place,
            "written in place": self.writes_in_place,
            "filter packed by each task": self.packs_in_task,
        }
        return "".join(f"{note}, " for note, holds in notes.items() if holds)

    @cached_property
    def interleaved(self) -> tuple[bool, ...]:
        """The axes along which the result's patch holds all phases together.

        That spares the tensor's rows a pass for each phase, and fills phases that have no taps.
        """
        return tuple(
            self.writes_in_place
            or (
                not self.layout.thin
                and (taps.result_stride <= _MOST_GAPS if has_gaps else axis == WIDTH)
            )
            for axis, (taps, has_gaps) in enumerate(
                zip(self.geometry.axes, self._gaps, strict=True), 1
            )
        )

    @cached_property
    def _gaps(self) -> list[bool]:
        """For each axis, whether some phases have no taps, as where a stride exceeds the filter."""
        return [len(set(taps.phases)) < taps.result_stride for taps in self.geometry.axes]

    @property
    def leaves_gaps(self) -> bool:
        """Whether some of the result is in no patch."""
        return any(map(operator.gt, self._gaps, self.interleaved))

    @cached_property
    def adds_up(self) -> bool:
        """Whether any element of the result's patch is in several runs, or in none."""
        along = zip(self.runs, self.geometry.axes, self._gaps, self.interleaved, strict=True)
        return any(
            (has_gaps and is_interleaved)
            or len(runs) > len(set(taps.phases))
            or any(len(run.positions) < taps.positions for run in runs)
            for runs, taps, has_gaps, is_interleaved in along
        )

    def _product_cycles(self, runs: Any, rows: Any, depth: Any, step: PerChannelAxis) -> Any:
        """Of so many runs for a block, each with so many rows and taps."""
        columns = ceil_div(min(step.outputs, self.blocks.whole.outputs), self.layout.column)
        product = product_cycles(self.lanes, rows, columns, depth * step.inputs, self.window)
        return runs * (step.groups * product + Cycles.listed_row * rows)

    def _all_products(self, runs: Sequence[Sequence[AxisRun]]) -> float:
        """As if all positions were one brick."""
        count, samples = math.prod(map(len, runs)), self.geometry.positions[0]
        rows = samples * math.prod(map(terms, runs)) / self.geometry.taps
        rows /= self.layout.vector / self.layout.column
        depth = self.geometry.taps / count
        return float(self._product_cycles(count, rows, depth, self.blocks.whole))

    def least_cycles(self) -> float:
        weights = self.packs_in_task * self.geometry.taps * math.prod(self.geometry.channels)
        moving = least_moving_cycles(self.geometry, self.reads_in_place, self.writes_in_place)
        filter = self.filter_cycles + weights * Cycles.packed_weight
        return filter + self._all_products(self.runs) + moving

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        brick = [side * unit for side, unit in zip(brick, self.units, strict=True)]
        geometry, outputs = self.geometry, min(step.outputs, self.blocks.whole.outputs)
        spreads = [
            t.result_stride if i else 1
            for t, i in zip(geometry.axes, self.interleaved, strict=True)
        ]
        in_place = self.reads_in_place, self.writes_in_place
        costs = _patch_costs(self.layout, brick, step, (1, *spreads), in_place, self.reads_padding)
        # The share of the runs that meet a brick, and the share of its positions in one of them.
        meeting, filled = 1.0, 1.0
        for runs, taps, side in zip(self.runs, geometry.axes, brick[1:], strict=True):
            length = terms(runs) / len(taps.shifts)
            if length < taps.positions:
                meets = np.minimum((length + side - 1) / taps.positions, 1)
                meeting, filled = (
                    meeting * meets,
                    filled * max(length, 0.5) / taps.positions / meets,
                )
        count = math.prod(map(len, self.runs))
        products = self._product_cycles(
            count * meeting, filled * costs.positions, geometry.taps / count, step
        )
        weights = step.groups * geometry.taps * step.inputs * outputs
        fetching = meeting * weights * Cycles.reread_weight * min(1 + overflow(weights), 3)
        packing = self.packs_in_task * weights * Cycles.packed_weight
        segments = math.prod(
            len(set(t.phases))
            for t, i in zip(geometry.axes, self.interleaved, strict=True)
            if not i
        )
        moving = costs.source_cycles + segments * costs.result_cycles
        return moving + packing + fetching + costs.slowdown * products


def direct_forward_designs(geometry: Geometry, lanes: Lanes) -> Iterator[Design]:
    """A filter that outweighs the activations may also be packed by the tasks that use it."""
    weights = geometry.taps * math.prod(geometry.channels)
    if (
        lanes is Lanes.COLUMNS
        and overflow(weights) > 0
        and math.prod(geometry.positions) <= _FEW_POSITIONS
    ):
        yield DirectForwardDesign(geometry, lanes, packs_in_task=True)
    yield DirectForwardDesign(geometry, lanes)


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
