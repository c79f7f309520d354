"""Deciding what a norm takes over in an eager call. That is a *verdict*, and is remembered.

Between two kernels Python runs from cold caches, and asking each layer anew whether anything
watches it would take longer than a small norm. So a verdict is kept with the *state* that it
follows from: the layers' classes, methods, hooks and settings, and PyTorch's functions. A call
reads that state with built-in functions, and compares.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals
from gradkernels.torch._fuse import layers, watchers
from gradkernels.torch._ops.activation import SKIPPED

_MOST_LAYERS = 5
"""The longest chain: a norm, a sum and an activation, with two layers in between."""

_MOST_KEPT = 16
"""The most verdicts for one sequence of classes, whose layers differ in their settings."""

_SUMS = "Tensor.__add__", "Tensor.__iadd__"
_OF_CLASS = operator.attrgetter("forward", "__call__", "_call_impl")
_OF_BOUND = operator.attrgetter("function", "arguments", "options")


class Verdict(NamedTuple):
    """What a norm's kernel does of the layers after it."""

    direct: Any
    """The norm's `Fusable.direct`."""
    activation: Activation
    sum: int | None
    """The place of the layer that adds a residual, if that is taken."""
    taken: tuple[int, ...]
    """The places of all that are taken, the last first."""
    is_worth: bool
    """Whether the kernel gains anything over the norm's own call."""
    is_idle: bool
    """Whether all the layers do nothing."""


class _Kept(NamedTuple):
    verdict: Verdict
    readers: list[Any]
    """For each layer that matters, a function of its attributes if it is a module, else of it."""
    hiding: set[str]
    """The names that no such module may have among its own attributes."""
    of_torch: Callable[[Any], Any]
    state: list[Any]


_kept: dict[tuple[Any, ...], list[_Kept]] = {}


def _state(kept: _Kept, chain: Sequence[Any]) -> list[Any]:
    state = [kept.of_torch(torch)]
    for read, layer in zip(kept.readers, chain, strict=False):
        if isinstance(layer, Module):
            own = layer.__dict__
            state += read(own), _OF_CLASS(type(layer)), own.keys().isdisjoint(kept.hiding)
        else:
            state.append(read(layer))
    return state


def _reader(layer: Any, is_norm: bool) -> Any:
    """The function that gives what a verdict depends on in a layer, besides its class."""
    if isinstance(layer, Module):
        is_read = not is_norm and (layers.may_stand_between(layer) or layers.computed_by(layer))
        own = vars(layer).items() if is_read else ()
        settings = [key for key, it in own if key[0] != "_" and isinstance(it, (int, float, str))]
        return operator.itemgetter(*_internals.HOOKS, *settings)
    if isinstance(layer, layers.Bound):
        return operator.attrgetter("function") if is_norm else _OF_BOUND
    return type if type(layer) is layers.Sum else lambda it: it


def _judged(chain: Sequence[Any]) -> tuple[Verdict, int, list[str]] | None:
    """A norm's verdict, how many layers that rests on, and which of PyTorch's functions.

    None if something watches those, or if the layers that follow are not known to be final.
    """
    norm, *following = chain
    is_module = isinstance(norm, Module)
    known = layers.fusable(type(norm)) if is_module else layers.of_function(norm)
    if not (known and known.direct) or isinstance(norm, FunctionType):
        return None
    if (is_module and not watchers.is_untouched(norm)) or watchers.would_notice(
        known.skipped, norm
    ):
        return None
    paths = [*known.skipped.paths, *layers.CALLED_BETWEEN.paths]
    activation, added, idle, dropping, count = Activation(), None, [], False, 1
    for place, layer in enumerate(following):
        count += 1
        if layers.may_stand_between(layer):
            idle += [place] * layers.is_idle(layer)
            dropping = dropping or not layers.is_idle(layer)
        elif type(layer) is layers.Sum and added is None and not dropping:
            if any(it.partition(".")[2] in vars(torch.Tensor) for it in _SUMS):
                return None
            added, paths = place, [*paths, *_SUMS]
        elif found := layers.computed_by(layer):
            if not SKIPPED[found.name].are_in_place():
                return None
            if found.function.learns_slopes and added is None:
                return None
            if not found.function.learns_slopes and (found.function.is_rectifier or not dropping):
                activation, idle = found, [*idle, place]
            paths += SKIPPED[found.name].paths
            break
        elif isinstance(layer, Module) and watchers.is_untouched(layer):
            break
        else:
            return None
    else:
        if len(chain) > _MOST_LAYERS:
            return None
    taken = sorted(idle if added is None else [*idle, added], reverse=True)
    is_alone = activation.is_identity and added is None
    is_idle = is_alone and len(taken) == len(following)
    is_worth = not is_alone or bool(known.gain_alone(norm)) or (is_idle and known.direct.gains_last)
    verdict = Verdict(known.direct, activation, added, tuple(taken), is_worth, is_idle)
    return verdict, count, paths


@_internals.untraced
def on(norm: Any, following: Sequence[Any]) -> Verdict | None:
    """The verdict on a norm in a call that `is_quiet`; None if its layers must be asked in turn."""
    chain = norm, *following[:_MOST_LAYERS]
    key = tuple(map(type, chain))
    for kept in _kept.get(key, ()):
        try:
            if _state(kept, chain) == kept.state:
                return kept.verdict
        except (KeyError, AttributeError, RuntimeError):  # A setting has gone, or is a tensor now.
            pass
    if not layers.CALLED_BETWEEN.are_in_place() or (judged := _judged(chain)) is None:
        return None
    verdict, count, paths = judged
    readers = list(map(_reader, chain[:count], itertools.chain([True], itertools.repeat(False))))
    hiding = {*watchers.METHODS, *layers.of_norm(norm).skipped.methods, *verdict.direct.tensors}  # type: ignore[union-attr]
    of_torch = operator.attrgetter(*paths, *_internals.COMMON_HOOKS)
    kept = _Kept(verdict, readers, hiding, of_torch, [])
    kept.state.extend(map(_frozen, _state(kept, chain)))
    if len(_kept) > _MOST_KEPT**2:
        _kept.clear()
    _kept[key] = [*_kept.get(key, ())[1 - _MOST_KEPT :], kept]
    return verdict


def _frozen(part: Any) -> Any:
    """A part of a state with copies of its dictionaries, since hooks are entered in place."""
    if type(part) is not tuple:
        return part
    return tuple(dict(it) if isinstance(it, dict) else it for it in part)
