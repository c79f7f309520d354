"""What a forward's sums go through in scratch, before they are rounded and stored."""

from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import grid, vectors
from gradkernels._cpu.jit import Pointer, branch, fma, outlined, select, splat
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.geometry import Finish
from gradkernels._ops.traced_activations import Activator


@dataclass(frozen=True)
class Epilogue:
    """sums = activation(sums · scale + shift + residual).

    It never reads the result, so a row may be stored twice, and a call may start again.
    """

    activator: Activator
    residual: View | None
    addends: Pointer | None
    """Scratch for a box of the residual, laid out like the sums."""
    affine: tuple[Pointer, ...]
    """The scale and the shift of each channel, or neither."""

    @staticmethod
    def of(memory: Memory, finish: Finish, size: int) -> "Epilogue":
        """Lay out the epilogue of a patch of `size` elements."""
        activator, residual = Activator.of(finish.activation), finish.residual
        affine = (memory.array("scale"), memory.array("shift")) if finish.is_scaled else ()
        if residual is None:
            return Epilogue(activator, None, None, affine)
        view = View(memory.array(residual.name), residual.strides)
        return Epilogue(activator, view, memory.scratch(size), affine)

    def apply(self, sums: View, residual: View | None, sizes: Shape, channel: int) -> None:
        """Change a box of sums in place. It starts at `channel`, and `residual` where it does."""
        if self.affine:
            scale, shift = self.affine
            _scale(sums, scale + channel, shift + channel, sizes)
        if residual and self.addends:
            move(residual, View(self.addends, sums.strides), sizes)
        _activate(self.activator, sums, self.addends, sizes)


@outlined
def _scale(sums: View, scale: Pointer, shift: Pointer, sizes: Shape) -> None:
    def change(row: Pointer, offset: int, count: int | None, factor: Any, addend: Any) -> None:
        row.store(offset, fma(row.load(offset, count), factor, addend), count)

    for is_planar in branch(sums.strides[CHANNEL] > 1):
        if is_planar:
            for *index, channel in grid(*sizes[:WIDTH], sizes[CHANNEL]):
                row = sums.at((*index, 0, channel)).memory
                for offset, count in vectors(sizes[WIDTH]):
                    change(row, offset, count, splat(scale[channel]), splat(shift[channel]))
        else:
            for position in grid(*sizes[:CHANNEL]):
                for offset, count in vectors(sizes[CHANNEL]):
                    affine = scale.load(offset, count), shift.load(offset, count)
                    change(sums.at(position).memory, offset, count, *affine)


@outlined
def _activate(activator: Activator, sums: View, addends: Pointer | None, sizes: Shape) -> None:
    """Add and activate row by row, along the channels or the width. Adjoining rows are one."""
    is_planar = sums.strides[CHANNEL] > 1

    def innermost_last(values: Shape) -> Shape:
        width_last = values[CHANNEL], *values[:CHANNEL]
        return tuple(select(is_planar, *pair) for pair in zip(width_last, values, strict=True))

    box = View(sums.memory, innermost_last(sums.strides))
    *outer, rows, length = innermost_last(sizes)
    joined = box.strides[-2] == length
    rows, length = select(joined, 1, rows), select(joined, rows * length, length)
    for activation in activator.chosen():
        for index in grid(*outer, rows):
            first = box.offset(index)
            for offset, count in vectors(first + length, first):
                z = box.memory.load(offset, count)
                z = z + addends.load(offset, count) if addends else z
                box.memory.store(offset, activation.apply(z), count)
