"""Bicubic resizing as one band for each axis. Coordinates and weights are computed in float64."""

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.resize_bicubic.problem import Resizing
from gradkernels._ops.separable.bands import Band, Separable, enumerate_taps, identity, separable


def _cubic(distance: NumpyArray, a: float) -> NumpyArray:
    """Keys' kernel."""
    t = np.minimum(np.abs(distance), 2)
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))


def _ratio(problem: Resizing, axis: int) -> float:
    """The step between samples, in input pixels."""
    size, resized, scale = problem.input[axis], problem.output[axis], problem.scales[axis]
    if problem.align_corners:
        return (size - 1) / (resized - 1) if resized > 1 else 0.0
    # A step of 2^60 is past the image and a whole number already, and its multiples stay finite.
    return size / resized if scale is None else min(1 / scale, 2.0**60)


def _sampling_band(problem: Resizing, axis: int) -> Band:
    """Four taps for each sample; those past the border add their weight to the border's."""
    size, outputs, ratio = (
        problem.input[axis],
        np.arange(problem.output[axis]),
        _ratio(problem, axis),
    )
    if problem.align_corners:
        position = outputs * float(size - 1) / max(len(outputs) - 1, 1)
    else:
        position = ratio * (outputs + 0.5) - 0.5
    floor, steps = np.floor(position)[:, None], np.arange(-1, 3)
    taps = np.clip(floor + steps, 0, size - 1).astype(np.int64)
    start = taps[:, 0]
    weights = np.zeros(taps.shape)
    merged = outputs[:, None], taps - start[:, None]
    np.add.at(weights, merged, _cubic(position[:, None] - floor - steps, -0.75))
    return Band(size, start, taps[:, 3] + 1 - start, 4 * outputs, weights.ravel())


def _antialiasing_band(problem: Resizing, axis: int) -> Band:
    """The kernel is stretched to cover the step, and normalised over the inputs that exist."""
    size, ratio = problem.input[axis], _ratio(problem, axis)
    centre, stretch = ratio * (np.arange(problem.output[axis]) + 0.5), max(ratio, 1.0)
    start = np.clip(np.floor(centre - 2 * stretch + 0.5), 0, size).astype(np.int64)
    count = np.clip(np.ceil(centre + 2 * stretch - 0.5), 0, size).astype(np.int64) - start
    first, window, tap = enumerate_taps(count)
    weights = _cubic((start[window] + tap + 0.5 - centre[window]) / stretch, -0.5)
    totals = np.bincount(window, weights, len(count))[window]
    return Band(size, start, count, first, weights / np.where(totals == 0, 1, totals))


def mapping(problem: Resizing, channels_last: bool) -> Separable:
    """The problem as a separable map."""
    forward_band = _antialiasing_band if problem.antialias else _sampling_band
    bands = [
        identity(size)
        if (size, _ratio(problem, axis)) == (resized, 1)
        else forward_band(problem, axis)
        for axis, (size, resized) in enumerate(zip(problem.input, problem.output, strict=True))
    ]
    if problem.backward:
        bands = [band.transposed() for band in bands]
    names = problem.inputs[0].name, problem.results[0].name
    return separable(*names, problem.batch, problem.channels, channels_last, bands)
