"""Average pooling as one band for each axis: its divisor is a product over the axes."""

from dataclasses import replace

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.avg_pool.problem import Pooling
from gradkernels._ops.separable.bands import Band, Division, Separable, separable

_LONGEST_JOINED = 4096
"""Elements of an axis that is made of several. Its tables are that long."""


def _windows(problem: Pooling, axis: int) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Along an axis, each window's first element, its elements and its divisor."""
    size, padding = problem.input[axis], problem.padding[axis]
    padded_start = np.arange(problem.output[axis]) * problem.stride[axis] - padding
    padded_end = np.minimum(padded_start + problem.kernel[axis], size + padding)
    start = np.maximum(padded_start, 0)
    count = np.minimum(padded_end, size) - start
    divisor = padded_end - padded_start if problem.count_include_pad else count
    if problem.divisor is not None:
        divisor = np.full(len(start), problem.divisor if axis == len(problem.input) - 1 else 1)
    return start, count, divisor


def _mapping(problem: Pooling, channels_last: bool, divides: bool) -> Separable:
    bands, divisors = [], [np.ones(1)] * (3 - len(problem.input))
    for axis, size in enumerate(problem.input):
        start, count, divisor = _windows(problem, axis)
        weights = np.ones(len(start)) if divides else 1 / divisor
        band = Band(size, start, count, np.arange(len(start)), weights, weight_step=0)
        bands.append(band.transposed() if problem.backward else band)
        divisors.append(divisor)
    names = problem.inputs[0].name, problem.results[0].name
    whole = separable(*names, (*problem.batch, 1)[0], problem.channels, channels_last, bands)
    return whole._replace(division=Division(tuple(divisors), problem.backward) if divides else None)


def mapping(problem: Pooling, channels_last: bool) -> Separable:
    """The problem as a separable map, whose weights are the divisors' reciprocals."""
    return _mapping(problem, channels_last, divides=False)


def _with_whole_rows_joined(problem: Pooling) -> Pooling:
    """Where a window covers whole rows, those are one run of memory, and so one axis."""
    if len(problem.input) == 1:
        return problem
    *_, rows, width = problem.input
    is_whole = (problem.kernel[-1], problem.padding[-1], problem.output[-1]) == (width, 0, 1)
    overlaps = problem.output[-2] > 1 and problem.stride[-2] < problem.kernel[-2]
    if not is_whole or (width > 1 and (overlaps or rows * width > _LONGEST_JOINED)):
        return problem

    def joined(values: Shape) -> Shape:
        return *values[:-2], values[-2] * width

    lengths = {n: joined(getattr(problem, n)) for n in ("input", "kernel", "stride", "padding")}
    return _with_whole_rows_joined(replace(problem, output=problem.output[:-1], **lengths))  # type: ignore[arg-type]


def exact_mapping(problem: Pooling, channels_last: bool) -> Separable:
    """The problem as plain sums and one division, so that the mean of a mask's ones is exactly 1.

    Powers of two have exact reciprocals, which the bands take as weights at no cost.
    """
    if not channels_last or problem.channels == 1:
        problem = _with_whole_rows_joined(problem)
    divisors = [np.abs(_windows(problem, axis)[2]) for axis in range(len(problem.input))]
    divides = any((divisor & (divisor - 1)).any() for divisor in divisors)
    return _mapping(problem, channels_last, divides)
