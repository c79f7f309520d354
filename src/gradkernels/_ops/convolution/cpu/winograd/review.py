"""The check of a filter gradient's sums, and their correction where rounding has spoilt them.

The taps of one input and one output channel are a *pair*. Their rounding errors follow the pair's
*peak*: the largest of its weighted sums at the points. An ordinary tap is about as large as its
peak. One that has no term is only rounding error, and one that a huge value does not meet is far
below the peak that this value sets. But an ordinary tap can be small by chance, too, and then its
terms are not.

A *square* is a vector of inputs by a vector of outputs. It is *suspect* if all taps of some pair
are small, or if random draws find only small terms for a tap that is far too small. Its small taps
are then summed directly (`tap_sums.py`), or if those are many, all of it (`direct_sums.py`). Each
decision rests on one square, and not on the blocks, which change with the number of threads.
A *split* is the bricks that one task adds up, and a *strip* a box of a few tiles.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import blocks, ceil_div, fill_zeros, grid, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    convert,
    loop,
    maximum,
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
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Split, carry
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd.direct_sums import DirectSums, add_strip
from gradkernels._ops.convolution.cpu.winograd.ladders import Gauge
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.tap_sums import MOST_LISTED, Tap, TapSums
from gradkernels._ops.convolution.cpu.winograd.terms import Random, Terms
from gradkernels._ops.convolution.cpu.winograd.tiles import LARGEST, Role, gains, rounding

_TINY = 12.0
"""The share of the peak below which a tap is *tiny*, in units of its gain and `rounding`. It is
several times the largest rounding error that was measured. One ordinary tap in 10,000 is tiny."""

_SMALL = 0.01
"""The share of the peak below which a tap is *small*. If the norm of its terms is small too, its
error is above about 1e-4 of that norm, and it is summed directly."""

_ALL_SMALL, _CHANCE = 0.1, 1e-5
"""The share of the peak below which all taps of a pair show that some value has met only zeros.
They then all count as small. With few taps the share is lower, so that ordinary pairs are below it
only with that chance."""

_LEAST_PEAK = 1e-36
"""The least peak that counts. Subnormal sums round more coarsely than their own peak says."""

_DOUBTED = 2e-7
"""The share of the peak, for each position, below which a single tap is *doubted*. Terms are drawn
for such a tap, and on normal data that takes about 0.5% of the time."""

_DRAWS, _RUN = 8, 4
"""The most draws for a tap, and the neighbouring positions in each. A normal tap seldom fails."""

_SAMPLED = 4096
"""The positions beyond which each drawn term stands for several, so that `_DRAWS` stay enough."""


@dataclass(frozen=True)
class GradientReview:
    """The check of one task's sums, with the scratch to sum some of them again."""

    gauge: Gauge
    """The peaks, [phase][input][output]."""
    phases: int
    inputs: int
    """The most inputs in a block."""
    tiny: float
    """The share of the peak below which a tap is tiny, for one float32 sum."""
    all_small: float
    """The share of the peak below which all taps of a pair are hardly by chance."""
    terms: Terms
    direct: DirectSums
    taps: TapSums

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, direct: DirectSums, sizes: Shape
    ) -> "GradientReview":
        """Lay it out for float32 sums whose `sizes` are the bricks, and the tiles of each."""
        bricks, tiles = sizes
        gain = math.prod(gains(tiling.tile, Role.FILTER).max() for tiling in x.tilings)
        additions = min(tiles, SHORT_SUM) + bricks * ceil_div(tiles, SHORT_SUM)
        return GradientReview(
            Gauge.of(memory, x.tilings, Role.FILTER, x.phases * x.channels * direct.pitch),
            x.phases,
            x.channels,
            float(_TINY * gain * rounding(additions)),
            min(1.5 * _CHANCE ** (1 / geometry.taps), _ALL_SMALL),
            Terms.of(geometry, memory),
            direct,
            TapSums.of(memory, geometry, x, direct.pitch),
        )

    def begin(self) -> None:
        """Prepare for a task."""
        fill_zeros(self.gauge.peaks, self.phases * self.inputs * self.direct.pitch)
        self.direct.begin()

    def amend(self, sums: View, split: Split, totals: Pointer) -> None:
        tiny: Any = self.tiny * sqrt(convert(split.carries, "float"))
        positions = (split.end - split.first) * math.prod(split.bricks.shape)
        doubted = maximum(minimum(convert(positions, "float") * _DOUBTED, _SMALL), tiny)
        _review(_Task(self, sums, split, positions, tiny, doubted), totals)


class _Task(NamedTuple):
    """A split's finished sums, [group][tap][input][output]."""

    review: GradientReview
    sums: View
    split: Split
    positions: int
    tiny: float
    doubted: float
    """The shares of the peak below which a tap is tiny, and doubted."""

    def at(self, tap: int, input: int, output: int) -> Pointer:
        return self.sums.at((0, tap, input, output)).memory

    def _peaks(self, input: int, output: int) -> Vector:
        """The peaks of a vector of pairs, over all phases; 0 in the lanes beyond the block."""
        review, peak = self.review, Var(splat(0.0))
        for phase in loop(review.phases):
            place = (phase * review.inputs + input) * review.direct.pitch + output
            peak.value = larger(peak.value, review.gauge.peaks.load(place))
        outputs = self.split.block.size.outputs - output
        return select(first_lanes(outputs, vector_lanes()), peak.value, 0.0)

    def pairs(self, input: int, output: int) -> "_Pairs":
        """Measure the pairs of an input with a vector of outputs."""
        peaks, largest, smallest = self._peaks(input, output), Var(splat(0.0)), Var(splat(math.inf))
        for number in loop(self.review.direct.taps):
            size = abs(self.at(number, input, output).load(0))
            largest.value, smallest.value = (
                larger(largest.value, size),
                minimum(smallest.value, size),
            )
        peaks = larger(peaks, select(largest.value > 0.0, splat(_LEAST_PEAK), 0.0))
        all_small = peaks * self.review.all_small
        small = select(largest.value < all_small, all_small, peaks * maximum(self.doubted, _SMALL))
        return _Pairs(self, input, output, peaks, smallest.value, largest.value, small)

    def strips(self, brick: int) -> Iterator[tuple[Shape, Shape]]:
        """A run-time loop over the first position and the sizes of each strip of a brick."""
        origin, bricks = self.split.bricks.origin(brick), self.split.bricks
        along = zip(origin, bricks.shape, self.review.terms.positions, strict=True)
        ends = tuple(minimum(start + side, size) for start, side, size in along)
        return self.review.direct.strips(origin, ends)


class _Pairs(NamedTuple):
    """The pairs of one input with a vector of outputs, and the magnitudes of their taps."""

    task: _Task
    input: int
    output: int
    peaks: Vector
    smallest: Vector
    largest: Vector
    small: Vector
    """The bound below which a tap is small."""

    @property
    def may_overflow(self) -> Any:
        return any_lane(~(self.peaks < LARGEST))

    def below(self, bounds: Vector) -> Iterator[Tap]:
        """A run-time loop over the taps that are below their pair's bound."""
        for number in loop(
            select(any_lane(self.smallest < bounds), self.task.review.direct.taps, 0)
        ):
            are_below = abs(self.task.at(number, self.input, self.output).load(0)) < bounds
            with when(any_lane(are_below)):
                for lane in loop(vector_lanes()):
                    with when(are_below[lane]):
                        yield Tap(number, self.input, self.output + lane, self.small[lane])


class _Square(NamedTuple):
    """At most a vector of inputs by a vector of outputs: the first of each, and how many."""

    task: _Task
    input: int
    inputs: int
    output: int
    outputs: int

    def _rows(self) -> Iterator[_Pairs]:
        for input in loop(self.input, self.input + self.inputs):
            yield self.task.pairs(input, self.output)

    def is_suspect(self) -> Any:
        """Whether it may have a tap that is swamped, has no term, or has overflowed."""
        is_suspect = Var(False)
        for pairs in self._rows():
            is_suspect.value |= any_lane(pairs.largest < pairs.small) | pairs.may_overflow
            for tap in pairs.below(pairs.peaks * self.task.doubted):
                with when(~is_suspect.value):
                    is_suspect.value = ~_has_large_terms(self.task, tap)
        return is_suspect.value

    def list_small_taps(self) -> Any:
        """List its small taps and return True, unless they are too many or a sum may overflow."""
        taps, may_overflow = self.task.review.taps, Var(False)
        before = taps.count[0]
        full = before + self.inputs * self.outputs * self.task.review.direct.taps // MOST_LISTED
        for pairs in self._rows():
            may_overflow.value |= pairs.may_overflow
            for tap in pairs.below(pairs.small):
                with when(taps.count[0] < full):
                    taps.append(tap)
        are_listed = ~may_overflow.value & (taps.count[0] < full)
        taps.count[0] = select(are_listed, taps.count[0], before)
        return are_listed


@outlined
def _review(task: _Task, totals: Pointer) -> None:
    """Go through the squares. Bit i of `whole` has the one with the i-th outputs summed whole."""
    lanes, size, taps = vector_lanes(), task.split.block.size, task.review.taps
    taps.clear()
    for first, inputs in blocks(size.inputs, lanes):
        whole = Var(0)
        for output, outputs in blocks(size.outputs, lanes):
            square = _Square(task, first, inputs, output, outputs)
            with when(square.is_suspect()):
                whole.value |= select(square.list_small_taps(), 0, 1) << output // lanes
        with when(whole.value != 0):
            _sum_squares(task, first, inputs, whole.value, totals)
    with when(taps.count[0] > 0):
        _sum_listed(task)


def _has_large_terms(task: _Task, tap: Tap) -> Any:
    """Whether random draws show that a tap's terms in the split have more than a small 2-norm."""
    terms, (block, bricks, first, end, _) = task.review.terms, task.split
    random, squares, draws = Random(), Var(0.0), Var(_DRAWS)
    index = tuple(unravel(tap.number, terms.taps[1:]))
    enough = minimum(float(_SAMPLED) / convert(task.positions, "float"), 1.0)
    with repeat_while(lambda: (squares.value < enough) & (draws.value > 0)):
        origin = bricks.origin(first + random.below(end - first))
        start = [a + random.below(side) for a, side in zip(origin, bricks.shape, strict=True)]
        is_there: Any = True
        for place, size in zip(start, terms.positions, strict=True):
            is_there &= place < size
        last = minimum(origin[WIDTH] + bricks.shape[WIDTH], terms.positions[WIDTH])
        with when(is_there):
            for column in loop(start[WIDTH], minimum(start[WIDTH] + _RUN, last)):
                position = [*start[:WIDTH], column]
                x = terms.x_at(position, index, block.source[0] + tap.input)
                share = x * terms.dy_at(position, block.result[0] + tap.output) / tap.small
                squares.value += share * share
        draws.value -= 1
    return squares.value >= enough


@outlined
def _sum_listed(task: _Task) -> None:
    """Replace those of the listed taps whose terms have a small norm too."""
    taps = task.review.taps
    for brick in loop(task.split.first, task.split.end):
        for start, sizes in task.strips(brick):
            with when(taps.count[0] > 0):
                taps.add_strip(start, sizes, task.split.block)
    for entry in loop(taps.count[0]):
        number, input, output, _ = taps.entry(entry)
        task.at(number, input, output)[0] = taps.sums[entry]


@outlined
def _sum_squares(task: _Task, first: int, inputs: int, chosen: int, totals: Pointer) -> None:
    """Replace the `chosen` squares. A brick's strips are added in float32, bricks in float64."""
    direct, (whole, _, first_brick, end, _) = task.review.direct, task.split
    lanes, low, high = vector_lanes(), Var(whole.size.outputs), Var(0)

    def outputs() -> Iterator[int]:
        for output in loop(0, whole.size.outputs, lanes):
            with when(chosen >> output // lanes & 1 != 0):
                yield output

    for output in outputs():
        low.value = minimum(low.value, output)
        high.value = minimum(output + lanes, whole.size.outputs)
    block = Block(
        whole.first._replace(
            inputs=whole.first.inputs + first, outputs=whole.first.outputs + low.value
        ),
        whole.size._replace(inputs=inputs, outputs=high.value - low.value),
        whole.whole,
    )
    size = inputs * direct.sums.strides[0]
    fill_zeros(direct.sums.memory, size)
    for brick in loop(first_brick, end):
        direct.begin()
        for start, sizes in task.strips(brick):
            add_strip(direct, start, sizes, block)
        with when(end - first_brick > 1):
            carry(direct.sums.memory, totals, size, brick == first_brick)
    for output in outputs():
        for input, tap in grid(inputs, direct.taps):
            sums = direct.sums.at((input, tap, output - low.value)).memory
            task.at(tap, first + input, output).store(0, sums.load(0))
