"""The problems of max pooling: finding each window's winner, and moving values to or from those.

A *cell* is a position of x. Its index counts the cells of one sample and channel, in row-major
order, whatever the layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.caching import cached_property
from gradkernels._core.errors import IndexOutOfRangeError, named
from gradkernels._core.problem import Port, Problem
from gradkernels._ops.resampling.formats import Dimensions

NO_CELL = -1
"""The index of a window whose taps all miss x. No gradient passes through it."""

_POOLED = "that of pooling {} with this {}, stride, padding, dilation and {}".format(
    *map(named, ("x", "kernel_size", "ceil_mode"))
)


class Axis(NamedTuple):
    """An axis of max pooling. Tap i of window j lies at j · stride - padding + i · dilation."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """The distance from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def overlap(self) -> int:
        """The most windows that have a cell between their first tap and their last."""
        return min(self.output, self.reach // self.stride + 1)


@dataclass(frozen=True)
class Windows(Problem):
    """The base of max pooling's problems: x, and the windows along each of its spatial axes."""

    x: Dimensions
    axes: tuple[Axis, ...]

    @property
    def cells(self) -> int:
        return math.prod(self.x.spatial)

    def out_of_range(self) -> IndexOutOfRangeError:
        """The error for an index that is neither a cell's nor `NO_CELL`."""
        return IndexOutOfRangeError(
            f"{named('indices')} must be in [0, {self.cells}), the positions in a channel of "
            f"{named('x')}, or {NO_CELL} for none; but at least one is not"
        )

    def _of_cells(self, name: str, read: bool = True) -> Port:
        return self.x.port(name, self.x.spatial, read=read)

    def _of_windows(self, name: str) -> Port:
        sizes = [axis.output for axis in self.axes]
        return self.x.port(name, sizes, why=_POOLED, holds_indices=name == "indices")


@dataclass(frozen=True)
class Maxima(Windows):
    """The forward: each window's maximum and, if asked, its index."""

    return_indices: bool

    @property
    def comparisons(self) -> int:
        """An upper bound on the comparisons: one for each tap of each window."""
        taps = math.prod(axis.output * axis.kernel for axis in self.axes)
        return math.prod(self.x.batch) * self.x.channels * taps

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return (self._of_cells("x"),)

    @cached_property
    def results(self) -> Sequence[Port]:
        return tuple(map(self._of_windows, ("y", "indices") if self.return_indices else ("y",)))


@dataclass(frozen=True)
class Gradient(Windows):
    """The gradient: each window's dy is added to the cell that its index names."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        original = self._of_cells("x", read=False)
        return self._of_windows("grad_output"), self._of_windows("indices"), original

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._of_cells("dx"),)


@dataclass(frozen=True)
class Lookup(Windows):
    """The gradient's transpose: each window takes the cell that its index names."""

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return self._of_cells("x"), self._of_windows("indices")

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._of_windows("y"),)
