"""A batch norm's running statistics: blending a batch's in, and making an affine map of them."""

from collections.abc import Sequence
from typing import Any

from gradkernels._core.arrays import Array, operand, optional_operand
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.plan import BackEnd, BackEnds, Implementations
from gradkernels._ops.normalisation.problem import Blending, Freezing


def _on_cpu() -> Implementations:
    from gradkernels._ops.normalisation.cpu.parameters import statistics_plan

    return {"direct": statistics_plan}


def _blending_on_gpu() -> BackEnd:
    from gradkernels._ops.normalisation.gpu.plans import BLENDING

    return BLENDING


_OF_FREEZING, _OF_BLENDING = BackEnds(_on_cpu), BackEnds(_on_cpu, _blending_on_gpu)
_blending = remembered(Blending)


def freeze(vectors: Sequence[Array], eps: float) -> Call[Any]:
    """The call for a `Freezing` of a mean, a variance, gamma and beta. The last two may be None."""
    inputs = tuple(map(optional_operand, ("mean", "variance", "gamma", "beta"), vectors))
    first, *others = [it.form.dtype for it in inputs if it]
    problem = Freezing(len(vectors[0]), eps, next((it for it in others if it is not first), first))
    call: Call[Any] = Call(problem, inputs, None, None)
    call.back_ends = _OF_FREEZING
    return call


def blend(
    found: Array, share: float, running: Array = None, kept: float | None = None
) -> Call[Any]:
    """The call for a `Blending`. `running` must have no gaps, or be None to get a new array."""
    inputs = (operand("found", found),)
    call: Call[Any] = Call(_blending(found.shape[0], share, kept), inputs, None, None)
    call.outs, call.back_ends = (
        (running if running is None else operand("running", running),),
        _OF_BLENDING,
    )
    return call
