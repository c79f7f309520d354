"""The one type for a strided array in a kernel's memory."""

from collections.abc import Sequence
from typing import NamedTuple

from gradkernels._cpu.indexing import dot
from gradkernels._cpu.jit import Pointer

WIDTH, CHANNEL = 3, 4
"""An activation has five axes: samples, depth, height, width and channels."""


class View(NamedTuple):
    """Memory and its strides. Whatever works on a box of it is given the box's sizes."""

    memory: Pointer
    strides: tuple[int, ...]

    def offset(self, index: Sequence[int]) -> int:
        """Of an element; missing coordinates are 0."""
        return dot(index, self.strides[: len(index)])

    def at(self, index: Sequence[int]) -> "View":
        """The part that starts at `index`."""
        return View(self.memory + self.offset(index), self.strides)
