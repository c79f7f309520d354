"""Layers that pool or resize."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

import gradkernels as gk
from gradkernels._bench.layers.base import FORWARD, Arrays, Invocation, Layer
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
        window = self.all_axes(kernel, 1, last), self.all_axes(stride, 1, last)
        pads = [(pad, pad) for pad in self.all_axes(padding, 0, last)]
        return lax.reduce_window(x, start, combine, *window, pads)


@dataclass(frozen=True)
class AvgPool(_Pool):
    """As `torch.nn.AvgPool2d` or `AvgPool3d`."""

    operator = "avg-pool"

    count_include_pad: bool = True

    def variants(self) -> list[Layer]:
        """The 2D pooling of a single frame."""
        kernel, stride, padding = (sizes[-2:] for sizes in self._geometry)
        frame = *self.x[:2], *self.x[-2:]
        return [replace(self, x=frame, kernel=kernel, stride=stride, padding=padding)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        name, options = f"avg_pool{len(self.x) - 2}d", (False, self.count_include_pad, None)
        arguments = arrays["x"], *self._geometry, *options, self.data_format(last)
        if direction == FORWARD:
            return partial(getattr(gk, name), *arguments)
        return partial(getattr(gk, f"{name}_grad"), arrays["dy"], *arguments)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax, numpy

        add_up = partial(self._reduced_in_jax, start=0.0, combine=lax.add, last=last)
        x = arrays["x"]
        if self.count_include_pad:
            return add_up(x) / math.prod(self._geometry[0])
        return add_up(x) / add_up(numpy.ones(self.all_axes(self.x[2:], 1, last), x.dtype))


@dataclass(frozen=True)
class MaxPool(_Pool):
    """As `torch.nn.MaxPool2d` or `MaxPool3d`."""

    operator = "max-pool"

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        _, indices = gk.max_pool(arrays["x"], *self._geometry, return_indices=True)
        return arrays | {"indices": indices}

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        arguments = arrays["x"], *self._geometry, self.per_axis((1,)), False, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.max_pool, *arguments)
        return partial(gk.max_pool_grad, arrays["dy"], arrays["indices"], *arguments)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax

        return self._reduced_in_jax(arrays["x"], -math.inf, lax.max, last)


@dataclass(frozen=True)
class _Sized(Layer):
    """A layer that is given its result's spatial size."""

    ranks = range(3, 6)

    size: Shape

    def _result_shape(self, last: bool) -> Shape:
        """The shape of y, with its axes in the layout's order."""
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
        """JAX's resizing: equal work, but its nearest is the exact one, and no corners align."""
        from jax import image

        shape = self._result_shape(last)
        return image.resize(arrays["x"], shape, self.mode.removesuffix("-exact"), antialias=False)


@dataclass(frozen=True)
class Bicubic(_Sized):
    """As `torch.nn.functional.interpolate` in mode "bicubic"."""

    operator = "bicubic"
    ranks = range(4, 5)

    align_corners: bool = False
    antialias: bool = False

    def variants(self) -> list[Layer]:
        return [replace(self, antialias=not self.antialias)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        sampling = self.align_corners, None, self.data_format(last)
        if direction == FORWARD:
            call = partial(gk.resize_bicubic, arrays["x"], self.per_axis(self.size), *sampling)
        else:
            call = partial(gk.resize_bicubic_grad, arrays["dy"], arrays["x"], *sampling)
        return partial(call, antialias=self.antialias)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """JAX's cubic resizing: equal work, but it always has a = -0.5, and no corners align."""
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
        """Adaptive pooling, which JAX lacks, as a matrix product on each axis like its resizing."""
        from jax import numpy as jnp

        y = arrays["x"]
        for axis, size in enumerate(self.per_axis(self.size), 1 if last else 2):
            length = y.shape[axis]
            cell, window = np.ogrid[:length, :size]
            covers = ((cell + 1) * size > window * length) & (cell * size < (window + 1) * length)
            weights = jnp.asarray(covers / covers.sum(0), y.dtype)
            y = jnp.moveaxis(jnp.tensordot(y, weights, (axis, 0)), -1, axis)
        return y
