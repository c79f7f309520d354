"""A convolution over one, two or three axes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import gradkernels as gk
from gradkernels._bench.layers.base import DIRECTIONS, FORWARD, GRAD, Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._ops.convolution import any_rank
from gradkernels._ops.convolution.problem import data_formats


@dataclass(frozen=True)
class Conv(Layer):
    """As `torch.nn.Conv1d` to `Conv3d`. Only the forward pass uses the bias."""

    directions = DIRECTIONS
    functions: ClassVar[tuple[Callable[..., Array], ...]]
    """Our function for each of the `DIRECTIONS`."""

    out_channels: int
    kernel: Shape
    stride: Shape = (1,)
    padding: Shape = (0,)
    dilation: Shape = (1,)
    groups: int = 1
    bias: bool = False

    @property
    def operands(self) -> dict[str, Shape]:
        filter = self.out_channels, self.x[1] // self.groups, *self.per_axis(self.kernel)
        bias = {"bias": (self.out_channels,)} if self.bias else {}
        return {"x": self.x, "filter": filter, **bias}

    def differentiated(self, direction: str) -> tuple[str, ...]:
        return ("filter",) if direction == GRAD else ("x",)

    def takes_hifloat8(self, direction: str) -> bool:
        return direction == GRAD and self.groups == 1

    def variants(self) -> list[Layer]:
        return [replace(self, bias=not self.bias)]

    def data_format(self, last: bool) -> str:
        return data_formats(len(self.x) - 2)[not last]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        geometry = (
            self.all_axes(self.stride, 1, last),
            tuple(pad for pad in self.per_axis(self.padding) for _ in ("before", "after")),
            self.all_axes(self.dilation, 1, last),
            self.groups,
            self.data_format(last),
        )
        x, filter = arrays["x"], arrays["filter"]
        function = self.functions[DIRECTIONS.index(direction)]
        if direction == FORWARD:
            return partial(function, x, filter, *geometry, bias=arrays.get("bias"))
        if direction == GRAD:
            return partial(function, x, filter.shape, arrays["dy"], *geometry)
        return partial(function, x.shape, filter, arrays["dy"], *geometry)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax

        axes, spatial_after = self.data_format(last), 0 if last else len(self.x) - 2
        y = lax.conv_general_dilated(
            arrays["x"],
            arrays["filter"],
            self.per_axis(self.stride),
            [(pad, pad) for pad in self.per_axis(self.padding)],
            rhs_dilation=self.per_axis(self.dilation),
            dimension_numbers=(axes, axes.replace("N", "O").replace("C", "I"), axes),
            feature_group_count=self.groups,
        )
        return y + arrays["bias"].reshape(-1, *[1] * spatial_after) if self.bias else y


class Conv1d(Conv):
    """A 1D convolution, by the private operators that `gradkernels.torch.conv1d` runs."""

    operator = "conv1d"
    ranks = range(3, 4)
    functions = (
        any_rank._convolution_backprop_filter,
        any_rank._convolution,
        any_rank._convolution_backprop_input,
    )


class Conv2d(Conv):
    operator = "conv2d"
    ranks = range(4, 5)
    functions = gk.conv2d_backprop_filter, gk.conv2d, gk.conv2d_backprop_input


class Conv3d(Conv):
    operator = "conv3d"
    ranks = range(5, 6)
    functions = gk.conv3d_backprop_filter, gk.conv3d, gk.conv3d_backprop_input
