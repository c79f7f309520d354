"""Which terms of a direct forward each product takes.

A *run* is a box of taps that reach the same phase of the result. It has one product, whose rows are
only the positions at which the run meets more than padding. For 3 taps, a dilation of 3 and a
padding of 3, over 5 positions:

    together    one run       taps 0 1 2   at positions 0 1 2 3 4       15 terms
    apart       three runs    tap 0        at positions       3 4
                              tap 1        at positions 0 1 2 3 4        9 terms
                              tap 2        at positions 0 1

Shorter runs have fewer rows, but store their sums more often. A position's terms and their order do
not depend on the brick.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._cpu.indexing import ceil_div, unravel
from gradkernels._cpu.jit import Pointer, loop, maximum, minimum, when
from gradkernels._cpu.program import table
from gradkernels._ops.convolution.cpu.geometry import Taps


class Span(NamedTuple):
    """Some positions along an axis. Unlike a `range`'s, its ends may be a template's sizes."""

    start: int
    stop: int


EVERYWHERE = Span(0, 1 << 62)
"""The positions of a run that takes all of any brick."""


class AxisRun(NamedTuple):
    """One axis of a run."""

    taps: Shape
    phase: int
    positions: Span


def within(size: int, stride: int, start: int, positions: Span) -> Span:
    """The `positions` p for which p · stride + start is in [0, size)."""
    first = max(ceil_div(-start, stride), positions.start)
    return Span(first, max(min(ceil_div(size - start, stride), positions.stop), first))


def runs_together(taps: Taps, result_size: int | None) -> list[AxisRun]:
    """A run for each phase. Without a `result_size`, their positions may pass the result's end."""
    numbers = sorted(range(len(taps.phases)), key=taps.phases.__getitem__)
    runs = []
    for phase, members in itertools.groupby(numbers, taps.phases.__getitem__):
        positions = Span(0, taps.positions)
        if result_size is not None:
            positions = within(result_size, taps.result_stride, phase, positions)
        runs.append(AxisRun(tuple(members), phase, positions))
    return runs


def runs_apart(taps: Taps, together: Sequence[AxisRun], source_size: int) -> list[AxisRun]:
    """A run for each tap."""
    return [
        AxisRun((tap,), phase, within(source_size, taps.source_stride, taps.shifts[tap], where))
        for members, phase, where in together
        for tap in members
    ]


def terms(runs: Sequence[AxisRun]) -> int:
    """The pairs of a tap and a position along one axis."""
    return sum(len(taps) * (stop - start) for taps, _, (start, stop) in runs)


class TapOrder(NamedTuple):
    """Where each of the filter's live taps stands, when they are listed run by run."""

    run_starts: NumpyArray
    """The taps of all earlier runs."""
    run_sizes: NumpyArray
    within: NumpyArray
    """The tap's place in its run."""

    @staticmethod
    def of(axes: Sequence[Sequence[AxisRun]]) -> "TapOrder":
        starts, sizes, within = np.zeros(1, int), np.ones(1, int), np.zeros(1, int)
        for runs in axes:
            own, before = np.empty((3, sum(len(run.taps) for run in runs)), int), 0
            for run in runs:
                for place, tap in enumerate(run.taps):
                    own[:, tap] = before, len(run.taps), place
                before += len(run.taps)
            starts = (starts[:, None] * before + sizes[:, None] * own[0]).ravel()
            within = (within[:, None] * own[1] + own[2]).ravel()
            sizes = (sizes[:, None] * own[1]).ravel()
        return TapOrder(starts, sizes, within)


class Run(NamedTuple):
    """A run in one brick."""

    first_tap: int
    taps: int
    corner: Shape
    sizes: Shape
    """The box of its positions: its first, and its sizes."""
    place: int
    """The offset of its phase in the result."""


_FIELDS = 5
"""The words in each of `Runs.entries`."""


@dataclass(frozen=True)
class Runs:
    """The runs as tables, by segment of the result's patch."""

    entries: Pointer
    """The runs of each axis: the taps before one, its own, its positions' ends, and its place."""
    edges: Pointer
    """Where the entries of each segment of each axis start."""
    segments: Shape
    taps: Shape
    """The numbers of segments and of taps, along the samples and each axis."""

    @staticmethod
    def of(axes: Sequence[Sequence[AxisRun]], phase_strides: Shape) -> "Runs":
        """Make the tables. An axis has a segment for each phase if its stride is 0, else one."""
        entries: list[Shape] = []
        edges: list[int] = []
        segments, taps = [], []
        for runs, stride in zip(axes, phase_strides, strict=True):
            before, starts = 0, dict[int, int]()
            for members, phase, where in runs:
                starts.setdefault(0 if stride else phase, _FIELDS * len(entries))
                entries.append((before, len(members), where.start, where.stop, phase * stride))
                before += len(members)
            edges += starts.values()
            segments.append(len(starts))
            taps.append(before)
        edges.append(_FIELDS * len(entries))
        return Runs(table(np.array(entries)), table(edges), tuple(segments), tuple(taps))

    def meeting(self, segment: int, origin: Shape, sides: Shape) -> Iterator[Run]:
        """A run-time loop over a segment's runs that have positions in a brick."""
        index = unravel(segment, self.segments[1:])

        def extend(run: Run) -> Iterator[Run]:
            if (axis := len(run.sizes)) == len(sides):
                yield run
                return
            edge = self.edges + (sum(self.segments[:axis]) + index[axis])
            for entry in loop(edge[0], edge[1], _FIELDS):
                before, taps, start, stop, place = (self.entries[entry + i] for i in range(_FIELDS))
                low = maximum(start - origin[axis], 0)
                size = minimum(stop - origin[axis], sides[axis]) - low
                first = run.first_tap * self.taps[axis] + run.taps * before
                box = (*run.corner, low), (*run.sizes, size)
                with when(size > 0):
                    yield from extend(Run(first, run.taps * taps, *box, run.place + place))

        yield from extend(Run(0, 1, (), (), 0))
