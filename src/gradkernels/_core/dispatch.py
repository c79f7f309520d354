"""Choosing and caching a call's plan, with copies of arrays that kernels cannot use in place."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradkernels._core import layouts, signature, workspace
from gradkernels._core.arrays import Allocator, Form
from gradkernels._core.caching import KEPT_CALLS, cached_property
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid, named
from gradkernels._core.plan import BackEnd, BackEnds, Buffer, Caution, Plan, Setting, Stage
from gradkernels._core.problem import Port, Problem
from gradkernels._core.signature import Forms
from gradkernels._core.staging import Host

_MOST_TABLE_BYTES = 256 << 20
"""The bytes of constant tables that the cached plans may own together."""
_table_bytes = 0

on_forgetting: list[Callable[[], None]] = []
"""Each drops what was built on the cached plans, when those are dropped."""

TRITON_ADVICE = (
    "PyTorch's CUDA and ROCm builds for Linux bring their own, so install yours again with its "
    "dependencies. For an Ascend NPU, run `pip install triton-ascend`"
)

TRITON_DEVICES = {"cuda", "npu"}
"""torch's names for the kinds of device that go to Triton. ROCm's GPUs are "cuda" too."""


@dataclass(frozen=True)
class Binding:
    """A plan for arrays of given forms. Slots number the inputs, and then the results."""

    implementation: str
    plan: Plan
    """The implementation's plan, with the copies of `stages` around it."""
    declined: dict[str, str]
    stages: tuple[Stage, ...]
    allocators: tuple[Allocator | None, ...]
    """An allocator for each result that was asked for and has no `out`; else None."""
    gpu: str | None
    """The device that Triton's kernels run on, and that the workspace must be on; else None."""
    rebind: Callable[[Caution], "Binding"]
    """Plans the same call with more caution."""

    @cached_property
    def fallback(self) -> "Binding":
        """The binding for values that `plan` declines. That is rare, so it is made on demand."""
        assert self.plan.fallback is not None
        return self.rebind(self.plan.fallback)

    @property
    def workspace_bytes(self) -> int:
        """The bytes that `run_in` needs for the copies and the kernels, whatever the values."""
        own = self.plan.workspace_bytes
        return own if self.plan.fallback is None else max(own, self.fallback.workspace_bytes)

    def run_in(self, addresses: Sequence[int], memory: int) -> None:
        """Fill the results, given each slot's address and a workspace on a cache line."""
        try:
            self.plan.run(addresses, memory)
        except DeclinedError:
            self.fallback.run_in(addresses, memory)

    def run(self, addresses: Sequence[int]) -> None:
        """Fill the results in the library's own workspace."""
        if self.gpu:
            memory = workspace.on_device(self.plan.workspace_bytes, self.gpu)
            return self.plan.run(addresses, memory[1])
        block = workspace.borrow(self.plan.workspace_bytes)
        try:
            self.plan.run(addresses, block.address)
        except DeclinedError:
            workspace.give_back(block)
        else:
            return workspace.give_back(block)
        return self.fallback.run(addresses)


def forget_plans() -> None:
    """Drop every cached plan, and all that was prepared from one."""
    bind.cache_clear()
    for forget in on_forgetting:
        forget()


def count_table(size: int) -> None:
    """Count a new table of `size` bytes, and forget all plans if their tables grow too large."""
    global _table_bytes
    _table_bytes += size
    if _table_bytes > _MOST_TABLE_BYTES:
        _table_bytes = 0
        forget_plans()


@functools.lru_cache(maxsize=KEPT_CALLS)
def bind(
    back_ends: BackEnds,
    problem: Problem,
    inputs: Forms,
    outs: Forms,
    name: str | None,
    threads: int,
    caution: Caution = Caution.NONE,
) -> Binding:
    """Validate a call's arrays and plan it, with implementation `name` if one is forced."""
    signature.check(problem, inputs, outs)
    first_port, first = signature.given(problem.inputs, inputs)[0]
    device = first.device
    gpu = device if device and device.partition(":")[0] in TRITON_DEVICES else None
    if gpu is None and device not in (None, "cpu"):
        raise invalid(
            first_port.name, device, "be on the CPU, a CUDA or ROCm GPU, or an Ascend NPU"
        )
    back_end = _triton(back_ends, first_port, gpu) if gpu else Host(back_ends.cpu())
    names = list(back_end.implementations)
    if name is not None and name not in names:
        raise invalid("implementation", name, f"be None or one of {', '.join(names)}")

    fresh = outs if all(outs) else signature.result_forms(problem, inputs)
    results = tuple(out or form for out, form in zip(outs, fresh, strict=True))
    allocators = []
    for port, form, out in zip(problem.results, fresh, outs, strict=True):
        if port and form and not out and not gpu:
            workspace.check_fits(f"{named(port.name)} of shape {form.shape}", form.nbytes)
        allocators.append(Allocator(form) if form and not out else None)

    rebind = functools.partial(bind, back_ends, problem, inputs, outs, None, threads)
    slots = zip((*problem.inputs, *problem.results), (*inputs, *results), strict=True)
    used = {slot: (port, form) for slot, (port, form) in enumerate(slots) if port and form}
    if any(0 in form.shape for _, form in used.values()):
        # Whatever result has elements is a sum of no terms.
        sums = {slot: f for slot, (_, f) in used.items() if slot >= len(inputs) and f.nbytes}
        plan = back_end.zeros(sums, device)
        return Binding(name or names[-1], plan, {}, (), tuple(allocators), gpu, rebind)

    channels_last = signature.is_channels_last(problem, inputs)
    buffers, stages, offset = _place(problem, used, channels_last)
    if stages:  # The other layout may leave less to copy.
        placed = (buffers, stages, offset), _place(problem, used, not channels_last)
        buffers, stages, offset = min(placed, key=lambda option: option[2])
    setting = Setting(buffers, threads, name is not None, device, caution)
    chosen, plan, declined = _choose(back_end, problem, setting, name)
    if stages:
        plan = back_end.staged(plan, stages, offset)
    if not gpu:
        workspace.check_fits(f"the workspace for {named(first_port.name)}", plan.workspace_bytes)
    return Binding(chosen, plan, declined, stages, tuple(allocators), gpu, rebind)


def _triton(back_ends: BackEnds, first: Port, device: str) -> BackEnd:
    if back_ends.gpu is None:
        advice = "this operator has no GPU kernel, and PyTorch has its own there"
        raise invalid(first.name, device, "be on the CPU", advice)
    try:
        return back_ends.gpu()
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise ModuleNotFoundError(
            f"{first.name} is on {device}, and the kernels there need Triton. {TRITON_ADVICE}",
            name="triton",
        ) from error


def _place(
    problem: Problem, used: dict[int, tuple[Port, Form]], channels_last: bool
) -> tuple[dict[str, Buffer], tuple[Stage, ...], int]:
    """Each array as the kernels find it, the copies needed for that, and the copies' bytes."""
    buffers, stages, offset = {}, [], 0
    accepted = (channels_last, not channels_last) if problem.mixes_layouts else (channels_last,)
    for slot, (port, form) in used.items():
        if not port.read:
            continue
        for is_last in accepted:
            if layouts.is_dense(form, port.order(is_last)):
                break
        else:  # A copy that keeps the innermost axis is several times faster than a transposition.
            steps = {last: abs(form.strides[port.order(last)[-1]]) for last in accepted}
            is_last = next((it for it in accepted if steps[it] == form.dtype.size), channels_last)
            dense = layouts.dense_form(form.shape, port.order(is_last), form.dtype, None)
            stages.append(Stage(port.name, slot, form, dense, offset, slot >= len(problem.inputs)))
            offset += workspace.whole_lines(dense.nbytes)
        buffers[port.name] = Buffer(slot, form.dtype, is_last)
    return buffers, tuple(stages), offset


def _choose(
    back_end: BackEnd, problem: Problem, setting: Setting, name: str | None
) -> tuple[str, Plan, dict[str, str]]:
    """The first implementation that takes the problem, its plan, and the earlier ones' reasons."""
    declined: dict[str, str] = {}
    for candidate, plan in back_end.implementations.items():
        if name in (None, candidate):
            try:
                return candidate, plan(problem, setting), declined
            except DeclinedError as reason:
                declined[candidate] = str(reason)
    reasons = "; ".join(f"{key!r} declines: {reason}" for key, reason in declined.items())
    raise InvalidArgumentError(f"implementation must be one that takes this call, but {reasons}")
