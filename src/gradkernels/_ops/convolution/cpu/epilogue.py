"""The epilogue: what a forward's sums go through as they are rounded and stored."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import grid, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    either,
    fma,
    loop,
    minimum,
    outlined,
    select,
    splat,
    vector_lanes,
)
from gradkernels._cpu.lanes import join, split
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.geometry import Finish
from gradkernels._ops.traced_activations import Activator

_ROWS_AT_ONCE = 4
"""The rows whose vectors are finished together. One alone would wait for each step of a sigmoid."""


@dataclass(frozen=True)
class Epilogue:
    """result = activation(sums · scale + shift + residual).

    It never reads what the result held before, so a call may start again.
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

    def store(
        self, sums: View, result: View, residual: View | None, sizes: Shape, first: int
    ) -> None:
        """Finish a box of sums, which starts at channel `first`, and store it in `result`.

        That is one pass along the sums' innermost axis, the channels or else the width. A residual
        or a result that is not float32 and dense along that axis goes through scratch.
        """
        is_planar = sums.strides[CHANNEL] > 1

        def suits(tensor: View) -> Any:
            step = select(is_planar, tensor.strides[WIDTH], tensor.strides[CHANNEL])
            return tensor.memory.dtype is DType.FLOAT32 and step == 1

        def unless_moved(tensor: View, scratch: View) -> View:
            pair = ((it.memory.integer(), it.strides) for it in (tensor, scratch))
            address, strides = either(suits(tensor), *pair)
            return View(Pointer.to(DType.FLOAT32, address), strides)

        if residual and self.addends:
            addends = View(self.addends, sums.strides)
            for is_used in branch(suits(residual)):
                if not is_used:
                    move(residual, addends, sizes)
            residual = unless_moved(residual, addends)
        self.finish(sums, unless_moved(result, sums), residual, sizes, first)
        for is_stored in branch(suits(result)):
            if not is_stored:
                move(sums, result, sizes)

    def finish(
        self, sums: View, result: View, residual: View | None, sizes: Shape, first: int
    ) -> None:
        """`store`, for float32 boxes that are dense along one axis. `result` may be `sums`."""
        affine = tuple(vector + first for vector in self.affine)
        _finish(self.activator, (sums, result, residual), affine, sizes)


@outlined
def _finish(
    activator: Activator, boxes: tuple[Any, ...], affine: tuple[Pointer, ...], sizes: Shape
) -> None:
    """result = activation(sums · scale + shift + residual), for `boxes` of those three."""
    is_planar = boxes[0].strides[CHANNEL] > 1

    def innermost_last(values: Shape) -> Shape:
        width_last = values[CHANNEL], *values[:CHANNEL]
        return tuple(select(is_planar, *pair) for pair in zip(width_last, values, strict=True))

    views = [box and View(box.memory, innermost_last(box.strides)) for box in boxes]
    *outer, height, rows, length = innermost_last(sizes)
    adjoin = functools.reduce(
        operator.and_, [it.strides[2] == rows * it.strides[3] for it in views if it]
    )
    height, rows = select(adjoin, 1, height), select(adjoin, height * rows, rows)
    for activation in activator.chosen():
        for index in grid(*outer, height):
            for first in loop(0, rows, _ROWS_AT_ONCE):
                own = [minimum(first + i, rows - 1) for i in range(_ROWS_AT_ONCE)]
                sums, results, residuals = (
                    [view.at((*index, row)).memory for row in own] if view else [] for view in views
                )
                for offset, count in vectors(length):
                    z = Var(join([row.load(offset, count) for row in sums]))
                    for of_row in branch(is_planar) if affine else ():
                        terms = (
                            splat(it[index[0]]) if of_row else it.load(offset, count)
                            for it in affine
                        )
                        z.value = fma(z.value, *(join([it] * _ROWS_AT_ONCE) for it in terms))
                    if residuals:
                        z.value += join([row.load(offset, count) for row in residuals])
                    values = split(activation.apply(z.value), vector_lanes())
                    for row, value in zip(results, values, strict=True):
                        row.store(offset, value, count)
