"""The check of a forward's results, and a direct sum for those that rounding may have spoilt.

A result may be off by `TOLERANCE` · its window's largest magnitude · ‖w‖₁, where w is the filter
of its channel. Winograd's error is the result's gain (`tiles.gains`) times the *noise* of its tile
and channel. That is estimated in two ways, and the larger counts:

- from the largest sum at the tile's points, which is blind to terms that cancel among the inputs;
- from the tile's largest magnitude and ‖w‖₂, which is blind to terms that all add up.

A window of zeros allows no error, and NaN or infinity at the points make the noise NaN. So those
need no rule of their own. Each decision rests on one tile and one channel, and not on the bricks
or the blocks, which change with the number of threads.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import (
    blocks,
    ceil_div,
    dense_strides,
    dot,
    fill_zeros,
    grid,
    outer_sum,
    round_up,
    vectors,
)
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    cases,
    fma,
    loop,
    outlined,
    select,
    splat,
    sqrt,
    vector_lanes,
    when,
)
from gradkernels._cpu.lanes import any_lane
from gradkernels._cpu.move import move
from gradkernels._cpu.product import (
    MOST_COLUMNS,
    ROW_MULTIPLE,
    SHORT_SUM,
    Arithmetic,
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
)
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.filters import Filter, Staging, staged_inputs
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch, PatchAxis, Storage, pack_inside
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.ladders import Gauge
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.tiles import LARGEST, Role, rounding
from gradkernels._ops.convolution.cpu.winograd.windows import Windows, measure

TOLERANCE = 3e-5

_OF_SUMS, _OF_MAGNITUDES = 6.0, 2.5
"""The factors of the two estimates, in units of `rounding`. They are sized so that on hostile
filters and data the worst error is under half of what is allowed."""

_WEIGHT_SCALE = 2.0**40
"""The factor on weights before they are squared, so that those of a channel that has
decayed to 1e-30 do not vanish. Those above 1e7 overflow instead, and are then summed directly."""


@dataclass(frozen=True)
class Norms:
    """Σ|w| and Σw² in units of `_WEIGHT_SCALE`, for each chunk of inputs: [chunk][2][output]."""

    memory: Pointer
    chunks: int
    pitch: int

    def note(self, staging: Staging, chunk: int, inputs: int) -> None:
        """Sum a staged chunk of one panel."""
        _note_norms(staging, inputs, self.memory + 2 * chunk * self.pitch, self.pitch)

    def moved(self, offset: int) -> "Norms":
        return replace(self, memory=self.memory + offset)


@outlined
def _note_norms(staging: Staging, inputs: int, sums: Pointer, pitch: int) -> None:
    lanes = vector_lanes()
    for width in cases(staging.panel // lanes, range(1, MOST_COLUMNS + 1)):
        totals = [(Var(splat(0.0)), Var(splat(0.0))) for _ in range(width)]
        for tap, input in grid(staging.filter.taps, inputs):
            weights = staging.memory + (tap * staging.tap_stride + input * width * lanes)
            for column, (magnitudes, squares) in enumerate(totals):
                weight = weights.load(column * lanes) * _WEIGHT_SCALE
                magnitudes.value += abs(weight)
                squares.value = fma(weight, weight, squares.value)
        for column, (magnitudes, squares) in enumerate(totals):
            sums.store(column * lanes, magnitudes.value)
            sums.store(pitch + column * lanes, squares.value)


class _Doubt(NamedTuple):
    """A position at which some channel's noise is more than allowed. All are words in a list."""

    tile: Any
    row: Any
    """The position's row in the brick."""
    offset: Any
    """Its offset in the result's patch, if that started at the sample's first row."""


_DOUBT = len(_Doubt._fields)


def repair_floats(source: LevelSizes, result: LevelSizes) -> Any:
    """About the scratch that a `Repair` takes."""
    return math.prod(source.sides) * (source.pitch + result.pitch + 2 * _DOUBT + 8)


@dataclass(frozen=True)
class Repair:
    """Lists a brick's doubtful positions, sums them directly, and puts the sums into the result.

    The sums are y[position][output] = Σ x[position + tap][input] · w[input][tap][output], by chunks
    of inputs, and within a chunk in the order of inputs and then taps.
    """

    windows: Windows
    gauge: Gauge
    """The peaks, [tile][output]. They are replaced by the noise, in the units of `allowed`."""
    rounding: float
    factors: Pointer
    """The factor that turns each output's peak into noise; then those that turn a magnitude into
    it."""
    slab_strides: Shape
    doubts: Pointer
    allowed: Pointer
    """Each doubt's allowed noise: its window's magnitude / its gain."""
    first_doubts: Pointer
    """The number of each sample's first doubt, and then the count of all."""
    packed_tiles: Pointer
    """How many tiles the product reads, and then their numbers."""
    source: Patch
    """The whole brick, for a chunk of inputs. Only the tiles that are needed are packed."""
    filter: Filter
    product: Product

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, y: LevelSizes, slab: Patch, panel: int
    ) -> "Repair":
        """Lay it out for a result that leaves through `slab`, and products of `panel` outputs."""
        positions, tiles = math.prod(y.sides), math.prod(y.tiles)
        chunk = min(staged_inputs(geometry, panel), x.pitch)
        strides = dense_strides((*x.sides, chunk))
        axes = [PatchAxis(side, t.shifts) for side, t in zip(x.sides[1:], x.tilings, strict=True)]
        storage = Storage(strides, 0, x.sides[0] * strides[0])
        source = Patch.of(memory, geometry.source, [PatchAxis(x.sides[0]), *axes], storage)
        along = zip(geometry.axes, strides[1:-1], strict=True)
        taps = [(np.array(axis.shifts) - min(axis.shifts)) * stride for axis, stride in along]
        rows, places = (memory.scratch(positions + 1, DType.INT64) for _ in range(2))
        steps = table(outer_sum([np.arange(chunk), *taps]))
        weights = memory.scratch(chunk * geometry.taps * panel)
        lanes = target.current().lanes
        product = Product(
            Arithmetic(Lanes.COLUMNS),
            Gathered(source.packed, rows, places, 0, steps, 0),
            Panels(weights, 0, panel, lanes),
            Panels(memory.scratch(positions * y.pitch), panel, y.pitch, lanes),
            panel // lanes,
        )
        chunks = ceil_div(geometry.channels.inputs, min(x.channels, SHORT_SUM))
        return Repair(
            Windows.of(memory, x, geometry),
            Gauge.of(memory, y.tilings, Role.RESULT, tiles * y.pitch),
            rounding(min(x.channels, SHORT_SUM) + chunks),
            memory.scratch(2 * y.pitch),
            slab.storage.strides,
            memory.scratch(positions * _DOUBT, DType.INT64),
            memory.scratch(positions),
            memory.scratch(y.sides[0] + 1, DType.INT64),
            memory.scratch(tiles + 1, DType.INT64),
            source,
            Filter.of(geometry, memory.array("filter")),
            product,
        )

    @property
    def pitch(self) -> int:
        """The outputs of a block, in whole vectors."""
        return self.product.result.row

    def clear(self) -> None:
        """Prepare for a brick."""
        self.windows.clear()
        fill_zeros(self.gauge.peaks, self.windows.tiles * self.pitch)

    def check(self, work: Work, norms: Norms) -> None:
        """Once the source is noted and the result gauged: find the doubts, and sum them."""
        measure(self.windows, work.origin)
        _check(self, work, norms)


@outlined
def _check(repair: Repair, work: Work, norms: Norms) -> None:
    windows, outputs = repair.windows, work.block.size.outputs
    _set_factors(repair, norms, outputs)
    doubts, rows, tile = Var(0), Var(0), Var(0)
    repair.packed_tiles[0] = 0
    for sample in loop(windows.sides[0]):
        repair.first_doubts[sample] = doubts.value
        for _ in loop(windows.tiles // windows.sides[0]):
            worst = _estimate_noise(repair, tile.value, outputs)
            with when(any_lane(~(worst <= windows.allowed[tile.value]))):
                _list_doubts(repair, work.origin, tile.value, worst, doubts, rows)
            tile.value += 1
    repair.first_doubts[windows.sides[0]] = doubts.value
    with when(rows.value > 0):
        _sum_directly(repair, work, rows.value)


def _set_factors(repair: Repair, norms: Norms, outputs: int) -> None:
    for output in loop(0, outputs, vector_lanes()):
        magnitudes, squares = Var(splat(1e-20)), Var(splat(0.0))  # A filter may be all zeros.
        for chunk in loop(norms.chunks):
            magnitudes.value += norms.memory.load(2 * chunk * norms.pitch + output)
            squares.value += norms.memory.load((2 * chunk + 1) * norms.pitch + output)
        unit = repair.rounding / TOLERANCE / magnitudes.value
        repair.factors.store(output, unit * (_OF_SUMS * _WEIGHT_SCALE))
        repair.factors.store(repair.pitch + output, unit * _OF_MAGNITUDES * sqrt(squares.value))


def _estimate_noise(repair: Repair, tile: int, outputs: int) -> Any:
    """Turn a tile's peaks into its noise, and return the largest in each lane."""
    peaks, largest = repair.gauge.peaks + tile * repair.pitch, repair.windows.largest[tile]
    worst = Var(splat(0.0))
    for output in loop(0, outputs, vector_lanes()):
        peak, factors = peaks.load(output), repair.factors + output
        noise = larger(abs(peak * factors.load(0)), abs(largest * factors.load(repair.pitch)))
        noise = select((peak < LARGEST) & (noise < math.inf), noise, math.nan)
        peaks.store(output, noise)
        worst.value = larger(worst.value, noise)
    return worst.value


def _list_doubts(
    repair: Repair, origin: Shape, tile: int, worst: Any, doubts: Var[int], rows: Var[int]
) -> None:
    """Add a tile's positions to the doubts, and to the product's `rows` unless their sum is 0."""
    windows, left, rows_before = repair.windows, repair.product.left, rows.value
    is_finite = any_lane(worst != worst) == 0  # If not, a weight may be the cause.
    for place, allowed in windows.results(origin, tile):
        with when(any_lane(~(worst <= allowed))):
            number, offset = doubts.value, windows.offset(place)
            in_slab = dot(place[1:], repair.slab_strides[1:-1])
            for i, word in enumerate(_Doubt(tile, place[2], in_slab)):
                repair.doubts[number * _DOUBT + i] = word
            repair.allowed[number] = allowed
            doubts.value += 1
            for is_zero in branch((windows.magnitudes[offset] == 0.0) & is_finite):
                if is_zero:
                    fill_zeros(repair.product.result.memory + number * repair.pitch, repair.pitch)
                else:
                    left.rows[rows.value] = offset * repair.source.storage.strides[WIDTH]
                    left.places[rows.value] = number
                    rows.value += 1
    with when(rows.value > rows_before):
        repair.packed_tiles[0] += 1
        repair.packed_tiles[repair.packed_tiles[0]] = tile


@outlined
def _sum_directly(repair: Repair, work: Work, rows: int) -> None:
    (_, origin, block), (_, left, right, result, *_) = work, repair.product
    chunk, panel, taps = repair.source.storage.strides[WIDTH], right.row, repair.filter.taps
    left.rows[rows], left.places[rows] = left.rows[rows - 1], left.places[rows - 1]
    repair.source.clear()
    fill_zeros(right.memory, chunk * taps * panel)
    for input, inputs in blocks(block.size.inputs, chunk):
        for index in loop(repair.packed_tiles[0]):
            patch, start = _tile_patch(repair, origin, repair.packed_tiles[index + 1])
            pack_inside(patch, start, block.source[0] + input, inputs)
        listed = left._replace(row_count=round_up(rows, ROW_MULTIPLE), depth=inputs * taps)
        for output, outputs in blocks(block.size.outputs, panel):
            first = block.first._replace(inputs=input, outputs=block.first.outputs + output)
            part = Block(first, block.size._replace(inputs=inputs, outputs=outputs), block.whole)
            for box in repair.filter.boxes(part, right.memory, (0, panel, taps * panel, 1)):
                move(*box)
            matrices = left.memory, right.memory, result.memory + output
            product = repair.product._replace(left=listed).on(*matrices, outputs)
            multiply(product, input == 0, Ahead(left.rows, 0, 0, 0))


def _tile_patch(repair: Repair, origin: Shape, tile: int) -> tuple[Patch, Shape]:
    """The part of the source's patch that a tile reads, and the tile's first position."""
    source, axes, corner = repair.source, repair.windows.axes, repair.windows.corner(tile)
    steps = 1, *(axis.dilation for axis in axes)
    strides = [stride * step for stride, step in zip(source.storage.strides, steps, strict=False)]
    patch = replace(
        source,
        packed=source.packed + dot(corner, source.storage.strides[:-1]),
        storage=source.storage._replace(strides=(*strides, 1)),
        lengths=(1, *(axis.results + axis.taps - 1 for axis in axes)),
        steps=steps,
    )
    return patch, tuple(start + place for start, place in zip(origin, corner, strict=True))


@outlined
def finish(repair: Repair, corner: Shape, slab: Patch, outputs: int, bias: Pointer | None) -> None:
    """Replace what has too much noise in some packed rows of the result, and add the bias."""
    (sample, _, first_row, _), (_, depth, height, width) = corner, slab.lengths
    for number in loop(repair.first_doubts[sample], repair.first_doubts[sample + 1]):
        tile, row, offset = (repair.doubts[number * _DOUBT + i] for i in range(_DOUBT))
        with when((row >= first_row) & (row < first_row + height)):
            results = slab.packed + (offset - first_row * slab.storage.strides[2])
            sums = repair.product.result.memory + number * repair.pitch
            for output in loop(0, outputs, vector_lanes()):
                noise = repair.gauge.peaks.load(tile * repair.pitch + output)
                is_sound = noise <= repair.allowed[number]
                results.store(output, select(is_sound, results.load(output), sums.load(output)))
    if bias:
        for plane, position in grid(depth, height * width):
            results = slab.packed + (plane * slab.storage.strides[1] + position * repair.pitch)
            for output, count in vectors(outputs):
                results.store(output, results.load(output) + bias.load(output, count))
