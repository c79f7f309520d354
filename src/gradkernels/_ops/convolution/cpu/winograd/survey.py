"""Looking at the operands before Winograd runs, for values on which its rounding noise would show.

A direct sum of whole numbers is exact, a sum of terms of one sign has that sign, and a sum of zeros
is zero. Winograd's transforms keep none of that. So it runs only on *ordinary* operands, which have
both signs and a fraction, and hands all others to a direct kernel. Learned filters and real
gradients prove themselves ordinary within a few elements, so a survey costs next to nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import dot, grid, unravel
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Step
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.filters import Filter
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.margins import Part, parts_of

_GRAIN = 2.0**-8
"""Multiples of this count as whole numbers: Sobel's and Haar's filters have exact sums too."""

_FEWEST_DRAWS, _MOST_DRAWS = 64, 4096
_POSITIONS_PER_DRAW = 16
"""Operands that pass are then dense enough that each result has dozens of terms besides zeros."""

_CYCLES_PER_TASK = 200


class _Evidence:
    """What the terms seen so far have shown."""

    def __init__(self) -> None:
        self._positive, self._negative, self._fraction = Var(False), Var(False), Var(False)

    def see(self, *factors: Any) -> None:
        """A term. It has the factors' signs, and a fraction if one of them has."""
        term = math.prod(factors[1:], start=factors[0])
        self._positive.value |= term > 0.0
        self._negative.value |= term < 0.0
        for factor in factors:
            grains = minimum(abs(factor) / _GRAIN, 2.0**23)  # Adding 2²³ rounds to an integer.
            self._fraction.value |= grains + 2.0**23 - 2.0**23 != grains

    @property
    def is_all_zero(self) -> Any:
        return (self._positive.value | self._negative.value) == 0

    @property
    def is_lacking(self) -> Any:
        """Whether the terms are not yet known to be ordinary."""
        return (self._positive.value & self._negative.value & self._fraction.value) == 0


@dataclass(frozen=True)
class SurveyFilter(Kernel):
    """A task is a channel of the result. Its weights must be ordinary, or all zero."""

    filter: Filter
    channels: PerChannelAxis
    objection: Pointer

    def run(self, task: int) -> None:
        filter, (group, output) = self.filter, unravel(task, [self.channels.outputs])
        evidence, input = _Evidence(), Var(0)
        with repeat_while(lambda: evidence.is_lacking & (input.value < self.channels.inputs)):
            weights = filter.memory + dot((group, input.value, output), filter.strides)
            for run, tap in grid(filter.runs, filter.run):
                evidence.see(weights[(filter.first_taps[run] + tap) * filter.tap_stride])
            input.value += 1
        with when(evidence.is_lacking & (evidence.is_all_zero == 0)):
            self.objection[0] = 1


def filter_survey(geometry: Geometry, memory: Memory, objection: Pointer) -> Step:
    """The step before a forward or an input gradient."""
    kernel = SurveyFilter(Filter.of(geometry, memory.array("filter")), geometry.channels, objection)
    tasks = geometry.result.channels
    return Step(kernel, tasks, tasks * _CYCLES_PER_TASK)


class _Window(NamedTuple):
    """Along an axis, tap k of position p meets x[p · stride + first + k · dilation]."""

    taps: int
    stride: int
    first: int
    dilation: int
    size: int
    """Of x."""


class _Dice:
    """Knuth's linear congruential generator. It starts alike on every call."""

    def __init__(self) -> None:
        self._state = Var(1)

    def below(self, bound: int) -> int:
        self._state.value = self._state.value * 6364136223846793005 + 1442695040888963407
        return (self._state.value >> 33) * bound >> 31


@dataclass(frozen=True)
class SurveyTerms(Kernel):
    """A task is a group. It draws terms x · dy of the filter gradient, a window at a time.

    They must be ordinary, and for each tap one must not be zero. A survey that runs out of draws
    objects, so bad luck costs time and never accuracy.
    """

    x: View
    joined: tuple[Part, ...]
    """If x is a concatenation: what stands in for it."""
    dy: View
    positions: Shape
    windows: tuple[_Window, ...]
    channels: PerChannelAxis
    draws: int
    is_wanted: Pointer
    """Scratch: 1 for each tap that has shown only zeros."""
    objection: Pointer

    def run(self, task: int) -> None:
        evidence, dice, drawn = _Evidence(), _Dice(), Var(0)
        wanted = Var(math.prod(window.taps for window in self.windows))
        for index in loop(wanted.value):
            self.is_wanted[index] = 1

        def is_unsettled() -> Any:
            return evidence.is_lacking | (wanted.value > 0)

        with repeat_while(lambda: is_unsettled() & (drawn.value < self.draws)):
            position = [dice.below(size) for size in self.positions]
            input, output = (task * count + dice.below(count) for count in self.channels[1:])
            dy, tap = self.dy.at((*position, output)).memory[0], Var(0)
            with when(dy != 0.0):
                for x in self._window(position, input):
                    with when(x != 0.0):
                        evidence.see(x, dy)
                        wanted.value -= self.is_wanted[tap.value]
                        self.is_wanted[tap.value] = 0
                    tap.value += 1
            drawn.value += 1
        with when(is_unsettled()):
            self.objection[0] = 1

    def _window(self, position: list[int], channel: int) -> Iterator[Any]:
        """A run-time loop over what each tap meets in x: zero where that is padding."""
        for taps in grid(*(window.taps for window in self.windows)):
            index, is_inside, x = [position[0]], True, Var(0.0)
            for window, p, k in zip(self.windows, position[1:], taps, strict=True):
                index.append(p * window.stride + window.first + k * window.dilation)
                is_inside &= (index[-1] >= 0) & (index[-1] < window.size)
            place = *index, channel
            sources = [(part.holds(place), part.region.view) for part in self.joined]
            for is_there, view in sources or [(is_inside, self.x)]:
                with when(is_there):
                    x.value = view.at(place).memory[0]
            yield x.value


def terms_survey(geometry: Geometry, memory: Memory, objection: Pointer) -> Step:
    """The step before a filter gradient."""
    windows = []
    for taps, size in zip(geometry.axes, geometry.source.sizes[1:], strict=True):
        first, count = taps.shifts[0], len(taps.shifts)
        dilation = taps.shifts[1] - first if count > 1 else 1
        windows.append(_Window(count, taps.source_stride, first, dilation, size))
    draws = math.prod(geometry.positions) // _POSITIONS_PER_DRAW
    x, dy = (View(memory.array(a.name), a.strides) for a in (geometry.source, geometry.result))
    kernel = SurveyTerms(
        x,
        parts_of(memory, geometry.source),
        dy,
        geometry.positions,
        tuple(windows),
        geometry.channels,
        min(max(draws, _FEWEST_DRAWS), _MOST_DRAWS),
        memory.scratch(geometry.taps, DType.INT64),
        objection,
    )
    groups = geometry.channels.groups
    return Step(kernel, groups, groups * geometry.taps * _CYCLES_PER_TASK)
