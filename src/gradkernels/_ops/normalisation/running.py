"""A batch norm's running statistics: blending a batch's in, and making an affine map of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arrays import Array, operand, optional_operand
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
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


@dataclass(frozen=True)
class Freezing(Problem):
    """scale = gamma / √(variance + eps) and shift = beta - mean · scale, in float32."""

    channels: int
    eps: float
    other_type: DType
    """The type that an input may have instead of the mean's."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        names = "mean", "variance", "gamma", "beta"
        return [Port(name, (self.channels,), 0, 0, self.other_type) for name in names]

    @cached_property
    def results(self) -> Sequence[Port]:
        return [Port(it, (self.channels,), other_type=DType.FLOAT32) for it in ("scale", "shift")]


def _on_cpu() -> Implementations:
    from gradkernels._ops.normalisation.cpu.parameters import statistics_plan

    return {"direct": statistics_plan}


_BACK_ENDS, _blending = BackEnds(_on_cpu), remembered(Blending)


def freeze(mean: Array, variance: Array, gamma: Array, beta: Array, eps: float) -> Call[Any]:
    """The call for a `Freezing`. `gamma` and `beta` may be None."""
    names, given = ("mean", "variance", "gamma", "beta"), (mean, variance, gamma, beta)
    inputs = tuple(map(optional_operand, names, given))
    first, *others = [it.form.dtype for it in inputs if it]
    problem = Freezing(mean.shape[0], eps, next((it for it in others if it is not first), first))
    call: Call[Any] = Call(problem, inputs, None, None)
    call.back_ends = _BACK_ENDS
    return call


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
