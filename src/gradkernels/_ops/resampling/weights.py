"""From a resampling problem to a band for each axis.

Coordinates and weights are float64. Only the choice of a nearest input is made in float32, which
is what PyTorch does.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradkernels._core import workspace
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.errors import named
from gradkernels._core.plan import Setting
from gradkernels._ops.resampling.bands import (
    Band,
    Division,
    Separable,
    enumerate_taps,
    identity,
    picking,
)
from gradkernels._ops.resampling.problem import (
    AdaptiveAxis,
    Mode,
    PoolingAxis,
    Resampling,
    SamplingAxis,
)

_LONGEST_JOINED = 4096
"""The most elements of an axis that is joined from several, since its tables are as long."""

_RADIUS = {Mode.LINEAR: 1, Mode.CUBIC: 2}
"""The radius of each mode's filter, in input elements."""

_Pooled: TypeAlias = PoolingAxis | AdaptiveAxis


def _pooling_windows(axis: _Pooled) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Each window's first element, its elements and its divisor."""
    if isinstance(axis, AdaptiveAxis):
        edges, remainders = np.divmod(np.arange(axis.output + 1) * axis.input, axis.output)
        count = np.diff(edges) + (remainders[1:] > 0)
        return edges[:-1], count, count
    padded_start = np.arange(axis.output) * axis.stride - axis.padding
    padded_end = np.minimum(padded_start + axis.kernel, axis.input + axis.padding)
    start = np.maximum(padded_start, 0)
    count = np.minimum(padded_end, axis.input) - start
    divisor = padded_end - padded_start if axis.count_include_pad else count
    return start, count, divisor if axis.divisor is None else np.full(len(start), axis.divisor)


def _pooling_bands(axes: Sequence[_Pooled], exact: bool) -> tuple[list[Band], list[NumpyArray]]:
    """Bands that weigh by the divisors' reciprocals; or plain sums, and the divisors for those.

    Powers of two have exact reciprocals, so they need no division to be `exact`.
    """
    windows = list(map(_pooling_windows, axes))
    divides = exact and any((abs(d) & (abs(d) - 1)).any() for *_, d in windows)
    bands = []
    for axis, (start, count, divisor) in zip(axes, windows, strict=True):
        weights = np.ones(len(start)) if divides else 1 / divisor
        bands.append(Band(axis.input, start, count, np.arange(len(start)), weights, weight_step=0))
    return bands, [divisor for *_, divisor in windows if divides]


def _evened(axis: _Pooled) -> _Pooled:
    """An adaptive axis as an ordinary pooling axis, if its windows divide it evenly."""
    kernel, rest = divmod(axis.input, axis.output)
    if isinstance(axis, PoolingAxis) or rest:
        return axis
    return PoolingAxis(axis.input, axis.output, kernel, kernel, 0, False, None)


def _with_whole_rows_joined(axes: Sequence[_Pooled]) -> Sequence[_Pooled]:
    """The axes with the last two made one if a window covers whole rows, which are contiguous."""
    if len(axes) == 1:
        return axes
    *outer, rows, columns = axes
    if isinstance(rows, AdaptiveAxis) or isinstance(columns, AdaptiveAxis):
        return axes
    width, output, kernel, _, padding, count_include_pad, divisor = columns
    overlaps = rows.output > 1 and rows.stride < rows.kernel
    is_too_long = width > 1 and (overlaps or rows.input * width > _LONGEST_JOINED)
    if (kernel, padding, output) != (width, 0, 1) or is_too_long:
        return axes
    window = rows.kernel * width, rows.stride * width, rows.padding * width
    joined = PoolingAxis(rows.input * width, rows.output, *window, count_include_pad, divisor)
    return _with_whole_rows_joined([*outer, joined])


def _cubic(distance: NumpyArray, a: float) -> NumpyArray:
    """Keys' cubic convolution kernel, with coefficient `a`."""
    t = np.minimum(np.abs(distance), 2)
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))


def nearest_inputs(axis: SamplingAxis) -> NumpyArray:
    """The input that each output copies."""
    single, outputs = np.float32, np.arange(axis.output)
    step = single(axis.input) / single(axis.output) if axis.scale is None else 1 / axis.scale
    step = float(single(step))  # In float64, its products are exact.
    if axis.mode is Mode.NEAREST:
        position = step * outputs.astype(single).astype(float)
    elif axis.mode is Mode.NEAREST_EXACT:
        position = step * (outputs + 0.5)
    else:
        centres = (outputs.astype(single) + single(0.5)).astype(float)
        position = (step * centres - 0.5).astype(single).astype(float) + 0.5
    return np.asarray(np.minimum(position.astype(single).astype(np.int64), axis.input - 1))


def _linear_band(size: int, position: NumpyArray) -> Band:
    """Two taps for each sample, and one from the last input on."""
    floor, fraction = np.divmod(np.clip(position, 0, size - 1), 1)
    start, weights = floor.astype(np.int64), np.stack([1 - fraction, fraction], axis=1)
    count = np.minimum(size - start, 2)
    return Band(size, start, count, 2 * np.arange(len(start)), weights.ravel())


def _cubic_band(size: int, position: NumpyArray) -> Band:
    """Four taps for each sample; those past the border add their weight to the border's."""
    outputs = np.arange(len(position))
    floor, neighbours = np.floor(position)[:, None], np.arange(-1, 3)
    taps = np.clip(floor + neighbours, 0, size - 1).astype(np.int64)
    start, weights = taps[:, 0], np.zeros(taps.shape)
    merged = outputs[:, None], taps - start[:, None]
    np.add.at(weights, merged, _cubic(position[:, None] - floor - neighbours, -0.75))
    return Band(size, start, taps[:, 3] + 1 - start, 4 * outputs, weights.ravel())


def _antialiasing_band(axis: SamplingAxis, step: float) -> Band:
    """A band whose filter is stretched over the step, and normalised over the inputs that exist."""
    centre, stretch = step * (np.arange(axis.output) + 0.5), max(step, 1.0)
    radius = _RADIUS[axis.mode] * stretch
    start = np.clip(np.floor(centre - radius + 0.5), 0, axis.input).astype(np.int64)
    count = np.clip(np.ceil(centre + radius - 0.5), 0, axis.input).astype(np.int64) - start
    first, window, tap = enumerate_taps(count)
    distance = (start[window] + tap + 0.5 - centre[window]) / stretch
    weights = _cubic(distance, -0.5) if axis.mode is Mode.CUBIC else 1 - np.abs(distance)
    totals = np.bincount(window, weights, len(count))[window]
    return Band(axis.input, start, count, first, weights / np.where(totals == 0, 1, totals))


def _sampling_band(axis: SamplingAxis) -> Band:
    if not axis.mode.interpolates:
        return picking(axis.input, nearest_inputs(axis))
    if axis.align_corners:
        step = (axis.input - 1) / (axis.output - 1) if axis.output > 1 else 0.0
    else:  # A step of 2^60 is past the image and whole already, and its multiples stay finite.
        step = axis.input / axis.output if axis.scale is None else min(1 / axis.scale, 2.0**60)
    if (axis.input, step) == (axis.output, 1):
        return identity(axis.input)
    if axis.antialias:
        return _antialiasing_band(axis, step)
    band = _cubic_band if axis.mode is Mode.CUBIC else _linear_band
    outputs = np.arange(axis.output)
    if axis.align_corners:
        return band(axis.input, outputs * float(axis.input - 1) / max(axis.output - 1, 1))
    return band(axis.input, step * (outputs + 0.5) - 0.5)


def separable(problem: Resampling, setting: Setting, table_bytes: int, exact: bool) -> Separable:
    """The problem as a separable map.

    Args:
        table_bytes: The most that a back end's tables take for each element along an axis.
        exact: Pool by plain sums and one division, so that the mean of a mask's ones is exactly 1.
    """
    source = problem.inputs[0].name
    lengths = sum(axis.input + axis.output for axis in problem.axes)
    workspace.check_fits(f"the tables for {named(source)}", table_bytes * lengths)
    inner = problem.x.channels if setting.buffers[source].channels_last else 1
    return _separable(problem, inner, exact)


@functools.lru_cache(maxsize=1)  # The implementations ask in turn.
def _separable(problem: Resampling, inner: int, exact: bool) -> Separable:
    axes: Any = problem.axes
    if isinstance(axes[0], SamplingAxis):
        bands, divisors = list(map(_sampling_band, axes)), list[NumpyArray]()
    else:
        axes = list(map(_evened, axes))
        axes = _with_whole_rows_joined(axes) if exact and inner == 1 else axes
        # Where adaptive windows overlap, a gradient's quotients would be rounded before their sum.
        overlaps = problem.backward and any(isinstance(axis, AdaptiveAxis) for axis in axes)
        bands, divisors = _pooling_bands(axes, exact and not overlaps)
    missing = 3 - len(bands)
    bands = [identity(1)] * missing + [b.transposed() if problem.backward else b for b in bands]
    division = Division((*[np.ones(1)] * missing, *divisors), problem.backward)
    outer = (*problem.x.batch, 1)[0] * problem.x.channels // inner
    names = problem.inputs[0].name, problem.results[0].name
    return Separable(*names, outer, tuple(bands), inner, division if divisors else None)
