"""Where a direct forward's products read the source, and where they write the result.

A channels-last float32 tensor is already what the product wants. If no run meets its padding, it is
used *in place*, and has no copy in scratch.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._cpu.indexing import dot, grid
from gradkernels._cpu.jit import Pointer, Var, branch, loop, outlined, select, splat, when
from gradkernels._cpu.jit.values import constant
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.geometry import FeatureMap
from gradkernels._ops.convolution.cpu.patches import Patch, pack, pack_inside

AT_ONCE = 8
"""The offsets that one store writes to a table of rows: 64 bytes."""


def fits_in_place(tensor: FeatureMap) -> bool:
    """Whether packing it, or unpacking it, would only copy. An epilogue can work in place."""
    residual = tensor.finish and tensor.finish.residual
    is_plain = not (
        tensor.padded_axes or tensor.parts or (residual and not fits_in_place(residual))
    )
    return is_plain and tensor.channels_last and tensor.dtype is DType.FLOAT32


class Rows(NamedTuple):
    """A table of the offsets of a product's rows in one of its matrices."""

    offsets: Pointer
    strides: Shape
    """The matrix's strides between positions."""


@dataclass(frozen=True)
class Placed:
    """The source or the result, where the products meet it."""

    patch: Patch
    is_in_place: int
    """1 if the patch's storage is the tensor itself."""
    rows: Rows

    @property
    def is_float32(self) -> bool:
        """Whether the tensor and any residual are. If not, it is never in place."""
        residual = self.patch.epilogue and self.patch.epilogue.residual
        return all(it.memory.dtype is DType.FLOAT32 for it in (self.patch.tensor, residual) if it)

    def pack(self, origin: Shape, channels: tuple[int, int], with_zeros: int) -> None:
        """Fill the patch unless it is in place, and if `with_zeros` is 1, its padding too."""
        with when(self.is_in_place == 0):
            for is_padded in branch(with_zeros > 0):
                (pack if is_padded else pack_inside)(self.patch, origin, *channels)

    def start(self, origin: Shape, channel: int, corner: Shape = (0, 0, 0, 0)) -> Pointer:
        """The place of the position at `corner` of the brick at `origin`."""
        patch, within = self.patch, dot(corner, self.rows.strides)
        if not self.is_float32:
            return patch.packed + within
        own = patch.tensor.memory + (dot(origin, self.rows.strides) + channel)
        return own.moved(select(self.is_in_place > 0, own.address, patch.packed.address)) + within


@outlined
def list_rows(rows: Rows, sizes: Shape) -> None:
    """Fill the table for a box of positions, and repeat the last, as a product expects."""
    along, filled = constant(range(AT_ONCE), "i64") * rows.strides[WIDTH], Var(0)
    for index in grid(*sizes[:WIDTH]):
        for column in loop(0, sizes[WIDTH], AT_ONCE):
            first = dot((*index, column), rows.strides)
            rows.offsets.store(filled.value + column, splat(first, AT_ONCE) + along)
        filled.value += sizes[WIDTH]
    rows.offsets[filled.value] = dot([size - 1 for size in sizes], rows.strides)
