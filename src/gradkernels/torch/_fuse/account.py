"""Telling what `fuse` has made of each normalisation and padded convolution, and why."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradkernels._core.statement import table
from gradkernels.torch._fuse import chain, classes, dataflow, layers, roles, source
from gradkernels.torch._fuse.norms import NORMS
from gradkernels.torch._modules import GroupNormSwish
from gradkernels.torch._padded import PADDED


def _choices(node: ast.expr, method: Any, module: nn.Module) -> list[list[Any]]:
    """The runs of layers that an argument of `in_turn` may stand for."""
    match node:
        case ast.Starred(container):
            return list(map(list, roles.candidates(container, method, module)))
        case ast.Call(_, [function, *_]):  # It is bound to further arguments.
            node = function
    return [[it] for it in roles.candidates(node, method, module)]


def _chains(module: Any) -> Iterator[list[Any]]:
    """The layers that each `in_turn` in a fused module may get."""
    stock = classes.stock_class(type(module))
    if stock is type(module):
        return
    if stock.forward is nn.Sequential.forward:
        yield list(module)
    found = roles.roles_in(module, stock)
    for method in map(source.undecorated, source.methods_of(stock).values()):
        if (tree := source.tree_of(method)) and dataflow.rewrite(tree, method.__code__, found):
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == dataflow.IN_TURN:
                    choices = (_choices(it, method, module) for it in node.args[1:])
                    yield from ([*itertools.chain(*runs)] for runs in itertools.product(*choices))


def _activations(model: nn.Module) -> dict[int, str | None]:
    """For the identity of each layer in a chain, the activation that it may take over."""
    found: dict[int, str | None] = {}
    for run in (run for module in model.modules() for run in _chains(module)):
        for place, layer in enumerate(run):
            following = chain.activation_among(run[place + 1 :])
            found[id(layer)] = following[1].name if following else found.get(id(layer))
    return found


def _about_caller(caller: nn.Module, told_apart: set[str]) -> str:
    stock = classes.stock_class(type(caller))
    forward = source.methods_of(stock).get("forward")
    if "forward" in vars(caller):
        return f"its {stock.__name__} has a patched forward"
    if stock.__name__ in told_apart or not classes.may_subclass(stock):
        return f"a subclass of {stock.__name__} could be noticed"
    if forward and source.tree_of(source.undecorated(forward)) is None:
        return f"the source of {stock.__name__}.forward is not available"
    return "no known activation is the only reader of its result"


def _outcome(layer: Any, taken: dict[int, str | None]) -> tuple[str, str] | None:
    """Whether a layer is "fused" or "left", and why; None for one that is of no concern.

    A reason is empty if it lies with the caller.
    """
    kind = type(layer)
    if kind in PADDED.values():
        return "fused", f"with its {layer.padding_mode} padding"
    if isinstance(layer, GroupNormSwish):
        return "fused", "with swish"
    is_padded = issubclass(kind, tuple(PADDED)) and layer.padding_mode != "zeros"
    if not (is_padded or isinstance(layer, (*NORMS, nn.LayerNorm, nn.SyncBatchNorm))):
        return None
    if kind not in NORMS and kind not in PADDED:
        return "left", "fuse has no kernel for exactly this class"
    if is_padded or not layers.is_untouched(layer):
        return "left", "it has hooks or a patched forward"
    if activation := taken.get(id(layer)):
        return "fused", f"with {activation}"
    is_own = classes.stock_class(kind) is not kind
    return (
        ("fused", "alone")
        if is_own or (id(layer) in taken and NORMS[kind].also_alone)
        else ("left", "")
    )


def account(model: nn.Module, told_apart: set[str]) -> str:
    """A table of what has become of each layer, for a model that has been fused."""
    taken, rows = _activations(model), []
    for name, layer in model.named_modules():
        if outcome := _outcome(layer, taken):
            path = name.split(".")
            holders = (model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
            caller = next(
                (it for it in holders if not isinstance(it, (nn.ModuleList, nn.ModuleDict))), model
            )
            why = outcome[1] or (
                _about_caller(caller, told_apart) if name else "nothing follows it"
            )
            rows.append((name or "(the model)", type(layer).__name__, outcome[0], why))
    return "\n".join(table([("layer", "class", "is", ""), *rows])) if rows else "nothing to fuse"
