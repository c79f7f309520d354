"""The arithmetic of GroupNorm+Swish, apart from layouts and schedules.

The forward and the gradient have one outline. A first pass adds up two summands for each channel
of a sample. A group's sums are reduced to two terms. A second pass writes the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, Var, Vector, convert, fma, maximum, select, splat, sqrt
from gradkernels._cpu.lanes import total
from gradkernels._cpu.sigmoid import TO_POWER, sigmoid_of_power
from gradkernels._ops.activations import swish, swish_gradient

MOST_COEFFICIENTS = 6

_AHEAD = 4096
"""Bytes. So many instructions wait for a sigmoid that the core cannot hide a late load itself."""


class Span(NamedTuple):
    """Consecutive elements of the activations that are worked on as one vector."""

    offset: int
    lanes: int
    used: int | None
    """The lanes in use, if not all are."""

    def load(self, memory: Pointer, origin: int = 0) -> Vector:
        return memory.load(self.offset - origin, self.used, self.lanes)

    def store(self, memory: Pointer, value: Vector, origin: int = 0) -> None:
        memory.store(self.offset - origin, value, self.used)

    def prefetch(self, *memories: Pointer, distance: int = _AHEAD) -> None:
        """Fetch the lines that lie `distance` bytes further on."""
        for memory in memories:
            size = memory.dtype.size
            for lane in range(0, self.lanes, CACHE_LINE // size):
                memory.prefetch(self.offset + lane + distance // size)


class Group(NamedTuple):
    """One sample's group of channels."""

    number: int
    """sample · groups + group."""
    first_channel: int
    first_element: int


class Channels(NamedTuple):
    """A vector's worth of one group's channels."""

    group: Group
    first: int
    used: int | None
    """The lanes in use, if not all are."""

    def load(self, parameter: Pointer | None, default: float) -> Vector:
        return splat(default) if parameter is None else parameter.load(self.first, self.used)


class Sums(NamedTuple):
    """Two float64 arrays, each indexed by channel."""

    first: Pointer
    second: Pointer

    def shifted(self, offset: int) -> "Sums":
        return Sums(self.first + offset, self.second + offset)


@dataclass(frozen=True)
class Passes(ABC):
    """What the forward and the gradient both have."""

    sum_type: ClassVar[DType]
    """Of the summands, and of the short sums that are then added up in float64."""

    x: Pointer
    gamma: Pointer | None
    beta: Pointer | None
    mean: Pointer
    rstd: Pointer
    terms: Pointer
    """Two float64 for each group, from `reduce` to the second pass."""
    swish_scale: float | None
    group_channels: int
    group_elements: int

    @abstractmethod
    def first_coefficients(self, channels: Channels) -> Sequence[Vector]:
        """What `summands` needs to know of each channel."""

    @abstractmethod
    def summands(self, at: Span, coefficients: Sequence[Vector]) -> tuple[Vector, Vector]:
        """The first pass."""

    @abstractmethod
    def reduce(self, group: Group, sums: Sums) -> None:
        """From the sums of a group's channels to its terms."""

    @abstractmethod
    def second_coefficients(self, channels: Channels) -> Sequence[Vector]:
        """What `write` needs to know of each channel."""

    @abstractmethod
    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        """The second pass."""

    def _weight(self, channels: Channels) -> Vector:
        return splat(1.0)

    def _averages(self, group: Group, sums: Sums) -> list[Any]:
        """Of the two summands over a group, each times its channel's `_weight`."""
        totals = [Var(convert(splat(0.0), "double")) for _ in sums]
        for first, count in vectors(group.first_channel + self.group_channels, group.first_channel):
            weight = convert(self._weight(Channels(group, first, count)), "double")
            for running, channel_sums in zip(totals, sums, strict=True):
                running.value += weight * channel_sums.load(first, count)
        return [total(running.value) / convert(self.group_elements, "double") for running in totals]


@dataclass(frozen=True)
class ForwardPasses(Passes):
    """y = z · sigmoid(swish_scale · z), where z = gamma · (x - mean) · rstd + beta.

    The moments are taken in float64 about the group's first element, so that neither a large mean
    nor constant data cancels. The terms are the mean and rstd before they are rounded.
    """

    sum_type = DType.FLOAT64

    y: Pointer
    eps: float

    def first_coefficients(self, channels: Channels) -> Sequence[Vector]:
        return (splat(self.x[channels.group.first_element]),)

    def summands(self, at: Span, coefficients: Sequence[Vector]) -> tuple[Vector, Vector]:
        at.prefetch(self.x)
        deviation = convert(at.load(self.x), "double") - convert(coefficients[0], "double")
        return deviation, deviation * deviation

    def reduce(self, group: Group, sums: Sums) -> None:
        shift, square = self._averages(group, sums)
        mean = convert(self.x[group.first_element], "double") + shift
        rstd = 1.0 / sqrt(maximum(square - shift * shift, 0.0) + convert(self.eps, "double"))
        self.mean[group.number] = self.terms[2 * group.number] = mean
        self.rstd[group.number] = self.terms[2 * group.number + 1] = rstd

    def second_coefficients(self, channels: Channels) -> Sequence[Vector]:
        mean, rstd = (self.terms[2 * channels.group.number + i] for i in range(2))
        rounded_mean = convert(mean, "float")
        excess = convert(convert(rounded_mean, "double") - mean, "float")
        scale = channels.load(self.gamma, 1.0) * convert(rstd, "float")
        return splat(rounded_mean), scale, fma(excess, scale, channels.load(self.beta, 0.0))

    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        mean, scale, shift = coefficients
        at.prefetch(self.x, self.y)
        z = fma(at.load(self.x) - mean, scale, shift)
        if self.swish_scale is not None:
            z = swish(z, sigmoid_of_power(z * (self.swish_scale * TO_POWER)))
        at.store(self.y, z)


class Kept(NamedTuple):
    """Scratch that carries g from the first pass to the second, and the element it starts at."""

    memory: Pointer
    origin: int


@dataclass(frozen=True)
class GradientPasses(Passes):
    """dx = scale · g - avg(scale · g) - (x - mean) · rstd² · avg(scale · g · (x - mean)).

    Here scale = gamma · rstd, and g = dy · σ · (1 + swish_scale · z · (1 - σ)) is the gradient of
    z. The summands are g and g · (x - mean); the terms are the two averages, rstd² included.
    """

    sum_type = DType.FLOAT32

    dy: Pointer
    dx: Pointer
    kept: Kept | None = None

    def _weight(self, channels: Channels) -> Vector:
        return channels.load(self.gamma, 1.0) * splat(self.rstd[channels.group.number])

    def _g(self, at: Span, deviation: Vector, to_power: Sequence[Vector]) -> Vector:
        dy = at.load(self.dy)
        if self.swish_scale is None:
            return dy
        power = fma(deviation, *to_power)  # swish_scale · z is power / TO_POWER.
        g: Vector = swish_gradient(dy, power, sigmoid_of_power(power), 1 / TO_POWER, fma)
        return g

    def first_coefficients(self, channels: Channels) -> Sequence[Vector]:
        """The mean, and the line that takes x - mean straight to the sigmoid's power of two."""
        mean = splat(self.mean[channels.group.number])
        if self.swish_scale is None:
            return (mean,)
        factor = self.swish_scale * TO_POWER
        return mean, self._weight(channels) * factor, channels.load(self.beta, 0.0) * factor

    def summands(self, at: Span, coefficients: Sequence[Vector]) -> tuple[Vector, Vector]:
        mean, *to_power = coefficients
        deviation = at.load(self.x) - mean
        g = self._g(at, deviation, to_power)
        at.prefetch(self.x, self.dy)
        if self.kept:
            at.prefetch(self.dx, distance=0)
            at.store(self.kept.memory, g, self.kept.origin)
        return g, g * deviation

    def reduce(self, group: Group, sums: Sums) -> None:
        rstd = convert(self.rstd[group.number], "double")
        offset, slope = self._averages(group, sums)
        self.terms[2 * group.number] = offset
        self.terms[2 * group.number + 1] = slope * rstd * rstd

    def second_coefficients(self, channels: Channels) -> Sequence[Vector]:
        terms = [splat(convert(self.terms[2 * channels.group.number + i], "float")) for i in (0, 1)]
        first = self.first_coefficients(channels)
        return self._weight(channels), *terms, *(first[:1] if self.kept else first)

    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        scale, offset, slope, mean, *to_power = coefficients
        deviation = at.load(self.x) - mean
        if not self.kept:
            at.prefetch(self.x, self.dy, self.dx)
        g = at.load(*self.kept) if self.kept else self._g(at, deviation, to_power)
        # scale · g is rounded like its average, so that a group of one element gives exactly 0.
        at.store(self.dx, fma(deviation, -slope, scale * g - offset))

    def add_to_parameters(self, group: Group, sums: Sums, into: Sums, fresh: bool) -> None:
        """Add a group's part of dbeta and dgamma to `into`; if `fresh`, start them with it."""
        rstd = convert(self.rstd[group.number], "double")
        for first, count in vectors(group.first_channel + self.group_channels, group.first_channel):
            parts = sums.first.load(first, count), sums.second.load(first, count) * rstd
            for running, part in zip(into, parts, strict=True):
                running.store(first, select(fresh, part, running.load(first, count) + part), count)
