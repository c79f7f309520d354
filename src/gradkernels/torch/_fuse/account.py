"""Telling what `fuse` has made of each normalisation and padded convolution, and why."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradkernels._core.statement import table
from gradkernels.torch._fuse import chain, layers, residuals, roles, source, watchers
from gradkernels.torch._ops.spellings import MODULES


def _runs(call: Any, method: Any, module: nn.Module) -> Iterator[list[Any]]:
    """The runs of layers that a call of `in_turn` or its like may get."""
    first, _, *further = call.args
    if not isinstance(first, ast.List):
        yield from map(list, roles.candidates(first, method, module))
        return
    unbound = [it.args[0] if isinstance(it, ast.Call) else it for it in (*first.elts, *further)]
    yield from map(
        list, itertools.product(*(roles.candidates(it, method, module) for it in unbound))
    )


def _chains(module: Any) -> Iterator[tuple[list[Any], list[Any] | None]]:
    """The layers of each chain in a fused module, and those after its residual if it has one."""
    found = roles.roles_in(module)
    for method in source.methods_of(type(module)) if found else ():
        tree = source.tree_of(method)
        if not (tree and residuals.rewrite(tree, source.code_of(method), found)):
            continue
        for node in (it for it in ast.walk(tree) if isinstance(it, ast.Call)):
            if ast.unparse(node.func).endswith(".in_turn"):
                yield from ((run, None) for run in _runs(node, method, module))
            for norm in getattr(node, "awaited", ()):
                yield from itertools.product(*(_runs(it, method, module) for it in (norm, node)))


def _takes(norm: Any, following: list[Any], after: list[Any] | None) -> str | None:
    """What a layer is fused with, given the layers that follow it and those `after` a residual."""
    known, found = (
        layers.of_norm(norm),
        chain.activation_among(following if after is None else after),
    )
    if after is None:
        is_last = layers.gains_last(norm) and all(map(layers.may_stand_between, following))
        return f"with {found[1].name}" if found else "alone" if is_last else None
    if not (known and known.direct):
        return None
    is_taken = found and not found[1].function.learns_slopes
    return f"with a residual and {found[1].name}" if found and is_taken else "with a residual"


def _activations(model: nn.Module) -> dict[int, str | None]:
    """For the identity of each layer in a chain, what it may be fused with."""
    found: dict[int, str | None] = {}
    for module, (run, after) in ((it, run) for it in model.modules() for run in _chains(it)):
        for place, layer in enumerate(run):
            key = id(module if layers.of_function(layer) else layer)  # It stands for its functions.
            found[key] = _takes(layer, run[place + 1 :], after) or found.get(key)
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
            return "fused", activation
        kinds = [kind for kind, it in MODULES.items() if it.takes_activation]
        if isinstance(layer, (*kinds, nn.SyncBatchNorm)):
            return "left", "fuse has no kernel for exactly this class"
        return ("fused", alone) if alone else None
    if not watchers.is_untouched(layer):
        return "left", "it has hooks or a patched forward"
    if activation := taken.get(id(layer)):
        return "fused", activation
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
