"""The CPU's back end: NumPy copies the arrays that the kernels cannot use in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradkernels._core.arrays import Form, raw_view
from gradkernels._core.plan import Caution, Implementations, Plan, Stage


@dataclass(frozen=True)
class _Staged:
    """A plan between copies of some inputs into the workspace, and of some results out of it."""

    plan: Plan
    stages: Sequence[Stage]
    plan_offset: int
    tiling: str
    workspace_bytes: int

    @property
    def fallback(self) -> Caution | None:
        return self.plan.fallback

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        staged = list(addresses)
        copies_back = []
        for stage in self.stages:
            staged[stage.slot] = workspace + stage.offset
            theirs = raw_view(addresses[stage.slot], stage.form)
            ours = raw_view(staged[stage.slot], stage.dense)
            if stage.is_result:
                copies_back.append((theirs, ours))
            else:
                np.copyto(ours, theirs)
        self.plan.run(staged, workspace + self.plan_offset)
        for theirs, ours in copies_back:
            np.copyto(theirs, ours)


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
        return _Staged(plan, stages, plan_offset, plan.tiling, plan_offset + plan.workspace_bytes)

    def zeros(self, results: dict[int, Form], device: str | None) -> Plan:
        return _Zeros(results)
