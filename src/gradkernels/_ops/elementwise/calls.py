"""The call of a chain."""

from collections.abc import Sequence
from typing import Any

from gradkernels._core.arrays import Array, operand
from gradkernels._core.call import Call
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._ops.elementwise.problem import Chain


def _on_cpu() -> Implementations:
    from gradkernels._ops.elementwise.cpu import plan

    return {"direct": plan}


_BACK_ENDS = BackEnds(_on_cpu)


def chain(problem: Chain, sources: Sequence[Array]) -> Call[Any]:
    """The call of a chain on its sources' spans."""
    call: Call[Any] = Call(problem, tuple(operand("x", it) for it in sources), None, None)
    call.back_ends = _BACK_ENDS
    return call
