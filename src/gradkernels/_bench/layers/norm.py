"""Layers that normalise, and then activate."""

import itertools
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


class _Normalisation(Layer):
    """What the layers of `gradkernels.norm` and `gradkernels.group_norm_swish` share."""

    @property
    def operands(self) -> dict[str, Shape]:
        return {"x": self.x, "gamma": self.x[1:2], "beta": self.x[1:2]}

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        """The arrays, with the forward's statistics. Those are flat, so no layout moves them."""
        arrays = super().arrays(fill)
        if self.problem.statistics.is_given:
            return arrays | {"running_variance": np.exp(arrays["running_variance"])}
        _, mean, rstd, *_ = self.ours(FORWARD, arrays, last=False)()
        return arrays | {"rstd": rstd.ravel()} | ({} if mean is None else {"mean": mean.ravel()})

    def _statistics(self, arrays: Arrays) -> tuple[Array, Array]:
        """The mean and rstd in the shapes that the gradient takes, or None where it takes none."""
        mean, rstd = (it and arrays[it.name].reshape(it.shape) for it in self.problem.results[1:3])
        return mean, rstd

    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """The norm on four axes: n for samples, g for groups, c for channels, p for positions."""
        from jax import lax

        problem, order = self.problem, "npgc" if last else "ngcp"
        sizes = problem.batch, problem.groups, problem.channels // problem.groups, problem.positions
        shape = tuple(sizes["ngcp".index(axis)] for axis in order)
        axes = tuple(order.index("ngcp"[axis]) for axis in AXES[problem.statistics.over])

        def by_channel(name: str) -> Array:
            return arrays[name].reshape(shape[2:] if last else (*shape[1:3], 1))

        x = arrays["x"].reshape(shape)
        if problem.statistics.is_given:
            centred, variance = x - by_channel("running_mean"), by_channel("running_variance")
        else:
            centred = x - x.mean(axes, keepdims=True) if problem.statistics.is_centred else x
            variance = (centred * centred).mean(axes, keepdims=True)
        z = centred * lax.rsqrt(variance + _EPS) * by_channel("gamma") + by_channel("beta")
        slope = by_channel("slopes") if "slopes" in arrays else problem.activation.slope
        return problem.activation.function.value(ON_ARRAYS, z, slope).reshape(arrays["x"].shape)


@dataclass(frozen=True)
class GroupNorm(_Normalisation):
    """As `torch.nn.GroupNorm`, then `SiLU` if `activate`."""

    operator = "group-norm"
    ranks = range(2, 9)

    groups: int
    activate: bool = True

    def variants(self) -> list[Layer]:
        return [replace(self, activate=not self.activate)]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        shared = arrays["x"], arrays["gamma"], arrays["beta"], self.groups, self.data_format(last)
        if direction == FORWARD:
            return partial(gk.group_norm_swish, *shared, _EPS, activate=self.activate)
        saved = arrays["dy"], *self._statistics(arrays)
        return partial(gk.group_norm_swish_grad, *saved, *shared, activate=self.activate)


@dataclass(frozen=True)
class Norm(_Normalisation):
    """As `gradkernels.norm`. The kind "running" is batch norm in evaluation."""

    operator = "norm"
    ranks = range(3, 9)

    kind: Literal[*KINDS, "running"]  # type: ignore[valid-type]
    activation: Literal["none", *FUNCTIONS] = "none"  # type: ignore[valid-type]
    groups: int = 1

    @property
    def operands(self) -> dict[str, Shape]:
        names = ["slopes"] * (self.activation == "prelu")
        names += ["running_mean", "running_variance"] * (self.kind == "running")
        return super().operands | dict.fromkeys(names, self.x[1:2])

    def differentiated(self, direction: str) -> tuple[str, ...]:
        return tuple(name for name in self.operands if not name.startswith("running"))

    def variants(self) -> list[Layer]:
        kinds: Any = [self.kind, "running"] if self.kind == "batch" else [self.kind]
        pairs = itertools.product(kinds, ("none", self.activation))
        return [it for k, a in pairs if (it := replace(self, kind=k, activation=a)) != self]

    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        options: dict[str, Any] = {name: arrays[name] for name in self.operands} | {
            "kind": "batch" if self.kind == "running" else self.kind,
            "data_format": self.data_format(last),
            "activation": None if self.activation == "none" else self.activation,
            "num_groups": self.groups if self.kind == "group" else None,
        }
        if direction == FORWARD:
            return partial(gk.norm, **options)
        return partial(gk.norm_grad, arrays["dy"], *self._statistics(arrays), **options)

    def in_torch(self) -> Callable[[Arrays], Array]:
        """PyTorch's forward. It has a kernel for instance norm, which to us is a group norm."""
        from torch.nn import functional

        from gradkernels.torch._ops.activation import stock

        if self.kind != "instance":
            return super().in_torch()
        activation = self.problem.activation
        return lambda it: stock(
            activation._replace(slope=it.get("slopes", activation.slope)),
            functional.instance_norm(it["x"], weight=it["gamma"], bias=it["beta"], eps=_EPS),
        )
