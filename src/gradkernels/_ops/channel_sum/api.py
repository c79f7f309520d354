"""The channel sum's function. It serves the front ends, and is not public."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, operand
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.call import Call, runs
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import invalid
from gradkernels._core.plan import Implementation
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class ChannelSum(Problem):
    """sums[c] = Σ dy[n, c, ...]."""

    shape: Shape
    channel_axis: int

    def __post_init__(self) -> None:
        if not 2 <= len(self.shape) <= 8:
            raise invalid("dy", self.shape, "have 2 to 8 axes")

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return (Port("dy", self.shape, self.channel_axis),)

    @cached_property
    def results(self) -> Sequence[Port]:
        return (Port("sums", (self.shape[self.channel_axis],), other_type=DType.FLOAT32),)

    def implementations(self) -> Sequence[Implementation[Any]]:
        from gradkernels._ops.channel_sum.cpu import IMPLEMENTATIONS

        return IMPLEMENTATIONS


_problem = remembered(ChannelSum)


@runs
def channel_sum(dy: Array, data_format: str = "NCDHW", *, out: Array | None = None) -> Call[Array]:
    """(C,) in float32. The channels are last if `data_format` ends in C, and second otherwise."""
    given = operand("dy", dy)
    shape = given.form.shape
    problem = _problem(shape, len(shape) - 1 if data_format.endswith("C") else 1)
    return Call(problem, (given,), out, None)
