"""Finding where a method adds something to a norm's result, and saying so in its tree.

The residual is often worked out after the norm, which then has to wait (`waits.py`):

    out = norm(out)                     out = waiting([norm], out)
    if down is not None:                if down is not None:
        x = down(x)             →           x = past(out, down)(x)
    out += x                            out = ended([], plus(out, x, "+="), act)
    out = act(out)

Between the two, each call goes through `past`, and each other read of the variable through
`settled`. So a `Waiting` never leaves its variable, and the method means what it did.
"""

import ast
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from gradkernels.torch._fuse import dataflow
from gradkernels.torch._fuse.dataflow import ACTIVATION, IN_PLACE, REVERSED, Roles, is_setting

_LOOK_AT_THEIR_CALLER = "super", "dir", "globals"


def _is_passable(node: ast.AST) -> bool:
    """Whether a statement or an expression does no more than call, choose, and set variables."""
    match node:
        case ast.Assign([ast.Name()], value):
            return _is_passable(value)
        case ast.If(test, body, orelse):
            return all(map(_is_passable, [test, *body, *orelse]))
        case ast.Call(function, arguments, options):
            is_plain = is_setting(function) and ast.unparse(function) not in _LOOK_AT_THEIR_CALLER
            return is_plain and all(map(_is_passable, [*arguments, *(it.value for it in options)]))
        case ast.List(parts) | ast.BoolOp(_, parts):
            return all(map(_is_passable, parts))
        case ast.UnaryOp(ast.Not(), operand):
            return _is_passable(operand)
    return is_setting(node)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


class _Passing(ast.NodeTransformer):
    """Rewrites what runs while the variable `name` may be waiting."""

    def __init__(self, rewriter: dataflow.Rewriter, name: str) -> None:
        self._helper, self._name = rewriter.helper, name

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_read = node.id == self._name and isinstance(node.ctx, ast.Load)
        return self._helper("settled", node, [node]) if is_read else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self.visit(node.value)
        if _is_name(node.targets[0], self._name):  # The norm runs, even if nothing reads it.
            old = self.visit(ast.copy_location(ast.Name(self._name, ast.Load()), node))
            pair = ast.Tuple([node.value, old], ast.Load())
            node.value = ast.Subscript(pair, ast.Constant(0), ast.Load())
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = self._helper("past", node, [ast.Name(self._name, ast.Load()), node.func])
        return node


class _Rewriter(dataflow.Rewriter):
    """Rewrites the sums of a method whose chains have been written."""

    _temporaries = 0
    _awaited: tuple[ast.expr, ...] = ()
    """The calls of `waiting` for the sum at hand. Its `ended` notes them, for `account.py`."""

    def _norms(self, statement: ast.stmt) -> Iterator[tuple[str, Any]]:
        """The assignments with which the statement ends in a norm, if all its ways end so."""
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in self.private and self.chain(value):
                yield name, statement
            case ast.If(_, body, orelse) if orelse:
                ways = [list(self._norms(branch[-1])) for branch in (body, orelse)]
                if all(ways) and len({name for way in ways for name, _ in way}) == 1:
                    yield from (it for way in ways for it in way)

    def _waiting(self, norm: Any) -> ast.expr:
        calls = self.chain(norm)[::-1]
        self._awaited += (self.in_turn("waiting", calls, calls[0].args[0]),)
        return self._awaited[-1]

    def _plus(self, total: Any, left: ast.expr, right: ast.expr, how: str) -> ast.expr:
        return self.helper("plus", total, [left, right, ast.Constant(how)])

    def _ended(self, total: ast.expr, activation: Any = None) -> ast.expr:
        if activation:
            return self.in_turn("ended", [activation], total)
        return self.helper("ended", total, [ast.List([], ast.Load()), total])

    def _within(self, total: ast.BinOp) -> ast.expr | None:
        """`plus` for a sum that has a norm's call as one side."""
        if any(isinstance(it, ast.NamedExpr) for it in ast.walk(total)):
            return None
        if self.chain(total.right):
            return self._plus(total, total.left, self._waiting(total.right), REVERSED)
        if not (self.chain(total.left) and _is_passable(total.right)):
            return None
        self._temporaries += 1
        name = f"{dataflow.MARK}_{self._temporaries}"
        kept = ast.NamedExpr(ast.Name(name, ast.Store()), self._waiting(total.left))
        return self._plus(total, kept, _Passing(self, name).visit(total.right), "+")

    def _of_variable(self, total: Any, name: str) -> ast.expr | None:
        """`plus` for a sum that has the variable as one side."""
        match total:
            case ast.AugAssign(ast.Name(target), ast.Add(), other) if target == name:
                how = IN_PLACE
            case ast.BinOp(ast.Name(side), ast.Add(), other) if side == name:
                how = "+"
            case ast.BinOp(other, ast.Add(), ast.Name(side)) if side == name:
                how = REVERSED
            case _:
                return None
        if not _is_passable(other):
            return None
        sides = ast.Name(name, ast.Load()), _Passing(self, name).visit(other)
        left, right = reversed(sides) if how == REVERSED else sides
        return self._plus(total, left, right, how)

    def _parts(self, statement: Any) -> tuple[Any, Any]:
        """The sum that is a statement's value, and the activation that is around it, if any."""
        if isinstance(statement, ast.AugAssign):
            return statement, None
        value: Any = statement.value if isinstance(statement, (ast.Assign, ast.Return)) else None
        total, activation = (value.args[0], value) if self.has(value, ACTIVATION) else (value, None)
        is_sum = isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add)
        return (total, activation) if is_sum else (None, None)

    def _put(
        self, body: list[Any], index: int, plus: ast.expr, following: Sequence[ast.stmt]
    ) -> None:
        """Put `plus` in the statement at `index`, with an activation that alone reads it."""
        statement, (_, activation) = body[index], self._parts(body[index])
        if isinstance(statement, ast.AugAssign):
            statement = ast.copy_location(ast.Assign([statement.target], plus), statement)
        body[index] = statement
        match statement, body[index + 1 :]:
            case ast.Assign([ast.Name(name)]), [second, *rest] if (
                not activation and name in self.private
            ):
                call: Any = None if isinstance(second, ast.If) else self.consumer(second, name)
                if self.has(call, ACTIVATION):
                    remains = self.without(call, second, name, [*rest, *following], False)
                    if remains is not None:
                        activation, call.is_late, body[index + 1 : index + 2] = call, True, remains
        statement.value = self._ended(plus, activation)
        statement.value.awaited, self._awaited = self._awaited, ()

    def _wait(self, body: list[Any], start: int, following: Sequence[ast.stmt]) -> None:
        """Let the norm with which a statement ends wait for a later sum, if there is one."""
        norms = list(self._norms(body[start]))
        for index in range(start + 1, len(body)) if norms else ():
            name, statement, (total, _) = norms[0][0], body[index], self._parts(body[index])
            rest = [*body[index + 1 :], *following]
            is_last_read = statement is total or dataflow.is_dead_after(statement, name, rest)
            is_own = total and dataflow.reads(statement, name) == dataflow.reads(total, name)
            if is_own and is_last_read and (plus := self._of_variable(total, name)):
                for _, assignment in norms:
                    assignment.value = self._waiting(assignment.value)
                for between in body[start + 1 : index]:
                    _Passing(self, name).visit(between)
                self._put(body, index, plus, following)
                return
            is_replaced = isinstance(statement, ast.Assign) and _is_name(statement.targets[0], name)
            if is_replaced or not _is_passable(statement):
                return

    def sums(self, body: list[Any], following: Sequence[ast.stmt]) -> None:
        """Rewrite a block, after which `following` runs. A `try` or a `with` is left as it is."""
        index = 0
        while index < len(body):
            statement, (total, _) = body[index], self._parts(body[index])
            if isinstance(total, ast.BinOp) and (plus := self._within(total)):
                self._put(body, index, plus, following)
            self._wait(body, index, following)
            if isinstance(statement, (ast.If, ast.For, ast.While)):
                rest = [*body[index + 1 :], *following]
                again = [] if isinstance(statement, ast.If) else [statement]
                self.sums(statement.body, [*again, *rest])
                self.sums(statement.orelse, rest)
            index += 1


def rewrite(tree: ast.FunctionDef, code: CodeType, roles: Roles) -> bool:
    """Put the helpers in a method's tree wherever it may fuse; return whether that was anywhere."""
    if not dataflow.can_be_rewritten(tree, code.co_varnames[0]):
        return False
    rewriter = _Rewriter(tree, code, roles)
    rewriter.block(tree.body, [], guarded=False)
    tree.body = [rewriter.visit(statement) for statement in tree.body]
    if rewriter.private:
        rewriter.sums(tree.body, [])
    return rewriter.has_changed
