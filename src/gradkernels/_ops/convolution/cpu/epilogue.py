"""What a forward's sums go through in scratch, before they are rounded and stored."""

from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import grid, vectors
from gradkernels._cpu.jit import Pointer, outlined, select
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import CHANNEL, View
from gradkernels._ops.activating import Activator
from gradkernels._ops.convolution.cpu.geometry import Finish


@dataclass(frozen=True)
class Epilogue:
    """sums = activation(sums + residual).

    It never reads the result, so a row may be stored twice, and a call may start again.
    """

    activator: Activator
    residual: View | None
    addends: Pointer | None
    """Scratch for a box of the residual, laid out like the sums."""

    @staticmethod
    def of(memory: Memory, finish: Finish, size: int) -> "Epilogue":
        """For a patch of `size` elements."""
        activator, residual = Activator.of(finish.activation), finish.residual
        if residual is None:
            return Epilogue(activator, None, None)
        view = View(memory.array(residual.name), residual.strides)
        return Epilogue(activator, view, memory.scratch(size))

    def apply(self, sums: View, residual: View | None, sizes: Shape) -> None:
        """Change a box of sums in place. `residual` starts at the same element."""
        if residual and self.addends:
            move(residual, View(self.addends, sums.strides), sizes)
        _activate(self.activator, sums, self.addends, sizes)


@outlined
def _activate(activator: Activator, sums: View, addends: Pointer | None, sizes: Shape) -> None:
    """Row by row along the channels or the width. Rows that follow each other are one."""
    is_planar = sums.strides[CHANNEL] > 1

    def innermost_last(values: Shape) -> Shape:
        width_last = values[CHANNEL], *values[:CHANNEL]
        return tuple(select(is_planar, *pair) for pair in zip(width_last, values, strict=True))

    box, (*outer, rows, length) = (
        View(sums.memory, innermost_last(sums.strides)),
        innermost_last(sizes),
    )
    joined = box.strides[-2] == length
    rows, length = select(joined, 1, rows), select(joined, rows * length, length)
    for activation in activator.chosen():
        for index in grid(*outer, rows):
            first = box.offset(index)
            for offset, count in vectors(first + length, first):
                z = box.memory.load(offset, count)
                z = z + addends.load(offset, count) if addends else z
                box.memory.store(offset, activation.apply(z), count)
