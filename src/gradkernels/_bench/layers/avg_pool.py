"""Average pooling over two or three axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gradkernels as gk
from gradkernels._bench.layers.base import (
    FORWARD,
    Arrays,
    Invocation,
    Layer,
    with_batch_and_channel,
)
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


@dataclass(frozen=True)
class AvgPool(Layer):
    """As `torch.nn.AvgPool2d` or `AvgPool3d`. No stride means the kernel's size."""

    operator = "avg-pool"
    ranks = range(4, 6)

    kernel: Shape
    stride: Shape = ()
    padding: Shape = (0,)
    count_include_pad: bool = True

    @property
    def _name(self) -> str:
        return f"avg_pool{len(self.x) - 2}d"

    @property
    def _window(self) -> tuple[Shape, Shape, Shape, bool, bool, None]:
        """The arguments from `kernel_size` to `divisor_override`, which PyTorch shares."""
        kernel, stride, padding = map(self.per_axis, (self.kernel, self.stride, self.padding))
        return kernel, stride or kernel, padding, False, self.count_include_pad, None

    def relatives(self) -> list[Layer]:
        """The pooling of a single frame."""
        kernel, stride, padding = (sizes[-2:] for sizes in self._window[:3])
        frame = *self.x[:2], *self.x[-2:]
        return [replace(self, x=frame, kernel=kernel, stride=stride, padding=padding)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        arguments = arrays["x"], *self._window, self.data_format(last)
        if direction == FORWARD:
            return partial(getattr(gk, self._name), *arguments)
        return partial(getattr(gk, f"{self._name}_grad"), arrays["dy"], *arguments)

    def torch_forward(self, tensors: Arrays) -> Array:
        from torch.nn import functional

        return getattr(functional, self._name)(tensors["x"], *self._window)

    def torch_gradient(self, direction: str, tensors: Arrays) -> Callable[[], Array]:
        import torch

        backward = getattr(torch.ops.aten, f"{self._name}_backward").default
        return partial(backward, tensors["dy"], tensors["x"], *self._window)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax, numpy

        kernel, stride, padding = self._window[:3]
        add_up = partial(
            lax.reduce_window,
            init_value=0.0,
            computation=lax.add,
            window_dimensions=with_batch_and_channel(kernel, 1, last),
            window_strides=with_batch_and_channel(stride, 1, last),
            padding=with_batch_and_channel(tuple((pad, pad) for pad in padding), (0, 0), last),
        )
        x = arrays["x"]
        if self.count_include_pad:
            return add_up(x) / math.prod(kernel)
        return add_up(x) / add_up(numpy.ones(with_batch_and_channel(self.x[2:], 1, last), x.dtype))
