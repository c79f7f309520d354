"""Run-time loops, branches and variables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, cast

from gradkernels._cpu.jit import module
from gradkernels._cpu.jit.values import Value, emit, traced, unify

T = TypeVar("T")


class Var(Generic[T]):
    """A value that changes inside loops and branches."""

    def __init__(self, initial: T) -> None:
        self._type = traced(initial).type
        self._address = module.current().variable(str(self._type))
        self.value = initial

    @property
    def value(self) -> T:
        return cast("T", emit(self._type, f"load {self._type}, ptr {self._address}"))

    @value.setter
    def value(self, new: T) -> None:
        _, value = unify(Value("poison", self._type), new)
        module.current().write(f"store {value}, ptr {self._address}")


def _labels(*kinds: str) -> list[str]:
    return [module.current().name(kind) for kind in kinds]


def _jump(to: str, then: str) -> None:
    """Jump to the label `to`, and go on writing at the label `then`."""
    module.current().write(f"br label %{to}\n{then}:")


def _fork(condition: Any, if_true: str, if_false: str) -> None:
    """Jump to one of two labels, and go on writing at `if_true`."""
    jump = f"br {traced(condition)}, label %{if_true}, label %{if_false}"
    module.current().write(f"{jump}\n{if_true}:")


@contextmanager
def repeat_while(condition: Callable[[], bool]) -> Iterator[None]:
    """Run the block for as long as `condition()` holds."""
    test, body, done = _labels("test", "body", "done")
    _jump(test, then=test)
    _fork(condition(), body, done)
    yield
    _jump(test, then=done)


def loop(start: int, stop: int | None = None, step: int = 1) -> Iterator[int]:
    """`range` at run time, for a positive step. The body must not `break` or `return`."""
    first, end = (0, start) if stop is None else (start, stop)
    counter = Var(first)
    with repeat_while(lambda: counter.value < end):
        index = counter.value
        yield index
        counter.value = index + step


def loop_down(start: int, lowest: int, step: int = 1) -> Iterator[int]:
    """A `loop` from `start` down to `lowest`, which is included."""
    counter = Var(start)
    with repeat_while(lambda: counter.value >= lowest):
        index = counter.value
        yield index
        counter.value = index - step


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """`if` at run time."""
    body, done = _labels("then", "done")
    _fork(condition, body, done)
    yield
    _jump(done, then=done)


def branch(condition: Any) -> Iterator[bool]:
    """Trace the body for each outcome of `condition`, which it gets as a Python bool."""
    if not isinstance(condition, Value):
        yield bool(condition)
        return
    then, otherwise, done = _labels("then", "else", "done")
    _fork(condition, then, otherwise)
    yield True
    _jump(done, then=otherwise)
    yield False
    _jump(done, then=done)


def cases(number: int, possible: Sequence[int]) -> Iterator[int]:
    """Trace the body for each `possible` value of `number`, which it gets as a Python int."""
    first, *others = possible
    for matches in branch(number == first if others else True):
        yield from (first,) if matches else cases(number, others)
