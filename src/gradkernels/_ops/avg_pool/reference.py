"""Average pooling and its gradient in float64, one axis and one window at a time."""

import functools

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.avg_pool.problem import Pooling


def _windows(problem: Pooling, axis: int) -> list[tuple[slice, int]]:
    """For each output along a spatial axis, the inputs that it holds and its count."""
    size, padding = problem.input[axis], problem.padding[axis]
    windows = []
    for j in range(problem.output[axis]):
        start = j * problem.stride[axis] - padding
        stop = min(start + problem.kernel[axis], size + padding)
        held = slice(max(start, 0), min(stop, size))
        count = stop - start if problem.count_include_pad else held.stop - held.start
        windows.append((held, count))
    return windows


def _divisors(problem: Pooling) -> NumpyArray:
    if problem.divisor is not None:
        return np.array(float(problem.divisor))
    counts = [
        np.array([count for _, count in _windows(problem, axis)], np.float64)
        for axis in range(len(problem.input))
    ]
    return functools.reduce(np.multiply.outer, counts)


def forward(problem: Pooling, x: NumpyArray) -> tuple[NumpyArray]:
    """The sum over each window, divided by its divisor."""
    for axis in range(len(problem.input)):
        slabs = np.ascontiguousarray(np.moveaxis(x, axis + 2, 0))
        sums = np.stack([slabs[held].sum(axis=0) for held, _ in _windows(problem, axis)])
        x = np.moveaxis(sums, 0, axis + 2)
    return (x / _divisors(problem),)


def gradient(problem: Pooling, dy: NumpyArray) -> tuple[NumpyArray]:
    """Each window's gradient, divided by its divisor and added to every input that it holds."""
    spread = dy / _divisors(problem)
    for axis, size in enumerate(problem.input):
        slabs = np.ascontiguousarray(np.moveaxis(spread, axis + 2, 0))
        sums = np.zeros((size, *slabs.shape[1:]))
        for slab, (held, _) in zip(slabs, _windows(problem, axis), strict=True):
            sums[held] += slab
        spread = np.moveaxis(sums, 0, axis + 2)
    return (spread,)
