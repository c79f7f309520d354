"""Recognising activations, and the layers that may stand between a norm and one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gradkernels.torch._functional.activation import RECTIFIERS, Activation
from gradkernels.torch._fuse.watchers import is_pytorchs, is_untouched, qualified
from gradkernels.torch._internals import class_of

Layer = Callable[..., Any]

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d

_FUNCTIONS: list[tuple[Layer, str, dict[str, Any]]] = [
    (functional.relu, "relu", {"inplace": False}),
    (torch.relu, "relu", {}),
    (torch.relu_, "relu", {}),
    (functional.leaky_relu, "leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    (functional.leaky_relu_, "leaky_relu", {"negative_slope": 0.01}),
    (functional.gelu, "gelu", {"approximate": "none"}),
    (functional.silu, "swish", {"inplace": False}),
]
"""Each function, its activation, and the defaults of its arguments after the first."""
_FUNCTIONS = [entry for entry in _FUNCTIONS if is_pytorchs(entry[0])]


class Bound:
    """A function with all of its arguments but the first, such as `F.leaky_relu(·, 0.2)`."""

    def __init__(self, function: Layer, /, *arguments: Any, **options: Any) -> None:
        self.function, self.arguments, self.options = function, arguments, options

    def __call__(self, input: Any) -> Any:
        return self.function(input, *self.arguments, **self.options)


def computed_by(layer: object) -> Activation | None:
    """What the layer computes, if the kernels have that activation."""
    if isinstance(layer, nn.Module):
        return _of_module(layer) if is_untouched(layer) else None
    if isinstance(layer, Bound):
        return _of_function(layer.function, layer.arguments, layer.options)
    return _of_function(layer, (), {})


def _with_slope(name: str, slope: object) -> Activation | None:
    if isinstance(slope, (int, float)) and abs(slope) < 1e30:
        return Activation(name, float(slope))
    return None


def _of_module(module: Any) -> Activation | None:
    kind: Any = class_of(module)
    if kind is nn.ReLU:
        return Activation("relu")
    if kind is nn.LeakyReLU:
        return _with_slope("leaky_relu", module.negative_slope)
    if kind is nn.PReLU:
        return Activation("prelu", weight=module.weight)
    if kind is nn.GELU:
        return Activation("gelu") if module.approximate == "none" else None
    if kind is nn.SiLU:
        return Activation("swish", 1.0)
    if qualified(kind) == "monai.Swish" and kind.forward.__code__.co_qualname == "Swish.forward":
        return _with_slope("swish", getattr(module, "alpha", None))
    return None


def _of_function(
    layer: object, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Activation | None:
    for function, name, defaults in _FUNCTIONS:
        if layer is not function or len(arguments) + len(options) > len(defaults):
            continue
        given = {**defaults, **dict(zip(defaults, arguments, strict=False)), **options}
        if len(given) > len(defaults) or given.get("approximate", "none") != "none":
            return None
        if name == "leaky_relu":
            return _with_slope(name, given["negative_slope"])
        return Activation(name, 1.0 if name == "swish" else None)
    return None


def may_stand_between(layer: object) -> bool:
    """Whether the layer is an identity or a dropout, which some activations may overtake."""
    return class_of(layer) in (nn.Identity, *_DROPOUTS) and is_untouched(layer)


def commutes(between: Any, activation: Activation) -> bool:
    """Whether the activation may go before a layer that stands between it and its norm."""
    does_nothing = class_of(between) is nn.Identity or not between.training or between.p == 0
    return does_nothing or activation.name in RECTIFIERS
