"""Average pooling and resizing as a separable map: a banded matrix, or band, for each axis."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray


@dataclass(frozen=True, eq=False)
class Band:
    """A banded matrix: each result is a weighted sum over a window of consecutive sources.

    result[j] = Σ weights[first[j] + t · weight_step] · source[start[j] + t] over t < count[j].
    Windows move one way: neither `start` nor `start + count` ever decreases. No weight is padding,
    so a NaN reaches only the results whose window holds it.
    """

    source_size: int
    start: NumpyArray
    count: NumpyArray
    first: NumpyArray
    weights: NumpyArray
    weight_step: int = 1
    """The distance between a window's weights. It is 0 if they are equal, and then stored once."""

    @property
    def size(self) -> int:
        return len(self.start)

    @property
    def is_identity(self) -> bool:
        return (
            self.size == self.source_size
            and bool((self.count == 1).all() and (self.start == np.arange(self.size)).all())
            and bool((self.weights[self.first] == 1).all())
        )

    def reach(self, step: int) -> int:
        """The most source elements under one of the blocks of `step` results."""
        firsts = np.arange(0, self.size, step)
        lasts = np.minimum(firsts + step, self.size) - 1
        return int((self.start[lasts] + self.count[lasts] - self.start[firsts]).max())

    def repeats(self) -> NumpyArray:
        """For each result, the length of the run of identical windows that starts there."""
        changes = np.diff(self.start) | np.diff(self.count) | np.diff(self.first)
        ends = np.append(np.flatnonzero(changes) + 1, self.size)
        return np.asarray(np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(self.size))

    def transposed(self) -> "Band":
        """The band of the gradient."""
        sources = np.arange(self.source_size)
        start = np.searchsorted(self.start + self.count, sources, side="right")
        count = np.searchsorted(self.start, sources, side="right") - start
        if self.weight_step == 0:
            return Band(self.size, start, count, start, self.weights[self.first])
        first, source, tap = enumerate_taps(count)
        window = start[source] + tap
        weights = self.weights[self.first[window] + source - self.start[window]]
        return Band(self.size, start, count, first, weights)


def enumerate_taps(count: NumpyArray) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Lay windows of `count` taps end to end: their offsets, each tap's window and its place."""
    first = np.cumsum(count) - count
    window = np.repeat(np.arange(len(count)), count)
    return first, window, np.arange(len(window)) - first[window]


def picking(source_size: int, sources: NumpyArray) -> Band:
    """The band whose results are copies of these sources."""
    ones = np.ones(len(sources), np.int64)
    return Band(source_size, sources, ones, ones - 1, np.ones(1))


def identity(size: int) -> Band:
    """The band that changes nothing."""
    return picking(size, np.arange(size))


class Division(NamedTuple):
    """A division of each element by the product of its divisors along depth, height and width."""

    divisors: tuple[NumpyArray, ...]
    of_source: bool
    """Whether the source is divided, before the bands, or else the result, after them."""


class Separable(NamedTuple):
    """A linear map between dense [outer, depth, height, width, inner] arrays, by three bands.

    Channels-last, `outer` is the batch and `inner` the channels. Else `outer` is both.
    """

    source: str
    result: str
    """The two arrays' port names."""
    outer: int
    bands: tuple[Band, ...]
    """For depth, height and width."""
    inner: int
    division: Division | None = None
