"""Max pooling over two or three axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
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
from gradkernels._core.arrays import Array, NumpyArray


@dataclass(frozen=True)
class MaxPool(Layer):
    """As `torch.nn.MaxPool2d` or `MaxPool3d`. No stride means the kernel's size."""

    operator = "max-pool"
    ranks = range(4, 6)
    has_gpu_kernel = False

    kernel: Shape
    stride: Shape = ()
    padding: Shape = (0,)

    @property
    def _name(self) -> str:
        return f"max_pool{len(self.x) - 2}d"

    @property
    def _window(self) -> tuple[Shape, Shape, Shape, Shape, bool]:
        """The arguments from `kernel_size` to `ceil_mode`, which PyTorch shares."""
        kernel, stride, padding = map(self.per_axis, (self.kernel, self.stride, self.padding))
        return kernel, stride or kernel, padding, self.per_axis((1,)), False

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        _, indices = gk.max_pool(arrays["x"], *self._window, return_indices=True)
        return arrays | {"indices": indices}

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        arguments = arrays["x"], *self._window, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.max_pool, *arguments)
        return partial(gk.max_pool_grad, arrays["dy"], arrays["indices"], *arguments)

    def torch_forward(self, tensors: Arrays) -> Array:
        from torch.nn import functional

        return getattr(functional, self._name)(tensors["x"], *self._window)

    def torch_gradient(self, direction: str, tensors: Arrays) -> Callable[[], Array]:
        import torch

        _, indices = getattr(torch.ops.aten, f"{self._name}_with_indices")(
            tensors["x"], *self._window
        )
        backward = getattr(torch.ops.aten, f"{self._name}_with_indices_backward").default
        return partial(backward, tensors["dy"], tensors["x"], *self._window, indices)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax

        kernel, stride, padding = self._window[:3]
        return lax.reduce_window(
            arrays["x"],
            -math.inf,
            lax.max,
            with_batch_and_channel(kernel, 1, last),
            with_batch_and_channel(stride, 1, last),
            with_batch_and_channel(tuple((pad, pad) for pad in padding), (0, 0), last),
        )
