"""A problem: what to compute, validated once, apart from where and how the data is stored."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType


class Port(NamedTuple):
    """One input or result of a problem."""

    name: str
    shape: Shape
    """The array's shape, with the axes in the caller's order."""
    channel_axis: int | None = None
    """The channels' axis in an activation or its gradient. Kernels see other arrays in C order."""
    batch_axes: int = 1
    other_type: DType | None = None
    """A type that an input may have instead of the call's, or that a result has by default."""
    typed_like: str | None = None
    """The input whose type a result takes by default."""
    read: bool = True
    """Whether the values are read; if not, the input only lends its shape."""
    why: str = ""
    """Where the shape comes from, for the error that refuses another."""
    holds_indices: bool = False
    """Whether it is int64 whatever the call's type, and so has no gradient."""

    @property
    def spatial(self) -> Shape:
        """An activation's sizes along the axes other than batch and channels."""
        return tuple(self.shape[axis] for axis in self.order(False)[self.batch_axes + 1 :])

    def order(self, channels_last: bool) -> Shape:
        """The axes from outermost to innermost in the given layout."""
        return _order(len(self.shape), self.channel_axis, self.batch_axes, channels_last)


@functools.cache
def _order(rank: int, channel_axis: int | None, batch_axes: int, channels_last: bool) -> Shape:
    axes = list(range(rank))
    if channel_axis is not None:
        axes.remove(channel_axis)
        axes.insert(len(axes) if channels_last else batch_axes, channel_axis)
    return tuple(axes)


class Problem(ABC):
    """The base of the operators' frozen, hashable problem classes."""

    mixes_layouts: ClassVar[bool] = False
    """Whether the kernels take each activation in a layout of its own."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Port]:
        """The arrays that a call passes. The first sets the call's type."""

    @property
    @abstractmethod
    def results(self) -> Sequence[Port | None]:
        """The arrays that a call returns; None for one that was not asked for."""

    @property
    def flops(self) -> int:
        """Operations of the direct algorithm, or 0 where memory traffic sets the limit."""
        return 0

    @property
    def takes_hifloat8(self) -> bool:
        """Whether the inputs may be HiFloat8."""
        return False

    @property
    def past_limit(self) -> tuple[str, object, str] | None:
        """The arguments for `invalid`, if the problem is past the top-level function's limits."""
        return None
