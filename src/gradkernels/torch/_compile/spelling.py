"""What a node of Dynamo's graph computes, whichever of PyTorch's many spellings it has."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradkernels.torch._compile import internals
from gradkernels.torch._compile.nodes import equal, value

_HOMES = torch, functional, torch.linalg, torch.special, torch.ops.aten, operator

_OPERATORS = {"imul": "mul", "iadd": "add", "truediv": "div", "itruediv": "div"}
"""ATen's names for those of Python's operators that it names otherwise."""

_SYNONYMS = {
    **dict.fromkeys(["divide", "true_divide"], "div"),
    **dict.fromkeys(["float", "half", "bfloat16", "type_as", "type"], "to"),
    **dict.fromkeys(["dropout1d", "dropout2d", "dropout3d"], "dropout"),
    **dict.fromkeys(["clip", "clamp_min"], "clamp"),
    "multiply": "mul",
    "special_expit": "sigmoid",
}

_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["mul", "div", "add"], ("other",)),
    **dict.fromkeys(["relu", "silu", "sigmoid", "square", "sqrt", "rsqrt"], ()),
    "leaky_relu": ("negative_slope",),
    "prelu": ("weight",),
    "gelu": ("approximate",),
    "clamp": ("min", "max"),
    "pow": ("exponent",),
    "mean": ("dim", "keepdim"),
    "normalize": ("p", "dim", "eps"),
    "dropout": ("p", "training"),
    "group_norm": ("num_groups", "weight", "bias", "eps"),
    "rms_norm": ("normalized_shape", "weight", "eps"),
    "batch_norm": (
        *(_STATE := ("running_mean", "running_var", "weight", "bias")),
        "training",
        "momentum",
        "eps",
    ),
    "instance_norm": (*_STATE, "use_input_stats", "momentum", "eps"),
}
"""The arguments besides the input that the passes read. Any other must be at its default."""

_IGNORED = "inplace", "cudnn_enabled"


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
    names = name, name.removeprefix("special_")
    is_pytorchs = name.isidentifier() and any(
        getattr(home, it, None) is function for home in _HOMES for it in names
    )
    return name if is_pytorchs else ""


def arguments_of(node: Any, name: str = "") -> dict[str, tuple[Any, Any]] | None:
    """Each argument of a call and its default, by name; None if no signature fits the call."""
    values: Any = fx.node.map_arg((node.args, dict(node.kwargs)), value)
    if (signature := internals.schema_of(node.target, name, *values)) is None:
        return None
    named = {"input" if key == "self" else key: it for key, it in node.kwargs.items()}
    given = signature.bind(*node.args, **named).arguments
    return {
        key: (given.get(key, it.default), it.default) for key, it in signature.parameters.items()
    }


def step_of(node: Any) -> Step:
    """What a node computes: the same for `x.relu_()`, `torch.relu(x)` and `F.relu(x, True)`."""
    own = _OPERATORS.get(name_of(node), name_of(node))
    name = _SYNONYMS.get(own.removesuffix("_"), own.removesuffix("_"))
    if name == "to" and node.args and isinstance(value(node), Tensor):
        result, source = value(node), value(node.args[0])
        is_cast = result.device == source.device and equal(result.stride(), source.stride())
        return Step(name, node.args[0]) if is_cast else Step("")
    if name not in _OPTIONS or (arguments := arguments_of(node, own)) is None:
        return Step("")
    input, _ = arguments.pop("input", (None, None))
    if "train" in arguments:
        arguments["training"] = arguments.pop("train")
    options = {key: arguments.pop(key, (None,))[0] for key in _OPTIONS[name]}
    is_plain = all(
        key in _IGNORED or given == default for key, (given, default) in arguments.items()
    )
    return Step(name, input, options) if is_plain else Step("")
