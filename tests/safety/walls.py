"""Memory that lies against pages which cannot be touched."""

import ctypes
import mmap

import numpy as np

from tests.support.storage import NAN_BYTE

_MARGIN = 256 * mmap.PAGESIZE
"""Wide enough that a stray row or plane lands in it too."""


def walled(size, at_end):
    """`size` bytes of NaN that start, or end, where inaccessible memory does."""
    inside = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * _MARGIN, flags=mmap.MAP_PRIVATE), np.uint8)
    for wall in memory[:_MARGIN], memory[-_MARGIN:]:
        protect(wall, 0)
    memory = memory[_MARGIN:-_MARGIN]
    memory[:] = NAN_BYTE
    return memory[inside - size :] if at_end else memory[:size]


def protect(pages, access):
    """Set the access to every page that an array of bytes touches."""
    start, skipped = pages.ctypes.data, pages.ctypes.data % mmap.PAGESIZE
    span = ctypes.c_void_p(start - skipped), ctypes.c_size_t(pages.nbytes + skipped)
    assert ctypes.CDLL(None).mprotect(*span, access) == 0
