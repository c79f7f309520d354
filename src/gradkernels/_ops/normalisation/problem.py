"""The problems of a normalisation and of its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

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
    """The base of the forward's problem and the gradient's."""

    parameters: ClassVar[tuple[str, ...]] = PARAMETERS
    """The inputs by channel that the operator has."""

    shape: Shape
    channel_axis: int
    statistics: Statistics
    groups: int
    """The number of groups. Unless the statistics are a group's, each channel is one."""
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
        """The largest rstd: finite if eps is a floor under the mean square."""
        is_clamped = self.statistics.is_clamped and self.eps > 0
        return min(float(self.eps**-0.5), _LARGEST_FLOAT32) if is_clamped else math.inf

    @property
    def added_eps(self) -> float:
        """The eps that a kernel adds to the variance, which must not round to 0 in float32."""
        is_added = not self.statistics.is_clamped and self.eps > 0
        return max(self.eps, _SMALLEST_FLOAT32) if is_added else 0.0

    @property
    def clamped_from(self) -> float:
        """The least rstd that counts as clamped, and so as independent of x, despite rounding."""
        return self.largest_rstd * (1 - 2**-22)

    def has_channels_innermost(self, channels_last: bool) -> bool:
        """Whether kernels walk memory in that layout as channels-last.

        With one position or one channel the layouts coincide, and they take the one with long runs.
        """
        return self.positions == 1 or (self.channels > 1 and channels_last)

    def _further_inputs(self) -> list[Port]:
        return []

    def _further_results(self) -> list[Port | None]:
        return []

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
    """The forward, which gives y and the statistics that it takes from x."""

    returns_variance: ClassVar[bool] = True

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._features("x"), *self._parameters(*self.parameters), *self._further_inputs()

    @cached_property
    def results(self) -> Sequence[Port | None]:
        over, is_centred, _, is_given = self.statistics
        has = {"mean": is_centred, "rstd": True}
        has |= {"variance": over != "position"} if self.returns_variance else {}
        statistics = [self._statistic(it) if has[it] and not is_given else None for it in has]
        return self._features("y"), *statistics, *self._further_results()


@dataclass(frozen=True)
class NormGradient(Normalisation):
    """The gradient, which gives dx and the parameters' from dy, x and the forward's statistics."""

    wanted: tuple[bool, ...]
    """Whether the gradients of gamma, beta and the slopes are wanted."""
    is_flat: tuple[bool, bool] = False, False
    """Whether the mean and rstd are each given with one axis."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        statistics = zip(map(self._statistic, ("mean", "rstd")), self.is_flat, strict=True)
        saved = [p._replace(shape=(math.prod(p.shape),)) if flat else p for p, flat in statistics]
        x, parameters = self._features("x"), self._parameters(*self.parameters)
        return self._features("dy"), *saved, x, *parameters, *self._further_inputs()

    @cached_property
    def results(self) -> Sequence[Port | None]:
        parameters = [
            Port(f"d{name}", (self.channels,), typed_like=name) if is_wanted else None
            for name, is_wanted in zip(PARAMETERS, self.wanted, strict=False)
        ]
        return self._features("dx"), *parameters, *self._further_results()


@dataclass(frozen=True)
class ResidualNorm(NormForward):
    """The forward in which a residual is added before the activation. That sum is z."""

    returns_z: bool

    def _further_inputs(self) -> list[Port]:
        return [self._features("residual")]

    def _further_results(self) -> list[Port | None]:
        return [self._features("z") if self.returns_z else None]


class ResidualNormGradient(NormGradient):
    """The gradient that reads z, since x alone does not tell it, and also gives the residual's."""

    def _further_inputs(self) -> list[Port]:
        return [self._features("z")]

    def _further_results(self) -> list[Port | None]:
        return [self._features("dresidual")]


class GroupNormSwish(NormForward):
    """The forward with CANN's ports: x, gamma and beta give y, mean and rstd."""

    parameters, returns_variance = PARAMETERS[:2], False


class GroupNormSwishGradient(NormGradient):
    """The gradient with CANN's ports, which have no slopes and no running statistics."""

    parameters = PARAMETERS[:2]


forward = remembered(NormForward)
gradient = remembered(NormGradient)
residual_forward = remembered(ResidualNorm)
residual_gradient = remembered(ResidualNormGradient)
group_norm_swish = remembered(GroupNormSwish)
group_norm_swish_gradient = remembered(GroupNormSwishGradient)


def channel_axis(shape: Shape, data_format: Any) -> int:
    """x's channel axis, once its rank and `data_format` are checked. Any format fits any rank."""
    is_last = data_format is not None and choice("data_format", data_format, _FORMATS)[-1] == "C"
    if not 2 <= len(shape) <= 8:
        raise invalid("x", shape, "have 2 to 8 axes")
    return len(shape) - 1 if is_last else 1


@dataclass(frozen=True)
class Blending(Problem):
    """running = found · share + running · kept, for each channel.

    If `kept` is None, `running` is not read: it becomes `found` · `share` in its own type.
    """

    channels: int
    share: float
    kept: float | None

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [Port("found", (self.channels,), channel_axis=0, batch_axes=0)]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [Port("running", (self.channels,))]


@dataclass(frozen=True)
class Freezing(Problem):
    """scale = gamma / √(variance + eps) and shift = beta - mean · scale, in float32."""

    channels: int
    eps: float
    other_type: DType
    """The type that an input may have instead of the mean's."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        names = "mean", "variance", "gamma", "beta"
        return [Port(name, (self.channels,), 0, 0, self.other_type) for name in names]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [Port(it, (self.channels,), other_type=DType.FLOAT32) for it in ("scale", "shift")]
