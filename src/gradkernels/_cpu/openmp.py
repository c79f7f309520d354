"""The OpenMP runtime that torch computes on, and the CPUs that its threads may be bound to."""

import contextlib
import ctypes
import functools
import sys
from typing import Any, NamedTuple


@functools.cache
def _runtime() -> Any:
    """A library whose OpenMP functions are torch's, or None. Call it only once torch is loaded.

    As for the dynamic linker, a runtime in `LD_PRELOAD` goes before the one that torch ships.
    """
    with contextlib.suppress(OSError, AttributeError, KeyError, TypeError):
        own = ctypes.CDLL(sys.modules["torch._C"].__file__)
        if hasattr(own, "GOMP_parallel"):
            everything = ctypes.CDLL(None)
            return everything if hasattr(everything, "GOMP_parallel") else own
    return None


class Team(NamedTuple):
    """torch's threads."""

    run: Any
    """`GOMP_parallel(function, argument, threads, 0)`."""
    thread_number: int
    """The address of `omp_get_thread_num`."""


@functools.cache
def team() -> Team | None:
    """None if torch does not compute on an OpenMP runtime that we can reach."""
    if not (runtime := _runtime()):
        return None
    run = runtime.GOMP_parallel
    run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    run.restype = None
    return Team(run, ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p).value or 0)


def places() -> set[int]:
    """The CPUs that `OMP_PROC_BIND` spreads threads over. It binds the main one to the first."""
    runtime: Any = "torch._C" in sys.modules and _runtime()
    cpus: set[int] = set()
    for place in range(runtime.omp_get_num_places() if runtime else 0):
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus
