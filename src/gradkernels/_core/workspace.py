"""Scratch memory for calls that bring none."""

import mmap
import threading

import numpy as np

from gradkernels._core import limits
from gradkernels._core.arrays import CACHE_LINE, Array, NumpyArray, empty_bytes, prefer_huge_pages
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._core.optional import loaded_torch

_KEPT_BYTES = 256 << 20
"""The largest workspace that a thread keeps between calls, so that its pages stay mapped."""

_SMALLEST_MAPPED = 1 << 20

_ALWAYS_FITS = 16 << 20
"""Bytes up to which the limits are not read: Python and NumPy take more themselves."""

_kept = threading.local()


def whole_lines(size: int) -> int:
    """`size` bytes, rounded up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def _mapped(size: int) -> NumpyArray:
    """A block of `size` bytes. A large one is mapped, since it would fragment the heap."""
    if size < _SMALLEST_MAPPED:
        return empty_bytes(size)
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate a workspace of {size} bytes") from error
    block = np.frombuffer(pages, np.uint8)
    prefer_huge_pages(block.ctypes.data, size)
    return block


def borrow(size: int) -> tuple[NumpyArray, int]:
    """At least `size` bytes and their address, the caller's alone until `give_back`."""
    block: tuple[NumpyArray, int] | None = _kept.__dict__.pop("block", None)
    if block is None or len(block[0]) < size:
        del block  # Free the old one first.
        memory = _mapped(size)
        return memory, memory.ctypes.data
    return block


def give_back(block: tuple[NumpyArray, int]) -> None:
    """Keep a borrowed block for this thread's next call."""
    if len(block[0]) <= _KEPT_BYTES:
        _kept.block = block


def on_device(size: int, device: str) -> tuple[Array, int]:
    """`size` bytes from torch's allocator, and their address.

    They may be dropped once the work is queued: that allocator reuses memory in stream order, and
    keeps what a CUDA graph captured for as long as the graph lives.
    """
    if size == 0:
        return None, 0
    block = loaded_torch().empty(size, dtype=loaded_torch().uint8, device=device)
    return block, block.data_ptr()


def check_fits(what: str, size: int) -> None:
    """Refuse to allocate more than the process may have."""
    if size > _ALWAYS_FITS and size > (limit := limits.memory()).size:
        raise InvalidArgumentError(
            f"{what} must fit in the {limit.size / 2**30:.1f} GiB of memory that {limit.source}, "
            f"but would take {size / 2**30:.3g} GiB"
        )
