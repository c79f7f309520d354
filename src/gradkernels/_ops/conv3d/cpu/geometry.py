"""One description of all three convolution operators, for the plans.

The forward and the input gradient are both a correlation of a source with the filter. The filter
gradient has the forward's geometry, and reads the result's gradient where that writes the result.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div, dense_strides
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


class Taps(NamedTuple):
    """Along an axis, at each position p, tap k takes source[p · source_stride + shifts[k]] to
    result[p · result_stride + phases[k]]."""

    positions: int
    source_stride: int
    shifts: NumpyArray
    result_stride: int
    phases: NumpyArray

    @staticmethod
    def forward(axis: Axis) -> "Taps":
        shifts = np.arange(axis.taps) * axis.dilation - axis.before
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


@dataclass(frozen=True, eq=False)
class Geometry:
    """A convolution as its kernels see it."""

    source: Activation
    result: Activation
    channels: PerChannelAxis
    axes: tuple[Taps, ...]
    filter_strides: PerChannelAxis
    tap_stride: int
    """In every filter format, the three axes of taps are one."""

    @property
    def taps(self) -> int:
        return math.prod(len(axis.shifts) for axis in self.axes)

    @property
    def positions(self) -> Shape:
        """Along the samples and each axis."""
        return self.source.sizes[0], *(axis.positions for axis in self.axes)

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
        order = problem.filter_format.replace("DHW", "T")
        sizes = {"N": problem.out_channels, "C": problem.group_inputs, "T": problem.taps}
        strides = dict(zip(order, dense_strides([sizes[axis] for axis in order]), strict=True))
        inputs, outputs = "NC" if backward else "CN"
        groups = problem.groups
        return Geometry(
            source,
            result,
            PerChannelAxis(groups, source.channels // groups, result.channels // groups),
            tuple(map(Taps.backward if backward else Taps.forward, problem.axes)),
            PerChannelAxis(problem.group_outputs * strides["N"], strides[inputs], strides[outputs]),
            strides["T"],
        )
