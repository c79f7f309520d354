"""One description of all three convolution operators, for the plans.

The forward slides the filter over a *source*, x, for a *result*, y. The input gradient is a forward
from the source dy to the result dx, so inputs and outputs change places. The filter gradient has
the forward's geometry, and reads dy where that writes y.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.caching import cached_property
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Buffer
from gradkernels._cpu import pairs, target
from gradkernels._cpu.indexing import ceil_div, dense_strides, outer_sum, round_up
from gradkernels._ops.activations import Activation
from gradkernels._ops.convolution.problem import (
    Axis,
    Convolution,
    FilterGradient,
    FusedForward,
    InputGradient,
    Padding,
)


class Finish(NamedTuple):
    """What is done to a result as it is stored: activation(result · scale + shift + residual)."""

    activation: Activation
    residual: "FeatureMap | None"
    is_scaled: bool


class FeatureMap(NamedTuple):
    """One of the call's dense tensors of samples, positions and channels, such as x or dy."""

    name: str
    sizes: Shape
    """Samples, depth, height and width."""
    channels: int
    channels_last: bool
    dtype: DType
    padded_axes: tuple[Axis, ...] = ()
    """The three axes whose input it is, if any of its padding is a copy."""
    is_folded: bool = False
    """Whether it is a padded dx, whose positions start in the padding, which has a gradient too."""
    finish: Finish | None = None
    parts: tuple["FeatureMap", ...] = ()
    """The two tensors that hold it, if it is a concatenation."""
    pairs: int | None = None
    """If each of its channels is a pair of bfloat16 ones, the distance between those."""

    @property
    def strides(self) -> Shape:
        """The strides along `sizes`, and then along the channels."""
        if self.channels_last:
            return dense_strides((*self.sizes, self.channels))
        sample, channel, *spatial = dense_strides((self.sizes[0], self.channels, *self.sizes[1:]))
        return (2 * sample, *spatial, 2 * channel) if self.pairs else (sample, *spatial, channel)


def live_taps(axis: Axis) -> range:
    """The taps but for those at either end that meet only zeros of padding; at least one."""
    if axis.padding is not Padding.ZEROS:
        return range(axis.taps)
    reach = (axis.output - 1) * axis.stride
    first = min(axis.taps - 1, ceil_div(max(0, axis.before - reach), axis.dilation))
    end = min(axis.taps, ceil_div(axis.input + axis.before, axis.dilation))
    return range(first, max(end, first + 1))


def is_pointwise(problem: Convolution) -> bool:
    """Whether each result comes from the same position of one array, and from no other."""
    axes = problem.axes
    return not problem.joint and all(a[2:4] == (1, 1) and a.before == a.after == 0 for a in axes)


def as_one_row(problem: Convolution, buffers: Mapping[str, Buffer]) -> Convolution:
    """A channels-last pointwise problem with all its positions along the width; others as they are.

    Bricks can then end anywhere.
    """
    if not is_pointwise(problem):
        return problem
    names = [it.name for it in (*problem.inputs, *problem.results) if it and it.channel_axis]
    is_last = all(buffers[name].channels_last for name in names if name in buffers)
    if not is_last or problem.positions == problem.batch:
        return problem
    axes = [Axis(size, size, 1, 1, 1, 0) for size in (1, 1, problem.positions)]
    return replace(problem, batch=1, axes=tuple(axes))


def _wraps(axis: Axis) -> bool:
    """Whether x and y are rings of one length. Then dx is a convolution round the ring dy."""
    return axis.padding is Padding.CIRCULAR and axis.stride == 1 and axis.input == axis.output


def _dy_axis(axis: Axis) -> Axis:
    """An axis of dy, with the padding that the input gradient reads."""
    if _wraps(axis):
        return axis._replace(before=axis.after, after=axis.before)
    return axis._replace(input=axis.output, padding=Padding.ZEROS)


def _dx_axis(axis: Axis) -> Axis:
    """An axis of dx, with the padding whose gradient has to be folded back."""
    return axis._replace(padding=Padding.ZEROS) if _wraps(axis) else axis


def _if_padded(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    every = tuple(axes)
    return every if any(axis.padding is not Padding.ZEROS for axis in every) else ()


class Taps(NamedTuple):
    """The terms along one axis. A *live* tap is one that meets more than padding.

    At each position p, live tap k takes source[p · source_stride + shifts[k]] to
    result[p · result_stride + phases[k]].
    """

    positions: int
    source_stride: int
    shifts: Shape
    result_stride: int
    phases: Shape

    @staticmethod
    def forward(axis: Axis) -> "Taps":
        shifts = tuple([tap * axis.dilation - axis.before for tap in live_taps(axis)])
        stride = axis.stride if axis.output > 1 else 1
        return Taps(axis.output, stride, shifts, 1, (0,) * len(shifts))

    @staticmethod
    def backward(axis: Axis) -> "Taps":
        axis = axis if _wraps(axis) else axis.extended()
        steps, phases = zip(*[divmod(s, axis.stride) for s in Taps.forward(axis).shifts])  # noqa: B905
        shifts = tuple([-step for step in steps])
        return Taps(ceil_div(axis.input, axis.stride), 1, shifts, axis.stride, phases)


class PerChannelAxis(NamedTuple):
    """A number for the groups, and for the source's and the result's channels within a group."""

    groups: int
    inputs: int
    outputs: int


class FilterLayout(NamedTuple):
    """Where the filter's live elements are."""

    size: int
    strides: PerChannelAxis
    tap_stride: int
    """The stride between taps. In every filter format, their axes are as one."""
    live_taps: NumpyArray
    """The places of the taps that meet more than padding, as rows of neighbours."""
    pairs: int | None = None
    """If each of its inputs is a pair of bfloat16 ones, the distance between those."""

    @staticmethod
    def of(problem: Convolution) -> "FilterLayout":
        order = problem.filter_format.replace("DHW"[-problem.rank :], "T")
        sizes = {"N": problem.out_channels, "C": problem.group_inputs, "T": problem.taps}
        strides = dict(zip(order, dense_strides([sizes[axis] for axis in order]), strict=True))
        inputs, outputs = "NC" if isinstance(problem, InputGradient) else "CN"
        group = problem.group_outputs * strides["N"]
        return FilterLayout(
            math.prod(sizes.values()),
            PerChannelAxis(group, strides[inputs], strides[outputs]),
            strides["T"],
            _runs(tuple(map(live_taps, problem.axes)), tuple(a.taps for a in problem.axes)),
        )


@functools.lru_cache(maxsize=64)
def _runs(live: tuple[range, ...], taps: Shape) -> NumpyArray:
    """The places of the `live` taps in a filter of `taps`, as rows of neighbours."""
    along = zip(live, dense_strides(taps), strict=True)
    places = outer_sum([np.array(axis) * stride for axis, stride in along])
    run = int(np.argmax(np.r_[np.diff(places) != 1, True])) + 1
    return places.reshape(-1, run)


@dataclass(frozen=True, eq=False)
class Geometry:
    """A convolution as its kernels see it."""

    source: FeatureMap
    result: FeatureMap
    channels: PerChannelAxis
    axes: tuple[Taps, ...]
    filter: FilterLayout

    @cached_property
    def taps(self) -> int:
        """How many taps meet more than padding."""
        return math.prod(len(axis.shifts) for axis in self.axes)

    @cached_property
    def positions(self) -> Shape:
        """The numbers of positions along the samples and each axis."""
        return self.source.sizes[0], *(axis.positions for axis in self.axes)

    @property
    def is_one_row(self) -> bool:
        """Whether it is pointwise, and all its positions follow each other along one axis."""
        is_plain = all(axis[1:] == (1, (0,), 1, (0,)) for axis in self.axes)
        is_row = max(self.positions) == math.prod(self.positions)
        return is_plain and is_row and self.source.sizes == self.positions

    @property
    def gains_from_pairs(self) -> bool:
        """Whether a forward's products are faster `in_pairs`, and can be."""
        source = self.source
        is_plain = not (source.padded_axes or source.parts)
        return is_plain and self.channels.inputs % 2 == 0 and pairs.pays_for(source.dtype)

    def in_pairs(self) -> "Geometry":
        """A forward of bfloat16 with half the inputs, each of which is two neighbouring ones."""
        source, filter = self.source._replace(channels=self.source.channels // 2), self.filter
        if source.channels_last:
            source = source._replace(pairs=1, dtype=DType.FLOAT32)
        else:
            source = source._replace(pairs=source.strides[-1])
        group, input, output = filter.strides
        if input == 1:
            strides, tap_stride = PerChannelAxis(group // 2, 1, output // 2), filter.tap_stride // 2
        else:
            strides, tap_stride = PerChannelAxis(group, 2 * input, output), filter.tap_stride
        filter = filter._replace(strides=strides, tap_stride=tap_stride, pairs=input)
        channels = self.channels._replace(inputs=self.channels.inputs // 2)
        return replace(self, source=source, channels=channels, filter=filter)

    def groups_as_outputs(self) -> "Geometry":
        """A depthwise convolution as one group, whose outputs each have an input of their own."""
        if self.channels[1:] != (1, 1):
            raise DeclinedError("a group has several channels")
        filter = self.filter._replace(strides=PerChannelAxis(0, 0, self.filter.strides.groups))
        return replace(self, channels=PerChannelAxis(1, 1, self.channels.groups), filter=filter)

    @staticmethod
    def of(problem: Convolution, buffers: dict[str, Buffer]) -> "Geometry":
        """The geometry of any of the three problems, with its arrays' layouts."""
        backward = isinstance(problem, InputGradient)
        ports = [port for port in (*problem.inputs, *problem.results) if port and port.channel_axis]
        tensors = {
            port.name: FeatureMap(
                port.name,
                (problem.batch, *[1] * (3 - problem.rank), *port.spatial),
                port.shape[problem.data_format.index("C")],
                buffers[port.name].channels_last or math.prod(port.spatial) == 1,
                buffers[port.name].dtype,
            )
            for port in ports
            if port.name in buffers
        }
        appendix, residual = tensors.pop("appendix", None), tensors.pop("residual", None)
        source, result = tensors.values()
        if appendix:
            sizes, parts = (problem.batch, *(a.input for a in problem.axes)), (source, appendix)
            source = source._replace(sizes=sizes, channels=problem.in_channels, parts=parts)
        if problem.copies_padding and backward:
            folded = _if_padded(map(_dx_axis, problem.axes))
            result = result._replace(padded_axes=folded, is_folded=bool(folded))
            source = source._replace(padded_axes=_if_padded(map(_dy_axis, problem.axes)))
        elif problem.copies_padding:
            source = source._replace(padded_axes=problem.axes)
        if isinstance(problem, FusedForward):
            finish = Finish(problem.activation, residual, problem.is_scaled)
            if residual or finish.is_scaled or not finish.activation.is_identity:
                result = result._replace(finish=finish)
        groups = problem.groups
        geometry = Geometry(
            source,
            result,
            PerChannelAxis(groups, source.channels // groups, result.channels // groups),
            tuple(map(Taps.backward if backward else Taps.forward, problem.axes)),
            FilterLayout.of(problem),
        )
        is_symmetric = isinstance(problem, FilterGradient) and is_pointwise(problem)
        return geometry._facing_the_filter() if is_symmetric else geometry

    def _facing_the_filter(self) -> "Geometry":
        """A pointwise filter gradient, in which x and dy change places if x fills vectors better.

        If both do equally, the vectors run along the filter's innermost axis.
        """
        (groups, inputs, outputs), (group, input, output) = self.channels, self.filter.strides
        lanes = target.current().lanes
        swapped, kept = round_up(inputs, lanes) * outputs, round_up(outputs, lanes) * inputs
        if (swapped, input) >= (kept, output):
            return self
        filter = self.filter._replace(strides=PerChannelAxis(group, output, input))
        channels = PerChannelAxis(groups, outputs, inputs)
        return Geometry(self.result, self.source, channels, self.axes, filter)
