"""Guessing from a module's children what the expressions in its methods stand for."""

import ast
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from gradkernels.torch import _internals
from gradkernels.torch._fuse import layers, source
from gradkernels.torch._fuse.dataflow import ACTIVATION, BETWEEN, NORM, SEQUENCE, Roles
from gradkernels.torch._ops.spellings import FUNCTIONS


def _members(module: object) -> list[Any]:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return [child for _, child in _internals.children(module)]
    return []


def _role_of(value: object) -> str | None:
    if layers.takes_activation(value):
        return NORM
    if layers.may_stand_between(value):
        return BETWEEN
    if layers.computed_by(value):
        return ACTIVATION
    initials = "".join((_role_of(member) or "?")[0] for member in _members(value))
    ends = re.search("nb*$", initials) if isinstance(value, nn.Sequential) else None
    is_last = ends and layers.gains_last(_members(value)[ends.start()])
    return SEQUENCE if is_last or re.search("nb*a", initials) else None


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """What a loop over the module's lists may meet."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from child.children()
            yield from _listed(child)


def candidates(node: ast.expr, method: FunctionType, module: nn.Module) -> list[Any]:
    """The values that an expression may have."""
    variables = method.__code__.co_varnames
    match node:
        case _ if (value := source.static_value(node, method)) is not None:
            return [value]
        case ast.Name(name) if name in variables[:1] or name == "self":
            return [module]
        case ast.Name(name) if name in variables:
            return list(_listed(module))
        case ast.Attribute(owner, name):
            owners = [it for it in candidates(owner, method, module) if isinstance(it, nn.Module)]
            return [(vars(it) | dict(_internals.children(it))).get(name) for it in owners]
        case ast.Subscript(owner):
            return [it for each in candidates(owner, method, module) for it in _members(each)]
    return []


def _norms_among_children(module: nn.Module) -> set[str]:
    """The names of the children that are norms, or containers of some."""
    return {
        name
        for name, child in _internals.children(module)
        if child is not None
        and any(map(layers.takes_activation, [child, *_members(child), *_listed(child)]))
    }


def roles_in(module: nn.Module) -> Roles:
    """The roles of what the module's methods call or walk."""
    found, names = set(), _norms_among_children(module)
    has_norms = bool(names)
    names |= {it.__name__ for it in FUNCTIONS}  # A module may also call a norm's function itself.
    for method in source.methods_of(type(module)):
        used = {name for code in source.codes_in(method.__code__) for name in code.co_names}
        is_worth_reading = names & used or (has_norms and isinstance(module, nn.Sequential))
        tree = source.tree_of(method) if is_worth_reading else None
        for node in ast.walk(tree) if tree else ():
            match node:
                case ast.Call(func=expression) | ast.For(iter=expression):
                    roles = map(_role_of, candidates(expression, method, module))
                    found |= {(ast.unparse(expression), role) for role in roles if role}
    if not has_norms:  # A function's activation may be an identity, and the norm then runs alone.
        found |= {(text, ACTIVATION) for text, role in found if role == BETWEEN}
    is_paired = has_norms or {NORM, ACTIVATION} <= {role for _, role in found}
    return frozenset(found if is_paired else ())
