"""Reading a module's `forward` to see where the result of one of its children goes."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


@functools.lru_cache(maxsize=64)
def _body(forward: Callable[..., Any]) -> list[ast.stmt]:
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return []
    return function.body if isinstance(function, ast.FunctionDef) else []


def _outcome(test: ast.expr, module: nn.Module) -> bool | None:
    """The value of a test on the module's configuration, `self.name == "text"`; else None."""
    match test:
        case ast.Compare(ast.Attribute(ast.Name("self"), name), [ast.Eq()], [ast.Constant(value)]):
            return bool(getattr(module, name, None) == value)
    return None


def _successions(
    body: list[ast.stmt], after: ast.stmt | None, module: nn.Module
) -> Iterator[tuple[ast.AST, ast.stmt | None]]:
    """Each statement that can run, with the one that runs next. Only an `if` is looked into."""
    for statement, following in zip(body, [*body[1:], after], strict=False):
        if not isinstance(statement, ast.If):
            yield statement, following
            continue
        outcome = _outcome(statement.test, module)
        yield statement.test, None if statement.orelse or outcome else following
        if outcome is not False:
            yield from _successions(statement.body, following, module)
        if outcome is not True:
            yield from _successions(statement.orelse, following, module)


def _mentions(node: ast.AST, child: str) -> bool:
    return any(isinstance(part, ast.Attribute) and part.attr == child for part in ast.walk(node))


def _applied(statement: ast.AST | None, child: str) -> tuple[str, str] | None:
    """(a, b) if the statement is `a = self.<child>(b)`."""
    match statement:
        case ast.Assign(
            [ast.Name(result)],
            ast.Call(ast.Attribute(ast.Name("self"), name), [ast.Name(argument)], []),
        ) if name == child:
            return result, argument
    return None


def _is_conditioned(statement: ast.AST, norm: str) -> bool:
    """Whether it passes the norm a second argument, which a GroupNorm would refuse."""
    match statement:
        case ast.Assign(_, ast.Call(ast.Attribute(ast.Name("self"), name), [_, _, *_])):
            return name == norm
    return False


def activates_only(
    module: nn.Module, norms: tuple[str, ...], activation: str, embeddings: tuple[str, ...]
) -> bool:
    """Whether the children `norms` feed the child `activation`, and it alone, on every path.

    Every use of a norm must be `v = self.norm(u)`, followed at once by `v = self.activation(v)`.
    Every other use of the activation must be on one of the variables `embeddings`.
    """
    steps = list(_successions(_body(type(module).forward), None, module))
    used, activations = set(), set()
    for statement, following in steps:
        for norm in norms:
            if _mentions(statement, norm) and not _is_conditioned(statement, norm):
                applied = _applied(statement, norm)
                if applied is None or _applied(following, activation) != (applied[0],) * 2:
                    return False
                used.add(norm)
                activations.add(following)
    reached_from_norms_only = all(
        any(_mentions(statement, norm) for norm in norms)
        for statement, following in steps
        if following in activations
    )
    rest = " ".join(ast.unparse(step) for step, _ in steps if step not in activations)
    for embedding in embeddings:
        rest = rest.replace(f"self.{activation}({embedding})", "")
    return used == set(norms) and reached_from_norms_only and f"self.{activation}" not in rest


def reads(module: nn.Module, text: str) -> bool:
    """Whether the module's `forward` is `text`, but for comments and blank lines."""
    return "\n".join(map(ast.unparse, _body(type(module).forward))) == text.strip()
