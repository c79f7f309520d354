"""The check of the operands before Winograd runs, for values whose sums should be exact.

A direct sum of whole numbers is exact, and a sum of terms of one sign has that sign. Winograd's
transforms keep neither. So it runs only on *ordinary* operands, which have both signs and a
fraction, and hands all others to a direct kernel. Learned filters and real gradients prove
themselves ordinary within a few elements, so the check costs next to nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import dense_strides, dot, grid, unravel
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.convolution.cpu.filters import Filter
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.winograd.terms import Random, Terms

_GRAIN = 2.0**-8
"""The unit of whole numbers, so small that Sobel's and Haar's filters count as whole too."""

_FEWEST_DRAWS, _MOST_DRAWS = 64, 4096
_POSITIONS_PER_DRAW = 16
"""The limits on the draws. Operands that are too sparse for them go to the direct kernel at once,
since many of their taps have no term."""

_CYCLES_PER_TASK = 200
"""About what ordinary operands take, which decides how many threads the step gets."""


class _Evidence:
    """What the terms seen so far have shown."""

    def __init__(self) -> None:
        self._positive, self._negative, self._fraction = Var(False), Var(False), Var(False)

    def see(self, *factors: Any) -> None:
        """Take in a term. It has the factors' signs, and a fraction if one of them has."""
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
class CheckFilter(Kernel):
    """Objects unless the weights are ordinary or all zero. A task is a channel of the result."""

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


def filter_check(geometry: Geometry, memory: Memory, objection: Pointer) -> Step:
    """The step before a forward or an input gradient."""
    kernel = CheckFilter(Filter.of(geometry, memory.array("filter")), geometry.channels, objection)
    tasks = geometry.result.channels
    return Step(kernel, tasks, tasks * _CYCLES_PER_TASK)


@dataclass(frozen=True)
class CheckTerms(Kernel):
    """Draws terms x · dy of the filter gradient, a window at a time. A task is a group.

    They must be ordinary, and for each tap one must not be zero. A task that runs out of draws
    objects, so bad luck costs time and never accuracy.
    """

    terms: Terms
    channels: PerChannelAxis
    draws: int
    is_wanted: Pointer
    """Scratch: 1 for each tap that has shown only zeros."""
    objection: Pointer

    def run(self, task: int) -> None:
        terms, evidence, random, drawn = self.terms, _Evidence(), Random(), Var(0)
        wanted = Var(math.prod(terms.taps))
        for index in loop(wanted.value):
            self.is_wanted[index] = 1

        def is_unsettled() -> Any:
            return evidence.is_lacking | (wanted.value > 0)

        with repeat_while(lambda: is_unsettled() & (drawn.value < self.draws)):
            position = terms.draw(random)
            input, output = (task * count + random.below(count) for count in self.channels[1:])
            dy = terms.dy_at(position, output)
            with when(dy != 0.0):
                for tap in grid(*terms.taps):
                    x = terms.x_at(position, tap, input)
                    with when(x != 0.0):
                        evidence.see(x, dy)
                        is_wanted = self.is_wanted + dot(tap, dense_strides(terms.taps))
                        wanted.value -= is_wanted[0]
                        is_wanted[0] = 0
            drawn.value += 1
        with when(is_unsettled()):
            self.objection[0] = 1


def terms_check(geometry: Geometry, memory: Memory, objection: Pointer) -> Step:
    """The step before a filter gradient."""
    draws = math.prod(geometry.positions) // _POSITIONS_PER_DRAW
    draws = min(max(draws, _FEWEST_DRAWS), _MOST_DRAWS)
    is_wanted = memory.scratch(geometry.taps, DType.INT64)
    kernel = CheckTerms(Terms.of(geometry, memory), geometry.channels, draws, is_wanted, objection)
    groups = geometry.channels.groups
    return Step(kernel, groups, groups * geometry.taps * _CYCLES_PER_TASK)
