"""The sets of channels that share statistics, as a kernel meets them.

Code written for `Groups` works on scalars for `OneGroup`, and on vectors for `ChannelGroups`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from gradkernels._core.dtypes import DType
from gradkernels._cpu import lanes
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, Vector, loop, on_stack, splat, vector_lanes


class Channels(NamedTuple):
    """A vector's worth of channels."""

    first: int
    used: int | None
    """The lanes in use, if not all are."""

    def load(self, parameter: Pointer | None, default: float = 0.0) -> Vector:
        return splat(default) if parameter is None else parameter.load(self.first, self.used)

    def store(self, memory: Pointer, value: Vector) -> None:
        memory.store(self.first, value, self.used)


class OneGroup(NamedTuple):
    """One group of several channels."""

    number: int
    """The group's index in the arrays of statistics."""
    first_element: int
    first_channel: int
    end_channel: int

    def channels(self) -> Iterator[Channels]:
        for first, count in vectors(self.end_channel, self.first_channel):
            yield Channels(first, count)

    def load(self, statistic: Pointer) -> Any:
        return statistic[self.number]

    def store(self, statistic: Pointer, value: Any) -> None:
        statistic[self.number] = value

    def pivot(self, x: Pointer) -> Any:
        """The group's first element, about which its moments are taken."""
        return x[self.first_element]

    def total(self, by_channel: Vector) -> Any:
        """The sum over the group's channels."""
        return lanes.total(by_channel)


class ChannelGroups(NamedTuple):
    """A vector's worth of groups that have one channel each, with `OneGroup`'s methods."""

    number: int
    first_element: int
    own: Channels
    pitch: int
    """The distance from one group's first element to the next one's."""

    def channels(self) -> Iterator[Channels]:
        yield self.own

    def load(self, statistic: Pointer) -> Any:
        return statistic.load(self.number, self.own.used)

    def store(self, statistic: Pointer, value: Any) -> None:
        statistic.store(self.number, value, self.own.used)

    def pivot(self, x: Pointer) -> Any:
        gathered = on_stack(vector_lanes(), DType.FLOAT32)
        for lane in loop(vector_lanes() if self.own.used is None else self.own.used):
            gathered[lane] = x[self.first_element + lane * self.pitch]
        return gathered.load(0, self.own.used)

    def total(self, by_channel: Vector) -> Any:
        return by_channel


Groups: TypeAlias = OneGroup | ChannelGroups
