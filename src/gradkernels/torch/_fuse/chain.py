"""Applying layers one after the other, with a norm and its activation as one kernel."""

from collections.abc import Sequence
from typing import Any

from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._fuse import layers, norms
from gradkernels.torch._fuse.layers import Layer


def _activation_among(following: Sequence[Layer]) -> tuple[int, Activation] | None:
    """The place and kind of the activation that the norm before these layers can take over."""
    for place, layer in enumerate(following):
        if not layers.may_stand_between(layer):
            activation = layers.activation_of(layer)
            if activation and all(layers.commutes(it, activation) for it in following[:place]):
                return place, activation
            break
    return None


def in_turn(input: Any, *chain: Layer) -> Any:
    """The result of applying any layers to `input`, the first of them first."""
    rest = list(chain)
    while rest:
        layer, result = rest.pop(0), None
        if norms.gains(layer, input) and layers.is_untouched(layer):
            norm = norms.NORMS[type(layer)]
            if found := _activation_among(rest):
                if (result := norm.apply(layer, input, found[1])) is not None:
                    rest.pop(found[0])
            elif norm.also_alone:
                result = norm.apply(layer, input, Activation())
        input = layer(input) if result is None else result
    return input
