"""What a fused module's rewritten methods call: layers in turn, and one layer by a shortcut."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals
from gradkernels.torch._fuse import layers, verdicts, watchers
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


def _with_activation(norm: Any, input: Any, rest: list[Any]) -> Tensor | None:
    """The result of a norm and of the activation that it takes out of `rest`, or None."""
    found = activation_among(rest)
    if not found or (isinstance(norm, Module) and not watchers.is_untouched(norm)):
        return None
    if (result := _by_kernel(norm, found[1], input)) is not None:
        del rest[found[0]]
    return result


@_internals.untraced
def _directly(norm: Any, input: Tensor, rest: list[Any]) -> Tensor | None:
    """The result of a norm and of all that its verdict takes out of `rest`, or None."""
    if (verdict := verdicts.on(norm, rest)) is None or not verdict.is_worth:
        return None
    residual = None if verdict.sum is None else rest[verdict.sum].other
    if verdict.sum is not None and not isinstance(residual, Tensor):
        return None
    result: Tensor | None = verdict.direct.run(norm, verdict.activation, input, residual)
    for place in () if result is None else verdict.taken:
        del rest[place]
    return result


def in_turn(first: Iterable[Layer], input: Any, *further: Layer) -> Any:
    """The result of applying the `first` layers to `input`, and then the `further` ones."""
    is_plain = type(first) is list or _internals.is_pytorchs(getattr(type(first), "__iter__", None))
    is_quiet = _internals.is_quiet(input)
    if not is_plain or (not is_quiet and _internals.in_symbolic_trace()):
        for layer in itertools.chain(first, further):  # Looking ahead would be noticed.
            input = layer(input)
        return input
    rest, has_run = [*first, *further], False
    while rest:
        layer, result = rest.pop(0), None
        if layers.of_norm(layer):
            if _internals.is_quiet(input) if has_run else is_quiet:
                result = _directly(layer, input, rest)
            result = _with_activation(layer, input, rest) if result is None else result
        input, has_run = layer(input) if result is None else result, True
    return input


def shortcut(module: Any, *arguments: Any) -> Tensor | None:
    """The result of a module's `Fusable` method, if the kernels gain on that alone; else None."""
    is_open = layers.of_norm(module) and _internals.is_quiet(arguments[0])
    if is_open and (result := _directly(module, arguments[0], [])) is not None:
        return result
    return _by_kernel(module, Activation(), *arguments) if layers.gain_alone(module) else None
