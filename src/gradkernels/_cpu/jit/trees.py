"""Nests of dataclasses and tuples, split into what is compiled in and what is passed."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

T = TypeVar("T")

Const: TypeAlias = Annotated[T, "compiled in"]
"""Marks a dataclass field whose value is compiled in. Bools, None, strings and enums always are."""


def _is_const(field: dataclasses.Field[Any]) -> bool:
    return "compiled in" in getattr(field.type, "__metadata__", ())


def replace_leaves(tree: T, replace: Callable[[Any], Any]) -> T:
    """A copy of `tree` with `replace(leaf)` for each leaf outside a `Const` field."""
    node: Any = tree
    if dataclasses.is_dataclass(type(node)):
        copy = object.__new__(type(node))
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            vars(copy)[field.name] = value if _is_const(field) else replace_leaves(value, replace)
    elif isinstance(node, tuple):
        copy = tuple.__new__(type(node), [replace_leaves(item, replace) for item in node])
    else:
        copy = replace(node)
    result: T = copy
    return result


def structure(tree: Any, describe: Callable[[Any], object]) -> object:
    """A key that holds `tree`'s classes and `Const` fields, and `describe(leaf)` for each leaf."""
    if dataclasses.is_dataclass(type(tree)):
        fields = [(field, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
        return type(tree), *(v if _is_const(f) else structure(v, describe) for f, v in fields)
    if isinstance(tree, tuple):
        return type(tree), *(structure(item, describe) for item in tree)
    return describe(tree)
