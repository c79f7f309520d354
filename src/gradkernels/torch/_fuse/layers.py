"""Recognising layers: those that have a kernel, activations, and what may lie between the two."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from gradkernels._ops.activations import Activation
from gradkernels.torch._fuse.dataflow import IN_PLACE, REVERSED
from gradkernels.torch._fuse.watchers import is_untouched
from gradkernels.torch._internals import class_of
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.spellings import FUNCTIONS, MODULES, Fusable, Originals

Layer = Callable[..., Any]

_BETWEEN = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
CALLED_BETWEEN = Originals(
    *(f"nn.{it.__name__}.forward" for it in _BETWEEN), "nn.functional.dropout"
)


def fusable(kind: type) -> Fusable | None:
    """How the kernels stand in for a class of modules, unless its method has been replaced."""
    for base in kind.__mro__:
        if base in MODULES and (base is kind or MODULES[base].is_inherited):
            known = MODULES[base]
            return known if getattr(base, known.method.__name__) is known.method else None
    return None


def of_norm(layer: object) -> Fusable | None:
    """How the kernels stand in for a layer, if they can also apply the activation after it."""
    if isinstance(layer, (Bound, FunctionType)):
        return of_function(layer)
    known = MODULES.get(class_of(layer))
    return known if known and known.takes_activation else None


def takes_activation(layer: object) -> bool:
    return of_norm(layer) is not None


def gains_last(layer: object) -> bool:
    """Whether the layer is a norm whose direct call is worth making at the end of a chain."""
    known = of_norm(layer)
    return bool(known and known.direct and known.direct.gains_last)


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


class Sum(NamedTuple):
    """The layer that adds `other` to its input z, as `z + other`, `z += other` or `other + z`."""

    other: Any
    how: str

    def __call__(self, z: Any) -> Any:
        if self.how == IN_PLACE:
            z += self.other
            return z
        return self.other + z if self.how == REVERSED else z + self.other


def computed_by(layer: object) -> Activation | None:
    """What the layer computes, if the kernels have that activation."""
    if isinstance(layer, nn.Module):
        return activations.of_module(layer) if is_untouched(layer) else None
    if isinstance(layer, Bound):
        return activations.of_function(layer.function, layer.arguments, layer.options)
    return activations.of_function(layer, (), {})


def may_stand_between(layer: object) -> bool:
    """Whether the layer is an identity or a dropout, which some activations may overtake."""
    return class_of(layer) in _BETWEEN and is_untouched(layer) and CALLED_BETWEEN.are_in_place()


def is_idle(between: Any) -> bool:
    """Whether a layer that `may_stand_between` does nothing."""
    return class_of(between) is nn.Identity or not between.training or between.p == 0


def commutes(between: Any, activation: Activation) -> bool:
    """Whether the activation may go before a layer that stands between it and its norm."""
    return activation.function.is_rectifier or is_idle(between)
