"""Max pooling, its gradient and that gradient's transpose, in float64."""

import itertools

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.resampling.maxima.problem import (
    NO_CELL,
    Axis,
    Gradient,
    Lookup,
    Maxima,
    Windows,
)


def _taps(axis: Axis) -> NumpyArray:
    """A table whose row i has each window's i-th cell, padding left out; -1 where it has fewer."""
    windows = []
    for j in range(axis.output):
        start = j * axis.stride - axis.padding
        first = start if start >= 0 else start % axis.dilation
        stop = min(start + axis.kernel * axis.dilation, axis.input)
        windows.append(range(first, stop, axis.dilation))
    return np.array(list(itertools.zip_longest(*windows, fillvalue=-1)), np.int64)


def maxima(problem: Maxima, x: NumpyArray) -> tuple[NumpyArray, ...]:
    """Each window's maximum. In row-major order, a cell replaces it if first, greater or NaN."""
    shape = *x.shape[:2], *(axis.output for axis in problem.axes)
    y, indices = np.full(shape, -np.inf), np.full(shape, NO_CELL)
    for tap in itertools.product(*map(_taps, problem.axes)):
        place = np.meshgrid(*tap, indexing="ij")
        exists, values = np.min(place, axis=0) >= 0, x[(..., *place)]
        leads = exists & ((indices == NO_CELL) | (values > y) | np.isnan(values))
        y = np.where(leads, values, y)
        indices = np.where(leads, np.ravel_multi_index(place, x.shape[2:], mode="clip"), indices)
    return (y, indices) if problem.return_indices else (y,)


def _named_cells(
    problem: Windows, indices: NumpyArray
) -> tuple[NumpyArray, tuple[NumpyArray, ...]]:
    """Which windows name a cell, and for each of those its place in x."""
    if ((indices < NO_CELL) | (indices >= problem.cells)).any():
        raise problem.out_of_range()
    names_one = indices != NO_CELL
    spatial = np.unravel_index(indices[names_one], problem.x.spatial)
    return names_one, (*np.nonzero(names_one)[:2], *spatial)


def gradient(problem: Gradient, dy: NumpyArray, indices: NumpyArray) -> tuple[NumpyArray]:
    """dx[n, c, i] is the sum of dy[n, c, j] over the windows j whose index is i."""
    windows, cells = _named_cells(problem, indices)
    dx = np.zeros((*dy.shape[:2], *problem.x.spatial))
    np.add.at(dx, cells, dy[windows])
    return (dx,)


def lookup(problem: Lookup, x: NumpyArray, indices: NumpyArray) -> tuple[NumpyArray]:
    """y[n, c, j] = x[n, c, indices[n, c, j]], or 0."""
    windows, cells = _named_cells(problem, indices)
    y = np.zeros(indices.shape)
    y[windows] = x[cells]
    return (y,)
