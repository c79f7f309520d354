"""The blocks of Winograd's algorithm for one choice of tiles, and what a brick of it costs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, odd_lines, round_up
from gradkernels._cpu.product import SHORT_SUM, Lanes, panel_width
from gradkernels._ops.convolution.cpu.costs import (
    MOST_SCRATCH_BYTES,
    least_moving_cycles,
    moving_cycles,
    overflow,
    product_cycles,
    writing_cycles,
)
from gradkernels._ops.convolution.cpu.designs import Design, FilterGradientDesign, ForwardDesign
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.prices import prices
from gradkernels._ops.convolution.cpu.tasks import Blocks, Brick, Cut, cheapest_brick
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.repair import repair_floats
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, Tiling, phases, tilings

_MOST_OUTPUTS = 256
"""The most outputs in a forward's block."""

_MOST_WEIGHT_BYTES = 128 << 20
"""The limit on the transformed filter. A larger one may take 2.5 times the float32 filter, which is
what the smallest tile needs."""

_MOST_STORED_BYTES = 32 << 20
"""The limit on the activations at the points. Beyond a last-level cache, storing gains nothing."""

_MOST_CHANNELS = 64
"""The most inputs, and outputs, in a block of a 3D filter's gradient. Larger blocks repeat fewer
transforms, but their sums leave the caches."""

_MOST_SHARED_TILES = 1 << 19
"""The most tiles whose outliers a first step lists for smaller blocks: up to 8 MiB of lists."""

_LADDER_SHARE = 0.4
"""The share of the second-level cache that a block of the filter takes while it is transformed."""


def _vector_cycles(floats: Any) -> Any:
    """What it takes to write a vector and read it again, with `floats` in use meanwhile."""
    halvings = overflow(floats)
    far = prices().distant_vector * np.maximum(halvings - 3, 0)
    return prices().transformed_vector + prices().spilled_vector * halvings + far


def _storing_cycles(floats: int) -> float:
    """What a vector takes besides, if it goes to a shared array of `floats`."""
    return float(prices().stored_vector * overflow(floats))


def _fetching_cycles(floats: Any) -> Any:
    """What the products take to fetch ahead each vector of an array of `floats`."""
    return prices().prefetched_vector * (1 + overflow(floats))


def _transform_cycles(*together: LevelSizes, other_floats: Any = 0) -> Any:
    """What it takes to move bricks through their levels; infinite if they take too much scratch."""
    tilings, lanes = together[0].tilings, target.current().lanes
    # The level of an axis with one tap is the one above, or the slab.
    sizes = [
        sum(levels.sizes[level] for levels in together) if level == 0 or t.tile.points > 1 else 0
        for level, t in enumerate(tilings)
    ]
    cycles, repeats = 0, 1
    for level, (tile, *_) in enumerate(tilings):
        if tile.points > 1:
            per_vector = _vector_cycles(sum(sizes[level:])) / lanes
            cycles = cycles + repeats * (60 * len(together) + sizes[level] * per_vector)
        repeats *= tile.points
    for levels in together:
        picks = levels.role is Role.SOURCE and tilings[-1].stride > 1
        moving = moving_cycles(levels.tensor, levels.sides, levels.channels, False, picks)
        cycles = cycles + levels.phases * moving
    return np.where(4 * (sum(sizes) + other_floats) > MOST_SCRATCH_BYTES, np.inf, cycles)


class WinogradDesign(Design):
    """What Winograd's four designs share. A brick's sides count stretches of tiles."""

    _stored = 0
    """The elements of the activations that it stores at the points."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        self.geometry, self.tilings, self.vector = geometry, tilings, target.current().lanes
        self.points, self.phases = tuple(tiling.tile.points for tiling in tilings), phases(tilings)
        self.units = 1, *(tiling.stretch for tiling in tilings)
        self.label = " × ".join(f"F({t.tile.results},{t.tile.taps})" for t in tilings) + ", "
        samples, *sizes = geometry.positions
        self._all_tiles = samples * math.prod(map(Tiling.tiles, tilings, sizes))
        outputs = ceil_div(geometry.channels.outputs, self.vector)
        self.panel = panel_width(Lanes.COLUMNS, outputs) * self.vector

    def choices(self) -> tuple[Any, ...]:
        return (self.tilings,)

    def levels(self, brick: Brick, inputs: int, outputs: int) -> tuple[LevelSizes, LevelSizes]:
        """The levels of the source and the result, for a block of so many channels."""
        return (
            LevelSizes(self.geometry.source, Role.SOURCE, self.tilings, brick, inputs),
            LevelSizes(self.geometry.result, Role.RESULT, self.tilings, brick, outputs),
        )

    @cached_property
    def _ladder(self) -> tuple[int, int]:
        """The elements that the transform of one weight at each tap holds, and those it writes."""
        held, written, outer = math.prod(t.tile.taps for t in self.tilings), 0, 1
        for axis, points in enumerate(self.points):
            size = points * math.prod(t.tile.taps for t in self.tilings[axis + 1 :]) * (points > 1)
            held, written, outer = held + size, written + outer * size, outer * points
        return held, written

    def _chunk(self) -> int:
        """The inputs with which the ladder of a panel stays in the cache."""
        floats = int(target.current().cache_bytes * _LADDER_SHARE) // 4
        most = min(floats // (self._ladder[0] * self.panel), SHORT_SUM) // self.phases
        multiple, inputs = self.vector if self.phases == 1 else 2, self.geometry.channels.inputs
        return min(even_step(inputs, max(most // multiple, 1) * multiple, multiple), inputs)

    def _filter_cycles(self, pairs: Any) -> Any:
        """What moving and transforming the weights of so many pairs of channels takes."""
        moving = self.geometry.taps * prices().staged_vector
        return (
            pairs / self.vector * (moving + self.phases * self._ladder[1] * prices().filter_vector)
        )

    def _least_cycles(self, rows: int, depth: int) -> float:
        """What products of this shape take, with taking each operand to the points once."""
        groups, inputs, outputs = self.geometry.channels
        columns = ceil_div(outputs, self.vector)
        product = product_cycles(Lanes.COLUMNS, rows, columns, depth)
        vectors = self._all_tiles * (ceil_div(self.phases * inputs, self.vector) + columns)
        at_points = math.prod(self.points) * (product + vectors * prices().transformed_vector)
        filter = self._filter_cycles(inputs * columns * self.vector)
        return float(groups * (at_points + filter) + least_moving_cycles(self.geometry))

    @property
    def _stores_too_much(self) -> bool:
        return 4 * self._stored > _MOST_STORED_BYTES

    def _stored_floats(self, channels: int) -> int:
        """What so many channels of each group take at the points."""
        size = self.geometry.channels.groups * round_up(channels, self.vector)
        return math.prod(self.points) * self._all_tiles * size


class WinogradForwardDesign(WinogradDesign, ForwardDesign):
    """A forward with the filter at the points. A block has all inputs, and panels of outputs."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        super().__init__(geometry, tilings)
        whole, points = geometry.channels, math.prod(self.points)
        outputs = even_step(whole.outputs, _MOST_OUTPUTS, self.panel)
        self.blocks = Blocks(whole, PerChannelAxis(1, whole.inputs, outputs))
        self.block_multiples = PerChannelAxis(1, whole.inputs, self.panel)
        pairs = whole.inputs * round_up(whole.outputs, self.panel)
        self.point_stride, weights = odd_lines(pairs), whole.groups * points * pairs
        self._fetching_cycles = _fetching_cycles(weights)
        self._writing = weights / self.vector * _storing_cycles(weights)
        self.filter_cycles = whole.groups * (1000 + self._filter_cycles(pairs)) + self._writing
        if 4 * weights > max(_MOST_WEIGHT_BYTES, 10 * geometry.filter.size):
            self.filter_cycles = self._writing = math.inf

    def least_cycles(self) -> float:
        return self._least_cycles(self._all_tiles, self.geometry.channels.inputs) + self._writing

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        source, result = self.levels(
            brick, step.inputs, min(step.outputs, self.blocks.whole.outputs)
        )
        columns = result.pitch // self.vector
        product = product_cycles(Lanes.COLUMNS, math.prod(source.tiles), columns, step.inputs)
        fetching = step.inputs * columns * self._fetching_cycles
        transforms = _transform_cycles(source, result, other_floats=repair_floats(source, result))
        return transforms + math.prod(self.points) * (product + fetching)


class StoredForwardDesign(WinogradDesign, ForwardDesign):
    """A forward with the source at the points. Each brick transforms its panel of weights anew."""

    filter_cycles = 0.0

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        super().__init__(geometry, tilings)
        self.label += "stored source, "
        whole = geometry.channels
        self.block_multiples = PerChannelAxis(1, whole.inputs, 2 * self.vector)
        self.blocks = Blocks(whole, PerChannelAxis(1, whole.inputs, self.panel))
        self.chunk, self._stored = self._chunk(), self._stored_floats(geometry.channels.inputs)

    def least_cycles(self) -> float:
        if self._stores_too_much:
            return math.inf
        storing = self._stored / self.vector * _storing_cycles(self._stored)
        return self._least_cycles(self._all_tiles, self.geometry.channels.inputs) + float(storing)

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        if self._stores_too_much:
            return np.inf * math.prod(brick)
        source, result = self.levels(brick, self.chunk, step.outputs)
        points = math.prod(self.points)
        tiles, columns = math.prod(source.tiles), step.outputs // self.vector
        sums, vectors = points * tiles * step.outputs, points * tiles * source.pitch / self.vector
        held = sums + self._ladder[0] * self.chunk * step.outputs
        storing = vectors * _storing_cycles(self._stored)
        chunk = (
            (_transform_cycles(source) + storing)
            / ceil_div(self.blocks.whole.outputs, step.outputs)
            + vectors * _fetching_cycles(self._stored)
            + self._filter_cycles(self.chunk * step.outputs)
            + points * product_cycles(Lanes.COLUMNS, tiles, columns, self.chunk)
            + sums / self.vector * prices().spilled_vector * overflow(held / 2)
        )
        others = sums + repair_floats(source, result)
        return step.inputs / self.chunk * chunk + _transform_cycles(result, other_floats=others)


class WinogradFilterGradientDesign(WinogradDesign, FilterGradientDesign):
    """A filter gradient summed at the points. The more points, the fewer channels in a block."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        super().__init__(geometry, tilings)
        whole, points = geometry.channels, math.prod(self.points)
        most = _MOST_CHANNELS * (1 if points > 64 else 2 if points > 8 else 4)
        multiple = self.vector if self.phases * self.vector <= 2 * most else 1
        inputs = min(even_step(whole.inputs, most // self.phases, multiple), whole.inputs)
        outputs = even_step(whole.outputs, most, self.vector)
        self.blocks = Blocks(whole, PerChannelAxis(1, inputs, outputs))
        self.block_multiples = PerChannelAxis(1, self.vector, self.vector)

    def _smaller_blocks(self) -> Iterator[Blocks]:
        """The blocks within a largest one, among whose inputs outliers are looked for."""
        (whole, largest), (groups, count, _) = self.blocks, self.blocks.counts
        if groups * count * self._all_tiles <= _MOST_SHARED_TILES:
            for _, step in super()._smaller_blocks():
                parts = range(step.inputs, 0, -self.vector)
                inputs = next(n for n in parts if count == 1 or largest.inputs % n == 0)
                yield Blocks(whole, step._replace(inputs=inputs))
        yield from self.blocks.ever_smaller(self.block_multiples._replace(inputs=largest.inputs))

    def _sums(self, step: PerChannelAxis) -> int:
        return math.prod(self.points) * self.phases * step.inputs * step.outputs

    def least_cycles(self) -> float:
        return self._least_cycles(self.phases * self.geometry.channels.inputs, self._all_tiles)

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        (x, dy), sums = self.levels(brick, step.inputs, step.outputs), self._sums(step)
        rows, columns = self.phases * step.inputs, step.outputs // self.vector
        product = product_cycles(Lanes.COLUMNS, rows, columns, math.prod(x.tiles))
        fetching = sums // self.vector * _fetching_cycles(sums)
        transforms = _transform_cycles(x, dy, other_floats=sums)
        return transforms + math.prod(self.points) * product + fetching

    def collect_cycles(self, step: PerChannelAxis) -> float:
        return float(self._sums(step) // self.vector * _vector_cycles(self._sums(step)))


class StoredFilterGradientDesign(WinogradDesign):
    """A filter gradient with both activations at the points. Bricks serve only to store them."""

    def __init__(self, geometry: Geometry, tilings: tuple[Tiling, ...]) -> None:
        super().__init__(geometry, tilings)
        self.label += "stored activations, "
        _, inputs, outputs = geometry.channels
        self.blocks = Blocks(geometry.channels, PerChannelAxis(1, self._chunk(), self.panel))
        self._stored = self._stored_floats(self.phases * inputs) + self._stored_floats(outputs)

    def least_cycles(self) -> float:
        if self._stores_too_much:
            return math.inf
        storing = self._stored / self.vector * _storing_cycles(self._stored)
        rows = self.phases * self.geometry.channels.inputs
        return self._least_cycles(rows, self._all_tiles) + float(storing)

    def brick_cycles(self, brick: Brick, step: PerChannelAxis) -> Any:
        """The cycles of one brick's products, with a block's share of the transforms."""
        x, dy = self.levels(brick, step.inputs, step.outputs)
        tiles, points = math.prod(x.tiles), math.prod(self.points)
        shape = x.phases * step.inputs, step.outputs // self.vector, self._all_tiles
        cycles = points * tiles / self._all_tiles * product_cycles(Lanes.COLUMNS, *shape)
        for levels, readers in (x, self.blocks.counts[2]), (dy, self.blocks.counts[1]):
            vectors = points * tiles * levels.pitch / self.vector
            storing = vectors * _storing_cycles(self._stored)
            fetching = vectors * _fetching_cycles(self._stored)
            cycles = cycles + (_transform_cycles(levels) + storing) / readers + fetching
        return cycles

    @property
    def cycles(self) -> float:
        return math.inf if self._stores_too_much else self._cheapest[0]

    def cut_for(self, threads: int) -> Cut:
        cycles, brick = self._cheapest
        return Cut(brick, self._bricks(brick), self.blocks, cycles)

    @cached_property
    def _cheapest(self) -> tuple[float, Shape]:
        bricks, (_, inputs, outputs) = self.candidates, self.blocks.step
        summing = self._brick_count(bricks) * self.brick_cycles(bricks, self.blocks.step)
        block = prices().task + self._filter_cycles(inputs * outputs)
        block += writing_cycles(self.geometry, self.blocks.step)
        return cheapest_brick(bricks, self.blocks.total * (summing + block))


def winograd_designs(geometry: Geometry, of_filter: bool) -> Iterator[Design]:
    """The designs for each choice of tiles: with the filter at the points, or the activations."""
    if not of_filter and any(axis.source_stride > 1 for axis in geometry.axes):
        raise DeclinedError("the convolution is strided")
    kinds = (
        (WinogradFilterGradientDesign, StoredFilterGradientDesign)
        if of_filter
        else (WinogradForwardDesign, StoredForwardDesign)
    )
    for choice in tilings(geometry):
        yield from sorted(
            [kind(geometry, choice) for kind in kinds], key=lambda d: d.least_cycles()
        )
