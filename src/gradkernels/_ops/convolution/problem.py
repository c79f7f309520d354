"""The convolution's problems. The forward and its two large gradients have one geometry."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from enum import Enum
from typing import NamedTuple

from gradkernels._core.arguments import Shape, choice
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError, invalid, named
from gradkernels._core.problem import Port, Problem
from gradkernels._ops.activations import Activation


class Padding(Enum):
    """What the padding holds. The values are PyTorch's names."""

    ZEROS = "zeros"
    REPLICATE = "replicate"
    REFLECT = "reflect"
    CIRCULAR = "circular"


class Axis(NamedTuple):
    """One spatial axis: output p and tap k meet input p * stride + k * dilation - before."""

    input: int
    output: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int = 0
    padding: Padding = Padding.ZEROS

    @property
    def copies(self) -> tuple[int, int]:
        """How many elements before and after the input are copies of its own."""
        return (0, 0) if self.padding is Padding.ZEROS else (self.before, self.after)

    def extended(self) -> "Axis":
        """The same axis, with those copies counted as input."""
        if self.padding is Padding.ZEROS:
            return self
        return Axis(self.before + self.input + self.after, *self[1:5], 0)


_ABSENT = Axis(1, 1, 1, 1, 1, 0)
"""The depth of a 2D convolution, and the height too of a 1D one."""


class Joint(NamedTuple):
    """Where x is a concatenation. The array `x` is its first part, and `appendix` the rest."""

    axis: int
    """The joined axis, as a place in `data_format`; any but the batch."""
    length: int
    """The first part's length along it."""


class Attributes(NamedTuple):
    """What the operators take besides arrays and sizes, in their order."""

    strides: Shape
    pads: Shape
    dilations: Shape
    groups: int
    data_format: str
    filter_format: str
    padding_modes: tuple[Padding, ...] = ()
    """The padding of each spatial axis, or nothing if all are zeros."""


def data_formats(rank: int) -> tuple[str, str]:
    """Name the axes of a convolution over `rank` of them: channels last, and channels first."""
    return f"N{'DHW'[-rank:]}C", f"NC{'DHW'[-rank:]}"


@dataclass(frozen=True)
class Convolution(Problem):
    """The forward convolution's geometry, which its gradients share."""

    mixes_layouts = True

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    axes: tuple[Axis, ...]
    """Depth, height and width, whatever the rank. An axis that the arrays lack has size 1."""
    data_format: str
    filter_format: str
    """The filter's axes. N is the output channel, and C the input channel within a group."""
    _: KW_ONLY
    joint: Joint | None = None

    @property
    def rank(self) -> int:
        """The number of spatial axes that the arrays have."""
        return len(self.data_format) - 2

    @property
    def own_axes(self) -> tuple[Axis, ...]:
        """The axes that the arrays have."""
        return self.axes[-self.rank :]

    @property
    def copies_padding(self) -> bool:
        """Whether any padding holds something other than zeros."""
        return any(axis.padding is not Padding.ZEROS for axis in self.axes)

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def positions(self) -> int:
        """Output positions over the whole batch."""
        return self.batch * math.prod(axis.output for axis in self.axes)

    @property
    def flops(self) -> int:
        return 2 * self.positions * self.taps * self.group_inputs * self.out_channels

    def _input(self, name: str) -> Port:
        sizes = (self.batch, self.in_channels, *(axis.input for axis in self.axes))
        return Port(name, _arranged(sizes, self.data_format), self.data_format.index("C"))

    def _parts(self) -> tuple[Port, ...]:
        """x, and its appendix if it has one."""
        whole = self._input("x")
        if self.joint is None:
            return (whole,)
        (axis, length), shape = self.joint, whole.shape
        return tuple(
            whole._replace(name=name, shape=(*shape[:axis], size, *shape[axis + 1 :]))
            for name, size in (("x", length), ("appendix", shape[axis] - length))
        )

    def _output(self, name: str) -> Port:
        sizes = (self.batch, self.out_channels, *(axis.output for axis in self.axes))
        filter, strides, pads, dilations = map(named, ("filter", "strides", "pads", "dilations"))
        why = f"that of the convolution with this {filter}, {strides}, {pads} and {dilations}"
        return Port(name, _arranged(sizes, self.data_format), self.data_format.index("C"), why=why)

    def _filter(self, name: str, other_type: DType | None = None) -> Port:
        sizes = (self.out_channels, self.group_inputs, *(axis.taps for axis in self.axes))
        return Port(name, _arranged(sizes, self.filter_format), other_type=other_type)


@dataclass(frozen=True)
class FilterGradient(Convolution):
    """dw from x and dy."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        x, *appendix = self._parts()
        return x, self._output("out_backprop"), *appendix

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._filter("dw", DType.FLOAT32),)

    @property
    def takes_hifloat8(self) -> bool:
        return self.groups == 1

    @cached_property
    def past_limit(self) -> tuple[str, object, str] | None:
        """Conv3DBackpropFilterV2 has upper limits. They belong to it, not to the kernels."""
        if self.rank != 3:
            return None
        _, _, taps, strides, dilations, before, after, _ = zip(*self.axes, strict=True)
        if max(taps[1:]) > 511:
            allowed = f"have H and W of {self.filter_format} in [1, 511]"
            return "filter_size", self.results[0].shape, allowed
        if strides[0] > 255 or max(strides[1:]) > 63:
            allowed = f"have D in [1, 255] and H and W in [1, 63] of {self.data_format}"
            return "strides", _arranged((1, 1, *strides), self.data_format), allowed
        if max(before + after) > 255:
            return "pads", sum(zip(before, after, strict=True), ()), "be in [0, 255]"
        if max(dilations) > 255:
            return "dilations", _arranged((1, 1, *dilations), self.data_format), "be in [1, 255]"
        return ("groups", self.groups, "be in [1, 65535]") if self.groups > 65535 else None


@dataclass(frozen=True)
class Forward(Convolution):
    """y from x, the filter and a bias."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        x, *appendix = self._parts()
        return x, self._filter("filter"), _bias(self.out_channels), *appendix

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._output("y"),)


@dataclass(frozen=True)
class FusedForward(Forward):
    """y = activation((convolution + bias) · scale + shift + residual)."""

    activation: Activation
    is_scaled: bool = False
    """Whether it has a `scale` and a `shift` for each output channel."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        (x, *appendix), bias = self._parts(), _bias(self.out_channels)
        affine = [bias._replace(name=name) for name in ("scale", "shift") if self.is_scaled]
        return x, self._filter("filter"), bias, self._output("residual"), *affine, *appendix


@remembered
def fused(problem: Convolution, activation: Activation, is_scaled: bool = False) -> FusedForward:
    """A forward, with a residual and an activation after it."""
    geometry = {field.name: getattr(problem, field.name) for field in fields(Convolution)}
    return FusedForward(**geometry, activation=activation, is_scaled=is_scaled)


@dataclass(frozen=True)
class InputGradient(Convolution):
    """dx from dy and the filter. As a transposed convolution, it may have a bias too."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._output("out_backprop"), self._filter("filter"), _bias(self.in_channels)

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._input("dx"),)


_ANY_FORMAT = *data_formats(1), *data_formats(2), *data_formats(3)


def channel_axis(shape: Shape, data_format: object) -> int:
    """Check a `data_format` that says only if channels are last, whatever the rank."""
    return len(shape) - 1 if choice("data_format", data_format, _ANY_FORMAT).endswith("C") else 1


@dataclass(frozen=True)
class BiasGradient(Problem):
    """db[c] = Σ dy[n, c, ...]."""

    shape: Shape
    channel_axis: int

    def __post_init__(self) -> None:
        if not 2 <= len(self.shape) <= 8:
            raise invalid("dy", self.shape, "have 2 to 8 axes")

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return (Port("dy", self.shape, self.channel_axis),)

    @cached_property
    def results(self) -> Sequence[Port]:
        return (Port("db", (self.shape[self.channel_axis],), other_type=DType.FLOAT32),)


bias_gradient = remembered(BiasGradient)


def _bias(channels: int) -> Port:
    return Port("bias", (channels,), other_type=DType.FLOAT32, why="one for each output channel")


def _arranged(sizes: Shape, axes: str) -> Shape:
    """NCDHW sizes in the order `axes`."""
    return tuple(sizes["NCDHW".index(axis)] for axis in axes)


def _canonical(name: str, sizes: Shape, axes: str) -> Shape:
    """Sizes given in the order `axes`, as N, C and the spatial ones."""
    if len(sizes) != len(axes):
        raise invalid(name, sizes, f"have the {len(axes)} axes {axes}")
    return tuple(sizes[axes.index(axis)] for axis in "NCDHW" if axis in axes)


def _spatial(name: str, steps: Shape, data_format: str) -> Shape:
    batch, channel, *spatial = _canonical(name, steps, data_format)
    if batch != 1 or channel != 1:
        raise invalid(name, steps, f"be 1 along N and C of {data_format}")
    return tuple(spatial)


def _padded(axis: Axis, mode: Padding, letter: str) -> Axis:
    """An axis with its mode. As in PyTorch, padding reflects or wraps round only once."""
    longest = max(axis.before, axis.after)
    if longest >= axis.input + (mode is Padding.CIRCULAR) and mode is not Padding.REPLICATE:
        bound = "at most" if mode is Padding.CIRCULAR else "smaller than"
        allowed = f"be {bound} the {axis.input} elements along {letter} for {mode.value} padding"
        raise invalid("pads", (axis.before, axis.after), allowed)
    return axis._replace(padding=mode) if longest else axis


@remembered
def convolution(
    kind: type[Convolution], input_shape: Shape, filter_shape: Shape, attributes: Attributes
) -> Convolution:
    """Validate a convolution's geometry, given as the public functions take it."""
    strides, pads, dilations, groups, data_format, filter_format, modes = attributes
    input_name = named("input_size" if kind is InputGradient else "x")
    filter_name = named("filter_size" if kind is FilterGradient else "filter")
    batch, in_channels, *sizes = _canonical(input_name, input_shape, data_format)
    out_channels, group_inputs, *taps = _canonical(filter_name, filter_shape, filter_format)
    if any(size < 1 for size in filter_shape):
        raise invalid(filter_name, filter_shape, "have no empty axis")
    if any(size < 1 for size in sizes):
        raise invalid(input_name, input_shape, "have no empty spatial axis")
    if in_channels % groups != 0 or out_channels % groups != 0:
        raise invalid("groups", groups, f"divide both {in_channels} and {out_channels} channels")
    if group_inputs * groups != in_channels:
        why = f"{input_name}'s {in_channels} channels / groups"
        allowed = f"have C = {in_channels // groups} ({why}) in {filter_format}"
        raise invalid(filter_name, filter_shape, allowed)
    steps = _spatial("strides", strides, data_format)
    gaps = _spatial("dilations", dilations, data_format)
    axes = [_ABSENT] * (3 - len(sizes))
    for i, letter in enumerate(data_format.strip("NC")):
        padded = sizes[i] + pads[2 * i] + pads[2 * i + 1]
        reach = gaps[i] * (taps[i] - 1) + 1
        if reach > padded:
            raise InvalidArgumentError(
                f"{filter_name} {filter_shape} with {named('dilations')} {gaps} must fit in "
                f"{input_name} with its {named('pads')}, but spans {reach} of {padded} "
                f"along {letter}"
            )
        output = (padded - reach) // steps[i] + 1
        axis = Axis(sizes[i], output, taps[i], steps[i], gaps[i], pads[2 * i], pads[2 * i + 1])
        is_plain = not modes or modes[i] is Padding.ZEROS
        axes.append(axis if is_plain else _padded(axis, modes[i], letter))
    return kind(batch, in_channels, out_channels, groups, tuple(axes), data_format, filter_format)
