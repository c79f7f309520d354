"""Functions that are compiled apart from their callers."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, cast

from gradkernels._cpu.jit import compiler, module, trees
from gradkernels._cpu.jit.memory import ADDRESS, Pointer
from gradkernels._cpu.jit.values import Value, emit, traced

P = ParamSpec("P")

_addresses: dict[Hashable, int] = {}


def _run_time_value(leaf: Any) -> Value | None:
    if isinstance(leaf, Pointer):
        return cast("Value", leaf.address)
    return traced(leaf) if type(leaf) in (Value, int, float) else None


def outlined(function: Callable[P, None]) -> Callable[P, None]:
    """Compile `function` once for all the kernels that call it.

    Its arguments are split like a kernel's fields: numbers and pointers are passed, and the rest
    is compiled in. A hot loop then has the registers to itself, and a name in profiles.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        passed: list[Value] = []

        def describe(leaf: Any) -> object:
            value = _run_time_value(leaf)
            if value is None:
                return type(leaf), leaf
            passed.append(value)
            return (leaf.dtype, leaf.streams) if isinstance(leaf, Pointer) else value.type

        caller = module.current()
        structure, leaves = trees.flatten(arguments)
        key = caller.target, function, structure, *map(describe, leaves)
        if key not in _addresses:
            _addresses[key] = _compile(function, arguments, passed)
        callee = emit(ADDRESS, f"load ptr, ptr {caller.link(_addresses[key])}")
        caller.write(f"call void {callee.name}({', '.join(map(str, passed))})")

    return cast("Callable[P, None]", call)


def _compile(function: Callable[..., None], arguments: tuple[Any, ...], passed: list[Value]) -> int:
    parameters = [Value(f"%argument{i}", value.type) for i, value in enumerate(passed)]
    remaining = iter(parameters)

    def parameter_for(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return leaf.moved(next(remaining))
        return leaf if _run_time_value(leaf) is None else next(remaining)

    target, name = module.current().target, function.__name__.strip("_")
    with module.tracing(target, name, ", ".join(map(str, parameters))) as callee:
        function(*trees.replace_leaves(arguments, parameter_for))
    return compiler.load(callee)
