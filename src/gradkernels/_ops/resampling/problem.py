"""The resampling problem: along each spatial axis, every output is a weighted window of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from gradkernels._core.caching import cached_property
from gradkernels._core.errors import named
from gradkernels._core.problem import Port, Problem
from gradkernels._ops.resampling.formats import Dimensions


class PoolingAxis(NamedTuple):
    """An axis of average pooling: each window is summed, and then divided."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    count_include_pad: bool
    divisor: int | None
    """The divisor of every window, or None to count each one's elements."""


class AdaptiveAxis(NamedTuple):
    """An axis of adaptive pooling: the mean of the inputs under each of `output` equal parts."""

    input: int
    output: int


class Mode(Enum):
    """How a sample follows from the inputs around it."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    NEAREST_FUSED = "_nearest-fused"
    """`NEAREST_EXACT` as one of PyTorch's kernels rounds it, by a fused multiply-add."""
    LINEAR = "linear"
    CUBIC = "cubic"

    @property
    def interpolates(self) -> bool:
        return self in (Mode.LINEAR, Mode.CUBIC)


class SamplingAxis(NamedTuple):
    """An axis of resizing: evenly spaced samples of a curve through the inputs."""

    input: int
    output: int
    mode: Mode
    align_corners: bool
    scale: float | None
    """Outputs for each input, or None for the ratio of the two sizes."""
    antialias: bool


Axis: TypeAlias = PoolingAxis | AdaptiveAxis | SamplingAxis


class Names(NamedTuple):
    """What an operator and its gradient call their arrays."""

    x: str = "x"
    y: str = "y"
    dy: str = "grad_output"
    original: str = "x"
    """The gradient's name for x, which only lends its shape."""
    dx: str = "dx"
    why: str = f"with {named('x')}'s batch and channels"
    """Where dy's shape comes from, for the error that refuses another."""


@dataclass(frozen=True)
class Resampling(Problem):
    """An average pooling or a resizing of x, or if `backward` its transpose: the gradient."""

    names: Names
    backward: bool
    x: Dimensions
    axes: tuple[Axis, ...]
    """The forward's spatial axes, all of one kind."""

    def _like_y(self, name: str, why: str = "") -> Port:
        return self.x.port(name, [axis.output for axis in self.axes], why=why)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        x, names = self.x, self.names
        if not self.backward:
            return (x.port(names.x, x.spatial),)
        return self._like_y(names.dy, names.why), x.port(names.original, x.spatial, read=False)

    @cached_property
    def results(self) -> Sequence[Port]:
        x, names = self.x, self.names
        return (x.port(names.dx, x.spatial) if self.backward else self._like_y(names.y),)
