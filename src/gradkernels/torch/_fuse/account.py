"""Telling what `fuse` has made of each normalisation and padded convolution, and why."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradkernels._core.statement import table
from gradkernels.torch._fuse import chain, dataflow, layers, roles, source, watchers
from gradkernels.torch._ops.spellings import MODULES


def _runs(call: Any, method: Any, module: nn.Module) -> Iterator[list[Any]]:
    """The runs of layers that a call of `in_turn` may get."""
    first, _, *further = call.args
    if not isinstance(first, ast.List):
        yield from map(list, roles.candidates(first, method, module))
        return
    unbound = [it.args[0] if isinstance(it, ast.Call) else it for it in (*first.elts, *further)]
    yield from map(
        list, itertools.product(*(roles.candidates(it, method, module) for it in unbound))
    )


def _chains(module: Any) -> Iterator[list[Any]]:
    """The layers that each `in_turn` in a fused module may get."""
    found = roles.roles_in(module)
    for method in source.methods_of(type(module)) if found else ():
        tree = source.tree_of(method)
        if tree and dataflow.rewrite(tree, source.code_of(method), found):
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".in_turn"):
                    yield from _runs(node, method, module)


def _activations(model: nn.Module) -> dict[int, str | None]:
    """For the identity of each layer in a chain, the activation that it may take over."""
    found: dict[int, str | None] = {}
    for module, run in ((it, run) for it in model.modules() for run in _chains(it)):
        for place, layer in enumerate(run):
            layer = module if layers.of_function(layer) else layer  # It stands for its functions.
            following = chain.activation_among(run[place + 1 :])
            found[id(layer)] = following[1].name if following else found.get(id(layer))
    return found


def _about_caller(caller: nn.Module) -> str:
    kind = type(caller)
    if "forward" in vars(caller):
        return f"its {kind.__name__} has a patched forward"
    if any(it.__name__ == "forward" and not source.tree_of(it) for it in source.methods_of(kind)):
        return f"the source of {kind.__name__}.forward is not available"
    return "no known activation is the only reader of its result"


def _outcome(layer: Any, taken: dict[int, str | None]) -> tuple[str, str] | None:
    """Whether a layer is "fused" or "left", and why; None for one that is of no concern.

    A reason is empty if it lies with the caller.
    """
    alone = layers.gain_alone(layer)
    if not layers.takes_activation(layer):
        if (activation := taken.get(id(layer))) and not layers.may_stand_between(layer):
            return "fused", f"with {activation}"
        kinds = [kind for kind, it in MODULES.items() if it.takes_activation]
        if isinstance(layer, (*kinds, nn.SyncBatchNorm)):
            return "left", "fuse has no kernel for exactly this class"
        return ("fused", alone) if alone else None
    if not watchers.is_untouched(layer):
        return "left", "it has hooks or a patched forward"
    if activation := taken.get(id(layer)):
        return "fused", f"with {activation}"
    return ("fused", alone) if alone else ("left", "")


def account(model: nn.Module) -> str:
    """A table of what has become of each layer, for a model that has been fused."""
    taken, rows = _activations(model), []
    for name, layer in model.named_modules():
        if outcome := _outcome(layer, taken):
            path = name.split(".")
            holders = (model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
            caller = next(
                (it for it in holders if not isinstance(it, (nn.ModuleList, nn.ModuleDict))), model
            )
            why = outcome[1] or (_about_caller(caller) if name else "nothing follows it")
            rows.append((name or "(the model)", type(layer).__name__, outcome[0], why))
    return "\n".join(table([("layer", "class", "is", ""), *rows])) if rows else "nothing to fuse"
