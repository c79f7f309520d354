"""From a method to its syntax tree, and from a changed tree to a method."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag

_originals: dict[CodeType, CodeType] = {}
"""For each code that `replace_code` has made, the code that it replaced."""


def methods_of(kind: type) -> list[FunctionType]:
    """A class's methods from outside PyTorch, and `nn.Sequential`'s loop, without their decorators.

    One that is overridden is among them if the override names it, as in `super().forward(x)`.
    """
    found: list[FunctionType] = []
    for base in kind.__mro__:
        is_pytorchs = base.__module__.partition(".")[0] == "torch"
        own = (
            {"forward": base.forward}
            if base is nn.Sequential
            else {}
            if is_pytorchs
            else vars(base)
        )
        for name, value in own.items():
            if name.startswith("__") or not isinstance(value, FunctionType):
                continue
            method = inspect.unwrap(value)
            is_reached = all(name in it.__code__.co_names for it in found if it.__name__ == name)
            if isinstance(method, FunctionType) and method.__code__.co_argcount and is_reached:
                found.append(method)
    return found


def code_of(function: FunctionType) -> CodeType:
    """The code that a function's source compiles to, even if `replace_code` has changed it."""
    return _originals.get(function.__code__, function.__code__)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


@functools.lru_cache(maxsize=8)
def _definitions(text: str, flags: int) -> dict[CodeType, ast.FunctionDef]:
    """The functions in a file, by the code that they compile to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has given them.
            whole = ast.parse(text)
            # A notebook compiles one statement at a time, which can give other instructions.
            units = [whole, *(ast.Module([it], []) for it in whole.body)]
            roots = [compile(it, "", "exec", flags, dont_inherit=True) for it in units]
    except (SyntaxError, ValueError):
        return {}
    trees = {
        (it.name, (it.decorator_list[0] if it.decorator_list else it).lineno): it
        for it in ast.walk(whole)
        if isinstance(it, ast.FunctionDef)
    }
    places = {code: (code.co_name, code.co_firstlineno) for it in roots for code in codes_in(it)}
    return {code: trees[place] for code, place in places.items() if place in trees}


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    """A fresh tree of the function, if its source is there and compiles to the code that runs."""
    code = code_of(function)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    tree = _definitions(text, code.co_flags & _LAZY_ANNOTATIONS).get(code)
    if tree is None:
        return None
    twin = _compiled(tree, code)
    has_same_scopes = (twin.co_names, twin.co_freevars) == (code.co_names, code.co_freevars)
    return copy.deepcopy(tree) if has_same_scopes else None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and then that of all the functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _compiled(tree: ast.FunctionDef, original: CodeType) -> CodeType:
    """The tree's code in scopes like the original's, which mangle names and serve `super()`."""
    owner = ["", *original.co_qualname.split(".")][-2]
    free = [name for name in original.co_freevars if name != "__class__"]
    lines = [f"def __scope__({', '.join(free)}):"]
    bound = owner if owner.isidentifier() else tree.name
    lines += [] if bound in free else [f" global {bound}"]
    lines += [f" class {owner}: pass" if owner.isidentifier() else " if True: pass"]
    module: Any = ast.parse("\n".join(lines))
    module.body[0].body[-1].body = [tree]
    flags = original.co_flags & _LAZY_ANNOTATIONS
    outer = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    code = next(it for it in codes_in(outer) if it.co_name == tree.name)
    return code.replace(co_qualname=original.co_qualname)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def replace_code(function: FunctionType, tree: ast.FunctionDef) -> None:
    """Let `function` run `tree`. Tracebacks, `inspect` and TorchScript still read its source."""
    original = code_of(function)
    code = _compiled(ast.fix_missing_locations(tree), original)
    _originals[code], function.__code__ = original, code


def static_value(node: ast.expr, function: FunctionType) -> object:
    """What a dotted name such as `F.relu` means in the function, found without running any code."""
    match node:
        case ast.Name(name) if name not in function.__code__.co_varnames:
            cell = _cells(function).get(name)
            return function.__globals__.get(name) if cell is None else _contents(cell)
        case ast.Attribute(owner, name):
            module = static_value(owner, function)
            return vars(module).get(name) if inspect.ismodule(module) else None
    return None
