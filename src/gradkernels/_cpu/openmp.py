"""The OpenMP runtime that torch computes on, and the CPUs that its threads may be bound to."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


@functools.cache
def _runtime() -> Any:
    """A library whose OpenMP functions are torch's, or None. Call it only once torch is loaded."""
    with contextlib.suppress(OSError, AttributeError, KeyError, TypeError):
        if sys.platform == "win32":
            return _if_loaded("libiomp5md.dll")
        own = ctypes.CDLL(sys.modules["torch._C"].__file__)
        if hasattr(own, "GOMP_parallel"):
            # On Linux a runtime in LD_PRELOAD goes first. macOS binds torch to the one it ships,
            # whatever other packages have loaded.
            first = own if sys.platform == "darwin" else ctypes.CDLL(None)
            return first if hasattr(first, "GOMP_parallel") else own
    return None


if sys.platform == "win32":

    def _if_loaded(name: str) -> Any:
        """The DLL of this name if it is loaded: Windows would not find it through torch's."""
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return ctypes.CDLL(name, handle=handle) if (handle := find(name)) else None


class Team(NamedTuple):
    """torch's OpenMP threads, as a way to run a compiled function on all of them."""

    run: Callable[[Any, Any], None]
    """Calls a C function with one pointer on each thread, and waits for them all."""
    thread_number: int
    """The address of `omp_get_thread_num`."""


@functools.cache
def team(threads: int) -> Team | None:
    """A team of torch's threads, or None if we cannot reach its OpenMP runtime."""
    runtime, pointer, integer = _runtime(), ctypes.c_void_p, ctypes.c_int
    if hasattr(runtime, "GOMP_parallel"):
        fork = runtime.GOMP_parallel
        fork.argtypes, fork.restype = (pointer, pointer, integer, integer), None

        def run(function: Any, argument: Any) -> None:
            fork(function, argument, threads, 0)

    elif hasattr(runtime, "_vcomp_fork"):  # What Microsoft's compiler calls.
        fork = runtime._vcomp_fork
        fork.argtypes, fork.restype = (integer, integer, pointer, pointer), None

        def run(function: Any, argument: Any) -> None:
            fork(True, 1, function, argument)  # On as many threads as torch has set.

    else:
        return None
    return Team(run, ctypes.cast(runtime.omp_get_thread_num, pointer).value or 0)


def places() -> set[int]:
    """The CPUs that `OMP_PROC_BIND` spreads threads over. It binds the main one to the first."""
    runtime: Any = "torch._C" in sys.modules and _runtime()
    cpus: set[int] = set()
    for place in range(runtime.omp_get_num_places() if runtime else 0):
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus
