"""Average pooling as one band for each axis: its divisor is a product over the axes."""

import numpy as np

from gradkernels._ops.avg_pool.problem import Pooling
from gradkernels._ops.separable.bands import Band, Separable, separable


def _forward_band(problem: Pooling, axis: int) -> Band:
    size, padding = problem.input[axis], problem.padding[axis]
    windows = np.arange(problem.output[axis])
    padded_start = windows * problem.stride[axis] - padding
    padded_end = np.minimum(padded_start + problem.kernel[axis], size + padding)
    start = np.maximum(padded_start, 0)
    count = np.minimum(padded_end, size) - start
    divisor = padded_end - padded_start if problem.count_include_pad else count
    if problem.divisor is not None:
        divisor = np.full(len(windows), problem.divisor if axis == len(problem.input) - 1 else 1)
    return Band(size, start, count, windows, 1 / divisor, weight_step=0)


def mapping(problem: Pooling, channels_last: bool) -> Separable:
    """The problem as a separable map."""
    bands = [_forward_band(problem, axis) for axis in range(len(problem.input))]
    if problem.backward:
        bands = [band.transposed() for band in bands]
    names = problem.inputs[0].name, problem.results[0].name
    return separable(*names, (*problem.batch, 1)[0], problem.channels, channels_last, bands)
