"""Moving a batch norm's running statistics towards a batch's own, in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arrays import Array, operand
from gradkernels._core.caching import cached_property
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Tracking(Problem):
    """running = running · (1 - momentum) + found · share, for the mean and for the variance."""

    channels: int
    momentum: float
    shares: tuple[float, float]
    has_results: tuple[bool, bool]

    @cached_property
    def inputs(self) -> Sequence[Port]:
        shape = (self.channels,)
        return Port("mean", shape, 0, 0), Port("variance", shape, other_type=DType.FLOAT32)

    @cached_property
    def results(self) -> Sequence[Port | None]:
        ports = (Port(f"running_{it.name}", it.shape) for it in self.inputs)
        return [
            port if is_given else None
            for port, is_given in zip(ports, self.has_results, strict=True)
        ]


def _on_cpu() -> Implementations:
    from gradkernels._ops.normalisation.cpu.parameters import tracking_plan

    return {"direct": tracking_plan}


def tracking(
    found: Sequence[Array], running: Sequence[Any], terms: int, momentum: float
) -> Call[Any]:
    """The call for a mean and a biased variance `found` in `terms` values. `running` is dense."""
    inputs = operand("mean", found[0]), operand("variance", found[1])
    shares, has_results = (
        (momentum, momentum * terms / (terms - 1)),
        (running[0] is not None, running[1] is not None),
    )
    call: Call[Any] = Call(
        Tracking(len(found[0]), momentum, shares, has_results), inputs, running, None
    )
    call.back_ends = BackEnds(_on_cpu)
    return call
