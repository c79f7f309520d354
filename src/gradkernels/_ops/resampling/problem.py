"""The resampling problem: along each spatial axis, every output is a weighted window of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.problem import Port, Problem


class PoolingAxis(NamedTuple):
    """Windows of equal weights, and a divisor for each."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    count_include_pad: bool
    divisor: int | None
    """If set, that of every window."""


class AdaptiveAxis(NamedTuple):
    """Means of the inputs that each of `output` equal parts of the axis touches."""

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
    """Evenly spaced samples of a curve through the inputs."""

    input: int
    output: int
    mode: Mode
    align_corners: bool
    scale: float | None
    """None where the sizes set it."""
    antialias: bool


Axis: TypeAlias = PoolingAxis | AdaptiveAxis | SamplingAxis


class Names(NamedTuple):
    """What an operator calls its arrays."""

    source: str
    result: str
    original: str = ""
    """A gradient's name for the forward's input, which only lends its shape."""
    why: str = ""
    """Where a gradient's source gets its shape from."""


@dataclass(frozen=True)
class Resampling(Problem):
    """A forward, or its transpose: the gradient. The axes are the forward's in both."""

    names: Names
    batch: Shape
    """Empty where the batch axis is absent."""
    channels: int
    channel_axis_last: bool
    axes: tuple[Axis, ...]
    """All of one kind."""

    @property
    def backward(self) -> bool:
        return bool(self.names.original)

    def _port(self, name: str, side: str, **details: Any) -> Port:
        spatial = [getattr(axis, side) for axis in self.axes]
        inner = (*spatial, self.channels) if self.channel_axis_last else (self.channels, *spatial)
        axis = len(self.batch) + (len(spatial) if self.channel_axis_last else 0)
        return Port(name, (*self.batch, *inner), axis, len(self.batch), **details)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        source, _, original, why = self.names
        if not self.backward:
            return (self._port(source, "input"),)
        return self._port(source, "output", why=why), self._port(original, "input", read=False)

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._port(self.names.result, "input" if self.backward else "output"),)


@dataclass(frozen=True)
class CpuResampling(Resampling):
    """Of an operator that has only the CPU's kernels, which take each array in its own layout."""

    mixes_layouts = True
