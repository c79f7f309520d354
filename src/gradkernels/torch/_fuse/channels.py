"""Recognising an RMS norm over channels, as video autoencoders write it, from its source."""

import ast
import re
from types import FunctionType
from typing import Any, NamedTuple

from torch.nn import functional

from gradkernels.torch._fuse import source

_AXIS = r"dim=1( if self\.(?P<flag>\w+) else -1)?"
_AFFINE = r" \* self\.scale \* self\.gamma(?P<bias> \+ self\.bias)?"
_FORMULAS = (
    rf"normalize\(x, {_AXIS}\){_AFFINE}",
    rf"normalize\(x\.float\(\), {_AXIS}\)\.(to\(x\.dtype\)|type_as\(x\)){_AFFINE}",
)
"""In the input's type, or widened for the norm and rounded back."""


class Spelling(NamedTuple):
    """A `forward` that is `F.normalize(x, dim=1) * self.scale * self.gamma`, perhaps + bias."""

    flag: str | None
    """An attribute that is false if the channels are not on axis 1."""
    has_bias: bool


class _WrittenOut(ast.NodeTransformer):
    """Writes an expression in terms of `self`, the input `x` and PyTorch's `normalize`."""

    def __init__(self, forward: FunctionType) -> None:
        receiver, input = forward.__code__.co_varnames[:2]
        self._forward = forward
        self.variables: dict[str, ast.AST] = {receiver: ast.Name("self"), input: ast.Name("x")}

    def visit(self, node: Any) -> Any:
        if source.static_value(node, self._forward) is functional.normalize:
            return ast.Name("normalize")
        if isinstance(node, ast.Name):
            return self.variables.get(node.id, ast.Name("unknown"))
        match node := self.generic_visit(node):
            case ast.IfExp(_, wide, ast.Name("x")) if ast.unparse(wide) == "x.float()":
                return wide
        return node


def _only_asks_for_types(node: ast.expr, input: str) -> bool:
    """Whether an expression, like `"float8" in str(x.dtype)`, can do nothing to a tensor."""
    text = ast.unparse(node)
    calls = {ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)}
    return calls <= {"any", "str"} and not re.search(rf"\b{input}\b(?!\.dtype)|:=", text)


def _result_of(forward: FunctionType, tree: ast.FunctionDef) -> str:
    """What a straight run of assignments returns, as one expression; empty for any other body."""
    written, input = _WrittenOut(forward), forward.__code__.co_varnames[1]
    steps = []
    for statement in tree.body[1 if ast.get_docstring(tree) else 0 :]:
        match statement:
            case ast.Assign([ast.Name(name)], value) if _only_asks_for_types(value, input):
                written.variables[name] = written.visit(value)
            case ast.Assign([ast.Name(name)], value):
                written.variables[name] = step = written.visit(value)
                steps.append(ast.unparse(step))
            case ast.Return(ast.expr() as value):
                result = ast.unparse(written.visit(value))
                return result if all(step in result for step in steps) else ""
            case _:
                break
    return ""


def spelling_of(kind: type) -> Spelling | None:
    """How the class spells an RMS norm over channels; None if it computes anything else."""
    forward = getattr(kind, "forward", None)
    if not isinstance(forward, FunctionType) or "normalize" not in forward.__code__.co_names:
        return None
    tree = source.tree_of(forward)
    if tree is None or forward.__code__.co_argcount != 2:
        return None
    result = _result_of(forward, tree)
    for formula in _FORMULAS:
        if found := re.fullmatch(formula, result):
            return Spelling(found["flag"], bool(found["bias"]))
    return None
