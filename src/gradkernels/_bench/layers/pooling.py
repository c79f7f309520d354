"""Average and max pooling over two or three axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gradkernels as gk
from gradkernels._bench.layers.base import (
    FORWARD,
    Arrays,
    Invocation,
    Layer,
    with_batch_and_channel,
)
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, NumpyArray


@dataclass(frozen=True)
class _Pool(Layer):
    """A window that moves over x. No stride means the kernel's size."""

    ranks = range(4, 6)

    kernel: Shape
    stride: Shape = ()
    padding: Shape = (0,)

    @property
    def _geometry(self) -> tuple[Shape, Shape, Shape]:
        """The kernel, the stride and the padding along each axis."""
        kernel, stride, padding = map(self.per_axis, (self.kernel, self.stride, self.padding))
        return kernel, stride or kernel, padding

    def _reduced_in_jax(self, x: Array, start: float, combine: Any, last: bool) -> Array:
        from jax import lax

        kernel, stride, padding = self._geometry
        return lax.reduce_window(
            x,
            start,
            combine,
            with_batch_and_channel(kernel, 1, last),
            with_batch_and_channel(stride, 1, last),
            with_batch_and_channel(tuple((pad, pad) for pad in padding), (0, 0), last),
        )


@dataclass(frozen=True)
class AvgPool(_Pool):
    """As `torch.nn.AvgPool2d` or `AvgPool3d`."""

    operator = "avg-pool"

    count_include_pad: bool = True

    @property
    def _name(self) -> str:
        return f"avg_pool{len(self.x) - 2}d"

    @property
    def _window(self) -> tuple[Shape, Shape, Shape, bool, bool, None]:
        """The arguments from `kernel_size` to `divisor_override`, which PyTorch shares."""
        return *self._geometry, False, self.count_include_pad, None

    def relatives(self) -> list[Layer]:
        """The pooling of a single frame."""
        kernel, stride, padding = (sizes[-2:] for sizes in self._geometry)
        frame = *self.x[:2], *self.x[-2:]
        return [replace(self, x=frame, kernel=kernel, stride=stride, padding=padding)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        arguments = arrays["x"], *self._window, self.data_format(last)
        if direction == FORWARD:
            return partial(getattr(gk, self._name), *arguments)
        return partial(getattr(gk, f"{self._name}_grad"), arrays["dy"], *arguments)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax, numpy

        add_up = partial(self._reduced_in_jax, start=0.0, combine=lax.add, last=last)
        x = arrays["x"]
        if self.count_include_pad:
            return add_up(x) / math.prod(self._geometry[0])
        return add_up(x) / add_up(numpy.ones(with_batch_and_channel(self.x[2:], 1, last), x.dtype))


@dataclass(frozen=True)
class MaxPool(_Pool):
    """As `torch.nn.MaxPool2d` or `MaxPool3d`."""

    operator = "max-pool"
    has_gpu_kernel = False

    @property
    def _name(self) -> str:
        return f"max_pool{len(self.x) - 2}d"

    @property
    def _window(self) -> tuple[Shape, Shape, Shape, Shape, bool]:
        """The arguments from `kernel_size` to `ceil_mode`, which PyTorch shares."""
        return *self._geometry, self.per_axis((1,)), False

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        _, indices = gk.max_pool(arrays["x"], *self._window, return_indices=True)
        return arrays | {"indices": indices}

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        arguments = arrays["x"], *self._window, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.max_pool, *arguments)
        return partial(gk.max_pool_grad, arrays["dy"], arrays["indices"], *arguments)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax

        return self._reduced_in_jax(arrays["x"], -math.inf, lax.max, last)
