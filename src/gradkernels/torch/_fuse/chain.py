"""What a fused module's rewritten methods call: layers in turn, and one layer by a shortcut."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._fuse import layers, norms, watchers
from gradkernels.torch._fuse.layers import Layer
from gradkernels.torch._fuse.padding import padded_convolution

_PADDING = watchers.Originals(
    *(f"nn.functional.{it}" for it in ("pad", "conv1d", "conv2d", "conv3d"))
)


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
        found = activation_among(rest) if norms.norm_of(layer) else None
        if found and watchers.is_untouched(layer):
            result = norms.normalised(layer, input, found[1])
            if result is not None:
                rest.pop(found[0])
        input = layer(input) if result is None else result
    return input


def _alone(norm: Any, input: Any) -> Tensor | None:
    return norms.normalised(norm, input, Activation())


def _padded(module: Any, input: Any, weight: Any, bias: Any) -> Tensor | None:
    if module.padding_mode == "zeros" or watchers.would_notice(_PADDING, input, weight, bias):
        return None
    return padded_convolution(module, input, weight, bias)


def shortcut_of(kind: Any) -> tuple[Any, Callable[..., Tensor | None]] | None:
    """A method of the class that a kernel can stand in for, and the function that runs the kernel.

    These gain more than `enable` gives them even without an activation.
    """
    for base in nn.Conv1d, nn.Conv2d, nn.Conv3d:
        if issubclass(kind, base) and watchers.is_pytorchs(method := base._conv_forward):
            return method, _padded
    norms.learn(kind)
    norm = norms.NORMS.get(kind)
    return (
        (kind.forward, _alone)
        if norm and norm.also_alone and norm.forward is kind.forward
        else None
    )
