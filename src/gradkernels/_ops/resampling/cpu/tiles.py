"""Any separable map, as a pass along each axis of a cache-sized tile.

The first pass reads the source, the last writes the result, once, and those between stay in two
scratch buffers. Axes that shrink go first and axes that grow go last, so that the width pass, the
dearest, meets the least data.
"""

from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import ceil_div, dense_strides, unravel
from gradkernels._cpu.jit import Const, Pointer, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.view import WIDTH, View
from gradkernels._ops.resampling.bands import Division
from gradkernels._ops.resampling.cpu import passes
from gradkernels._ops.resampling.cpu.division import DivisorTables, divide
from gradkernels._ops.resampling.cpu.passes import BandTables
from gradkernels._ops.resampling.cpu.width import LongRuns, LongWindows, Turntable


@dataclass(frozen=True)
class SeparableTiles(Kernel):
    """A task is one tile of the result."""

    source: View
    result: View
    sizes: Shape
    """Of the result."""
    tile: tuple[int, ...]
    order: Const[tuple[int, ...]]
    taps: tuple[BandTables, ...]
    """For each axis in `order`."""
    buffers: tuple[Pointer, Pointer]
    narrow: Turntable | LongWindows | LongRuns | None
    """The way along the width, if `inner` is shorter than a vector."""
    divisors: DivisorTables | None

    def run(self, task: int) -> None:
        extent = self.sizes
        counts = [ceil_div(size, step) for size, step in zip(extent, self.tile, strict=True)]
        corner = [i * step for i, step in zip(unravel(task, counts[1:]), self.tile, strict=True)]
        tile = [minimum(s, n - c) for s, n, c in zip(self.tile, extent, corner, strict=True)]
        origin, sizes, windows = list(corner), list(tile), {}
        axis: int | None
        for axis, taps in zip(self.order, self.taps, strict=True):
            windows[axis] = passes.Windows(taps, corner[axis], tile[axis])
            origin[axis], sizes[axis] = windows[axis].sources()
        box = self.source.at(origin)
        sequence = sequence_of_passes(self.order, self.divisors)
        for number, axis in enumerate(sequence):
            if axis is not None:
                sizes[axis] = tile[axis]
            if number == len(sequence) - 1:
                following = self.result.at(corner)
            else:
                following = View(self.buffers[number % 2], dense_strides(sizes))
            if axis is None:
                assert self.divisors is not None
                divide(
                    self.divisors, tuple(corner if number else origin), box, following, tuple(sizes)
                )
            elif axis == WIDTH and self.narrow:
                self.narrow.apply(windows[axis], box, following, tuple(sizes))
            else:
                passes.along_rows(windows[axis], axis, box, following, tuple(sizes))
            box = following


def sequence_of_passes(
    order: tuple[int, ...], division: Division | DivisorTables | None
) -> tuple[int | None, ...]:
    """The axis of each pass, and None for the division."""
    if division is None:
        return order
    return (None, *order) if division.of_source else (*order, None)
