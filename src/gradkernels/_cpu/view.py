"""The one type for a strided array in a kernel's memory."""

from collections.abc import Sequence
from typing import NamedTuple

from gradkernels._cpu.indexing import dot
from gradkernels._cpu.jit import Pointer

WIDTH, CHANNEL = 3, 4
"""The last two of an activation's five axes: samples, depth, height, width and channels."""


class View(NamedTuple):
    """A pointer with strides, in elements. It has no shape: whatever uses it is given the sizes."""

    memory: Pointer
    strides: tuple[int, ...]

    def offset(self, index: Sequence[int]) -> int:
        """The offset of the element at `index`, whose missing last coordinates are 0."""
        return dot(index, self.strides[: len(index)])

    def at(self, index: Sequence[int]) -> "View":
        """The part that starts at `index`."""
        return View(self.memory + self.offset(index), self.strides)
