"""Finding where a method passes a norm's result to an activation alone, and saying so in its tree.

Each step keeps the method's meaning, whatever the layers turn out to be:

    if c:                       if c:                       if c:
        h = norm(x)                 h = act(norm(x))            h = in_turn([norm], x, act)
    y = conv(act(h))      →         y = conv(h)       →         y = conv(h)
                                else:                       else:
                                    y = conv(act(h))            y = conv(act(h))

The second step needs no proof, since nothing else can see a value that has no name. The first
needs the variable to have no other reader. In `in_turn` a layer stands before the input or after
it, in the order in which the source evaluates them.
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias

NORM, BETWEEN, ACTIVATION = "norm", "between", "activation"
SEQUENCE = "sequence"
"""A container of layers that is worth `in_turn`."""

IN_PLACE, REVERSED = "+=", "reversed"
"""Two ways to add to a norm's result z, besides `z + other`: `z += other` and `other + z`."""

Roles: TypeAlias = frozenset[tuple[str, str]]
"""The text of expressions, such as "self.norm1", each with something that it may be."""

MARK = "_gradkernels_fused"
"""The attribute of a module through which a rewritten method reaches `in_turn` and its like."""

_SEE_VARIABLES = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}
_INERT = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.keyword, ast.expr_context),
    *(ast.Slice, ast.Tuple, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def is_setting(node: ast.AST) -> bool:
    """Whether the expression calls and binds nothing, like `self.norms[i + 1]`."""
    return all(isinstance(part, _INERT) for part in ast.walk(node))


def is_configuration(test: ast.expr, receiver: str) -> bool:
    """Whether the expression reads only the module, like `self.act is not None`."""
    names = {part.id for part in ast.walk(test) if isinstance(part, ast.Name)}
    return is_setting(test) and names <= {receiver}


def reads(node: ast.AST, name: str) -> int:
    """How often the variable is read within `node`."""
    parts = list(ast.walk(node))
    updated = [part.target for part in parts if isinstance(part, ast.AugAssign)]
    uses = [part for part in parts if isinstance(part, ast.Name) and part.id == name]
    return sum(isinstance(use.ctx, ast.Load) or use in updated for use in uses)


def _ends_life(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Return():
            return True
        case ast.Assign([ast.Name(target)]):
            return target == name
        case ast.Assign([ast.Tuple(targets)]):
            return any(isinstance(it, ast.Name) and it.id == name for it in targets)
    return False


def _is_live(name: str, following: Sequence[ast.stmt]) -> bool:
    """Whether the statements that run next may read the variable's present value."""
    for statement in following:
        jumps = any(isinstance(part, (ast.Break, ast.Continue)) for part in ast.walk(statement))
        if jumps or reads(statement, name):
            return True
        if _ends_life(statement, name):
            return False
    return False


def is_dead_after(statement: ast.stmt, name: str, following: Sequence[ast.stmt]) -> bool:
    """Whether nothing after the statement reads the value that the variable had before it."""
    return _ends_life(statement, name) or not _is_live(name, following)


def _first_operation(node: ast.AST) -> ast.AST | None:
    """The first part of an expression to do more than look a value up, or one that holds it."""
    match node:
        case ast.Name() | ast.Constant():
            return None
        case ast.Attribute(value):
            return _first_operation(value)
        case ast.Call(function, arguments):
            parts = arguments if is_setting(function) else [function]
        case ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.Tuple(items) | ast.List(items):
            parts = items
        case _:
            return node
    is_layer = isinstance(node, ast.Call) and parts and isinstance(parts[0], ast.Name)
    if is_layer and all(map(is_setting, parts)):
        return node
    return next(filter(None, map(_first_operation, parts)), node)


def _branches(statement: ast.If) -> list[list[ast.stmt]]:
    return [branch for branch in (statement.body, statement.orelse) if branch]


class _Substitution(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


class Rewriter(ast.NodeTransformer):
    """Rewrites one method. `block` takes the first step above, and `visit` the second."""

    def __init__(self, tree: ast.FunctionDef, code: CodeType, roles: Roles) -> None:
        self._tree, self._roles, self._receiver = tree, roles, code.co_varnames[0]
        self.has_changed = False
        is_fixed = _SEE_VARIABLES & set(code.co_names)
        self.private = set() if is_fixed else set(code.co_varnames) - set(code.co_cellvars)

    def has(self, node: ast.AST | None, *roles: str) -> bool:
        """Whether `node` applies to one input what may have one of the roles."""
        match node:
            case ast.Call(layer, [input, *rest], options) if not isinstance(input, ast.Starred):
                text = ast.unparse(layer)
                if rest or options:  # `bound` takes those before the input is worked out.
                    takers = ACTIVATION, *[NORM] * is_setting(input)
                    roles = tuple(role for role in roles if role in takers)
                has_role = any((text, role) in self._roles for role in roles)
                return has_role and all(map(is_setting, [layer, *rest, *options]))
        return False

    def chain(self, node: Any) -> list[Any]:
        """The calls from `node` inwards as far as a norm; none if they do not lead to one."""
        if not self.has(node, NORM, BETWEEN):
            return []
        inner = self.chain(node.args[0])
        return [node, *inner] if inner or self.has(node, NORM) else []

    def _normalised(self, statement: ast.stmt) -> Iterator[str]:
        """The variables in which the statement, at its end, may have left a norm's result."""
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in self.private and self.chain(value):
                yield name
            case ast.If():
                for branch in _branches(statement):
                    yield from self._normalised(branch[-1])

    def consumer(self, statement: ast.stmt, name: str) -> Any:
        """The call that continues a chain from the variable, if the statement starts with it."""
        match statement:
            case ast.If(test) if is_configuration(test, self._receiver):
                calls = (self.consumer(branch[0], name) for branch in _branches(statement))
                return next(filter(None, calls), None)
            case ast.Assign(value=value) | ast.Return(value) | ast.AugAssign(ast.Name(), _, value):
                call: Any = value and _first_operation(value)
                if self.has(call, ACTIVATION, BETWEEN) and ast.unparse(call.args[0]) == name:
                    return call if reads(statement, name) == 1 else None
        return None

    def _joined(
        self, first: Any, second: Any, following: Sequence[ast.stmt], guarded: bool
    ) -> list[ast.stmt] | None:
        """What to put for two neighbours, to bring a norm nearer its activation; else None."""
        name = next((it for it in self._normalised(first) if self.consumer(second, it)), None)
        if name is None:
            return None
        if isinstance(first, ast.If):
            first.body.append(second)
            first.orelse.append(copy.deepcopy(second))
            return [first]
        if isinstance(second, ast.If):
            return self._moved_into(second, first, name)
        call = self.consumer(second, name)
        if (remains := self.without(call, second, name, following, guarded)) is None:
            return None
        call.args[0], first.value, call.is_late = first.value, call, True
        return [first, *remains]

    def without(
        self, call: Any, statement: Any, name: str, following: Sequence[ast.stmt], guarded: bool
    ) -> list[ast.stmt] | None:
        """What remains of a statement once its `call` on the variable has moved to before it.

        None if something else reads the variable.
        """
        if ast.unparse(statement) == f"{name} = {ast.unparse(call)}":
            return []
        is_dead = not guarded and is_dead_after(statement, name, following)
        if not (is_dead or reads(self._tree, name) == 1):
            return None
        return [_Substitution(call, call.args[0]).visit(statement)]

    def _moved_into(self, choice: ast.If, step: ast.Assign, name: str) -> list[ast.stmt] | None:
        """Move a chain into both branches of the `if` after it.

        Only the layers pass the test: working out their input might change its outcome.
        """
        *_, norm = chain = self.chain(step.value)
        looks_inside = any(f"{ast.unparse(it.func)}." in ast.unparse(choice.test) for it in chain)
        if (
            looks_inside
            or norm.args[1:]
            or norm.keywords
            or reads(step, name) != reads(norm.args[0], name)
        ):
            return None
        before = ast.copy_location(ast.Assign(step.targets, norm.args[0]), step)
        norm.args[0] = ast.Name(name, ast.Load())
        choice.body.insert(0, step)
        choice.orelse.insert(0, copy.deepcopy(step))
        return [before, choice]

    def _unrolled(self, statement: ast.stmt) -> ast.stmt:
        """`for layer in layers: x = layer(x)` as one chain; any other statement as it is."""
        match statement:
            case ast.For(ast.Name(layer), layers, [ast.Assign([ast.Name(x)]) as step], []) if (
                (ast.unparse(layers), SEQUENCE) in self._roles
                and ast.unparse(step) == f"{x} = {layer}({x})"
                and x != layer
                and {x, layer} <= self.private
                and reads(self._tree, layer) == 1
            ):
                arguments = [layers, ast.Name(x, ast.Load())]
                step.value = self.helper("in_turn", step, arguments)
                return step
        return statement

    def block(self, body: list[ast.stmt], following: Sequence[ast.stmt], guarded: bool) -> None:
        """Nest the chains that are spread over statements. A `try` is left as it is.

        `following` runs after the block. In a `guarded` one, an exception may lead there too.
        """
        index = 0
        while index + 1 < len(body):
            first, second, *rest = body[index:]
            joined = self._joined(first, second, [*rest, *following], guarded)
            if joined is None:
                index += 1
            else:
                body[index : index + 2] = joined
        for index, statement in enumerate(body):
            rest = [*body[index + 1 :], *following]
            if isinstance(statement, ast.With):
                self.block(statement.body, rest, guarded=True)
            elif isinstance(statement, (ast.If, ast.For, ast.While)):
                again = [] if isinstance(statement, ast.If) else [statement]
                self.block(statement.body, [*again, *rest], guarded)
                self.block(statement.orelse, rest, guarded)
                body[index] = statement if guarded else self._unrolled(statement)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        chain = self.chain(node.args[0]) if self.has(node, ACTIVATION) else []
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        if binds or not chain:
            return self.generic_visit(node)
        calls = [*reversed(chain), node]
        return self.in_turn("in_turn", calls, self.visit(calls[0].args[0]))

    def in_turn(self, name: str, calls: Sequence[Any], input: ast.expr) -> ast.expr:
        """The call of a helper that applies the layers of `calls` to `input`."""
        layers = [
            self.helper("bound", it, [it.func, *it.args[1:]], it.keywords)
            if it.args[1:] or it.keywords
            else it.func
            for it in calls
        ]
        early = sum(not hasattr(call, "is_late") for call in calls)
        before = ast.List(layers[:early], ast.Load())
        return self.helper(name, calls[-1], [before, input, *layers[early:]])

    def helper(
        self, name: str, place: ast.AST, arguments: list[ast.expr], options: Sequence[Any] = ()
    ) -> ast.expr:
        """The call of one of the mark's functions."""
        self.has_changed = True
        mark = ast.Attribute(ast.Name(self._receiver, ast.Load()), MARK, ast.Load())
        call = ast.Call(ast.Attribute(mark, name, ast.Load()), arguments, list(options))
        return ast.copy_location(call, place)


def can_be_rewritten(tree: ast.FunctionDef, receiver: str) -> bool:
    """Whether the method keeps `self`, and has no `global`, which two branches could not share."""
    bindings = 0
    for node in ast.walk(tree):
        match node:
            case ast.Global() | ast.Nonlocal():
                return False
            case ast.arg(name) | ast.Name(name, ast.Store() | ast.Del()):
                bindings += name == receiver
    return bindings == 1
