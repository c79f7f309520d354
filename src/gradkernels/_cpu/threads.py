"""Running one compiled function on several threads at once."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat."""


def _started_as_fork() -> bool:
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


class _Process:
    """What a child must not inherit: after `fork`, the parent's threads are gone."""

    def __init__(self, forked: bool) -> None:
        self.forked = forked
        self.pool = ThreadPoolExecutor(1024, "gradkernels")  # It starts threads only on demand.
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


@functools.cache
def _torch_openmp() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that torch's extension module is linked to, or None."""
    try:
        parallel = ctypes.CDLL(sys.modules["torch._C"].__file__).GOMP_parallel
    except (OSError, AttributeError, KeyError):
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel


def _borrowable(threads: int) -> Any:
    """torch's threads spin after each of its operators and would compete with a pool of ours.

    A team of another size would make OpenMP stop and start threads; after `fork` it would hang.
    """
    torch = sys.modules.get("torch")
    if torch is None or _process.forked or torch.get_num_threads() != threads:
        return None
    return _torch_openmp()


def backend(threads: int) -> str:
    """Whose threads a call would run on."""
    return "PyTorch's OpenMP threads" if _borrowable(threads) else "own pool"


def run_together(function: Any, argument: Any, workers: int, threads: int) -> None:
    """Call `function(argument)` on this thread and others, and return when all calls have.

    Any number of calls up to `threads` may happen; `workers` of them find work.
    """
    if parallel := _borrowable(threads):
        parallel(function, argument, threads, 0)
        return
    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start; this one does it all.
            for _ in range(workers - 1):
                helpers.append(_process.pool.submit(function, argument))
    finally:
        # Even on Ctrl-C, the helpers must be done with the caller's memory before it is freed.
        try:
            function(argument)
        finally:
            _finish(helpers)


def _finish(helpers: list[Future[None]]) -> None:
    try:
        wait([helper for helper in helpers if not helper.cancel()])
    except BaseException:
        _finish(helpers)
        raise
