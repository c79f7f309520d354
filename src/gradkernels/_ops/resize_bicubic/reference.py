"""Bicubic resizing and its transpose in float64, one axis and one tap at a time.

Every tap of a window is multiplied, even one whose weight happens to be zero, and nothing else is.
An axis that is not resized is copied.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.resize_bicubic.problem import Resizing

_Window: TypeAlias = list[tuple[int, float]]
"""The inputs that one output reads, each with its weight. A border input may appear repeatedly."""


def _cubic(t: float, a: float) -> float:
    t = abs(t)
    if t <= 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * t**3 - 5 * a * t**2 + 8 * a * t - 4 * a if t < 2 else 0.0


def _clamped_window(u: float, size: int) -> _Window:
    taps = range(math.floor(u) - 1, math.floor(u) + 3)
    fraction = u - math.floor(u)
    return [
        (min(max(tap, 0), size - 1), _cubic(fraction + 1 - k, -0.75)) for k, tap in enumerate(taps)
    ]


def _antialiased_window(centre: float, width: float, size: int) -> _Window:
    """Empty if a scale puts the centre so far outside the image that no input has any weight."""
    distances = (np.arange(size) + 0.5 - centre) / width
    held = np.flatnonzero(np.abs(distances) < 2).tolist()
    weights = [_cubic(float(distances[i]), -0.5) for i in held]
    total = math.fsum(weights)
    return [(i, weight / total) for i, weight in zip(held, weights, strict=True) if total]


def _terms(problem: Resizing, axis: int) -> Iterator[tuple[int, int, float]]:
    """Each (output, input, weight) along a spatial axis."""
    size, count, scale = problem.input[axis], problem.output[axis], problem.scales[axis]
    if problem.align_corners:
        ratio = (size - 1) / (count - 1) if count > 1 else 0.0
    else:
        ratio = 1 / scale if scale else size / count
    for j in range(count):
        if (size, ratio) == (count, 1):
            window = [(j, 1.0)]
        elif problem.antialias:
            window = _antialiased_window(ratio * (j + 0.5), max(ratio, 1), size)
        elif problem.align_corners:
            window = _clamped_window(j * (size - 1) / max(count - 1, 1), size)
        else:
            window = _clamped_window(ratio * (j + 0.5) - 0.5, size)
        for i, weight in window:
            yield j, i, weight


def _resample(problem: Resizing, array: NumpyArray, transposed: bool) -> NumpyArray:
    for axis, size in enumerate(problem.input if transposed else problem.output):
        slabs = np.ascontiguousarray(np.moveaxis(array, axis + 2, 0))
        sums = np.zeros((size, *slabs.shape[1:]))
        for j, i, weight in _terms(problem, axis):
            target, source = (i, j) if transposed else (j, i)
            sums[target] += weight * slabs[source]
        array = np.moveaxis(sums, 0, axis + 2)
    return array


def forward(problem: Resizing, image: NumpyArray) -> tuple[NumpyArray]:
    """Each output is the weighted sum of its window."""
    return (_resample(problem, image, transposed=False),)


def gradient(problem: Resizing, grads: NumpyArray) -> tuple[NumpyArray]:
    """Each output's gradient is added to the inputs of its window, with the same weights."""
    return (_resample(problem, grads, transposed=True),)
