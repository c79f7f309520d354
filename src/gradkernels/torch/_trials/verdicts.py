"""Deciding which calls need a trial, and remembering how each has ended."""

import contextlib
import textwrap
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core import ledger
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.errors import DeclinedError
from gradkernels._core.settings import LOG
from gradkernels._gpu.tables import in_another_thread
from gradkernels.torch import _internals, _report, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._trials import kinds, race
from gradkernels.torch._trials.race import Contest

MOST_SHAPES = 32
"""The most calls of one kind that a process compares. Shapes that never recur repay no plan."""

_WON = ""
"""The verdict that lets the kernels run. Any other is the reason against them."""


class _Kind:
    """The verdict on a kind of call, which lies in the cache folder for later processes."""

    def __init__(self, description: str) -> None:
        from gradkernels._cpu.jit import cache

        self._entry = cache.Entry("trial", description, ".verdict")
        self.verdict = None if (kept := self._entry.read()) is None else kept.decode()
        self.calls: set[Hashable] = set()
        """The calls of the kind that this process has compared."""

    def settle(self, verdict: str) -> None:
        self.verdict = verdict
        with contextlib.suppress(OSError):  # Then each process holds its own trials.
            self._entry.write(verdict.encode())


_calls: dict[Hashable, str] = {}
_kinds: dict[str, _Kind] = {}
_one_at_a_time = threading.Lock()


def forget() -> None:
    """Drop the verdicts that this process holds. Those on disk stay."""
    _calls.clear()
    _kinds.clear()


def _failure(error: Exception, is_needed: bool) -> str:
    """The verdict after an error, which goes to the log whole.

    The memory that happens to be free must not choose a needed call's bits, so that one runs.
    """
    if isinstance(error, DeclinedError):
        return str(error.args[0])
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return _WON if is_needed else "too little memory for its trial"
    LOG.info("A kernel failed in its trial", exc_info=error)
    return textwrap.shorten(f"its trial failed: {type(error).__name__}: {error}", 160)


def _tried(gpu: Any, contest: Contest, autocast: Any, kind: _Kind | None) -> str:
    """The verdict on one call. Its `kind`, which a needed call lacks, gets the first one."""
    try:
        verdict = race.difference(contest, autocast) or _WON
        if kind and kind.verdict is None:
            is_slower = verdict == _WON and not race.is_faster(contest, autocast, gpu.now)
            kind.settle(verdict := "slower in its trial" if is_slower else verdict)
    except Exception as error:
        verdict = _failure(error, is_needed=kind is None)
        try:
            gpu.wait()
        except RuntimeError:  # After a bad access, all of a process's work on the card fails.
            LOG.warning("A trial of %s has left the GPU unusable: %s", contest.name, verdict)
            if kind:
                kind.settle(verdict)
    return verdict


def _held(gpu: Any, contest: Contest, autocast: Any, kind: _Kind | None) -> str:
    """Run a trial where none of the program's modes, hooks and tracers can see it."""
    stream, verdicts = gpu.stream(contest.arguments[0].device), []

    def run() -> None:
        _report.this_thread.is_in_trial = True
        try:
            # Autograd's own thread for the card may be the one that waits for this trial.
            with gpu.using(stream), torch.autograd.set_multithreading_enabled(False):
                gpu.wait()  # An error of the program's earlier work is not to be blamed on ours.
                verdicts.append(_tried(gpu, contest, autocast, kind))
        finally:
            _report.this_thread.is_in_trial = False

    with ledger.preparing("trials"):
        if contest.rival:  # Compiling that needs the compiler's lock, which this thread holds.
            with _internals.beside_compilation():
                run()
        else:  # A new thread starts with none of them.
            in_another_thread(run)
    return verdicts[0]


def _verdict(gpu: Any, contest: Contest, autocast: Any, call: Hashable, is_needed: bool) -> str:
    device, kind = contest.arguments[0].device, None
    if reason := gpu.obstacle(device):
        return str(reason)
    if not is_needed:
        parts = contest.name, contest.trains, autocast, kinds.kind(contest.arguments)
        description = f"{gpu.identity(device)} {parts}"
        kind = _kinds.get(description) or _kinds.setdefault(description, _Kind(description))
        if kind.verdict:
            return kind.verdict
        if call not in kind.calls and len(kind.calls) >= MOST_SHAPES:
            return "too many shapes of one kind"
        kind.calls.add(call)
    return _held(gpu, contest, autocast, kind)


def objection(contest: Contest, is_needed: bool = False) -> str | None:
    """The reason against giving a call on a GPU to the kernels; None if they have earned it.

    A call `is_needed` if deterministic mode has no fast kernel for it in PyTorch. Ours then only
    has to agree, so that neither a clock nor the cache folder can change a result.
    """
    if _report.this_thread.is_in_trial:
        return "PyTorch's side of a trial"
    first, *others = [it for it in contest.arguments[:2] if isinstance(it, Tensor)]
    gpu: Any = device_of(first)
    if not is_needed:
        if torch.are_deterministic_algorithms_enabled():
            return "deterministic mode, in which no clock may choose"
        reason: str | None = gpu.few_elements(contest.name, first)
        if reason and all(gpu.few_elements(contest.name, it) for it in others):
            return reason
    autocast = _tensors.autocast_type(first)
    call = contest.name, contest.trains, is_needed, autocast, kinds.exact(contest.arguments)
    if (verdict := _calls.get(call)) is None:
        if gpu.is_capturing():
            return "captured in a graph before any warm-up"
        with _one_at_a_time:
            if len(_calls) >= KEPT_CALLS:
                _calls.clear()
            if (verdict := _calls.get(call)) is None:
                verdict = _calls[call] = _verdict(gpu, contest, autocast, call, is_needed)
    return verdict or None
