"""The arithmetic of group, instance and batch norm, apart from layouts and schedules.

The forward and the gradient have one outline. A first pass adds up some summands for each channel.
A group's sums are reduced to two *terms*, such as its mean and rstd. A second pass writes the
result. With running statistics nothing waits for a sum, and one pass is enough.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import Pointer, Var, Vector, convert, fma, maximum, select, splat, sqrt
from gradkernels._ops.activations import Function
from gradkernels._ops.normalisation.cpu.elements import FixedActivator, Span
from gradkernels._ops.normalisation.cpu.groups import Channels, Groups

MOST_COEFFICIENTS = 7
"""The most coefficients of a channel in either pass: those of a gradient with PReLU."""

Sums: TypeAlias = tuple[Pointer, ...]
"""For each summand, a float64 array that is indexed by channel."""


def shifted(sums: Sums, offset: int) -> Sums:
    return tuple(pointer + offset for pointer in sums)


def _rstd(variance: Any, eps: float) -> Any:
    return 1.0 / sqrt(convert(variance, "double") + convert(eps, "double"))


class Saved(NamedTuple):
    """The statistics that a forward takes from x."""

    mean: Pointer
    rstd: Pointer

    def of(self, groups: Groups) -> tuple[Any, Any]:
        """The mean and rstd."""
        return groups.load(self.mean), groups.load(self.rstd)


class Running(NamedTuple):
    """Statistics that are given, and so are constants to the gradient."""

    mean: Pointer
    variance: Pointer
    eps: float

    def of(self, groups: Groups) -> tuple[Any, Any]:
        """The mean and rstd."""
        return groups.load(self.mean), convert(_rstd(groups.load(self.variance), self.eps), "float")


@dataclass(frozen=True)
class Passes(ABC):
    """The base of the forward's and the gradient's arithmetic."""

    sum_type: ClassVar[DType]
    """The type of the summands, and of the short sums that are then added up in float64."""

    x: Pointer
    gamma: Pointer | None
    beta: Pointer | None
    activation: FixedActivator
    statistics: Saved | Running
    terms: tuple[Pointer, Pointer]
    """Two float64 values for each group, which `reduce` leaves for the second pass."""
    group_elements: int

    @property
    @abstractmethod
    def sum_count(self) -> int:
        """The number of summands. With none, there is no first pass."""

    @property
    def has_second_pass(self) -> bool:
        return True

    @abstractmethod
    def first_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        """What `summands` needs to know of each channel."""

    @abstractmethod
    def summands(self, at: Span, coefficients: Sequence[Vector]) -> Sequence[Vector]:
        """The first pass on one span: what it adds to its channels' sums."""

    @abstractmethod
    def reduce(self, groups: Groups, sums: Sums) -> None:
        """Turn the sums of a group's channels into its terms."""

    @abstractmethod
    def second_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        """What `write` needs to know of each channel."""

    @abstractmethod
    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        """The second pass on one span: store its result."""

    def _slopes(self, channels: Channels) -> list[Vector]:
        return [channels.load(self.activation.slopes)] if self.activation.slopes else []

    def _weight(self, groups: Groups, channels: Channels) -> Vector:
        return splat(1.0)

    def _averages(self, groups: Groups, sums: Sums) -> list[Any]:
        """The averages of the first two summands over a group, weighted by `_weight`."""
        totals = [Var(convert(splat(0.0), "double")) for _ in range(2)]
        for channels in groups.channels():
            weight = convert(self._weight(groups, channels), "double")
            for running, channel_sums in zip(totals, sums, strict=False):
                running.value += weight * channels.load(channel_sums)
        return [groups.total(it.value) / convert(self.group_elements, "double") for it in totals]


@dataclass(frozen=True)
class ForwardPasses(Passes):
    """y = activation(z), where z = gamma · (x - mean) · rstd + beta, plus any residual.

    The moments are taken in float64 about the group's first element, so that neither a large mean
    nor constant data cancels. The terms are the mean and rstd before they are rounded.
    """

    sum_type = DType.FLOAT64

    y: Pointer
    variance: Pointer | None
    eps: float
    residual: Pointer | None
    z: Pointer | None
    """Where z is stored for the gradient, if it is."""

    @property
    def sum_count(self) -> int:
        return 2 if isinstance(self.statistics, Saved) else 0

    def first_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        return (groups.pivot(self.x),)

    def summands(self, at: Span, coefficients: Sequence[Vector]) -> Sequence[Vector]:
        at.prefetch(self.x)
        deviation = convert(at.load(self.x), "double") - convert(coefficients[0], "double")
        return deviation, deviation * deviation

    def reduce(self, groups: Groups, sums: Sums) -> None:
        assert isinstance(self.statistics, Saved)
        shift, square = self._averages(groups, sums)
        mean = convert(groups.pivot(self.x), "double") + shift
        variance = maximum(square - shift * shift, 0.0)
        for results in self.statistics, self.terms:
            for result, value in zip(results, (mean, _rstd(variance, self.eps)), strict=True):
                groups.store(result, value)
        if self.variance:
            groups.store(self.variance, variance)

    def second_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        exact = Saved(*self.terms) if isinstance(self.statistics, Saved) else self.statistics
        mean, rstd = exact.of(groups)
        rounded_mean = convert(mean, "float")
        scale = channels.load(self.gamma, 1.0) * convert(rstd, "float")
        shift = channels.load(self.beta)
        if isinstance(self.statistics, Saved):
            shift = fma(convert(convert(rounded_mean, "double") - mean, "float"), scale, shift)
        return rounded_mean, scale, shift, *self._slopes(channels)

    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        mean, scale, shift, *slopes = coefficients
        at.prefetch(self.x, self.y)
        z = fma(at.load(self.x) - mean, scale, shift)
        if self.residual:
            at.prefetch(self.residual)
            z += at.load(self.residual)
        if self.z:
            at.store(self.z, z)
        at.store(self.y, self.activation.apply(z, slopes))


@dataclass(frozen=True)
class GradientPasses(Passes):
    """dx = scale · g - avg(scale · g) - (x - mean) · rstd² · avg(scale · g · (x - mean)).

    Here scale = gamma · rstd, and g = dy · activation′(z) is the gradient of z. The summands are g,
    g · (x - mean) and a PReLU's dy · min(z, 0). The terms are the two averages, rstd² included.
    With running statistics dx is just scale · g, which the first pass writes.
    """

    sum_type = DType.FLOAT32

    dy: Pointer
    dx: Pointer
    z: Pointer | None = None
    """The stored z, if it has a residual in it and so does not follow from x."""
    kept: Pointer | None = None
    """What carries g to the second pass, indexed like x: scratch, or the residual's gradient."""

    @property
    def sum_count(self) -> int:
        return 3 if self.activation.slopes else 2

    @property
    def has_second_pass(self) -> bool:
        return isinstance(self.statistics, Saved)

    def _weight(self, groups: Groups, channels: Channels) -> Vector:
        rstd: Vector = self.statistics.of(groups)[1]
        return channels.load(self.gamma, 1.0) * rstd

    def _for_g(self, groups: Groups, channels: Channels) -> list[Vector]:
        """The scale and shift from x - mean to the activation's argument, and any slopes."""
        if self.activation.function is Function or self.z:
            return self._slopes(channels)
        line = self._weight(groups, channels), channels.load(self.beta)
        return [*map(self.activation.scaled, line), *self._slopes(channels)]

    def _g(self, at: Span, deviation: Vector, for_g: Sequence[Vector]) -> list[Vector]:
        """g, and the slopes' summand."""
        dy = at.load(self.dy)
        if self.z:
            at.prefetch(self.z)
            t, slopes = self.activation.scaled(at.load(self.z)), for_g
        elif for_g:
            t, slopes = fma(deviation, *for_g[:2]), for_g[2:]
        else:
            return [dy]
        return [self.activation.gradient(dy, t, slopes), *self.activation.slope_summands(dy, t)]

    def first_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        scale = [] if self.has_second_pass else [self._weight(groups, channels)]
        return self.statistics.of(groups)[0], *self._for_g(groups, channels), *scale

    def summands(self, at: Span, coefficients: Sequence[Vector]) -> Sequence[Vector]:
        mean, *for_g = coefficients if self.has_second_pass else coefficients[:-1]
        deviation = at.load(self.x) - mean
        g, *further = self._g(at, deviation, for_g)
        at.prefetch(self.x, self.dy)
        if not self.has_second_pass:
            at.prefetch(self.dx)
            at.store(self.dx, coefficients[-1] * g)
        elif self.kept and not self.z:
            at._replace(ahead=0).prefetch(self.dx)
        if self.kept:
            at.store(self.kept, g)
        return g, g * deviation, *further

    def reduce(self, groups: Groups, sums: Sums) -> None:
        if self.has_second_pass:
            rstd = convert(self.statistics.of(groups)[1], "double")
            offset, slope = self._averages(groups, sums)
            groups.store(self.terms[0], offset)
            groups.store(self.terms[1], slope * rstd * rstd)

    def second_coefficients(self, groups: Groups, channels: Channels) -> Sequence[Any]:
        terms = [convert(groups.load(term), "float") for term in self.terms]
        first = self.first_coefficients(groups, channels)
        return self._weight(groups, channels), *terms, *(first[:1] if self.kept else first)

    def write(self, at: Span, coefficients: Sequence[Vector]) -> None:
        scale, offset, slope, mean, *for_g = coefficients
        deviation = at.load(self.x) - mean
        if not self.kept:
            at.prefetch(self.x, self.dy, self.dx)
        elif self.z:
            at.prefetch(self.x, self.kept, self.dx)
        g = at.load(self.kept) if self.kept else self._g(at, deviation, for_g)[0]
        # scale · g is rounded like its average, so that a group of one element gives exactly 0.
        at.store(self.dx, fma(deviation, -slope, scale * g - offset))

    def add_to_parameters(self, groups: Groups, sums: Sums, into: Sums, fresh: bool) -> None:
        """Add a group's part of dbeta, dgamma and dslopes to `into`; if `fresh`, start with it."""
        rstd = convert(self.statistics.of(groups)[1], "double")
        for channels in groups.channels():
            parts = list(map(channels.load, sums))
            parts[1] *= rstd
            for running, part in zip(into, parts, strict=True):
                channels.store(running, select(fresh, part, channels.load(running) + part))
