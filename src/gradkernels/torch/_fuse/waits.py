"""What a rewritten method calls to let a norm wait for a residual that is worked out after it.

Until it runs, a `Waiting` stands in its result's variable. It runs at once if anything could tell
the difference: before the variable is read, and before any call but of a plain shortcut.
"""

import functools
from typing import Any

from torch import nn

from gradkernels.torch import _internals
from gradkernels.torch._fuse import chain, layers, verdicts, watchers
from gradkernels.torch._fuse.dataflow import REVERSED
from gradkernels.torch._fuse.layers import Layer
from gradkernels.torch._ops.spellings import Originals

_SHORTCUTS = {
    getattr(nn, name): Originals(f"nn.{name}.forward")
    for kind in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm", "AvgPool", "MaxPool")
    for name in (f"{kind}1d", f"{kind}2d", f"{kind}3d")
} | {
    getattr(nn, name): Originals(f"nn.{name}.forward")
    for name in ("Sequential", "Identity", "GroupNorm", "Linear")
}
"""The modules that change nothing but their own buffers, each with its method."""


class Waiting:
    """A norm and the layers after it, which have yet to run on `value`. With none, it is done."""

    def __init__(self, rest: list[Any], value: Any) -> None:
        self.rest, self.value = rest, value

    def result(self, *further: Layer) -> Any:
        rest, self.rest = self.rest, []
        self.value = chain.in_turn(rest, self.value, *further)
        return self.value

    def meanwhile(self, layer: Layer, /, *arguments: Any, **options: Any) -> Any:
        """Call a layer. If that raises, the norm still moves its statistics, as it would have."""
        if not all(map(_internals.is_quiet, [*arguments, *options.values()])):
            self.result()
        try:
            return layer(*arguments, **options)
        except Exception:
            self.result()
            raise


def waiting(first: list[Layer], input: Any, *further: Layer) -> Any:
    """As `in_turn` on a norm and its followers; but a `Waiting`, if it might take a residual."""
    norm, *between = rest = [*first, *further]
    is_open = layers.of_norm(norm) and _internals.is_quiet(input)
    verdict = verdicts.on(norm, between) if is_open else None
    return Waiting(rest, input) if verdict and verdict.is_idle else chain.in_turn(rest, input)


def settled(value: Any) -> Any:
    """What a variable holds in the method's source."""
    return value.result() if type(value) is Waiting else value


def _is_shortcut(layer: Any, taken: set[int]) -> bool:
    """Whether a layer does nothing but compute, and has none of the tensors that are `taken`."""
    kind: Any = type(layer)
    is_row = isinstance(layer, nn.Sequential) and all(
        getattr(kind, it) is getattr(nn.Sequential, it) for it in ("forward", "__iter__")
    )
    method = _SHORTCUTS.get(nn.Sequential if is_row else kind)
    if not (method and method.are_in_place() and watchers.is_untouched(layer)):
        return False
    if "_conv_forward" in vars(layer) or not taken.isdisjoint(
        map(id, _internals.tensors_of(layer))
    ):
        return False
    return all(_is_shortcut(child, taken) for _, child in _internals.children(layer))


def past(value: Any, function: Any) -> Any:
    """What to call for `function` while `value` may be waiting."""
    if type(value) is not Waiting or not value.rest or function is hasattr:
        return function
    norm: Any = value.rest[0]
    is_bound = isinstance(norm, layers.Bound)
    own = [*norm.arguments, *norm.options.values()] if is_bound else _internals.tensors_of(norm)
    if _is_shortcut(function, {id(it) for it in (value.value, *own) if it is not None}):
        return functools.partial(value.meanwhile, function)
    value.result()
    return function


def plus(left: Any, right: Any, how: str) -> Any:
    """A sum as the source has it. If one side is waiting, the sum joins that."""
    value, other = (right, left) if how == REVERSED else (left, right)
    if type(value) is Waiting and value.rest:
        value.rest.append(layers.Sum(other, how))
        return value
    return layers.Sum(other, how)(settled(value))


def ended(first: list[Layer], value: Any, *further: Layer) -> Any:
    """`in_turn` on what `plus` gave."""
    if type(value) is not Waiting:
        return chain.in_turn(first, value, *further)
    result, value.value = value.result(*first, *further), None  # Its variable is not read again.
    return result
