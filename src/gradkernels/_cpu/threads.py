"""The thread that compiles kernels, and how it survives `fork` and Ctrl-C."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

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
    """An action for another thread to take, unless it is withdrawn first."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._running = threading.RLock()

    def run(self) -> None:
        with self._running:
            if action := self._action:
                action()

    def withdraw(self) -> None:
        """Return once the job is over or can no longer begin, even through a further Ctrl-C."""
        try:
            self._action = None
            with self._running:
                pass
        except BaseException:
            self.withdraw()
            raise


def started(thread: threading.Thread) -> bool:
    """Start a thread, and say whether that was possible."""
    try:
        thread.start()
    except RuntimeError:  # The system allows no more, or the interpreter is shutting down.
        return False
    return True


class _Process:
    """The compiler's lock. A child makes a new one, since `fork` copies no threads."""

    def __init__(self, forked: bool) -> None:
        self.forked = forked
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


def is_forked() -> bool:
    """Whether this process is a copy of another, made by `fork`."""
    return _process.forked


def compiling() -> contextlib.AbstractContextManager[Any]:
    """The lock that lets one thread compile at a time.

    Python 3.14 can raise a Ctrl-C between a `with` statement's taking a lock and its body. That
    leaves any lock held, and this one would then stop other threads at their next new plan.
    """
    return _process.compiling


def sheltered(action: Callable[[], T]) -> T:
    """Run `action` on a thread of its own, safe from `fork` and the main thread's signal handlers.

    An exception at the wrong line of llvmlite leaves its lock held, or frees an object twice.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    job = _Job(attempt)
    shelter = threading.Thread(target=job.run, name="gradkernels compiler", daemon=True)
    with compiling():
        try:
            if started(shelter):
                shelter.join()
            else:
                job.run()
        except BaseException:
            job.withdraw()
            raise
    if errors:
        raise errors[0]
    return results[0]
