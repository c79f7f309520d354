"""The threads that a launch runs on: PyTorch's OpenMP threads if possible, or else the pool's."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator

from gradkernels._core.settings import torch_threads
from gradkernels._cpu import openmp, pool, threads
from gradkernels._cpu.jit import Pointer, select
from gradkernels._cpu.jit.foreign import call
from gradkernels._cpu.kernel import Frame


class Team(ctypes.Structure):
    """A team is the way in which native code runs a kernel on several threads, and waits for them.

    `fork` is the address of the function that does so, given (kernel, frame, threads, context).
    """

    _fields_ = (
        ("fork", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("context", ctypes.c_int64),
        ("thread_number", ctypes.c_int64),  # As in `Frame`.
        ("takes_kernel_third", ctypes.c_int64),  # Then `fork` is of (1, 1, kernel, frame).
    )


def launch(team: Pointer, frame: Pointer) -> None:
    """In a trace: run the kernel of a frame on a team."""
    fork, count, context, frame[int(Frame.THREAD_NUMBER)], is_third = (team[i] for i in range(5))
    given = frame[int(Frame.KERNEL)], frame.integer()
    pairs = zip((1, 1, *given), (*given, count, context), strict=True)
    call(fork, *(select(is_third != 0, *pair) for pair in pairs))


class _Caller(threading.local):
    keeps_to_pool = False


_caller = _Caller()

ALONE = Team()
"""For a plan whose every step has one worker."""


@contextlib.contextmanager
def on_own_pool() -> Iterator[None]:
    """Keep this thread's kernels off OpenMP, which starts a new team for each calling thread."""
    before, _caller.keeps_to_pool = _caller.keeps_to_pool, True
    try:
        yield
    finally:
        _caller.keeps_to_pool = before


@functools.cache
def _openmp_team(count: int) -> Team | None:
    entry = openmp.entry()
    return entry and Team(entry.fork, count, 0, entry.thread_number, entry.takes_kernel_third)


def torch_team(count: int) -> Team | None:
    """torch's threads, if usable. They spin after each operator, and would compete with our pool.

    A team of another size would make OpenMP stop and start threads; after `fork` it would hang.
    """
    if threads.is_forked() or _caller.keeps_to_pool or torch_threads() != count:
        return None
    return _openmp_team(count)


_own: dict[None, tuple[pool.Pool, Team]] = {}
"""The pool and its team, once there is one. A child needs its own: `fork` copies no threads."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own.clear)


def team_for(count: int, workers: int) -> Team:
    """The team for launches of so many `workers`, under a thread count of `count`."""
    if workers == 1:
        return ALONE
    if team := torch_team(count):
        return team
    if not _own:
        made = pool.Pool()
        _own.setdefault(None, (made, Team(pool.run_together.address(), 0, made.address)))
    helpers, own = _own[None]
    helpers.grow(workers - 1)
    return own


def backend(count: int) -> str:
    """Whose threads a call would run on."""
    return "PyTorch's OpenMP threads" if torch_team(count) else "own pool"
