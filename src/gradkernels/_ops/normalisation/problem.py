"""The normalisation problems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from gradkernels._core.arguments import Shape, choice
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import invalid, named
from gradkernels._core.problem import Port, Problem
from gradkernels._ops.activations import Activation

_FORMATS = "NCL", "NCHW", "NCDHW", "ND", "NLC", "NHWC", "NDHWC"

PARAMETERS = "gamma", "beta", "slopes", "running_mean", "running_variance"
"""The inputs that have a value for each channel."""

_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-149, 2.0**128 - 2.0**104


class Statistics(NamedTuple):
    """What x is normalised by: a mean and a variance for each set of its elements."""

    over: Literal["group", "batch", "position"]
    """A set is one sample's group of channels, one channel of all samples, or one position."""
    is_centred: bool = True
    """If not, the mean counts as zero, and the variance is the mean square."""
    is_clamped: bool = False
    """Whether eps is a floor under the variance, and not added to it."""
    is_given: bool = False
    """Whether they are arguments, as running statistics are, and not taken from x."""


@dataclass(frozen=True)
class Normalisation(Problem):
    """What the forward and the gradient share."""

    shape: Shape
    channel_axis: int
    statistics: Statistics
    groups: int
    """As many as channels, unless the statistics are a group's."""
    activation: Activation
    eps: float

    def __post_init__(self) -> None:
        if self.channels % self.groups != 0:
            allowed = f"divide {named('x')}'s {self.channels} channels"
            raise invalid("num_groups", self.groups, allowed)

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def spatial(self) -> Shape:
        return self.shape[2:] if self.channel_axis == 1 else self.shape[1:-1]

    @property
    def positions(self) -> int:
        """The elements of one channel of one sample."""
        return math.prod(self.spatial)

    @property
    def largest_rstd(self) -> float:
        """What a floor under the mean square allows."""
        is_clamped = self.statistics.is_clamped and self.eps > 0
        return min(float(self.eps**-0.5), _LARGEST_FLOAT32) if is_clamped else math.inf

    @property
    def added_eps(self) -> float:
        """What a kernel adds to the variance. It is passed in float32, and must not round to 0."""
        is_added = not self.statistics.is_clamped and self.eps > 0
        return max(self.eps, _SMALLEST_FLOAT32) if is_added else 0.0

    @property
    def clamped_from(self) -> float:
        """An rstd that is at least this, however it was rounded, does not depend on x."""
        return self.largest_rstd * (1 - 2**-22)

    def has_channels_innermost(self, channels_last: bool) -> bool:
        """Whether kernels walk memory in that layout as channels-last.

        With one position or one channel the layouts coincide, and they take the one with long runs.
        """
        return self.positions == 1 or (self.channels > 1 and channels_last)

    def _features(self, name: str) -> Port:
        return Port(name, self.shape, self.channel_axis, why=f"that of {named('x')}")

    def _parameters(self, *names: str) -> list[Port]:
        why = "one for each channel"
        return [Port(name, (self.channels,), other_type=DType.FLOAT32, why=why) for name in names]

    def _statistic(self, name: str) -> Port:
        if self.statistics.over == "group":
            shape, why = (self.batch, self.groups), "one for each sample and group"
            return Port(name, shape, other_type=DType.FLOAT32, why=why)
        if self.statistics.over == "position":
            why = "one for each sample and position"
            return Port(name, (self.batch, *self.spatial), other_type=DType.FLOAT32, why=why)
        return self._parameters(name)[0]


@dataclass(frozen=True)
class NormForward(Normalisation):
    """y, and the statistics that come from x."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._features("x"), *self._parameters(*PARAMETERS)

    @cached_property
    def results(self) -> Sequence[Port | None]:
        mean, rstd, variance = map(self._statistic, ("mean", "rstd", "variance"))
        if self.statistics.is_given:
            return self._features("y"), None, None, None
        if self.statistics.over == "position":
            return self._features("y"), mean if self.statistics.is_centred else None, rstd, None
        return self._features("y"), mean, rstd, variance


@dataclass(frozen=True)
class NormGradient(Normalisation):
    """dx and the parameters' gradients, from dy and the forward's inputs and statistics."""

    wanted: tuple[bool, ...]
    """Whether the gradients of gamma, beta and the slopes are."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        saved = self._statistic("mean"), self._statistic("rstd"), self._features("x")
        return self._features("dy"), *saved, *self._parameters(*PARAMETERS)

    @cached_property
    def results(self) -> Sequence[Port | None]:
        parameters = [
            Port(f"d{name}", (self.channels,), typed_like=name) if is_wanted else None
            for name, is_wanted in zip(PARAMETERS, self.wanted, strict=False)
        ]
        return self._features("dx"), *parameters


@dataclass(frozen=True)
class GroupNormSwish(NormForward):
    """The forward with CANN's ports: x, gamma and beta give y, mean and rstd."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._features("x"), *self._parameters("gamma", "beta")

    @cached_property
    def results(self) -> Sequence[Port | None]:
        return self._features("y"), self._statistic("mean"), self._statistic("rstd")


@dataclass(frozen=True)
class GroupNormSwishGradient(NormGradient):
    """The gradient with CANN's ports, where a statistic may be flat."""

    flat_mean: bool
    flat_rstd: bool

    @cached_property
    def inputs(self) -> Sequence[Port]:
        def statistic(name: str, is_flat: bool) -> Port:
            port = self._statistic(name)
            return replace(port, shape=(math.prod(port.shape),)) if is_flat else port

        saved = statistic("mean", self.flat_mean), statistic("rstd", self.flat_rstd)
        parameters = self._parameters("gamma", "beta")
        return self._features("dy"), *saved, self._features("x"), *parameters


forward = remembered(NormForward)
gradient = remembered(NormGradient)
group_norm_swish = remembered(GroupNormSwish)
group_norm_swish_gradient = remembered(GroupNormSwishGradient)


def channel_axis(shape: Shape, data_format: Any) -> int:
    """Check x's rank, and a `data_format`. At any rank, that says only if channels are last."""
    is_last = data_format is not None and choice("data_format", data_format, _FORMATS)[-1] == "C"
    if not 2 <= len(shape) <= 8:
        raise invalid("x", shape, "have 2 to 8 axes")
    return len(shape) - 1 if is_last else 1
