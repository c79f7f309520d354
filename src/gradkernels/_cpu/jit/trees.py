"""Trees of dataclasses and tuples, split into what is compiled in and the leaves to pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_type_hints

from gradkernels._cpu.jit.values import select

T = TypeVar("T")

Const: TypeAlias = Annotated[T, "compiled in"]
"""Marks a dataclass field whose value is compiled in. Bools, None, strings and enums always are."""


@functools.cache
def _fields(kind: type) -> tuple[tuple[str, bool], ...] | None:
    """Each field's name and whether it is `Const`; None if `kind` is no dataclass."""
    if not dataclasses.is_dataclass(kind):
        return None
    hints = get_type_hints(kind, include_extras=True)
    return tuple(
        (field.name, "compiled in" in getattr(hints[field.name], "__metadata__", ()))
        for field in dataclasses.fields(kind)
    )


def replace_leaves(tree: T, replace: Callable[[Any], Any]) -> T:
    """A copy of `tree` with `replace(leaf)` for each leaf outside a `Const` field."""
    kind: type = type(tree)
    if isinstance(tree, tuple):
        return cast("T", tuple.__new__(kind, [replace_leaves(item, replace) for item in tree]))
    if (fields := _fields(kind)) is None:
        return cast("T", replace(tree))
    copy: T = object.__new__(kind)
    for name, is_const in fields:
        value = getattr(tree, name)
        vars(copy)[name] = value if is_const else replace_leaves(value, replace)
    return copy


def either(condition: bool, if_true: T, if_false: T) -> T:
    """`select` for each leaf of two trees of the same structure."""
    others = iter(flatten(if_false)[1])
    return replace_leaves(if_true, lambda leaf: select(condition, leaf, next(others)))


def flatten(tree: Any) -> tuple[tuple[object, ...], list[Any]]:
    """A key made of `tree`'s classes, lengths and `Const` fields; and its leaves, in order."""
    key: list[object] = []
    leaves: list[Any] = []

    def visit(nodes: Iterable[Any]) -> None:
        for node in nodes:
            kind: type = type(node)
            if kind is int or (opener := _openers[kind]) is None:
                leaves.append(node)
            else:
                constants, children = opener(node)
                key.extend((len(leaves), kind, constants))
                visit(children)

    visit([tree])
    return tuple(key), leaves


class _Openers(dict[type, Any]):
    """For each class of inner nodes, a function from one to its constants and its children.

    They are generated, since a new shape's first call waits for this walk. A leaf's class has None.
    """

    def __missing__(self, kind: type) -> Any:
        opener = (lambda node: (len(node), node)) if issubclass(kind, tuple) else None
        if (fields := _fields(kind)) is not None:
            parts = (
                "".join(f"it.{n}, " for n, const in fields if const is x) for x in (True, False)
            )
            opener = eval("lambda it: (({}), ({}))".format(*parts))
        return self.setdefault(kind, opener)


_openers = _Openers()
