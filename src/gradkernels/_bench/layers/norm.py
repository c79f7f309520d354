"""Any normalisation followed by any activation."""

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

_EPS = 1e-5


@dataclass(frozen=True)
class Norm(Layer):
    """As PyTorch's modules. "running" is batch norm in evaluation; "rms" is over the channels."""

    operator = "norm"
    ranks = range(3, 9)
    has_gpu_kernel = False

    kind: Literal["group", "instance", "batch", "running", "rms"]
    activation: Literal["none", "relu", "leaky_relu", "prelu", "gelu", "swish"] = "none"
    groups: int = 1

    @property
    def operands(self) -> dict[str, Shape]:
        names = "gamma", "beta", *["slopes"] * (self.activation == "prelu")
        names += ("running_mean", "running_variance") * (self.kind == "running")
        return {"x": self.x} | dict.fromkeys(names, self.x[1:2])

    def differentiated(self, direction: str) -> tuple[str, ...]:
        return tuple(name for name in self.operands if not name.startswith("running"))

    def _grouped(self, last: bool) -> tuple[Shape, tuple[int, ...]]:
        """x's shape with the groups apart, and the axes of that which the statistics are over."""
        (batch, channels), positions = self.x[:2], math.prod(self.x[2:])
        groups = self.groups if self.kind in ("group", "rms") else channels
        sizes = {"n": batch, "g": groups, "c": channels // groups, "p": positions}
        order, over = "npgc" if last else "ngcp", {"batch": "np", "rms": "gc"}.get(self.kind, "cp")
        return tuple(sizes[axis] for axis in order), tuple(map(order.index, over))

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        if self.kind == "running":
            return arrays | {"running_variance": np.exp(arrays["running_variance"])}
        shape, axes = self._grouped(last=False)
        x = arrays["x"].astype(np.float32).reshape(shape)
        if self.kind == "rms":
            return arrays | {"rstd": ((x * x).mean(axes) + _EPS) ** -0.5}
        each = -1 if self.kind == "batch" else (len(x), -1)
        mean, variance = x.mean(axes).reshape(each), x.var(axes).reshape(each)
        return arrays | {"mean": mean, "rstd": (variance + _EPS) ** -0.5}

    def relatives(self) -> list[Layer]:
        kinds: Any = [self.kind, "running"] if self.kind == "batch" else [self.kind]
        both = [
            replace(self, kind=k, activation=a) for k in kinds for a in ("none", self.activation)
        ]
        return [layer for layer in both if layer != self]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        options: dict[str, Any] = {name: arrays[name] for name in self.operands} | {
            "kind": "batch" if self.kind == "running" else self.kind,
            "data_format": self.data_format(last),
            "activation": None if self.activation == "none" else self.activation,
            "num_groups": self.groups if self.kind == "group" else None,
        }
        if direction == FORWARD:
            return partial(gk.norm, **options)
        mean, rstd = arrays.get("mean"), arrays.get("rstd")
        if self.kind == "rms":
            rstd = arrays["rstd"].reshape(self.x[0], *self.x[2:])
        return partial(gk.norm_grad, arrays["dy"], mean, rstd, **options)

    def in_torch(self) -> Callable[[Arrays], Array]:
        """Instance norm's problem is a group norm's, but PyTorch has another kernel for it."""
        from torch.nn import functional

        from gradkernels.torch._ops.activation import stock

        if self.kind != "instance":
            return super().in_torch()
        activation = self.problem.activation
        return lambda it: stock(
            activation._replace(slope=it.get("slopes", activation.slope)),
            functional.instance_norm(it["x"], weight=it["gamma"], bias=it["beta"], eps=_EPS),
        )

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax, nn

        shape, axes = self._grouped(last)

        def by_channel(name: str) -> Array:
            return arrays[name].reshape(shape[2:] if last else (*shape[1:3], 1))

        x = arrays["x"].reshape(shape)
        if self.kind == "running":
            centred, variance = x - by_channel("running_mean"), by_channel("running_variance")
        else:
            centred = x if self.kind == "rms" else x - x.mean(axes, keepdims=True)
            variance = (centred * centred).mean(axes, keepdims=True)
        z = centred * lax.rsqrt(variance + _EPS) * by_channel("gamma") + by_channel("beta")
        if self.activation == "prelu":
            z = nn.leaky_relu(z, by_channel("slopes"))
        elif self.activation == "gelu":
            z = nn.gelu(z, approximate=False)
        elif self.activation != "none":
            z = getattr(nn, self.activation)(z)
        return z.reshape(arrays["x"].shape)
