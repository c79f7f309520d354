"""Noticing NaN and infinity among the values that a kernel handles."""

from typing import Any

from gradkernels._cpu.jit import Pointer, Var, Vector, maximum, splat, when
from gradkernels._cpu.lanes import any_lane


def larger(a: Any, b: Any) -> Any:
    """The larger of two magnitudes, compared as integers: so NaN is larger than all others."""
    return maximum(a.reinterpret("i32"), b.reinterpret("i32")).reinterpret("float")


class FiniteWatch:
    """Looks at vectors for two instructions each: v - v is NaN, or else has no bit set."""

    def __init__(self) -> None:
        self._bits = Var(splat(0.0).reinterpret("i32"))

    def see(self, vector: Vector) -> None:
        self._bits.value |= (vector - vector).reinterpret("i32")

    def object_unless_finite(self, objection: Pointer) -> None:
        """Set the plan's `objection` if a lane of any vector seen was NaN or infinite."""
        with when(any_lane(self._bits.value != 0)):
            objection[0] = 1
