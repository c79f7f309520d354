"""The GroupNorm+Swish problems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import invalid, named
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Normalisation(Problem):
    """What the forward and the gradient share."""

    shape: Shape
    channel_axis: int
    groups: int
    swish_scale: float | None
    """None for plain GroupNorm."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.shape) <= 8:
            raise invalid("x", self.shape, "have 2 to 8 axes")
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
    def positions(self) -> int:
        """The elements of one channel of one sample."""
        return math.prod(self.shape[2:] if self.channel_axis == 1 else self.shape[1:-1])

    def _activation(self, name: str) -> Port:
        return Port(name, self.shape, self.channel_axis, why=f"that of {named('x')}")

    def _parameter(self, name: str) -> Port:
        return Port(name, (self.channels,), other_type=DType.FLOAT32, why="one for each channel")

    def _statistic(self, name: str, flat: bool = False) -> Port:
        shape = (self.batch * self.groups,) if flat else (self.batch, self.groups)
        return Port(name, shape, other_type=DType.FLOAT32, why="one for each sample and group")


@dataclass(frozen=True)
class NormForward(Normalisation):
    """y, mean and rstd from x."""

    eps: float

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._activation("x"), self._parameter("gamma"), self._parameter("beta")

    @cached_property
    def results(self) -> Sequence[Port]:
        return self._activation("y"), self._statistic("mean"), self._statistic("rstd")


@dataclass(frozen=True)
class NormGradient(Normalisation):
    """dx, and dgamma and dbeta where wanted, from dy and the forward's inputs and statistics."""

    flat_mean: bool
    flat_rstd: bool
    wants_dgamma: bool
    wants_dbeta: bool

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return (
            self._activation("dy"),
            self._statistic("mean", self.flat_mean),
            self._statistic("rstd", self.flat_rstd),
            self._activation("x"),
            self._parameter("gamma"),
            self._parameter("beta"),
        )

    @cached_property
    def results(self) -> Sequence[Port | None]:
        return (
            self._activation("dx"),
            Port("dgamma", (self.channels,), typed_like="gamma") if self.wants_dgamma else None,
            Port("dbeta", (self.channels,), typed_like="beta") if self.wants_dbeta else None,
        )


forward = remembered(NormForward)
gradient = remembered(NormGradient)
