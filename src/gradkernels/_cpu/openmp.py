"""The OpenMP runtime that torch computes on, and the CPUs that its threads may be bound to."""

import contextlib
import ctypes
import functools
import sys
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


class Entry(NamedTuple):
    """The addresses of the functions that run a C function with one pointer on torch's threads."""

    fork: int
    takes_kernel_third: bool
    """Whether `fork` is what Microsoft's compiler calls, and not `GOMP_parallel`."""
    thread_number: int
    """The address of `omp_get_thread_num`."""


@functools.cache
def entry() -> Entry | None:
    """The way into torch's OpenMP runtime, or None if we cannot reach it."""
    for name in "GOMP_parallel", "_vcomp_fork":
        if hasattr(runtime := _runtime(), name):
            functions = getattr(runtime, name), runtime.omp_get_thread_num
            fork, number = (ctypes.cast(it, ctypes.c_void_p).value or 0 for it in functions)
            return Entry(fork, name == "_vcomp_fork", number)
    return None


def places() -> set[int]:
    """The CPUs that `OMP_PROC_BIND` spreads threads over. It binds the main one to the first."""
    runtime: Any = "torch._C" in sys.modules and _runtime()
    cpus: set[int] = set()
    for place in range(runtime.omp_get_num_places() if runtime else 0):
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus
