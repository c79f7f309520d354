"""What every normalisation kernel does to a vector of elements: fetch it, and activate it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, Vector, loop, select, splat, vector_lanes, when
from gradkernels._cpu.jit.memory import first_lanes
from gradkernels._cpu.sigmoid import TO_POWER, sigmoid_of_power
from gradkernels._ops.activations import Activation, Function, Swish
from gradkernels._ops.traced_activations import OnVectors

IN_FLIGHT = 4
"""Vectors worked on together: one sigmoid's chain of dependent instructions would idle the core."""

AHEAD = 4096
"""The prefetch distance in bytes. With instructions waiting for sigmoids, a late load stalls."""


class Span(NamedTuple):
    """Consecutive elements of the activations that are worked on as one vector."""

    offset: int
    lanes: int
    used: int | None
    """The lanes in use, if not all are."""
    ahead: int
    """The prefetch distance, in elements."""

    def load(self, memory: Pointer) -> Vector:
        return memory.load(self.offset, self.used, self.lanes)

    def store(self, memory: Pointer, value: Vector) -> None:
        memory.store(self.offset, value, self.used)

    def prefetch(self, *memories: Pointer) -> None:
        """Fetch the lines that lie `ahead`."""
        for memory in memories:
            for lane in range(0, self.lanes, CACHE_LINE // memory.dtype.size):
                memory.prefetch(self.offset + self.ahead + lane)

    def masked(self, summands: Sequence[Vector]) -> Sequence[Vector]:
        """`summands` with zeros in the lanes that are not in use."""
        if self.used is None:
            return summands
        return [select(first_lanes(self.used, self.lanes), summand, 0.0) for summand in summands]


def spans(start: int, size: int, ahead: int) -> Iterator[tuple[Span, int]]:
    """A run-time loop over `size` elements: each span, and its distance from `start`."""
    lanes = vector_lanes()
    wide = size - size % (IN_FLIGHT * lanes)
    for place in loop(0, wide, IN_FLIGHT * lanes):
        yield Span(start + place, IN_FLIGHT * lanes, None, ahead), place
    with when(wide < size):
        for place, count in vectors(size, wide):
            yield Span(start + place, lanes, count, ahead), place


class _OnScaledVectors(OnVectors):
    """The primitives for a Swish whose z has been multiplied as `sigmoid_of_power` takes it."""

    def __init__(self, factor: Any, unit: Any) -> None:
        self._factor, self._unit = factor, unit

    def sigmoid(self, z: Vector, scale: Any) -> Vector:
        return sigmoid_of_power(z, self._factor, self._unit)


class FixedActivator(NamedTuple):
    """An activation that is compiled in. Methods take one vector of `slopes`, if there are any.

    Normalised values are mostly moderate, so a Swish takes the sigmoid that is fastest for those.
    """

    activation: Activation
    slopes: Pointer | None
    """A PReLU's slopes, one for each channel."""
    unit: float
    """A power of two that keeps `scaled` from overflowing, whatever a Swish's slope."""

    @staticmethod
    def of(activation: Activation, slopes: Pointer | None) -> "FixedActivator":
        _, exponent = math.frexp(activation.slope * TO_POWER)
        return FixedActivator(activation, slopes, 2.0 ** -max(exponent, 0))

    @property
    def function(self) -> type[Function]:
        return self.activation.function

    @property
    def _factor(self) -> Any:
        return self.activation.slope * self.unit * TO_POWER

    def scaled(self, z: Vector) -> Any:
        """z as `gradient` takes it. This is linear, so it can be applied to z's coefficients."""
        return z * self._factor if self.function is Swish else z

    def apply(self, z: Vector, slopes: Sequence[Vector]) -> Any:
        is_swish = self.function is Swish
        primitives = _OnScaledVectors(self._factor, self.unit) if is_swish else OnVectors()
        return self.function.value(primitives, z, slopes[0] if slopes else self.activation.slope)

    def gradient(self, dy: Vector, t: Vector, slopes: Sequence[Vector]) -> Any:
        """The gradient of z, given t = `scaled(z)`."""
        if self.function is Swish:
            return Swish.gradient(_OnScaledVectors(1.0, self.unit), dy, t, 1 / TO_POWER / self.unit)
        slope = slopes[0] if slopes else self.activation.slope
        return self.function.gradient(OnVectors(), dy, t, slope)

    def slope_summands(self, dy: Vector, z: Vector) -> list[Vector]:
        """What the gradient of `slopes` adds up, if there are any."""
        return [select(z > 0.0, splat(0.0, z.lanes), dy * z)] if self.slopes else []
