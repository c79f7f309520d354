"""From a problem and the forms of its arrays to a plan, with the copies that odd storage needs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradkernels._core import layouts, signature, workspace
from gradkernels._core.arrays import Allocator, Form, raw_view
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid
from gradkernels._core.plan import Buffer, Plan, Setting
from gradkernels._core.problem import Port, Problem
from gradkernels._core.signature import Forms


class Stage(NamedTuple):
    """An array that the kernels meet as a dense copy in the workspace."""

    name: str
    slot: int
    form: Form
    dense: Form
    offset: int
    is_result: bool


@dataclass(frozen=True)
class Binding:
    """A plan for arrays of given forms. Slots count the inputs, then the results."""

    implementation: str
    plan: Plan
    declined: dict[str, str]
    stages: tuple[Stage, ...]
    plan_offset: int
    allocators: tuple[Allocator | None, ...]
    """For each result that was asked for and has no `out`."""

    @property
    def workspace_bytes(self) -> int:
        """The copies' memory and the plan's."""
        return self.plan_offset + self.plan.workspace_bytes

    def run(self, addresses: Sequence[int], memory: int) -> None:
        """Fill the results, given each slot's address and a workspace on a cache line."""
        if not self.stages:
            self.plan.run(addresses, memory)
            return
        staged = list(addresses)
        copies_back = []
        for stage in self.stages:
            staged[stage.slot] = memory + stage.offset
            theirs = raw_view(addresses[stage.slot], stage.form)
            ours = raw_view(staged[stage.slot], stage.dense)
            if stage.is_result:
                copies_back.append((theirs, ours))
            else:
                np.copyto(ours, theirs)
        self.plan.run(staged, memory + self.plan_offset)
        for theirs, ours in copies_back:
            np.copyto(theirs, ours)


@dataclass(frozen=True)
class _EmptySums:
    """The plan where an array is empty: whatever result has elements is a sum of no terms."""

    results: list[tuple[int, Form]] = field(default_factory=list)
    tiling: str = "nothing to compute"
    workspace_bytes: int = 0

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        for slot, form in self.results:
            raw_view(addresses[slot], form).fill(0)


def _byte_size(form: Form) -> int:
    return math.prod(form.shape) * form.dtype.size


@functools.lru_cache(maxsize=512)
def bind(problem: Problem, inputs: Forms, outs: Forms, name: str | None, threads: int) -> Binding:
    """Validate a call's arrays and plan it, with implementation `name` if one is forced."""
    signature.check_shapes(problem, inputs, outs)
    signature.check_types(problem, inputs, outs)
    first_port, first = signature.given(problem.inputs, inputs)[0]
    if first.device not in (None, "cpu"):
        raise invalid(first_port.name, first.device, "be on the CPU")
    names = [candidate.name for candidate in problem.implementations()]
    if name is not None and name not in names:
        raise invalid("implementation", name, f"be None or one of {', '.join(names)}")

    fresh = signature.result_forms(problem, inputs)
    results = tuple(out or form for out, form in zip(outs, fresh, strict=True))
    allocators = []
    for port, form, out in zip(problem.results, fresh, outs, strict=True):
        if port and form and not out:
            workspace.check_fits(f"{port.name} of shape {form.shape}", _byte_size(form))
        allocators.append(Allocator(form) if form and not out else None)

    slots = zip((*problem.inputs, *problem.results), (*inputs, *results), strict=True)
    used = {slot: (port, form) for slot, (port, form) in enumerate(slots) if port and form}
    if any(0 in form.shape for _, form in used.values()):
        sums = [(slot, f) for slot, (_, f) in used.items() if slot >= len(inputs) and _byte_size(f)]
        return Binding(name or names[-1], _EmptySums(sums), {}, (), 0, tuple(allocators))

    buffers, stages, offset = _place(problem, used, signature.is_channels_last(problem, inputs))
    chosen, plan, declined = _choose(problem, Setting(buffers, threads, name is not None), name)
    binding = Binding(chosen, plan, declined, stages, offset, tuple(allocators))
    workspace.check_fits(f"the workspace for {first_port.name}", binding.workspace_bytes)
    return binding


def _place(
    problem: Problem, used: dict[int, tuple[Port, Form]], channels_last: bool
) -> tuple[dict[str, Buffer], tuple[Stage, ...], int]:
    """Each array as the kernels find it, the copies that takes, and their total size."""
    buffers, stages, offset = {}, [], 0
    accepted = (channels_last, not channels_last) if problem.mixes_layouts else (channels_last,)
    for slot, (port, form) in used.items():
        if not port.read:
            continue
        in_place = [last for last in accepted if layouts.is_dense(form, port.order(last))]
        buffers[port.name] = Buffer(slot, form.dtype, in_place[0] if in_place else channels_last)
        if not in_place:
            dense = layouts.dense_form(form.shape, port.order(channels_last), form.dtype, None)
            stages.append(Stage(port.name, slot, form, dense, offset, slot >= len(problem.inputs)))
            offset += workspace.whole_lines(_byte_size(dense))
    return buffers, tuple(stages), offset


def _choose(
    problem: Problem, setting: Setting, name: str | None
) -> tuple[str, Plan, dict[str, str]]:
    """The first implementation that takes the problem, its plan, and the earlier ones' reasons."""
    declined: dict[str, str] = {}
    for candidate in problem.implementations():
        if name in (None, candidate.name):
            try:
                return candidate.name, candidate.plan(problem, setting), declined
            except DeclinedError as reason:
                declined[candidate.name] = str(reason)
    reasons = "; ".join(f"{key!r} declines: {reason}" for key, reason in declined.items())
    raise InvalidArgumentError(f"implementation must be one that takes this call, but {reasons}")
