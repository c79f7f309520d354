"""Blending a batch's statistics into the running ones, in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arrays import Array, operand
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.call import Call
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Blending(Problem):
    """running = found · share + running · kept, for each channel.

    If `kept` is None, `running` is not read: it becomes `found` · `share` in its own type.
    """

    channels: int
    share: float
    kept: float | None

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [Port("found", (self.channels,), channel_axis=0, batch_axes=0)]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [Port("running", (self.channels,))]


def _on_cpu() -> Implementations:
    from gradkernels._ops.normalisation.cpu.parameters import blending_plan

    return {"direct": blending_plan}


_BACK_ENDS, _blending = BackEnds(_on_cpu), remembered(Blending)


def blend(
    found: Array, share: float, running: Array = None, kept: float | None = None
) -> Call[Any]:
    """The call for a `Blending`. `running` must have no gaps, or be None to get a new array."""
    inputs = (operand("found", found),)
    call: Call[Any] = Call(_blending(found.shape[0], share, kept), inputs, None, None)
    call.outs, call.back_ends = (
        (running if running is None else operand("running", running),),
        _BACK_ENDS,
    )
    return call
