"""Applying layers one after the other, with a norm and its activation as one kernel."""

from collections.abc import Sequence
from typing import Any

from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._fuse import layers, norms
from gradkernels.torch._fuse.layers import Layer


def activation_among(following: Sequence[Layer]) -> tuple[int, Activation] | None:
    """The place and kind of the activation that the norm before these layers can take over."""
    for place, layer in enumerate(following):
        if not layers.may_stand_between(layer):
            activation = layers.computed_by(layer)
            if activation and all(layers.commutes(it, activation) for it in following[:place]):
                return place, activation
            break
    return None


def in_turn(input: Any, *chain: Layer) -> Any:
    """The result of applying any layers to `input`, the first of them first."""
    rest = list(chain)
    while rest:
        layer, result = rest.pop(0), None
        if norm := norms.NORMS.get(type(layer)):
            place, activation = activation_among(rest) or (None, Activation())
            is_wanted = (place is not None or norm.also_alone) and layers.is_untouched(layer)
            if is_wanted and norms.gains(layer, input, activation.name):
                result = norm.apply(layer, input, activation)
            if result is not None and place is not None:
                rest.pop(place)
        input = layer(input) if result is None else result
    return input
