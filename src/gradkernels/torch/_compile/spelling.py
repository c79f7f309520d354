"""What a node of Dynamo's graph computes, whichever of PyTorch's many spellings it has."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from gradkernels.torch._compile.nodes import value

_HOMES = torch, functional, torch.linalg, torch.special, torch.ops.aten, operator

_SYNONYMS = {
    **dict.fromkeys(["imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "divide", "true_divide"], "div"),
    **dict.fromkeys(["float", "half", "bfloat16", "type_as", "type"], "to"),
    **dict.fromkeys(["dropout1d", "dropout2d", "dropout3d"], "dropout"),
    "iadd": "add",
    "clip": "clamp",
    "clamp_min": "clamp",
    "expit": "sigmoid",
}

_PARAMETERS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"negative_slope": 0.01},
    "prelu": {"weight": None},
    "gelu": {"approximate": "none"},
    "clamp": {"min": None, "max": None},
    "mul": {"other": None},
    "div": {"other": None},
    "add": {"other": None},
    "pow": {"exponent": None},
    "mean": {"dim": None, "keepdim": False},
    "normalize": {"p": 2, "dim": 1, "eps": 1e-12},
    "dropout": {"p": 0.5, "training": True},
    **{name: {} for name in ("relu", "silu", "sigmoid", "square", "sqrt", "rsqrt")},
}
"""Those after the input, with their defaults. `inplace` may follow."""


class Step(NamedTuple):
    """A call under its plain name. That is empty for a call that is not understood."""

    name: str
    input: Any = None
    options: dict[str, Any] = {}  # noqa: RUF012


def name_of(node: Any) -> str:
    """PyTorch's name for a node's function or method; empty if it is not PyTorch's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    function = getattr(node.target, "overloadpacket", node.target)
    name = getattr(function, "__name__", "")
    is_pytorchs = name.isidentifier() and any(getattr(it, name, None) is function for it in _HOMES)
    return name if is_pytorchs else ""


def step_of(node: Any) -> Step:
    """What a node computes: the same for `x.relu_()`, `torch.relu(x)` and `F.relu(x, True)`."""
    name = name_of(node).removesuffix("_")
    name = _SYNONYMS.get(name, name)
    if name == "to":
        is_cast = getattr(value(node), "device", None) == value(node.args[0]).device
        return (
            Step(name, node.args[0]) if is_cast and "memory_format" not in node.kwargs else Step("")
        )
    if name not in _PARAMETERS:
        return Step("")
    defaults = {"input": None, **_PARAMETERS[name], "inplace": False}
    given = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
    if max(len(given), len(node.args)) > len(defaults):
        return Step("")
    input, _ = given.pop("input"), given.pop("inplace")
    return Step(name, input, given)
