"""The problem of a chain: its formula, and the strides by which each array meets the elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property
from gradkernels._core.dtypes import DType
from gradkernels._core.problem import Port, Problem

Expression: TypeAlias = int | tuple[Any, ...]
"""The index of a value, or else a function's name followed by the expressions of its operands.

A chain's *values* are its sources, then its numbers, and then its steps. `formulas.py` has the
functions.
"""


class Step(NamedTuple):
    """An expression that is computed in float32, and then rounded to `dtype`."""

    expression: Expression
    dtype: DType


class Source(NamedTuple):
    """An input. Its stride is 0 along the axes on which it is broadcast."""

    dtype: DType
    strides: Shape


class Result(NamedTuple):
    """A value that is stored without gaps. A `reduction` is along the axes whose stride is 0."""

    value: int
    strides: Shape
    reduction: Literal["sum", "mean"] | None


def span(shape: Shape, strides: Shape) -> int:
    """The number of elements from an array's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Chain(Problem):
    """The `steps` at each element of `shape`, whose axes are in the order of memory.

    The strides are here and not in the arrays, so a call passes each array's `span` as a vector.
    """

    shape: Shape
    sources: tuple[Source, ...]
    numbers: tuple[str, ...]
    """Floats, in hexadecimal: as floats, 0 and −0 would make equal problems."""
    steps: tuple[Step, ...]
    stored: tuple[Result, ...]

    def _port(self, name: str, strides: Shape, dtype: DType | None = None) -> Port:
        return Port(name, (span(self.shape, strides),), 0, 0, dtype)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [self._port(f"x{i}", it.strides, it.dtype) for i, it in enumerate(self.sources)]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [self._port(f"y{i}", it.strides) for i, it in enumerate(self.stored)]
