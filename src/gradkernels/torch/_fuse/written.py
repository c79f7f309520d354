"""Recognising a module whose `forward` writes an operator out in simple steps, from its source.

Each way through the method becomes one expression in `self` and the input `x`. It is known if it is
one of the operators' formulas, followed by factors and addends that depend on `self` alone.
"""

import ast
import copy
import functools
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._ops.activations import Activation
from gradkernels.torch._fuse import dataflow, source
from gradkernels.torch._graph import formulas
from gradkernels.torch._graph.formulas import OPERANDS, Step
from gradkernels.torch._ops.spellings import FORMULAS, Fusable, Originals

_PATHS = {name: name if hasattr(torch, name) else f"nn.functional.{name}" for name in OPERANDS}
_FUNCTIONS = {id(getattr(torch, it, None) or getattr(functional, it)): it for it in OPERANDS}


class _WrittenOut(ast.NodeTransformer):
    """Writes an expression in terms of `self`, `x` and the steps' plain names.

    A cast of x to float32 becomes `wide`, and a cast back to the type of x is `narrowed(...)`.
    """

    def __init__(self, forward: FunctionType, variables: dict[str, Any]) -> None:
        self._forward, self._variables = forward, variables

    def visit(self, node: Any) -> Any:
        if (known := source.static_value(node, self._forward)) is torch.float32:
            return ast.Name("float32")
        if id(known) in _FUNCTIONS:
            return ast.Name(_FUNCTIONS[id(known)])
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, ast.Name("unknown"))
        match node := self.generic_visit(node):
            case ast.IfExp(_, ast.Name("wide"), ast.Name("x")):
                return node.body
            case ast.Call() if ast.unparse(node) in ("x.float()", "x.to(float32)"):
                return ast.Name("wide")
            case ast.Call(ast.Attribute(z)) if ast.unparse(node).endswith(
                (".to(x.dtype)", ".type_as(x)")
            ):
                return ast.Call(ast.Name("narrowed"), [z], [])
            case ast.Call(ast.Attribute(z, name), arguments, options) if name in OPERANDS:
                return ast.Call(ast.Name(name), [z, *arguments], options)
        return node


def _only_asks_for_types(node: ast.expr, input: str) -> bool:
    """Whether an expression, like `"float8" in str(x.dtype)`, can do nothing to a tensor."""
    calls = {ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)}
    return calls <= {"any", "str"} and not re.search(
        rf"\b{input}\b(?!\.dtype)|:=", ast.unparse(node)
    )


def _ways(
    forward: FunctionType,
    body: Sequence[ast.stmt],
    variables: dict[str, Any],
    steps: Sequence[str] = (),
) -> Iterator[tuple[str, ast.expr]]:
    """For each way through the statements that has no idle step: its condition, and its result."""
    written = _WrittenOut(forward, variables)
    match copy.deepcopy(body[0]) if body else None:
        case ast.Expr(ast.Constant()):
            yield from _ways(forward, body[1:], variables, steps)
        case ast.Assign([ast.Name(name)], value):
            is_idle = _only_asks_for_types(value, forward.__code__.co_varnames[1])
            step = written.visit(value)
            done = steps if is_idle else [*steps, ast.unparse(step)]
            yield from _ways(forward, body[1:], variables | {name: step}, done)
        case ast.If(test, then, otherwise):
            text = ast.unparse(written.visit(test))
            for holds, branch in (f"({text})", then), (f"not ({text})", otherwise):
                for rest, result in _ways(forward, [*branch, *body[1:]], variables, steps):
                    yield f"{holds} and {rest}", result
        case ast.Return(ast.expr() as value):
            result = written.visit(value)
            yield from [("True", result)] * all(step in ast.unparse(result) for step in steps)


def _is_setting(kind: type, text: object) -> bool:
    """Whether an expression only looks up plain attributes of `self`."""
    if isinstance(text, Step):
        return False
    parts = list(ast.walk(tree := ast.parse(str(text), mode="eval").body))
    attributes = [getattr(kind, it.attr, None) for it in parts if isinstance(it, ast.Attribute)]
    return dataflow.is_configuration(tree, "self") and not any(
        isinstance(it, property) for it in attributes
    )


def _readings(kind: type, value: Any, terms: str = "") -> Iterator[tuple[Any, str]]:
    """What runs each formula that a value may be, and the text of its arguments after x."""
    is_narrowed = isinstance(value, Step) and value.name == "narrowed"
    inner = value.operands[0] if is_narrowed else value
    for formula, run in FORMULAS:
        for found, _ in formulas.matches(
            formula, inner, lambda it: it if isinstance(it, Step) else Step()
        ):
            has_input = found["x"] == "x" or (found["x"] == "wide" and is_narrowed)
            if has_input and _is_setting(kind, found["axis"]) and _is_setting(kind, found["eps"]):
                yield run, f"({found['axis']}), ({found['eps']}), [{terms}]"
    for z, operand in (
        value.orders() if isinstance(value, Step) and value.name in ("mul", "add") else ()
    ):
        if _is_setting(kind, operand):
            yield from _readings(kind, z, f"({value.name!r}, ({operand})), {terms}")


def _run(ways: Sequence[Any], module: Any, activation: Activation, input: Tensor) -> Tensor | None:
    for kind, read in ways:
        if arguments := read(module):
            y: Tensor | None = kind.fused_formula(activation, input, *arguments)
            return y
    return None


def fusable(kind: type) -> Fusable | None:
    """How the kernels stand in for a class that writes an operator out; None for any other."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType) or forward.__code__.co_argcount != 2:
        return None
    steps = {"normalize", "sqrt", "rsqrt"} & set(source.code_of(forward).co_names)
    if not steps or (tree := source.tree_of(forward)) is None:
        return None
    variables = dict(zip(forward.__code__.co_varnames, map(ast.Name, ("self", "x")), strict=False))
    ways = []
    for condition, result in _ways(forward, tree.body, variables):
        value = formulas.parsed(result, lambda it: dataflow.is_configuration(it, "self"))
        if _is_setting(kind, condition) and (found := next(_readings(kind, value), None)):
            ways.append((found[0], eval(f"lambda self: {condition} and ({found[1]})", {})))
    skipped = Originals(
        *(path for name, path in _PATHS.items() if name in source.code_of(forward).co_names)
    )
    return (
        Fusable(forward, functools.partial(_run, ways), skipped, True, lambda _: "alone")
        if ways
        else None
    )
