"""One description of all three convolution operators, for the plans.

The forward and the input gradient are both a correlation of a source with the filter. The filter
gradient has the forward's geometry, and reads the result's gradient where that writes the result.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div, dense_strides, outer_sum
from gradkernels._ops.conv3d.problem import Axis, Convolution, InputGradient


class Activation(NamedTuple):
    """One of the call's dense tensors."""

    name: str
    sizes: Shape
    """Samples, depth, height and width."""
    channels: int
    channels_last: bool
    dtype: DType

    @property
    def strides(self) -> Shape:
        """Along `sizes`, then along the channels."""
        if self.channels_last:
            return dense_strides((*self.sizes, self.channels))
        sample, channel, *spatial = dense_strides((self.sizes[0], self.channels, *self.sizes[1:]))
        return sample, *spatial, channel


def _live_taps(axis: Axis) -> range:
    """The taps but for those at either end that meet only padding; at least one."""
    reach = (axis.output - 1) * axis.stride
    first = min(ceil_div(max(axis.before - reach, 0), axis.dilation), axis.taps - 1)
    end = min(ceil_div(axis.input + axis.before, axis.dilation), axis.taps)
    return range(first, max(end, first + 1))


class Taps(NamedTuple):
    """Along an axis, at each position p, live tap k takes source[p · source_stride + shifts[k]] to
    result[p · result_stride + phases[k]]."""

    positions: int
    source_stride: int
    shifts: NumpyArray
    result_stride: int
    phases: NumpyArray

    @staticmethod
    def forward(axis: Axis) -> "Taps":
        shifts = np.array(_live_taps(axis)) * axis.dilation - axis.before
        stride = axis.stride if axis.output > 1 else 1
        return Taps(axis.output, stride, shifts, 1, np.zeros_like(shifts))

    @staticmethod
    def backward(axis: Axis) -> "Taps":
        steps, phases = np.divmod(Taps.forward(axis).shifts, axis.stride)
        return Taps(ceil_div(axis.input, axis.stride), 1, -steps, axis.stride, phases)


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
    """In every filter format, the three axes of taps are one."""
    live_taps: NumpyArray
    """Their places along that axis, as rows of neighbours."""

    @staticmethod
    def of(problem: Convolution) -> "FilterLayout":
        order = problem.filter_format.replace("DHW", "T")
        sizes = {"N": problem.out_channels, "C": problem.group_inputs, "T": problem.taps}
        strides = dict(zip(order, dense_strides([sizes[axis] for axis in order]), strict=True))
        inputs, outputs = "NC" if isinstance(problem, InputGradient) else "CN"
        group = problem.group_outputs * strides["N"]
        along = zip(problem.axes, dense_strides([axis.taps for axis in problem.axes]), strict=True)
        live = outer_sum([np.array(_live_taps(axis)) * stride for axis, stride in along])
        run = int(np.argmax(np.r_[np.diff(live) != 1, True])) + 1
        return FilterLayout(
            math.prod(sizes.values()),
            PerChannelAxis(group, strides[inputs], strides[outputs]),
            strides["T"],
            live.reshape(-1, run),
        )


@dataclass(frozen=True, eq=False)
class Geometry:
    """A convolution as its kernels see it."""

    source: Activation
    result: Activation
    channels: PerChannelAxis
    axes: tuple[Taps, ...]
    filter: FilterLayout

    @property
    def taps(self) -> int:
        """The live ones."""
        return math.prod(len(axis.shifts) for axis in self.axes)

    @property
    def positions(self) -> Shape:
        """Along the samples and each axis."""
        return self.source.sizes[0], *(axis.positions for axis in self.axes)

    def groups_as_outputs(self) -> "Geometry":
        """A depthwise convolution as one group, whose outputs each have an input of their own."""
        if self.channels[1:] != (1, 1):
            raise DeclinedError("a group has several channels")
        filter = self.filter._replace(strides=PerChannelAxis(0, 0, self.filter.strides.groups))
        return replace(self, channels=PerChannelAxis(1, 1, self.channels.groups), filter=filter)

    @staticmethod
    def of(problem: Convolution, setting: Setting) -> "Geometry":
        """The geometry of any of the three problems, with its arrays' layouts."""
        backward = isinstance(problem, InputGradient)
        ports = [port for port in (*problem.inputs, *problem.results) if port and port.channel_axis]
        source, result = (
            Activation(
                port.name,
                (problem.batch, *port.spatial),
                port.shape[problem.data_format.index("C")],
                setting.buffers[port.name].channels_last,
                setting.buffers[port.name].dtype,
            )
            for port in ports
        )
        groups = problem.groups
        return Geometry(
            source,
            result,
            PerChannelAxis(groups, source.channels // groups, result.channels // groups),
            tuple(map(Taps.backward if backward else Taps.forward, problem.axes)),
            FilterLayout.of(problem),
        )
