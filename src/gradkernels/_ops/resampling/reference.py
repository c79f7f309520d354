"""Resampling and its transpose in float64, one axis and one term at a time.

Every tap of a window is multiplied, even one whose weight happens to be zero, and nothing else is.
An axis that is not resized is copied. Only the choice of a nearest input is defined in float32.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.resampling.problem import (
    AdaptiveAxis,
    Axis,
    Mode,
    PoolingAxis,
    Resampling,
    SamplingAxis,
)


class Term(NamedTuple):
    """A term of an output: `weight` times the sum of `inputs`. `divisor` divides the output."""

    output: int
    inputs: slice
    weight: float
    divisor: int = 1


def _pooling_terms(axis: PoolingAxis) -> Iterator[Term]:
    for j in range(axis.output):
        start = j * axis.stride - axis.padding
        stop = min(start + axis.kernel, axis.input + axis.padding)
        held = slice(max(start, 0), min(stop, axis.input))
        count = stop - start if axis.count_include_pad else held.stop - held.start
        yield Term(j, held, 1.0, axis.divisor or count)


def _adaptive_terms(axis: AdaptiveAxis) -> Iterator[Term]:
    part = Fraction(axis.input, axis.output)
    for j in range(axis.output):
        start, stop = math.floor(j * part), math.ceil((j + 1) * part)
        yield Term(j, slice(start, stop), 1.0, stop - start)


def _nearest_terms(axis: SamplingAxis) -> Iterator[Term]:
    size, count = np.float32(axis.input), np.float32(axis.output)
    ratio = float(np.float32(1 / axis.scale) if axis.scale else size / count)
    for j in range(axis.output):
        if axis.mode is Mode.NEAREST:
            u = ratio * float(np.float32(j))
        elif axis.mode is Mode.NEAREST_EXACT:
            u = ratio * (j + 0.5)
        else:
            u = float(np.float32(ratio * float(np.float32(j) + np.float32(0.5)) - 0.5)) + 0.5
        i = min(math.floor(np.float32(u)), axis.input - 1)
        yield Term(j, slice(i, i + 1), 1.0)


def _linear_window(u: float, size: int) -> list[tuple[int, float]]:
    """The input at or before `u`, and the next if there is one. `u` stops at the borders."""
    left, t = divmod(min(max(u, 0), size - 1), 1)
    return [(i, weight) for i, weight in enumerate((1 - t, t), int(left)) if i < size]


def _cubic(t: float, a: float) -> float:
    t = abs(t)
    if t <= 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * t**3 - 5 * a * t**2 + 8 * a * t - 4 * a if t < 2 else 0.0


def _cubic_window(u: float, size: int, a: float) -> list[tuple[int, float]]:
    """The four inputs around `u`, with their weights. A border input may appear repeatedly."""
    floor = math.floor(u)
    weights = [_cubic(u - floor + 1 - k, a) for k in range(4)]
    return [(min(max(floor - 1 + k, 0), size - 1), weight) for k, weight in enumerate(weights)]


def _antialiased_window(
    mode: Mode, centre: float, width: float, size: int, a: float
) -> list[tuple[int, float]]:
    """The inputs under a filter of `width`, and their weights. Far outside the image, none."""
    distances = np.abs(np.arange(size) + 0.5 - centre) / width
    held = np.flatnonzero(distances < (2 if mode is Mode.CUBIC else 1)).tolist()
    weights = [_cubic(t, a) if mode is Mode.CUBIC else 1 - t for t in distances[held].tolist()]
    total = math.fsum(weights)
    return [(i, weight / total) for i, weight in zip(held, weights, strict=True) if total]


def _interpolating_terms(axis: SamplingAxis, a: float) -> Iterator[Term]:
    size, count, mode, align_corners, scale, antialias = axis
    around = functools.partial(_cubic_window, a=a) if mode is Mode.CUBIC else _linear_window
    if align_corners:
        ratio = (size - 1) / (count - 1) if count > 1 else 0.0
    else:
        ratio = 1 / scale if scale else size / count
    for j in range(count):
        if (size, ratio) == (count, 1):
            window = [(j, 1.0)]
        elif antialias:
            window = _antialiased_window(mode, ratio * (j + 0.5), max(ratio, 1), size, a)
        elif align_corners:
            window = around(j * (size - 1) / max(count - 1, 1), size)
        else:
            window = around(ratio * (j + 0.5) - 0.5, size)
        yield from (Term(j, slice(i, i + 1), weight) for i, weight in window)


def terms_of(axis: Axis, cubics: tuple[float, float] = (-0.75, -0.5)) -> Iterator[Term]:
    """The terms of an axis's outputs. `cubics` has Keys' a without antialiasing, and with it."""
    if isinstance(axis, SamplingAxis):
        return (
            _interpolating_terms(axis, cubics[axis.antialias])
            if axis.mode.interpolates
            else _nearest_terms(axis)
        )
    return _pooling_terms(axis) if isinstance(axis, PoolingAxis) else _adaptive_terms(axis)


def _divisors(problem: Resampling) -> NumpyArray:
    along = [np.ones(axis.output) for axis in problem.axes]
    for divisors, axis in zip(along, problem.axes, strict=True):
        for term in terms_of(axis):
            divisors[term.output] = term.divisor
    return functools.reduce(np.multiply.outer, along)


def resample(
    problem: Resampling,
    array: NumpyArray,
    terms: Callable[[Axis], Iterable[Term]] = terms_of,
    divides: bool = True,
) -> tuple[NumpyArray]:
    """Each output is the weighted sum of its window; backward, its gradient is added to those."""
    divisors = _divisors(problem) if divides else 1
    array = array / divisors if problem.backward else array
    for place, axis in enumerate(problem.axes, 2):
        slabs = np.ascontiguousarray(np.moveaxis(array, place, 0))
        sums = np.zeros((axis.input if problem.backward else axis.output, *slabs.shape[1:]))
        for output, inputs, weight, _ in terms(axis):
            if problem.backward:
                sums[inputs] += weight * slabs[output]
            else:
                sums[output] += weight * slabs[inputs].sum(axis=0)
        array = np.moveaxis(sums, 0, place)
    return (array if problem.backward else array / divisors,)
