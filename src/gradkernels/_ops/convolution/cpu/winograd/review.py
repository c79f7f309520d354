"""The check of a filter gradient's sums, and a direct sum for those that rounding may have spoilt.

The rounding error of all taps of one input and output follows their *peak*: the largest of their
weighted sums at the points. An ordinary tap is about as large as its peak. One that has no term is
only rounding error, and one that a huge value does not reach is far below the peak that it sets.

But an ordinary tap can be small by chance, too. So for a tap that is small, some of its terms are
drawn. If their magnitudes add up to about the peak, its error is in proportion to its own terms.
If not, its input is summed again directly, for the vector of outputs that it is in.

Each decision rests on a vector of inputs and one of outputs, and not on the blocks, which change
with the number of threads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import ceil_div, fill_zeros, grid, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    convert,
    loop,
    minimum,
    outlined,
    select,
    splat,
    sqrt,
    vector_lanes,
    when,
)
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.lanes import any_lane
from gradkernels._cpu.product import SHORT_SUM
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Split, carry
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.direct_sums import DirectSums, add_strip
from gradkernels._ops.convolution.cpu.winograd.ladders import Gauge
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.terms import Random, Terms
from gradkernels._ops.convolution.cpu.winograd.tiles import Role, gains, rounding

_NOISE = 12.0
"""A tap is *tiny* below its peak times this, its gain and `rounding`. That is about three times the
largest error that was measured, and one ordinary tap in 10,000 is tiny."""

_SMALL = 0.03
"""A tap is *small* below its peak times this, as one ordinary tap in 50 is."""

_PROOF = 0.25
"""Of the peak, what the magnitudes of the terms that are drawn must add up to."""

_DRAWS = 8
"""Times the root of the positions. Standard normal operands need a twentieth of them."""

_LARGEST_PEAK = 1e30
"""A larger one could overflow on its way back from the points."""


@dataclass(frozen=True)
class GradientReview:
    """Checks the sums of one task."""

    gauge: Gauge
    """Its peaks are [phase][input][output]."""
    phases: int
    inputs: int
    """The most in a block."""
    tiny: float
    """Of the peak, for one float32 sum."""
    many: int
    """So many small taps of one input and output are hardly chance: in one pair of 30,000."""
    terms: Terms
    draws: int
    direct: DirectSums
    marks: Pointer
    """[input][vector of outputs]: 1 for what is summed again."""
    marked_inputs: Pointer
    rows: Pointer
    """Of the direct product, for those inputs."""

    @staticmethod
    def of(
        memory: Memory,
        geometry: Geometry,
        x: LevelSizes,
        direct: DirectSums,
        depth: int,
        bricks: int,
    ) -> "GradientReview":
        """For float32 sums over so many `bricks`, each of `depth` terms at a point."""
        result, taps = direct.product.result, geometry.taps
        gain = math.prod(gains(tiling.tile, Role.FILTER).max() for tiling in x.tilings)
        additions = min(depth, SHORT_SUM) + bricks * ceil_div(depth, SHORT_SUM)
        return GradientReview(
            Gauge.of(memory, x.tilings, Role.FILTER, x.phases * x.channels * result.row),
            x.phases,
            x.channels,
            float(_NOISE * gain * rounding(additions)),
            min(taps, 4 + taps // 12),
            Terms.of(geometry, memory),
            _DRAWS * math.isqrt(math.prod(geometry.positions)),
            direct,
            memory.scratch(x.channels * result.row // result.column, DType.INT64),
            memory.scratch(x.channels, DType.INT64),
            memory.scratch(x.channels * taps + 1, DType.INT64),
        )

    @property
    def pitch(self) -> int:
        """The outputs of a block, in whole vectors."""
        return self.direct.product.result.row

    def begin(self) -> None:
        """Prepare for a task."""
        fill_zeros(self.gauge.peaks, self.phases * self.inputs * self.pitch)
        self.direct.begin()

    def mark(self, input: int, output: int) -> Pointer:
        return self.marks + (input * self.pitch + output) // vector_lanes()

    def amend(self, sums: View, split: Split, totals: Pointer) -> None:
        _mark(self, sums, split.block, self.tiny * sqrt(convert(split.carries, "float")))
        _sum_marked(self, sums, split, totals)


def _outputs(block: Block) -> Iterator[int]:
    return loop(0, block.size.outputs, vector_lanes())


@outlined
def _mark(review: GradientReview, sums: View, block: Block, tiny: float) -> None:
    lanes = vector_lanes()
    for index in loop(review.inputs * review.pitch // lanes):
        review.marks[index] = 0
    for input in loop(block.size.inputs):
        for output in _outputs(block):
            peak, taps = _peak(review, input, output), sums.at((0, 0, input, output)).memory
            smallest, smalls = Var(splat(math.inf)), Var(splat(0.0))
            for tap in loop(review.direct.taps):
                size = abs(taps.load(tap * sums.strides[1]))
                smallest.value = minimum(smallest.value, size)
                smalls.value = select(size < peak * _SMALL, smalls.value + 1.0, smalls.value)
            are_many = smalls.value >= convert(review.many, "float")
            is_there = first_lanes(block.size.outputs - output, lanes)
            with when(any_lane(is_there & ~(peak < _LARGEST_PEAK))):
                review.mark(input, output)[0] = 1
            bounds = peak * select(are_many, splat(_SMALL), tiny)
            with when(any_lane(is_there & (smallest.value < bounds))):
                _examine(review, sums, block, (input, output), bounds, are_many)


def _peak(review: GradientReview, input: int, output: int) -> Any:
    """Of a vector of outputs, over all phases."""
    peak = Var(splat(0.0))
    for phase in loop(review.phases):
        place = (phase * review.inputs + input) * review.pitch + output
        peak.value = larger(peak.value, review.gauge.peaks.load(place))
    return peak.value


@outlined
def _examine(
    review: GradientReview, sums: View, block: Block, at: Any, bounds: Any, are_many: Any
) -> None:
    """Draw terms for the taps below their `bounds`, until one has too little to show.

    If such a tap has terms, and many are small, then a huge value has swamped it. That value will
    have met the other inputs too, where the signs may be fewer, so a vector of them is marked.
    """
    (input, output), lanes = at, vector_lanes()
    peaks, mark = _peak(review, input, output), review.mark(input, output)
    for lane in loop(minimum(block.size.outputs - output, lanes)):
        for tap in loop(review.direct.taps):
            size = abs(sums.at((0, tap, input, output + lane)).memory[0])
            with when((mark[0] == 0) & (size < bounds[lane])):
                channels = block.source[0] + input, block.result[0] + output + lane
                shown = _draw(review, tap, *channels, peaks[lane] * _PROOF)
                with when(~(shown >= peaks[lane] * _PROOF)):
                    mark[0] = 1
                    with when(are_many[lane] & (shown > 0.0)):
                        first = input - input % lanes
                        for other in loop(first, minimum(first + lanes, block.size.inputs)):
                            review.mark(other, output)[0] = 1


def _draw(review: GradientReview, tap: int, input: int, output: int, enough: Any) -> Any:
    """The sum of the magnitudes of some of a tap's terms."""
    terms, random, shown, drawn = review.terms, Random(), Var(0.0), Var(0)
    index = tuple(unravel(tap, terms.taps[1:]))
    with repeat_while(lambda: (shown.value < enough) & (drawn.value < review.draws)):
        position = terms.draw(random)
        shown.value += abs(terms.x_at(position, index, input) * terms.dy_at(position, output))
        drawn.value += 1
    return shown.value


@outlined
def _sum_marked(review: GradientReview, sums: View, split: Split, totals: Pointer) -> None:
    """A brick's strips are added in float32, and the bricks in float64."""
    block, taps, count = split.block, review.direct.taps, Var(0)
    for input in loop(block.size.inputs):
        marks = Var(0)
        for output in _outputs(block):
            marks.value += review.mark(input, output)[0]
        with when(marks.value > 0):
            for tap in loop(taps + 1):  # The product may take one more row.
                row = review.direct.product.left.rows[input * taps + tap]
                review.rows[count.value * taps + tap] = row
            review.marked_inputs[count.value] = input
            count.value += 1
    with when(count.value > 0):
        direct = review.direct.with_rows(review.rows)
        for brick in loop(split.first, split.end):
            origin = split.bricks.origin(brick)
            along = zip(origin, split.bricks.shape, review.terms.positions, strict=True)
            ends = tuple(minimum(start + side, size) for start, side, size in along)
            direct.begin()
            for start, sizes in direct.strips(origin, ends):
                add_strip(direct, start, sizes, block, count.value)
            size = count.value * direct.sums.strides[0]
            carry(direct.sums.memory, totals, size, brick == split.first)
        for number, tap in grid(count.value, taps):
            input = review.marked_inputs[number]
            old, new = direct.sums.at((number, tap)).memory, sums.at((0, tap, input)).memory
            for output in _outputs(block):
                with when(review.mark(input, output)[0] > 0):
                    new.store(output, old.load(output))
