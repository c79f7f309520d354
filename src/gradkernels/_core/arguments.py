"""Checks that turn a caller's attributes into plain, hashable Python values."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Annotated, Any, TypeAlias, cast

import numpy as np

from gradkernels._core.errors import invalid

Integers: TypeAlias = Sequence[int] | np.ndarray[Any, Any]
Sizes: TypeAlias = Annotated[Integers, "they may vary between the runs of a graph"]
Pair: TypeAlias = Annotated[int | Integers, "one for both axes, or one for each"]
Triple: TypeAlias = Annotated[int | Integers, "one for all three axes, or one for each"]
PerAxis: TypeAlias = Annotated[int | Integers, "one for all axes, however many, or one for each"]
Shape: TypeAlias = tuple[int, ...]

LARGEST = 2**31 - 1
"""The largest size or attribute along one axis. Products of two then fit a 64-bit offset."""


def integer(name: str, value: Any, low: int, high: int = LARGEST) -> int:
    """The argument `name` as an integer in [low, high]. Bools and floats are refused."""
    if type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        if low <= (number := int(value)) <= high:
            return number
    elif type(value).__name__ == "SymInt" and value >= low:  # A size in a graph being traced.
        return cast("int", value)  # `high` would become a constraint of the graph; runs check it.
    raise invalid(name, value, f"be an integer in [{low}, {high}]")


def listed(values: Any) -> Any:
    """A short array or tensor as a list, and anything else as it is."""
    is_short = getattr(values, "ndim", None) == 1 and len(values) <= 8
    return values.tolist() if is_short and not getattr(values, "is_meta", False) else values


def integers(name: str, values: Any, lengths: Collection[int], low: int) -> Shape:
    """The argument `name` as a tuple of integers from `low` up, with one of the given `lengths`."""
    items = values if type(values) is tuple else listed(values)
    if not isinstance(items, (tuple, list)) or len(items) not in lengths:
        raise invalid(name, values, f"be a list of {' or '.join(map(str, lengths))} integers")
    for item in items:
        if type(item) is not int or not low <= item <= LARGEST:
            return tuple(integer(f"{name}[{i}]", item, low) for i, item in enumerate(items))
    return tuple(items)


def per_axis(name: str, values: Any, axes: int, low: int) -> Shape:
    """One integer for each of `axes` axes, from a single one or a list of one or of `axes`."""
    if isinstance(values, (tuple, list)) or getattr(values, "ndim", 0) > 0:
        given = integers(name, values, (1, axes) if axes > 1 else (1,), low)
        return given if len(given) == axes else given * axes
    return (integer(name, values, low),) * axes


def flag(name: str, value: Any) -> bool:
    """The argument `name` as a bool; 0 and 1 are taken too."""
    if value is True or value is False:
        return value
    if isinstance(value, (np.bool_, numbers.Integral)) and value in (0, 1):
        return bool(value)
    raise invalid(name, value, "be True or False")


def real(name: str, value: Any, low: float = -math.inf) -> float:
    """The argument `name` as a float that is at least `low`, and finite in float32."""
    if type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
        number: Any = value.item() if isinstance(value, np.generic) else value
        if number >= low and abs(number) < 3.4e38:
            return float(number)
    bound = "" if low == -math.inf else f" of at least {low}"
    raise invalid(name, value, f"be a finite number{bound}")


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """One of the upper-case or lower-case names in `allowed`, given in any case."""
    if isinstance(value, str) and (
        (it := value.upper()) in allowed or (it := it.lower()) in allowed
    ):
        return it
    raise invalid(name, value, f"be one of {', '.join(allowed)}")
