"""Ways to store a NumPy array. Gaps hold NaN, so that reading one shows in the result."""

import math
import mmap
import os

import numpy as np

NAN_BYTE = 0xFF
"""Any of the float types is NaN when all its bytes are this."""

_GUARD_BYTE = 0xA5
_GUARD_BYTES = 1024


def nans(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    return np.full(size, NAN_BYTE, np.uint8).view(dtype).reshape(shape)


def untouched(shape, dtype, writable=True):
    """Zeros that take no memory until they are written. Read-only ones may exceed all memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if os.name == "posix":
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    else:
        pages = mmap.mmap(-1, size)
    return np.frombuffer(pages, dtype).reshape(shape)


class Fenced:
    """`size` bytes of NaN between two guard bands, starting `offset` bytes into a cache line."""

    def __init__(self, size, offset=0, guard=_GUARD_BYTE):
        block = np.full(size + 2 * _GUARD_BYTES + 128, guard, np.uint8)
        start = _GUARD_BYTES + -(block.ctypes.data + _GUARD_BYTES) % 64 + offset
        self.address = block.ctypes.data + start
        self._memory = block[start : start + size]
        self._memory[:] = NAN_BYTE
        self._guard, self._bands = guard, (block[:start], block[start + size :])

    def array(self, shape, dtype, strides):
        return np.ndarray(shape, dtype, self._memory, 0, strides)

    def intact(self):
        return all((band == self._guard).all() for band in self._bands)


def _holding(values, view):
    view[...] = values
    return view


def among_nans(array, nan_byte=NAN_BYTE):
    """A copy of a gapless array, off any vector boundary, with NaN before and after it."""
    memory = Fenced(array.nbytes, array.itemsize, nan_byte)
    return _holding(array, memory.array(array.shape, array.dtype, array.strides))


def in_order(array, order):
    """Gapless, with the axes in `order` from the outermost."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def permuted(array):
    return in_order(array, np.roll(np.arange(array.ndim), 2))


def sliced(array):
    """The last axis has a stride of two elements."""
    return _holding(array, nans((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[..., ::2])


def cropped(array):
    """The interior of a larger array."""
    larger = nans([size + 2 for size in array.shape], array.dtype)
    return _holding(array, larger[(slice(1, -1),) * array.ndim])


def negative(array):
    return np.flip(np.flip(array).copy())


def expanded(array):
    """All strides are zero, so the values change to the first one."""
    return np.broadcast_to(array[(slice(1),) * array.ndim], array.shape)


def broadcast(array):
    """The first axis has stride zero, so the values change to those of its first entry."""
    return np.broadcast_to(array[:1], array.shape)


def unaligned(array):
    return _holding(array, Fenced(array.nbytes, 1).array(array.shape, array.dtype, None))


def byte_swapped(array):
    return array.byteswap().view(array.dtype.newbyteorder())


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def memory_mapped(array, path):
    """A read-only mapping of a new file, which a stray write would crash on."""
    path.write_bytes(array.tobytes())
    return np.memmap(path, array.dtype, "r", shape=array.shape)


def far_batch(array):
    """Samples lie 2**31 + 64 elements apart."""
    step, sample = 2**31 + 64, np.ascontiguousarray(array[0])
    memory = untouched(((len(array) - 1) * step + sample.size,), array.dtype)
    strides = (step * array.itemsize, *sample.strides)
    return _holding(array, np.ndarray(array.shape, array.dtype, memory, 0, strides))


WRITABLE = {
    "fortran": np.asfortranarray,
    "permuted": permuted,
    "sliced": sliced,
    "cropped": cropped,
    "negative": negative,
    "unaligned": unaligned,
    "byte-swapped": byte_swapped,
}
READABLE = WRITABLE | {"expanded": expanded, "broadcast": broadcast, "read-only": read_only}
