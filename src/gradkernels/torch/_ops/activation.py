"""Activations in PyTorch: recognising one in a module, a function or a graph, and applying it.

All of it follows from each activation's `in_pytorch`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gradkernels._core.errors import invalid
from gradkernels._ops import activations
from gradkernels._ops.activations import FUNCTIONS, SLOPE, Activation
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels.torch import _internals
from gradkernels.torch._graph import spelling
from gradkernels.torch._ops.spellings import KEEPING_LAYOUT, Originals
from gradkernels.torch._tensors import check_parameter

_LARGEST_SLOPE = 1e15

_DEFAULTS = {
    name: {key: default for key, (_, default) in list(_internals.arguments_of(schema).items())[1:]}
    for function in FUNCTIONS.values()
    for name in function.in_pytorch
    for schema in [getattr(torch.ops.aten, name).default]
}
"""For each of PyTorch's names: the arguments after the input, with their defaults."""

_SPELLINGS = [(it, *way) for it in FUNCTIONS.values() for way in it.in_pytorch.items()]

_FUNCTIONS = [
    (function, name)
    for name in _DEFAULTS
    for home in (functional, torch)
    for function in (getattr(home, name, None), getattr(home, f"{name}_", None))
    if _internals.is_pytorchs(function)
]

_MODULES = {
    kind: name
    for kind in vars(nn).values()
    for name in _DEFAULTS
    if isinstance(kind, type) and issubclass(kind, nn.Module)
    if kind.forward.__qualname__.lower() == f"{name.replace('_', '')}.forward"
}
"""The function that each of PyTorch's activation modules calls. ReLU6 calls Hardtanh's."""


def _skipped(spelled: Mapping[str, Any]) -> Originals:
    names = [name + end for name in spelled for end in ("", "_")]
    paths = [f"nn.{kind.__name__}.forward" for kind, name in _MODULES.items() if name in spelled]
    paths += [f"nn.functional.{name}" for name in names if hasattr(functional, name)]
    return Originals(*paths, *(name for name in names if hasattr(torch, name)))


SKIPPED = {name: _skipped(function.in_pytorch) for name, function in FUNCTIONS.items()}
"""For each activation, the functions that its layers call."""


def with_slope(name: str, slope: object) -> Activation | None:
    """The activation, if its slope is a number of moderate size."""
    is_number = isinstance(slope, (int, float)) and abs(slope) < _LARGEST_SLOPE
    return Activation(name, float(slope)) if is_number else None  # type: ignore[arg-type]


def recognised(name: str, options: Mapping[str, Any]) -> Activation | None:
    """What PyTorch's function `name` computes with these arguments, if the kernels have that."""
    given = {**_DEFAULTS.get(name, {}), **options}
    given.pop("inplace", None)
    for function, spelled, wanted in _SPELLINGS:
        if spelled != name or len(given) != len(wanted):
            continue
        slopes = [given[key] for key, value in wanted.items() if value == SLOPE]
        if all(value == SLOPE or given[key] == value for key, value in wanted.items()):
            if function.learns_slopes:
                return Activation(function.name, slopes[0])
            return with_slope(function.name, slopes[0] if slopes else 1.0)
    return None


def of_module(module: Any) -> Activation | None:
    """The activation that a module's class computes."""
    kind: Any = _internals.class_of(module)
    if kind in _MODULES:
        name = _MODULES[kind]
        return recognised(name, {key: getattr(module, key) for key in _DEFAULTS[name]})
    is_monais = _internals.qualified(kind) == "monai.Swish"
    if is_monais and kind.forward.__code__.co_qualname == "Swish.forward":
        return with_slope("swish", getattr(module, "alpha", None))
    return None


def of_function(layer: object, arguments: tuple[Any, ...], options: Any) -> Activation | None:
    """The activation that a function computes, given its arguments after the input."""
    for function, name in _FUNCTIONS:
        keys = [*_DEFAULTS[name], "inplace"]
        if layer is function and len(arguments) + len(options) <= len(keys):
            return recognised(name, {**dict(zip(keys, arguments, strict=False)), **options})
    return None


def of_node(node: fx.Node, z: fx.Node) -> Activation | None:
    """The activation of z that a graph's node computes."""
    name = spelling.name_of(node).removesuffix("_")
    given = spelling.arguments_of(node) if name in _DEFAULTS else None
    return recognised(name, given) if given and given.pop("input", None) is z else None


def of_arguments(name: Any, slope: Any) -> Activation:
    """Check the `activation` and the `slope` of one of the library's functions."""
    if not (default := activations.activation_of(name)).function.learns_slopes:
        return activations.activation_of(name, slope)
    if slope is None:
        raise invalid("slope", slope, "be a tensor, the weight of the PReLU")
    check_parameter("slope", slope)
    return Activation(default.name, slope)


def weight_of(activation: Activation) -> Any:
    """A PReLU's weight; None for any other activation."""
    return activation.slope if activation.function.learns_slopes else None


def stock(activation: Activation, z: Tensor) -> Any:
    """Apply the activation with PyTorch's own function, or by its formula where that has none."""
    function, slope = activation.function, activation.slope
    for name, wanted in function.in_pytorch.items():
        if SLOPE in list(wanted.values()) or slope == 1:
            options = {key: slope if value == SLOPE else value for key, value in wanted.items()}
            return getattr(functional, name)(z, **options)
    return function.value(ON_ARRAYS, z, slope)


_UNTAGGED = "_prelu_kernel threshold_backward leaky_relu_backward silu silu_backward gelu_backward"
KEEPING_LAYOUT.update(getattr(torch.ops.aten, name) for name in _UNTAGGED.split())
