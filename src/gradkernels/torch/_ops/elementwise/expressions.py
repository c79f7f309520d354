"""ATen's elementwise operators and sums, in the terms of a chain (`_ops/elementwise`).

An expression here is nested tuples whose leaves are a node's own arguments: nodes and numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from gradkernels._core.dtypes import DType
from gradkernels.torch._graph import internals, spelling
from gradkernels.torch._graph.nodes import value
from gradkernels.torch._ops import activation as activations


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else ("max", x, low)
    return x if high is None else ("min", x, high)


def _power(x: Any, exponent: Any) -> Any:
    square, root = ("*", x, x), ("sqrt", x)
    positive = {0.5: root, 1: x, 2: square, 3: ("*", square, x)}
    if not isinstance(exponent, (int, float)) or abs(exponent) not in positive:
        return None
    return positive[exponent] if exponent > 0 else ("/", 1, positive[-exponent])


def _subtract(x: Any, other: Any, alpha: Any) -> Any:
    return ("-", x, other) if alpha == 1 else ("fma", other, ("neg", alpha), x)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: ("+", x, y) if alpha == 1 else ("fma", y, alpha, x),
    "sub": _subtract,
    "rsub": lambda x, y, alpha: _subtract(y, x, alpha),
    "mul": lambda x, y: ("*", x, y),
    "div": lambda x, y, rounding_mode=None: None if rounding_mode else ("/", x, y),
    "reciprocal": lambda x: ("/", 1, x),
    "rsqrt": lambda x: _power(x, -0.5),
    "pow": _power,
    "neg": lambda x: ("neg", x),
    "abs": lambda x: ("abs", x),
    "sqrt": lambda x: ("sqrt", x),
    "exp": lambda x: ("exp", x),
    "tanh": lambda x: ("tanh", x),
    "maximum": lambda x, y: ("max", x, y),
    "minimum": lambda x, y: ("min", x, y),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: ("min", x, high),
    "hardtanh": _clamp,
    "hardsigmoid": lambda x: ("/", _clamp(("+", x, 3), 0, 6), 6),
    "clone": lambda x, *_: x,
    "_to_copy": lambda x, *_: x,
    "hardtanh_backward": lambda dy, x, low, high: ("if between", dy, x, low, high),
    "hardsigmoid_backward": lambda dy, x: ("if between", ("*", dy, 1 / 6), x, -3, 3),
    "sigmoid_backward": lambda dy, y: ("*", ("*", dy, ("-", 1, y)), y),
    "tanh_backward": lambda dy, y: ("*", dy, ("fma", ("neg", y), y, 1)),
    "threshold_backward": lambda dy, x, low: ("relu'", dy, x, 1) if low == 0 else None,
}
"""From an operator's arguments to its expression, or None. The activations need no entry."""

_ROUNDED_OPERANDS = {"add": 3, "sub": 3, "rsub": 3, "mul": 1, "div": 1}
"""How many of an operator's first arguments ATen rounds to a half type before it computes."""


def _rounded(operand: Any, dtype: torch.dtype) -> Any:
    """An operand in a step's own type. Only a scalar, or a tensor of no axes, can be wider."""
    is_exact = dtype in (torch.float32, getattr(value(operand), "dtype", None)) or operand == 1
    return operand if is_exact else (DType.of_torch(dtype).label, operand)


def expression_of(node: fx.Node) -> Any:
    """The expression that a node computes at each element; None if it has none."""
    name = internals.aten_name(node.target).partition(".")[0]
    if not name or internals.writes(node):
        return None
    given = spelling.arguments_of(node) or {}
    if name == "pow" and value(node).dtype == torch.float16 and given["exponent"] in (0.5, -0.5):
        return None  # In this type alone ATen takes no square root, which shows at −0 and −∞.
    if name in _SPELLINGS:
        operands, count = list(given.values()), _ROUNDED_OPERANDS.get(name, 0)
        operands[:count] = [_rounded(it, value(node).dtype) for it in operands[:count]]
        return _SPELLINGS[name](*operands)
    is_gradient = name.endswith("_backward")
    operands = [given.pop(key) for key in list(given)[: 1 + is_gradient]]
    given.pop("self_is_result", None)
    activation = activations.recognised(name.removesuffix("_backward"), given)
    if activation is None or activation.function.learns_slopes:
        return None
    return (activation.name + "'" * is_gradient, *operands, activation.slope)


class Reduction(NamedTuple):
    """A sum or a mean along some axes."""

    name: Any
    axes: frozenset[int]
    keeps_axes: bool


def reduction_of(node: fx.Node) -> Reduction | None:
    """The sum or mean that a node takes of its first argument, in that one's type."""
    name, _, overload = internals.aten_name(node.target).partition(".")
    if name not in ("sum", "mean") or overload not in ("", "dim", "dim_IntList"):
        return None
    given, rank = spelling.arguments_of(node) or {}, value(node.args[0]).ndim
    axes = given.get("dim") or range(rank)
    if given["dtype"] or not rank or not all(type(it) is int for it in axes):
        return None
    return Reduction(name, frozenset(it % rank for it in axes), bool(given.get("keepdim")))
