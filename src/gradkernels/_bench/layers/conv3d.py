"""A 3D convolution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gradkernels as gk
from gradkernels._bench.layers.base import (
    DIRECTIONS,
    FORWARD,
    GRAD,
    Arrays,
    Invocation,
    Layer,
    with_batch_and_channel,
)
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


@dataclass(frozen=True)
class Conv3d(Layer):
    """As `torch.nn.Conv3d`. Only the forward pass uses the bias."""

    operator = "conv3d"
    ranks = range(5, 6)
    directions = DIRECTIONS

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

    @property
    def _steps(self) -> tuple[Shape, Shape, Shape]:
        return self.per_axis(self.stride), self.per_axis(self.padding), self.per_axis(self.dilation)

    def differentiated(self, direction: str) -> tuple[str, ...]:
        return ("filter",) if direction == GRAD else ("x",)

    def takes_hifloat8(self, direction: str) -> bool:
        return direction == GRAD and self.groups == 1

    def relatives(self) -> list[Layer]:
        return [replace(self, bias=not self.bias)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        stride, padding, dilation = self._steps
        geometry = (
            with_batch_and_channel(stride, 1, last),
            tuple(pad for pad in padding for _ in ("before", "after")),
            with_batch_and_channel(dilation, 1, last),
            self.groups,
            self.data_format(last),
        )
        x, filter = arrays["x"], arrays["filter"]
        if direction == FORWARD:
            return partial(gk.conv3d, x, filter, *geometry, bias=arrays.get("bias"))
        if direction == GRAD:
            return partial(gk.conv3d_backprop_filter, x, filter.shape, arrays["dy"], *geometry)
        return partial(gk.conv3d_backprop_input, x.shape, filter, arrays["dy"], *geometry)

    def torch_forward(self, tensors: Arrays) -> Array:
        import torch

        x, filter, bias = tensors["x"], tensors["filter"], tensors.get("bias")
        return torch.conv3d(x, filter, bias, *self._steps, self.groups)

    def torch_gradient(self, direction: str, tensors: Arrays) -> Callable[[], Array]:
        import torch

        wanted = int(direction == GRAD)
        backward = partial(
            torch.ops.aten.convolution_backward.default,
            *(tensors[name] for name in ("dy", "x", "filter")),
            None,
            *self._steps,
            transposed=False,
            output_padding=(0, 0, 0),
            groups=self.groups,
            output_mask=[result == wanted for result in range(3)],
        )
        return lambda: backward()[wanted]

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax

        stride, padding, dilation = self._steps
        axes = self.data_format(last)
        y = lax.conv_general_dilated(
            arrays["x"],
            arrays["filter"],
            stride,
            [(pad, pad) for pad in padding],
            rhs_dilation=dilation,
            dimension_numbers=(axes, axes.replace("N", "O").replace("C", "I"), axes),
            feature_group_count=self.groups,
        )
        if self.bias:
            return y + (arrays["bias"] if last else arrays["bias"].reshape(-1, 1, 1, 1))
        return y
