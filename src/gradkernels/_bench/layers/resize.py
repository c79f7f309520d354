"""Resizing and adaptive average pooling: each is given its result's size."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

import gradkernels as gk
from gradkernels._bench.layers.base import FORWARD, Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


@dataclass(frozen=True)
class _Sized(Layer):
    ranks = range(3, 6)
    has_gpu_kernel = False

    size: Shape

    def _result_shape(self, last: bool) -> Shape:
        """With its axes in the layout's order."""
        batch, channels, *size = *self.x[:2], *self.per_axis(self.size)
        return (batch, *size, channels) if last else (batch, channels, *size)


@dataclass(frozen=True)
class Resize(_Sized):
    """As `torch.nn.functional.interpolate`, where "linear" is the mode for any rank."""

    operator = "resize"

    mode: Literal["linear", "nearest", "nearest-exact"] = "linear"
    align_corners: bool = False

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        sampling = self.mode, self.align_corners, None, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.resize, arrays["x"], self.per_axis(self.size), *sampling)
        return partial(gk.resize_grad, arrays["dy"], arrays["x"], *sampling)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """The same work, but JAX's nearest is always the exact one, and it never aligns corners."""
        from jax import image

        shape = self._result_shape(last)
        return image.resize(arrays["x"], shape, self.mode.removesuffix("-exact"), antialias=False)


@dataclass(frozen=True)
class Bicubic(_Sized):
    """As `torch.nn.functional.interpolate` in mode "bicubic"."""

    operator = "bicubic"
    ranks = range(4, 5)
    has_gpu_kernel = True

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

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """The same work, but JAX's cubic always has a = -0.5, and it never aligns corners."""
        from jax import image

        shape = self._result_shape(last)
        return image.resize(arrays["x"], shape, "cubic", antialias=self.antialias)


@dataclass(frozen=True)
class AdaptivePool(_Sized):
    """As `torch.nn.AdaptiveAvgPool1d`, `2d` or `3d`."""

    operator = "adaptive-pool"

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        layout = self.data_format(last)
        if direction == FORWARD:
            return partial(gk.adaptive_avg_pool, arrays["x"], self.per_axis(self.size), layout)
        return partial(gk.adaptive_avg_pool_grad, arrays["dy"], arrays["x"], layout)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """JAX has no such function. This is a matrix product along each axis, like its resizing."""
        from jax import numpy as jnp

        y = arrays["x"]
        for axis, size in enumerate(self.per_axis(self.size), 1 if last else 2):
            length = y.shape[axis]
            cell, window = np.ogrid[:length, :size]
            covers = ((cell + 1) * size > window * length) & (cell * size < (window + 1) * length)
            weights = jnp.asarray(covers / covers.sum(0), y.dtype)
            y = jnp.moveaxis(jnp.tensordot(y, weights, (axis, 0)), -1, axis)
        return y
