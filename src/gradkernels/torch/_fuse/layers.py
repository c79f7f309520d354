"""Recognising layers: those that have a kernel, activations, and what may lie between the two."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from gradkernels._ops.activations import Activation
from gradkernels.torch._fuse.watchers import is_untouched
from gradkernels.torch._internals import class_of
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.spellings import FUNCTIONS, MODULES, Fusable, Originals

Layer = Callable[..., Any]

_BETWEEN = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
_CALLED_BETWEEN = Originals(
    *(f"nn.{it.__name__}.forward" for it in _BETWEEN), "nn.functional.dropout"
)


def fusable(kind: type) -> Fusable | None:
    """How the kernels stand in for a class of modules, unless its method has been replaced."""
    for base in kind.__mro__:
        if base in MODULES and (base is kind or MODULES[base].is_inherited):
            known = MODULES[base]
            return known if getattr(base, known.method.__name__) is known.method else None
    return None


def takes_activation(layer: object) -> bool:
    """Whether the layer has a kernel that can also apply the activation after it."""
    if isinstance(layer, (Bound, FunctionType)):
        return of_function(layer) is not None
    return class_of(layer) in MODULES and MODULES[class_of(layer)].takes_activation


def of_function(layer: Any) -> Fusable | None:
    """How the kernels stand in for a function, which may be `Bound`."""
    function = layer.function if isinstance(layer, Bound) else layer
    return FUNCTIONS.get(function) if isinstance(function, FunctionType) else None


def gain_alone(module: nn.Module) -> str | None:
    """What is fused in a module whose kernel is worth running even without an activation."""
    known = fusable(class_of(module))
    return known.gain_alone(module) if known else None


class Bound:
    """A function with all of its arguments but the first, such as `F.leaky_relu(·, 0.2)`."""

    def __init__(self, function: Layer, /, *arguments: Any, **options: Any) -> None:
        self.function, self.arguments, self.options = function, arguments, options

    def __call__(self, input: Any) -> Any:
        return self.function(input, *self.arguments, **self.options)


def computed_by(layer: object) -> Activation | None:
    """What the layer computes, if the kernels have that activation."""
    if isinstance(layer, nn.Module):
        return activations.of_module(layer) if is_untouched(layer) else None
    if isinstance(layer, Bound):
        return activations.of_function(layer.function, layer.arguments, layer.options)
    return activations.of_function(layer, (), {})


def may_stand_between(layer: object) -> bool:
    """Whether the layer is an identity or a dropout, which some activations may overtake."""
    return class_of(layer) in _BETWEEN and is_untouched(layer) and _CALLED_BETWEEN.are_in_place()


def commutes(between: Any, activation: Activation) -> bool:
    """Whether the activation may go before a layer that stands between it and its norm."""
    does_nothing = class_of(between) is nn.Identity or not between.training or between.p == 0
    return does_nothing or activation.function.is_rectifier
