"""Calling LLVM safely. It ends the process where other libraries would raise an error.

So whatever it needs from the system is tried first: address space, and executable memory.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any, TypeVar

from gradkernels._core.errors import UnavailableError
from gradkernels._cpu import threads

T = TypeVar("T")

_LIBRARY_BYTES = 160 << 20
"""The address space that LLVM's shared library takes."""

_WORKING_BYTES = 128 << 20
"""The address space for compiling: glibc maps so much for a thread's heap, twice LLVM's need."""


def _check_room(size: int) -> None:
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise UnavailableError(
            "too little memory for the compiler",
            f"It needs {size >> 20} MiB of address space free: raise `ulimit -v` or `ulimit -d`",
        ) from None


def _check_executable_memory() -> None:
    """Raise `UnavailableError` unless a page can be made executable, as a kernel's must be."""
    if not hasattr(mmap, "PROT_EXEC"):
        return
    with mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        rights = mmap.PROT_READ | mmap.PROT_EXEC
        if ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), rights):
            raise UnavailableError(
                "executable memory is forbidden",
                "Kernels are compiled as the process runs, so lift the policy that forbids it, "
                "such as systemd's MemoryDenyWriteExecute or SELinux's execmem",
            )


@functools.cache
def binding() -> Any:
    """`llvmlite.binding`, which is loaded on first use."""
    _check_room(_LIBRARY_BYTES + _WORKING_BYTES)
    import llvmlite.binding

    return llvmlite.binding


def check_available() -> None:
    """Raise `UnavailableError` unless LLVM can compile and load a kernel now."""
    _check_room(_WORKING_BYTES)
    _check_executable_memory()


def call(action: Callable[[Any], T]) -> T:
    """Apply `action` to `llvmlite.binding` if LLVM can run, safe from `fork` and signals."""
    check_available()
    return threads.sheltered(lambda: action(binding()))
