"""Matching a formula, such as "x / sqrt(mean(square(x), axis, True) + eps)", against a program.

Programs spell some operators out in simple steps. A compiled graph and a module's source are both
read as `Step`s, so one formula finds an operator in either.
"""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

OPERANDS: dict[str, dict[str, Any]] = {
    **{name: {"other": None} for name in ("add", "sub", "mul", "div")},
    **{name: {} for name in ("square", "sqrt", "rsqrt", "sigmoid")},
    "pow": {"exponent": None},
    "mean": {"dim": None, "keepdim": False},
    "normalize": {"p": 2, "dim": 1, "eps": 1e-12},
    "clamp": {"min": None, "max": None},
    "dropout": {"p": 0.5, "training": True},
}
"""The steps that can be read, by PyTorch's names, with their arguments after the input."""

_SIGNS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


class Step(NamedTuple):
    """A call under its plain name, with its input and its `OPERANDS`. No name: not understood."""

    name: str = ""
    operands: tuple[Any, ...] = ()

    def orders(self) -> list[tuple[Any, ...]]:
        """The operands, and for a sum or a product also the other way round."""
        return [self.operands, *[self.operands[::-1]] * (self.name in ("add", "mul"))]


def parsed(node: ast.expr, is_leaf: Callable[[ast.expr], bool] = lambda node: False) -> Any:
    """An expression as nested `Step`s. A constant is itself, and what is no step is its text."""
    match node:
        case ast.Constant(constant) if not isinstance(constant, str):
            return constant
        case _ if is_leaf(node):
            pass
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return Step(_SIGNS[type(sign)], (parsed(left, is_leaf), parsed(right, is_leaf)))
        case ast.Call(ast.Name(name), [input, *rest], keywords):
            defaults = OPERANDS.get(name, {})
            pairs = *zip(defaults, rest, strict=False), *((it.arg, it.value) for it in keywords)
            given = defaults | {str(key): parsed(value, is_leaf) for key, value in pairs}
            if max(len(given), len(rest)) == len(defaults):
                return Step(name, (parsed(input, is_leaf), *given.values()))
    return ast.unparse(node)


class Match(NamedTuple):
    """What a formula's variables stand for, and the values that its steps matched."""

    variables: dict[str, Any]
    parts: tuple[Any, ...]


def matches(
    formula: Any,
    value: Any,
    step_of: Callable[[Any], Step],
    uncast: Callable[[Any], Any] = lambda value: value,
    found: Match = Match({}, ()),  # noqa: B008
) -> Iterator[Match]:
    """The ways in which a `parsed` formula fits a value.

    `step_of` tells how a value was computed, and `uncast` looks through a cast that loses nothing.
    """
    if isinstance(formula, str):
        if found.variables.get(formula, leaf := uncast(value)) == leaf:
            yield found._replace(variables=found.variables | {formula: leaf})
    elif not isinstance(formula, Step):
        yield from [found] * (isinstance(value, (int, float)) and value == formula)
    elif (step := step_of(value)).name == formula.name:
        for operands in step.orders():
            ways = [found._replace(parts=(*found.parts, value))]
            for pair in zip(formula.operands, operands, strict=True):
                ways = [it for way in ways for it in matches(*pair, step_of, uncast, way)]
            yield from ways


def formula(text: str) -> Any:
    """A formula's text as `matches` takes it."""
    return parsed(ast.parse(text, mode="eval").body)
