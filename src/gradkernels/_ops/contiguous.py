"""The operator that copies a channels-last activation to channels-first."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, operand
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule
from gradkernels._core.errors import invalid
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Copying(Problem):
    """A copy of x, in either layout, to y, which has no channel axis and so is in C order."""

    shape: Shape

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [Port("x", self.shape, channel_axis=1)]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [Port("y", self.shape)]


_copying = remembered(Copying)


def _on_cpu() -> Implementations:
    from gradkernels._cpu.transposing import plan

    return {"direct": plan}


@declare(
    reference=lambda problem, x: [x],
    back_ends=BackEnds(_on_cpu),
    derivative=[Rule(["x"], [], lambda tape, dy: dy)],
    example=lambda batch: {"x": (batch, 6, 5, 7)},
)
def _contiguous(x: Array, *, out: Array | None = None) -> Call[Array]:
    """Copy x, which is (N, C, ...) in either layout, into C order."""
    source = operand("x", x)
    if len(source.form.shape) < 2:
        raise invalid("x", source.form.shape, "have at least 2 axes")
    return Call(_copying(source.form.shape), (source,), out, None)
