"""Any normalisation followed by any activation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

import gradkernels as gk
from gradkernels._bench.layers.base import FORWARD, Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.normalisation.operators import KINDS
from gradkernels._ops.normalisation.reference import AXES

_EPS = 1e-5


@dataclass(frozen=True)
class Norm(Layer):
    """As `gradkernels.norm`. The kind "running" is batch norm in evaluation."""

    operator = "norm"
    ranks = range(3, 9)
    has_gpu_kernel = False

    kind: Literal[*KINDS, "running"]  # type: ignore[valid-type]
    activation: Literal["none", *FUNCTIONS] = "none"  # type: ignore[valid-type]
    groups: int = 1

    @property
    def operands(self) -> dict[str, Shape]:
        names = "gamma", "beta", *["slopes"] * (self.activation == "prelu")
        names += ("running_mean", "running_variance") * (self.kind == "running")
        return {"x": self.x} | dict.fromkeys(names, self.x[1:2])

    def differentiated(self, direction: str) -> tuple[str, ...]:
        return tuple(name for name in self.operands if not name.startswith("running"))

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        arrays = super().arrays(fill)
        if self.kind == "running":
            return arrays | {"running_variance": np.exp(arrays["running_variance"])}
        _, *statistics, _ = self.ours(FORWARD, arrays, last=False)()
        given = zip(
            ("mean", "rstd"), statistics, strict=True
        )  # Flat, so that no layout moves them.
        return arrays | {name: it.ravel() for name, it in given if it is not None}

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
        mean, rstd = (
            port and arrays[port.name].reshape(port.shape) for port in self.problem.results[1:3]
        )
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
        from jax import lax

        problem, order = self.problem, "npgc" if last else "ngcp"
        sizes = problem.batch, problem.groups, problem.channels // problem.groups, problem.positions
        shape = tuple(sizes["ngcp".index(axis)] for axis in order)
        axes = tuple(order.index("ngcp"[axis]) for axis in AXES[problem.statistics.over])

        def by_channel(name: str) -> Array:
            return arrays[name].reshape(shape[2:] if last else (*shape[1:3], 1))

        x = arrays["x"].reshape(shape)
        if self.kind == "running":
            centred, variance = x - by_channel("running_mean"), by_channel("running_variance")
        else:
            centred = x - x.mean(axes, keepdims=True) if problem.statistics.is_centred else x
            variance = (centred * centred).mean(axes, keepdims=True)
        z = centred * lax.rsqrt(variance + _EPS) * by_channel("gamma") + by_channel("beta")
        slope = by_channel("slopes") if "slopes" in arrays else problem.activation.slope
        return problem.activation.function.value(ON_ARRAYS, z, slope).reshape(arrays["x"].shape)
