"""The pass that divides each element of a box by its own divisor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import covering_vectors, grid
from gradkernels._cpu.jit import Pointer, loop, outlined
from gradkernels._cpu.program import table
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.resampling.bands import Separable

_BYTES_AHEAD = 2048
"""The prefetch distance. Divisions are so slow that the processor reaches the next loads late."""


@dataclass(frozen=True)
class DivisorTables:
    """A map's divisors along depth, height and width, in a kernel's memory."""

    depth: Pointer
    height: Pointer
    width: Pointer
    by_rows: bool
    """Whether `inner` is so short that vectors run along rows. `width` then repeats for it."""
    of_source: bool

    @staticmethod
    def of(mapping: Separable) -> "DivisorTables | None":
        if (division := mapping.division) is None:
            return None
        depth, height, width = division.divisors
        by_rows = mapping.inner < target.current().lanes
        along = depth, height, np.repeat(width, mapping.inner if by_rows else 1)
        first, second, third = (table(divisors, DType.FLOAT32) for divisors in along)
        return DivisorTables(first, second, third, by_rows, division.of_source)

    @outlined
    def divide(self, corner: tuple[int, ...], source: View, result: View, sizes: Shape) -> None:
        """result = source / divisor, for boxes that start at `corner` of the whole array."""
        width, inner = sizes[WIDTH:]

        def one_vector(old: Pointer, divisor: Any, new: Pointer, count: int | None) -> None:
            if self.of_source:
                old.prefetch(_BYTES_AHEAD // old.dtype.size)
            new.store(0, old.load(0, count) / divisor, count)

        for index in grid(*sizes[:WIDTH]):
            old, new = (view.at(index).memory for view in (source, result))
            factor = self.depth[corner[1] + index[1]] * self.height[corner[2] + index[2]]
            if self.by_rows:
                for offset, count in covering_vectors(width * inner):
                    divisor = self.width.load(corner[WIDTH] * inner + offset, count) * factor
                    one_vector(old + offset, divisor, new + offset, count)
            else:
                for column in loop(width):
                    divisor = self.width[corner[WIDTH] + column] * factor
                    here = old + column * source.strides[WIDTH]
                    there = new + column * result.strides[WIDTH]
                    for offset, count in covering_vectors(inner):
                        one_vector(here + offset, divisor, there + offset, count)
