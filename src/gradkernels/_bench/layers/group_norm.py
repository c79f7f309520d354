"""GroupNorm followed by Swish."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import gradkernels as gk
from gradkernels._bench.layers.base import FORWARD, Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, NumpyArray

_EPS = 1e-5


@dataclass(frozen=True)
class GroupNorm(Layer):
    """As `torch.nn.GroupNorm`, then `SiLU` if `activate`."""

    operator = "group-norm"
    ranks = range(2, 9)

    groups: int
    activate: bool = True

    @property
    def operands(self) -> dict[str, Shape]:
        return {"x": self.x, "gamma": self.x[1:2], "beta": self.x[1:2]}

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        grouped = arrays["x"].astype(np.float32).reshape(self.x[0], self.groups, -1)
        return arrays | {"mean": grouped.mean(-1), "rstd": (grouped.var(-1) + _EPS) ** -0.5}

    def relatives(self) -> list[Layer]:
        return [replace(self, activate=not self.activate)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        shared = arrays["x"], arrays["gamma"], arrays["beta"], self.groups, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.group_norm_swish, *shared, _EPS, activate=self.activate)
        saved = arrays["dy"], arrays["mean"], arrays["rstd"]
        return partial(gk.group_norm_swish_grad, *saved, *shared, activate=self.activate)

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        from jax import lax, nn

        x, (batch, channels) = arrays["x"], self.x[:2]
        groups = self.groups, channels // self.groups
        if last:
            grouped, within, parameters = x.reshape(batch, -1, *groups), (1, 3), (1, *groups)
        else:
            grouped, within, parameters = x.reshape(batch, *groups, -1), (2, 3), (*groups, 1)
        centred = grouped - grouped.mean(within, keepdims=True)
        rstd = lax.rsqrt((centred * centred).mean(within, keepdims=True) + _EPS)
        gamma, beta = arrays["gamma"].reshape(parameters), arrays["beta"].reshape(parameters)
        z = (centred * rstd * gamma + beta).reshape(x.shape)
        return nn.silu(z) if self.activate else z
