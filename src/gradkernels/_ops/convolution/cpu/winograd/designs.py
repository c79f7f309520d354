"""The blocks of Winograd's algorithm for one choice of tiles, and what a brick of it costs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, odd_lines, round_up
from gradkernels._cpu.product import Lanes, panel_width
from gradkernels._ops.convolution.cpu.costs import (
    Cycles,
    least_moving_cycles,
    moving_cycles,
    overflow,
    product_cycles,
)
from gradkernels._ops.convolution.cpu.designs import Design, FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Blocks, Brick
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, Tiling, phases

_MOST_OUTPUTS = 256
"""Of a forward's block."""

_MOST_WEIGHT_BYTES = 128 << 20
"""Of the transformed filter. A larger one may take 2.5 times the float32 filter: the least tile."""

_MOST_CHANNELS = 64
"""On each side of a filter gradient's block, for a 3-D filter. Larger ones repeat fewer
transforms, but their sums leave the caches."""

_MOST_SCRATCH_BYTES = 48 << 20
"""Of a thread's levels and sums. With the smaller buffers, a thread stays under 64 MiB."""


def _vector_cycles(floats: Any) -> Any:
    """What it takes to write a vector and read it again, with `floats` in use meanwhile."""
    halvings = overflow(floats)
    far = 1.5 * np.maximum(halvings - 3, 0)
    return Cycles.transformed_vector + Cycles.spilled_vector * halvings + far


def _fetching_cycles(floats: Any) -> Any:
    """For each vector of an array of `floats` that the products go through, fetching ahead."""
    return Cycles.prefetched_vector * (1 + overflow(floats))


def _level_cycles(levels: LevelSizes, per_vector: Sequence[Any]) -> Any:
    """What it takes to move an activation's brick through its levels, given the cost of each."""
    picks = levels.role is Role.SOURCE and levels.tilings[-1].stride > 1
    moving = moving_cycles(levels.tensor, levels.sides, levels.channels, False, picks)
    total, repeats = levels.phases * moving, 1
    for tiling, size, cost in zip(levels.tilings, levels.sizes, per_vector, strict=True):
        total = total + repeats * (60 + size / target.current().lanes * cost)
        repeats *= tiling.tile.points
    return total


def _transform_cycles(source: LevelSizes, result: LevelSizes, other_floats: int = 0) -> Any:
    """What both activations take; infinite if with `other_floats` they need too much scratch."""
    both = [a + b for a, b in zip(source.sizes, result.sizes, strict=True)]
    per_vector = [_vector_cycles(sum(both[level:])) for level in range(3)]
    cycles = _level_cycles(source, per_vector) + _level_cycles(result, per_vector)
    return np.where(4 * (sum(both) + other_floats) > _MOST_SCRATCH_BYTES, np.inf, cycles)


class WinogradDesign(Design):
    """What the two directions share. A brick's sides count stretches of tiles."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        self.geometry, self.tilings, self.vector = geometry, tilings, target.current().lanes
        self.points = tuple(tiling.tile.points for tiling in tilings)
        self.units = 1, *(tiling.stretch for tiling in tilings)
        self.label = " × ".join(f"F({t.tile.results},{t.tile.taps})" for t in tilings) + ", "
        samples, *sizes = geometry.positions
        self._all_tiles = samples * math.prod(map(Tiling.tiles, tilings, sizes))

    def levels(self, brick: Brick, inputs: int, outputs: int) -> tuple[LevelSizes, LevelSizes]:
        """The levels of the source and the result, for a block of so many channels."""
        return (
            LevelSizes(self.geometry.source, Role.SOURCE, self.tilings, brick, inputs),
            LevelSizes(self.geometry.result, Role.RESULT, self.tilings, brick, outputs),
        )


class WinogradForwardDesign(WinogradDesign, ForwardDesign):
    """A block has all of a group's inputs, and some panels of its outputs."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        if any(tiling.stride > 1 for tiling in tilings):
            raise DeclinedError("the convolution is strided")
        super().__init__(geometry, tilings)
        whole, points = geometry.channels, math.prod(self.points)
        self.panel = panel_width(Lanes.COLUMNS, ceil_div(whole.outputs, self.vector)) * self.vector
        outputs = even_step(whole.outputs, _MOST_OUTPUTS, self.panel)
        self.blocks = Blocks(whole, PerChannelAxis(1, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        weights = points * math.prod(whole)
        self._fetching_cycles = _fetching_cycles(weights)
        writing = weights / self.vector * (Cycles.copied_vector + _vector_cycles(weights))
        self.filter_cycles = 1000 * whole.groups + writing
        self.point_stride = odd_lines(whole.inputs * round_up(whole.outputs, self.panel))
        stored_bytes = 4 * whole.groups * points * self.point_stride
        if stored_bytes > max(_MOST_WEIGHT_BYTES, 10 * geometry.filter.size):
            self.filter_cycles = math.inf

    def least_cycles(self) -> float:
        groups, inputs, outputs = self.geometry.channels
        columns = ceil_div(outputs, self.vector)
        product = product_cycles(Lanes.COLUMNS, self._all_tiles, columns, inputs)
        vectors = self._all_tiles * (ceil_div(inputs, self.vector) + columns)
        arithmetic = (
            groups * math.prod(self.points) * (product + vectors * Cycles.transformed_vector)
        )
        return float(self.filter_cycles + arithmetic + least_moving_cycles(self.geometry))

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        source, result = self.levels(
            brick, step.inputs, min(step.outputs, self.blocks.whole.outputs)
        )
        columns = result.pitch // self.vector
        product = product_cycles(Lanes.COLUMNS, math.prod(source.tiles), columns, step.inputs)
        fetching = step.inputs * columns * self._fetching_cycles
        return _transform_cycles(source, result) + math.prod(self.points) * (product + fetching)


class WinogradFilterGradientDesign(WinogradDesign, FilterGradientDesign):
    """The more points a tile has, the fewer channels a block has."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        super().__init__(geometry, tilings)
        whole, points, self.phases = geometry.channels, math.prod(self.points), phases(tilings)
        most = _MOST_CHANNELS * (1 if points > 36 else 2 if points > 6 else 4)
        multiple = self.vector if self.phases * self.vector <= 2 * most else 1
        inputs = min(even_step(whole.inputs, most // self.phases, multiple), whole.inputs)
        outputs = even_step(whole.outputs, most, self.vector)
        self.blocks = Blocks(whole, PerChannelAxis(1, inputs, outputs))
        self.block_multiples = PerChannelAxis(1, self.vector, self.vector)

    def _sums(self, step: PerChannelAxis) -> int:
        return math.prod(self.points) * self.phases * step.inputs * step.outputs

    def least_cycles(self) -> float:
        groups, inputs, outputs = self.geometry.channels
        rows, columns = self.phases * inputs, ceil_div(outputs, self.vector)
        product = product_cycles(Lanes.COLUMNS, rows, columns, self._all_tiles)
        vectors = self._all_tiles * (ceil_div(rows, self.vector) + columns) + rows * columns
        arithmetic = (
            groups * math.prod(self.points) * (product + vectors * Cycles.transformed_vector)
        )
        return float(arithmetic + least_moving_cycles(self.geometry))

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        (x, dy), sums = self.levels(brick, step.inputs, step.outputs), self._sums(step)
        rows, columns = self.phases * step.inputs, step.outputs // self.vector
        product = product_cycles(Lanes.COLUMNS, rows, columns, math.prod(x.tiles))
        fetching = sums // self.vector * _fetching_cycles(sums)
        return _transform_cycles(x, dy, sums) + math.prod(self.points) * product + fetching

    def collect_cycles(self, step: PerChannelAxis) -> float:
        return float(self._sums(step) // self.vector * _vector_cycles(self._sums(step)))
