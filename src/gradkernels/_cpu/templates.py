"""Templates: a plan made once, and then filled in for other sizes.

Building a plan takes up to a millisecond of Python, and most of it does not depend on the tensors'
sizes. So a planner is run on `Size`s, which note its arithmetic and its comparisons. For other
sizes the notes alone are worked through. If every comparison comes out as before, the planner would
have taken the same path, and the plan differs only in the numbers that they give.

A `Size` is no integer: it cannot be hashed, count a loop or enter NumPy's arithmetic. A planner
that needs any of that raises `TypeError`, and has no template.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkernels._core.dtypes import DType


class _Note(NamedTuple):
    """An operation on two of a template's values, and what it gave if it is a comparison."""

    operation: Callable[[Any, Any], Any]
    left: int
    right: int
    outcome: bool | None


class Notes:
    """What has been computed from some `sizes`, each a `Size` for one of the given numbers."""

    def __init__(self, numbers: Sequence[float]) -> None:
        self._values = list(numbers)
        """The sizes, and then constants and results as they were met."""
        self._notes: dict[_Note, int] = {}
        """Each with the place of its result."""
        self.sizes: list[Any] = [Size(self, place) for place in range(len(numbers))]

    def _place(self, operand: Any) -> int:
        if type(operand) is Size:
            return operand.place
        self._values.append(operand if type(operand) is float else operator.index(operand))
        return len(self._values) - 1

    def apply(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """A `Size` for the result of an operation, or a comparison's own."""
        places = self._place(left), self._place(right)
        result = operation(*[self._values[place] for place in places])
        note = _Note(operation, *places, result if type(result) is bool else None)
        if note not in self._notes:
            self._notes[note] = len(self._values)
            self._values.append(result)
        return Size(self, self._notes[note]) if note.outcome is None else result

    def values_for(self, numbers: Sequence[float]) -> list[Any] | None:
        """The value of each `Size`, by its place; None if a comparison has another outcome."""
        values = [*numbers, *self._values[len(numbers) :]]
        for (operation, left, right, outcome), place in self._notes.items():
            values[place] = result = operation(values[left], values[right])
            if outcome is not None and result is not outcome:
                return None
        return values


def _noted(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(size: "Size", other: Any) -> Any:
        return size.notes.apply(operation, *((other, size) if is_reflected else (size, other)))

    return method


def _floor_divide(left: float, right: float) -> int:
    return int(left // right)


class Size:
    """A number that follows from a problem's sizes, while a template is being made."""

    __slots__ = "notes", "place"
    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]

    def __init__(self, notes: Notes, place: int) -> None:
        self.notes, self.place = notes, place

    __add__ = __radd__ = _noted(operator.add)
    __mul__ = __rmul__ = _noted(operator.mul)
    __sub__, __rsub__ = _noted(operator.sub), _noted(operator.sub, True)
    __floordiv__, __rfloordiv__ = _noted(_floor_divide), _noted(_floor_divide, True)
    __truediv__, __mod__, __or__ = map(_noted, (operator.truediv, operator.mod, operator.or_))
    __lt__, __le__, __eq__ = map(_noted, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_noted, (operator.gt, operator.ge, operator.ne))

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        raise TypeError("a Size has no text")


class Unfilled(NamedTuple):
    """A table of a template that has some `Size`s among its entries."""

    entries: list[Any]
    dtype: DType

    def filled(self, values: Sequence[Any]) -> list[int]:
        return [values[it.place] if type(it) is Size else it for it in self.entries]
