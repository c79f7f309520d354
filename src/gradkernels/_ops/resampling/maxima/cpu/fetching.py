"""Prefetching, for kernels that read several rows at once and so outrun the processor's own."""

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._cpu.jit import Pointer

_CELLS_AHEAD = 1024
_WINDOWS_AHEAD = 256
"""In elements: what a core gets through while memory answers."""


def _fetch(array: Pointer, offset: int, count: int, level: int) -> None:
    for element in range(0, count, CACHE_LINE // array.dtype.size):
        array.prefetch(offset + element, level)


def fetch_cells(x: Pointer, offset: int, count: int) -> None:
    """For a loop that reads `count` elements at each `offset`."""
    _fetch(x, offset + _CELLS_AHEAD, count, level=2)


def fetch_windows(dy: Pointer, indices: Pointer, offset: int, count: int) -> None:
    """For a loop that reads `count` elements of both at each `offset`."""
    for array in dy, indices:
        _fetch(array, offset + _WINDOWS_AHEAD, count, level=1)
