"""Bicubic resizing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gradkernels as gk
from gradkernels._bench.layers.base import FORWARD, Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


@dataclass(frozen=True)
class Bicubic(Layer):
    """As `torch.nn.functional.interpolate` in mode "bicubic"."""

    operator = "bicubic"
    ranks = range(4, 5)

    size: Shape
    align_corners: bool = False
    antialias: bool = False

    def relatives(self) -> list[Layer]:
        return [replace(self, antialias=not self.antialias)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        sampling = self.align_corners, None, self.data_format(last)
        if direction == FORWARD:
            call = partial(gk.resize_bicubic, arrays["x"], self.per_axis(self.size), *sampling)
        else:
            call = partial(gk.resize_bicubic_grad, arrays["dy"], arrays["x"], *sampling)
        return partial(call, antialias=self.antialias)

    def torch_forward(self, tensors: Arrays) -> Array:
        from torch.nn import functional

        return functional.interpolate(
            tensors["x"],
            self.per_axis(self.size),
            mode="bicubic",
            align_corners=self.align_corners,
            antialias=self.antialias,
        )

    def torch_gradient(self, direction: str, tensors: Arrays) -> Callable[[], Array]:
        import torch

        name = "_upsample_bicubic2d_aa" if self.antialias else "upsample_bicubic2d"
        backward = getattr(torch.ops.aten, f"{name}_backward").default
        size = self.per_axis(self.size)
        return partial(backward, tensors["dy"], size, self.x, self.align_corners)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """The same work, but JAX's cubic always has a = -0.5, and it never aligns corners."""
        from jax import image

        batch, channels, *size = *self.x[:2], *self.per_axis(self.size)
        shape = (batch, *size, channels) if last else (batch, channels, *size)
        return image.resize(arrays["x"], shape, "cubic", antialias=self.antialias)
