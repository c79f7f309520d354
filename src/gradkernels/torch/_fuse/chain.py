"""What a fused module's rewritten methods call: layers in turn, and one layer by a shortcut."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals
from gradkernels.torch._fuse import layers, watchers
from gradkernels.torch._fuse.layers import Layer
from gradkernels.torch._ops.activation import SKIPPED, weight_of


def activation_among(following: Sequence[Layer]) -> tuple[int, Activation] | None:
    """The place and kind of the activation that the norm before these layers can take over."""
    for place, layer in enumerate(following):
        if not layers.may_stand_between(layer):
            activation = layers.computed_by(layer)
            if activation and all(layers.commutes(it, activation) for it in following[:place]):
                return (place, activation) if SKIPPED[activation.name].are_in_place() else None
            break
    return None


def _by_kernel(layer: Any, activation: Activation, input: Any, *arguments: Any) -> Tensor | None:
    """A layer's activated result; None if the layers should run themselves."""
    if isinstance(layer, layers.Bound):
        fusable, given = layers.of_function(layer), [*layer.arguments, *layer.options.values()]
        own = [it for it in given if hasattr(type(it), "__torch_function__")]
    elif isinstance(layer, Module):
        fusable, own = layers.fusable(_internals.class_of(layer)), _internals.tensors_of(layer)
    else:
        return None
    if fusable is None or not isinstance(input, Tensor) or _internals.in_symbolic_trace():
        return None
    tensors = input, *arguments, *own, weight_of(activation)
    if watchers.would_notice(fusable.skipped, layer, *tensors):
        return None
    return fusable.run(layer, activation, input, *arguments)


def in_turn(first: Iterable[Layer], input: Any, *further: Layer) -> Any:
    """The result of applying the `first` layers to `input`, and then the `further` ones."""
    is_plain = isinstance(first, list) or _internals.is_pytorchs(
        getattr(type(first), "__iter__", None)
    )
    if not is_plain or _internals.in_symbolic_trace():
        for layer in itertools.chain(first, further):  # Looking ahead would be noticed.
            input = layer(input)
        return input
    rest = [*first, *further]
    while rest:
        layer, result = rest.pop(0), None
        found = activation_among(rest) if layers.takes_activation(layer) else None
        if found and (not isinstance(layer, Module) or watchers.is_untouched(layer)):
            result = _by_kernel(layer, found[1], input)
            if result is not None:
                rest.pop(found[0])
        input = layer(input) if result is None else result
    return input


def shortcut(module: Any, *arguments: Any) -> Tensor | None:
    """The result of a module's `Fusable` method, if the kernels gain on that alone; else None."""
    return _by_kernel(module, Activation(), *arguments) if layers.gain_alone(module) else None
