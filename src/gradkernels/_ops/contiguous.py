"""The operator that copies a channels-last activation to channels-first."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, operand
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule
from gradkernels._core.errors import invalid
from gradkernels._core.layouts import dense_form
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds, Plan, Setting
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


def _plan(problem: Copying, setting: Setting) -> Plan:
    from gradkernels._cpu.program import copying

    _, dtype, is_last = setting.buffers["x"]
    x = dense_form(problem.shape, problem.inputs[0].order(is_last), dtype, None)
    y = dense_form(problem.shape, problem.results[0].order(False), dtype, None)
    return copying(x, y, y, setting.threads)


@declare(
    reference=lambda problem, x: [x],
    back_ends=BackEnds(lambda: {"direct": _plan}),
    derivative=[Rule(["x"], [], lambda tape, dy: dy)],
    example=lambda batch: {"x": (batch, 6, 5, 7)},
)
def _contiguous(x: Array, *, out: Array | None = None) -> Call[Array]:
    """Copy x, which is (N, C, ...) in either layout, into C order."""
    source = operand("x", x)
    if len(source.form.shape) < 2:
        raise invalid("x", source.form.shape, "have at least 2 axes")
    return Call(_copying(source.form.shape), (source,), out, None)
