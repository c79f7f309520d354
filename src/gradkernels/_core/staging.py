"""The CPU's back end, as far as the dispatcher has to know it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from gradkernels._core.arrays import Form, raw_view
from gradkernels._core.plan import Implementations, Plan, Stage


@dataclass(frozen=True)
class _Zeros:
    """The plan for a call with an empty array, whose results are sums of no terms."""

    results: dict[int, Form]
    tiling: str = "nothing to compute"
    workspace_bytes: int = 0
    fallback: None = None

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        for slot, form in self.results.items():
            raw_view(addresses[slot], form).fill(0)


@dataclass(frozen=True)
class Host:
    """The `BackEnd` of NumPy arrays and CPU tensors."""

    implementations: Implementations

    def staged(self, plan: Plan, stages: Sequence[Stage], plan_offset: int) -> Plan:
        staged: Plan = cast("Any", plan).staged(stages, plan_offset)
        return staged

    def zeros(self, results: dict[int, Form], device: str | None) -> Plan:
        return _Zeros(results)
