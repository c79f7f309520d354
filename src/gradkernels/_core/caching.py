"""Decorators that cache a function's or a property's result."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

KEPT_CALLS = 4096
"""How many kinds of call each cache remembers: a model's layers, at some dozens of input sizes."""


def remembered(build: Callable[P, T]) -> Callable[P, T]:
    """Cache a function of positional arguments. Unhashable ones, as symbolic sizes, bypass that."""
    cached = functools.lru_cache(maxsize=KEPT_CALLS)(build)

    def lookup(*arguments: Any) -> T:
        try:
            return cached(*arguments)
        except TypeError:
            return cast("Callable[..., T]", build)(*arguments)

    return cast("Callable[P, T]", lookup)


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """`functools.cached_property` without its lock.

        Python 3.11's has one, and a forked child hangs on it if another thread was holding it.
        """

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = vars(instance)[self._compute.__name__] = self._compute(instance)
            return value
