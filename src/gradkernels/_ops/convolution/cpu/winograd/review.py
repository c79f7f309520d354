"""The check of a filter gradient's sums, and their correction where rounding has spoilt them.

The rounding error of all taps of one input and output follows their *peak*: the largest of their
weighted sums at the points. An ordinary tap is about as large as its peak. One that has no term is
only rounding error, and one that a huge value does not meet is far below the peak that it sets.
But an ordinary tap can be small by chance, too. So for a small tap, terms are drawn at random:

| The draws show | The tap |
|---|---|
| Terms in proportion to the peak | Stays |
| Far smaller terms | Is summed again directly, with all of its *row* |
| No term | Gets zero if a pass over all positions finds none either |

A row is the taps of one input and a vector of outputs. Each decision rests on the rows of one
vector of inputs, and not on the blocks, which change with the number of threads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu.finite import larger
from gradkernels._cpu.indexing import blocks, ceil_div, fill_zeros, unravel
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    Vector,
    branch,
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
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.kernels import Split, carry
from gradkernels._ops.convolution.cpu.winograd.direct_sums import (
    DirectSums,
    add_all,
    add_chosen,
    add_support,
)
from gradkernels._ops.convolution.cpu.winograd.ladders import Gauge
from gradkernels._ops.convolution.cpu.winograd.levels import LevelSizes
from gradkernels._ops.convolution.cpu.winograd.terms import Random, Terms
from gradkernels._ops.convolution.cpu.winograd.tiles import LARGEST, Role, gains, rounding

_TINY = 12.0
"""A tap is *tiny* below its peak times this, its gain and `rounding`. That is several times the
largest rounding error that was measured, and one ordinary tap in 10,000 is tiny."""

_SMALL = 0.03
"""A tap is *small* below its peak times this, as one ordinary tap in 50 is."""

_DOUBTED = 2e-7
"""Times the positions and the peak: below this, a single tap is doubted. The draws for ordinary
taps then take about 0.5% of the time."""

_SPOILING = 100.0
"""A row is spoilt if a doubted tap's peak is so many times its terms' mean magnitude times the root
of their number. Ordinary taps have 1 to 2, and at 100 the error is about 1e-4 of the tap. Less
would spoil many rows in trained networks, where a batch norm's gradient has values of all sizes."""

_SPREADING = 8.0
"""So many times more spoils the rows of a whole vector of inputs: the other taps that a huge value
has swamped need not all look small."""

_MOST_DRAWN_TAPS = 4
"""Of a row, besides the tiny ones. If a huge value has swamped it, the first will show that."""

_SOUND, _DOUBTFUL, _SPOILT = range(3)
"""The states of a row."""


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
    many: float
    """So many small taps of one input and output are hardly chance, and are all doubted."""
    terms: Terms
    direct: DirectSums
    states: Pointer
    """[input][vector of outputs]."""

    @staticmethod
    def of(
        memory: Memory, geometry: Geometry, x: LevelSizes, direct: DirectSums, sizes: Shape
    ) -> "GradientReview":
        """For float32 sums at the points whose `sizes` are the bricks, and the tiles of each."""
        (bricks, tiles), pairs = sizes, x.channels * direct.pitch
        gain = math.prod(gains(tiling.tile, Role.FILTER).max() for tiling in x.tilings)
        additions = min(tiles, SHORT_SUM) + bricks * ceil_div(tiles, SHORT_SUM)
        return GradientReview(
            Gauge.of(memory, x.tilings, Role.FILTER, x.phases * pairs),
            x.phases,
            x.channels,
            float(_TINY * gain * rounding(additions)),
            float(min(geometry.taps, 4 + geometry.taps // 12)),
            Terms.of(geometry, memory),
            direct,
            memory.scratch(pairs // direct.product.result.column, DType.INT32),
        )

    def begin(self) -> None:
        """Prepare for a task."""
        fill_zeros(self.gauge.peaks, self.phases * self.inputs * self.direct.pitch)
        self.direct.begin()

    def amend(self, sums: View, split: Split, totals: Pointer) -> None:
        tiny: Any = self.tiny * sqrt(convert(split.carries, "float"))
        positions = (split.end - split.first) * math.prod(split.bricks.shape)
        doubted = maximum(minimum(convert(positions, "float") * _DOUBTED, _SMALL), tiny)
        task = _Task(self, sums, split, positions, tiny, doubted)
        _doubt(task)
        _settle(task, totals)


class _Task(NamedTuple):
    """A split's finished sums, [group][tap][input][output]."""

    review: GradientReview
    sums: View
    split: Split
    positions: int
    tiny: float
    doubted: float
    """Both of the peak."""

    def rows_in(self, state: int) -> Iterator["_Row"]:
        """A run-time loop over the rows in a state. Most are not, and go by a vector at a time."""
        states, vectors = self.review.states, self.review.direct.pitch // vector_lanes()
        for first, count in blocks(self.split.block.size.inputs * vectors, vector_lanes()):
            with when(any_lane(states.load(first, count) == state)):
                for number in loop(first, first + count):
                    with when(states[number] == state):
                        yield _Row(self, number // vectors, number % vectors * vector_lanes())

    def strips(self, brick: int) -> Iterator[tuple[Shape, Shape]]:
        """A run-time loop over the first position and the sizes of each strip of a brick."""
        origin, bricks = self.split.bricks.origin(brick), self.split.bricks
        along = zip(origin, bricks.shape, self.review.terms.positions, strict=True)
        ends = tuple(minimum(start + side, size) for start, side, size in along)
        return self.review.direct.strips(origin, ends)


class _Row(NamedTuple):
    """The taps of one input and a vector of outputs."""

    task: _Task
    input: int
    output: int

    @property
    def state(self) -> Pointer:
        review = self.task.review
        return review.states + (self.input * review.direct.pitch + self.output) // vector_lanes()

    def peak(self) -> Vector:
        """Over all phases; 0 in the lanes beyond the block."""
        review, peak = self.task.review, Var(splat(0.0))
        for phase in loop(review.phases):
            place = (phase * review.inputs + self.input) * review.direct.pitch + self.output
            peak.value = larger(peak.value, review.gauge.peaks.load(place))
        outputs = self.task.split.block.size.outputs - self.output
        return select(first_lanes(outputs, vector_lanes()), peak.value, 0.0)

    def sums(self, tap: int) -> Pointer:
        return self.task.sums.at((0, tap, self.input, self.output)).memory

    def sizes(self, only_supported: bool) -> Iterator[tuple[int, Vector]]:
        """A run-time loop over the taps and their magnitudes; infinity outside the support."""
        direct = self.task.review.direct
        for tap in loop(direct.taps):
            counts = direct.has_term(self.input, tap, self.output) if only_supported else True
            yield tap, select(counts, abs(self.sums(tap).load(0)), math.inf)

    def bounds(self, peak: Vector, only_supported: bool) -> tuple[Vector, Vector]:
        """For each output, below what a tap is doubted, and its smallest tap."""
        smallest, smalls = Var(splat(math.inf)), Var(splat(0.0))
        for _, size in self.sizes(only_supported):
            smallest.value = minimum(smallest.value, size)
            smalls.value = select(size < peak * _SMALL, smalls.value + 1.0, smalls.value)
        are_many = smalls.value >= self.task.review.many
        return peak * select(are_many, splat(_SMALL), self.task.doubted), smallest.value

    def below(self, bounds: Vector, only_supported: bool) -> Iterator[tuple[int, int]]:
        """A run-time loop over the tap and the lane of each sum that is below its bound."""
        for tap, size in self.sizes(only_supported):
            with when(any_lane(size < bounds)):
                for lane in loop(vector_lanes()):
                    with when(size[lane] < bounds[lane]):
                        yield tap, lane


@outlined
def _doubt(task: _Task) -> None:
    """Set the state of each row from its sums alone."""
    for input in loop(task.split.block.size.inputs):
        for output in loop(0, task.review.direct.pitch, vector_lanes()):
            row = _Row(task, input, output)
            row.state[0] = _SOUND
            with when(output < task.split.block.size.outputs):
                bounds, smallest = row.bounds(peak := row.peak(), False)
                state = select(any_lane(smallest < bounds), _DOUBTFUL, _SOUND)
                row.state[0] = select(any_lane(~(peak < LARGEST)), _SPOILT, state)


@outlined
def _settle(task: _Task, totals: Pointer) -> None:
    _zero_taps_without_terms(task)
    for row in task.rows_in(_DOUBTFUL):
        _examine(row)
    _sum_again(task, totals)


def _zero_taps_without_terms(task: _Task) -> None:
    """Only if draws find no term for some tiny tap is the support worth a pass."""
    direct, is_wanted = task.review.direct, Var(False)
    for row in task.rows_in(_DOUBTFUL):
        with when(~is_wanted.value):
            for tap, lane in row.below(row.peak() * task.tiny, False):
                with when(~is_wanted.value):
                    is_wanted.value = _draw(row, tap, lane, 0.0) == 0.0
    direct.begin()
    direct.assume_terms()
    with when(is_wanted.value):
        for brick in loop(task.split.first, task.split.end):
            for start, sizes in task.strips(brick):
                add_support(direct, start, sizes, task.split.block)
        for row in task.rows_in(_DOUBTFUL):
            tiny = row.peak() * task.tiny
            for tap, size in row.sizes(False):
                is_noise = (size < tiny) & ~direct.has_term(row.input, tap, row.output)
                row.sums(tap).store(0, select(is_noise, splat(0.0), row.sums(tap).load(0)))


def _examine(row: _Row) -> None:
    """Draw terms for a doubtful row's doubted taps, until one spoils it."""
    task, peaks, drawn = row.task, row.peak(), Var(0)
    most = _SPOILING / sqrt(convert(task.positions, "float"))
    for tap, lane in row.below(row.bounds(peaks, True)[0], True):
        peak = peaks[lane]
        is_tiny = abs(row.sums(tap)[lane]) < peak * task.tiny
        with when((row.state[0] == _DOUBTFUL) & (is_tiny | (drawn.value < _MOST_DRAWN_TAPS))):
            drawn.value += 1
            magnitudes = _draw(row, tap, lane, peak / most)
            with when(~(magnitudes >= peak / most) & (is_tiny | (magnitudes != 0.0))):
                row.state[0] = _SPOILT
            with when((magnitudes > 0.0) & (magnitudes < peak / most / _SPREADING)):
                first = row.input - row.input % vector_lanes()
                end = minimum(first + vector_lanes(), task.split.block.size.inputs)
                for input in loop(first, end):
                    row._replace(input=input).state[0] = _SPOILT


def _draw(row: _Row, tap: int, lane: int, enough: Any) -> Any:
    """Estimate the sum of the magnitudes of a tap's terms in the split, as far as `enough`.

    It gives up after a few draws that are all zero, and else takes up to four times as many.
    """
    terms, (block, bricks, first, end, _) = row.task.review.terms, row.task.split
    input, output = block.source[0] + row.input, block.result[0] + row.output + lane
    few = minimum(24 + row.task.positions // 64, 256)
    scale = convert(row.task.positions, "float") / convert(4 * few, "float")
    random, magnitudes, drawn = Random(), Var(0.0), Var(0)
    index = tuple(unravel(tap, terms.taps[1:]))

    def goes_on() -> Any:
        is_empty = magnitudes.value == 0.0
        is_lacking = is_empty | (magnitudes.value < enough)
        return is_lacking & (drawn.value < select(is_empty, few, 4 * few))

    with repeat_while(goes_on):
        origin = bricks.origin(first + random.below(end - first))
        position = [start + random.below(n) for start, n in zip(origin, bricks.shape, strict=True)]
        is_there: Any = True
        for place, size in zip(position, terms.positions, strict=True):
            is_there &= place < size
        with when(is_there):
            term = terms.x_at(position, index, input) * terms.dy_at(position, output)
            magnitudes.value += abs(term) * scale
        drawn.value += 1
    return magnitudes.value


def _sum_again(task: _Task, totals: Pointer) -> None:
    """Replace the spoilt rows. A brick's strips are added in float32, and the bricks in float64."""
    direct, split, spoilt = task.review.direct, task.split, Var(0)
    direct.choose_none()
    for row in task.rows_in(_SPOILT):
        direct.choose(row.input, row.output)
        spoilt.value += 1
    with when(spoilt.value > 0):
        rows = split.block.size.inputs * ceil_div(split.block.size.outputs, vector_lanes())
        size = split.block.size.inputs * direct.sums.strides[0]
        fill_zeros(direct.sums.memory, size)
        for brick in loop(split.first, split.end):
            direct.begin()
            for start, sizes in task.strips(brick):
                for are_most in branch(2 * spoilt.value > rows):
                    (add_all if are_most else add_chosen)(direct, start, sizes, split.block)
            with when(split.end - split.first > 1):
                carry(direct.sums.memory, totals, size, brick == split.first)
        for row in task.rows_in(_SPOILT):
            for tap in loop(direct.taps):
                row.sums(tap).store(0, direct.sums.at((row.input, tap, row.output)).memory.load(0))
