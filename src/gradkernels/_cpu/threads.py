"""The threads that run kernels and compile them, and how they survive `fork` and Ctrl-C."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from gradkernels._core import cores
from gradkernels._core.settings import torch_threads
from gradkernels._cpu import openmp

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat."""


def _started_as_fork() -> bool:
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
        return sys.platform == "linux" and bool(int(flags) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


class _Job:
    """A call for another thread to make, unless it is withdrawn first."""

    def __init__(self, function: Any, argument: Any) -> None:
        self._call: tuple[Any, Any] | None = function, argument
        self._running = threading.RLock()

    def run(self) -> None:
        if self._call:
            with self._running:
                if call := self._call:
                    call[0](call[1])

    def withdraw(self) -> None:
        """Return once the job is over or can no longer begin.

        It may be repeated after Ctrl-C, even one that left the lock held, as Python 3.14 allows.
        """
        self._call = None
        with self._running:
            pass


def _started(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # The system allows no more, or the interpreter is shutting down.
        return False
    return True


def _cpus_for(threads: int) -> set[int]:
    """The CPUs for a helper thread; empty to leave it on those that it inherits from the caller.

    A caller that is pinned to too few would have its helpers take turns with it. They get all the
    CPUs that the process is known to have, which keeps them within what `taskset` allows.
    """
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) >= threads:
        return set()
    return cores.of_process() | openmp.places()


class _Pool:
    """Helper threads for all callers, as many as the widest call has needed.

    Ctrl-C can leave `concurrent.futures` with a lock held or with work that nobody waits for. The
    queue here is written in C, where it cannot strike.
    """

    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self._helpers: dict[int, threading.Thread] = {}

    def grow(self, wanted: int) -> int:
        """Start helpers up to `wanted`, as far as the system allows, and say how many there are."""
        for place in range(wanted if len(self._helpers) < wanted else 0):
            serve = functools.partial(self._serve, _cpus_for(wanted + 1))
            helper = threading.Thread(target=serve, name="gradkernels", daemon=True)
            has_started = False
            try:
                # `setdefault` lets one caller fill each place, with no lock to be left held.
                has_started = self._helpers.setdefault(place, helper) is helper and _started(helper)
            finally:
                if not has_started and self._helpers.get(place) is helper:
                    del self._helpers[place]
        return min(len(self._helpers), wanted)

    def _serve(self, cpus: set[int]) -> None:
        if cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)
        while True:
            self.jobs.get().run()


class _Process:
    """The pool and the compiler's lock. A child makes new ones, since `fork` copies no threads."""

    def __init__(self, forked: bool) -> None:
        self.forked = forked
        self.pool = _Pool()
        self.compiling = threading.RLock()


_process = _Process(_started_as_fork())


def _after_fork() -> None:
    global _process
    _process = _Process(forked=True)


if hasattr(os, "register_at_fork"):
    # Forking waits for a compilation, which would leave LLVM's own locks held in the child.
    os.register_at_fork(
        before=lambda: _process.compiling.acquire(),
        after_in_parent=lambda: _process.compiling.release(),
        after_in_child=_after_fork,
    )


def compiling() -> contextlib.AbstractContextManager[Any]:
    """The lock that lets one thread compile at a time."""
    return _process.compiling


def sheltered(action: Callable[[], T]) -> T:
    """Run `action` on a thread of its own, safe from `fork` and the main thread's signal handlers.

    An exception at the wrong line of llvmlite leaves its lock held, or frees an object twice.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def attempt(_: None) -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    job = _Job(attempt, None)
    shelter = threading.Thread(target=job.run, name="gradkernels compiler", daemon=True)
    with compiling():
        try:
            if _started(shelter):
                shelter.join()
            else:
                job.run()
        except BaseException:
            _withdraw_all([job])
            raise
    if errors:
        raise errors[0]
    return results[0]


class _Caller(threading.local):
    keeps_to_pool = False


_caller = _Caller()


@contextlib.contextmanager
def on_own_pool() -> Iterator[None]:
    """Keep this thread's kernels off OpenMP, which starts a new team for each calling thread."""
    before, _caller.keeps_to_pool = _caller.keeps_to_pool, True
    try:
        yield
    finally:
        _caller.keeps_to_pool = before


def torch_team(threads: int) -> openmp.Team | None:
    """torch's threads, if usable. They spin after each operator, and would compete with our pool.

    A team of another size would make OpenMP stop and start threads; after `fork` it would hang.
    """
    if _process.forked or _caller.keeps_to_pool or torch_threads() != threads:
        return None
    return openmp.team(threads)


def backend(threads: int) -> str:
    """A description of the threads that a call would run on."""
    return "PyTorch's OpenMP threads" if torch_team(threads) else "own pool"


def run_together(function: Any, argument: Any, workers: int) -> None:
    """Call `function(argument)` on this thread and the pool's, up to `workers` times in all."""
    pool = _process.pool
    jobs = [_Job(function, argument) for _ in range(pool.grow(workers - 1))]
    try:
        for job in jobs:
            pool.jobs.put(job)
        function(argument)
        for job in jobs:
            job.withdraw()
    except BaseException:
        _withdraw_all(jobs)
        raise


def _withdraw_all(jobs: list[_Job]) -> None:
    """Withdraw the jobs even through Ctrl-C: they use memory that the caller is about to free."""
    try:
        for job in jobs:
            job.withdraw()
    except BaseException:
        _withdraw_all(jobs)
        raise
