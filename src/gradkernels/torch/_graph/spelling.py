"""What a node of Dynamo's graph computes, whichever of PyTorch's many spellings it has."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels.torch._graph import internals
from gradkernels.torch._graph.formulas import OPERANDS, Step
from gradkernels.torch._graph.nodes import equal, value

_HOMES = torch, functional, torch.linalg, torch.special, torch.ops.aten, operator

_OPERATORS = {"imul": "mul", "iadd": "add", "isub": "sub", "truediv": "div", "itruediv": "div"}
"""ATen's names for those of Python's operators that it names otherwise."""

_SYNONYMS = {
    **dict.fromkeys(["divide", "true_divide"], "div"),
    **dict.fromkeys(["float", "half", "bfloat16", "type_as", "type"], "to"),
    **dict.fromkeys(["dropout1d", "dropout2d", "dropout3d"], "dropout"),
    **dict.fromkeys(["clip", "clamp_min"], "clamp"),
    "multiply": "mul",
    "subtract": "sub",
    "special_expit": "sigmoid",
}


def name_of(node: Any) -> str:
    """PyTorch's name for a node's function or method; empty if it is not PyTorch's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    function = getattr(node.target, "overloadpacket", node.target)
    name = getattr(function, "__name__", "")
    names = name, name.removeprefix("special_")
    is_pytorchs = name.isidentifier() and any(
        getattr(home, it, None) is function for home in _HOMES for it in names
    )
    return _OPERATORS.get(name, name) if is_pytorchs else ""


def _bound(node: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """A call's arguments and their defaults, by name; None if no signature fits the call."""
    values: Any = fx.node.map_arg((node.args, dict(node.kwargs)), value)
    if (signature := internals.schema_of(node.target, name_of(node), *values)) is None:
        return None
    named = {"input" if key == "self" else key: it for key, it in node.kwargs.items()}
    defaults = {key: it.default for key, it in signature.parameters.items()}
    return defaults | signature.bind(*node.args, **named).arguments, defaults


def arguments_of(node: Any) -> dict[str, Any] | None:
    """All of a call's arguments by name, given or not; None if no signature fits the call."""
    bound = _bound(node)
    return bound[0] if bound else None


def step_of(node: Any) -> Step:
    """What a node computes: the same for `x.mul_(2)`, `torch.multiply(x, 2)` and `x * 2`.

    A cast is the step "to". Any other must have no more than its `OPERANDS` off their defaults.
    """
    own = name_of(node).removesuffix("_")
    name = _SYNONYMS.get(own, own)
    if name == "to" and node.args and isinstance(value(node), Tensor):
        result, source = value(node), value(node.args[0])
        is_cast = result.device == source.device and equal(result.stride(), source.stride())
        return Step(name, node.args[:1]) if is_cast else Step()
    if name not in OPERANDS or (bound := _bound(node)) is None:
        return Step()
    given, defaults = bound
    if "train" in given:
        given["training"] = given.pop("train")
    operands = tuple(given.pop(key, None) for key in ("input", *OPERANDS[name]))
    is_plain = all(key == "inplace" or it == defaults[key] for key, it in given.items())
    return Step(name, operands) if is_plain else Step()
