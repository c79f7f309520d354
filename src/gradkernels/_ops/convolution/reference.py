"""Convolution and its gradients in float64: one matrix product for each tap and sample.

Within a sample, activations are (group, channel, spatial axes). Padding is multiplied like any
other zero, so a NaN that meets only padding still shows. Other padding is a copy, made beforehand.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._ops.convolution.problem import (
    Axis,
    BiasGradient,
    Convolution,
    Padding,
    data_formats,
)

_NUMPY_MODES: dict[Padding, Any] = {
    Padding.REPLICATE: "edge",
    Padding.REFLECT: "reflect",
    Padding.CIRCULAR: "wrap",
}


class _Tap(NamedTuple):
    """Indices: of a tap in the filter, of the outputs where it meets x, and of those inputs."""

    weights: tuple[Any, ...]
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]


def _meetings(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(axis.taps):
        met = np.arange(axis.output) * axis.stride + tap * axis.dilation - axis.before
        (inside,) = np.nonzero((met >= 0) & (met < axis.input))
        if inside.size:
            first, last = inside[0], inside[-1]
            yield tap, slice(first, last + 1), slice(met[first], met[last] + 1, axis.stride)
        else:
            yield tap, slice(0), slice(0)


def _taps(problem: Convolution) -> Iterator[_Tap]:
    for along_axes in itertools.product(*(_meetings(a.extended()) for a in problem.own_axes)):
        yield _Tap(*((..., *index) for index in zip(*along_axes, strict=True)))


def _originals(problem: Convolution) -> Iterator[tuple[Any, ...]]:
    """The index that extends an activation along each axis whose padding is a copy."""
    for place, axis in enumerate(problem.own_axes, 2):
        if axis.padding is not Padding.ZEROS:
            originals = np.pad(np.arange(axis.input), axis.copies, _NUMPY_MODES[axis.padding])
            yield *[slice(None)] * place, originals


def _extended(problem: Convolution, x: NumpyArray) -> NumpyArray:
    for index in _originals(problem):
        x = x[index]
    return x


def _folded(problem: Convolution, extended: NumpyArray) -> NumpyArray:
    """The transpose of `_extended`."""
    for index in _originals(problem):
        shape, place = list(extended.shape), len(index) - 1
        shape[place] = problem.own_axes[place - 2].input
        np.add.at(folded := np.zeros(shape), index, extended)
        extended = folded
    return extended


def _grouped(problem: Convolution, sample: NumpyArray) -> NumpyArray:
    """An array whose first axis is channels, with that axis split into (group, channel)."""
    return np.ascontiguousarray(sample).reshape(problem.groups, -1, *sample.shape[1:])


def _channels_first(problem: Convolution) -> str:
    return data_formats(problem.rank)[1]


def _weights(problem: Convolution, filter: NumpyArray) -> NumpyArray:
    """The filter as (group, output channel, input channel, spatial axes)."""
    return _grouped(
        problem, np.einsum(f"{problem.filter_format}->{_channels_first(problem)}", filter)
    )


def _as_matrices(grouped: NumpyArray) -> NumpyArray:
    return grouped.reshape(*grouped.shape[:2], -1)


def _seen_by(problem: Convolution, tap: _Tap, sample: NumpyArray) -> NumpyArray:
    """What a tap sees from each output position: (group, input channel, position)."""
    seen = np.zeros((*sample.shape[:2], *(axis.output for axis in problem.own_axes)))
    seen[tap.outputs] = sample[tap.inputs]
    return _as_matrices(seen)


def forward(
    problem: Convolution, x: NumpyArray, filter: NumpyArray, bias: NumpyArray | None
) -> tuple[NumpyArray]:
    """y[n, o, p] = bias[o] + Σ filter[o, c, k] · x[n, c, p·stride + k·dilation − before]."""
    x, weights = _extended(problem, x), _weights(problem, filter)
    y = np.zeros((problem.batch, problem.out_channels, *(a.output for a in problem.own_axes)))
    for n in range(problem.batch):
        sample, sums = _grouped(problem, x[n]), _as_matrices(_grouped(problem, y[n]))
        for tap in _taps(problem):
            sums += weights[tap.weights].copy() @ _seen_by(problem, tap, sample)
    return (y if bias is None else y + bias.reshape(-1, *[1] * problem.rank),)


def filter_gradient(problem: Convolution, x: NumpyArray, dy: NumpyArray) -> tuple[NumpyArray]:
    """dw[o, c, k] = Σ dy[n, o, p] · x[n, c, p·stride + k·dilation − before]."""
    dw = np.zeros((problem.out_channels, problem.group_inputs, *(a.taps for a in problem.own_axes)))
    x, sums = _extended(problem, x), _grouped(problem, dw)
    for n in range(problem.batch):
        sample, gradient = _grouped(problem, x[n]), _as_matrices(_grouped(problem, dy[n]))
        for tap in _taps(problem):
            sums[tap.weights] += gradient @ _seen_by(problem, tap, sample).mT
    return (np.einsum(f"{_channels_first(problem)}->{problem.filter_format}", dw),)


def input_gradient(
    problem: Convolution, dy: NumpyArray, filter: NumpyArray, bias: NumpyArray | None
) -> tuple[NumpyArray]:
    """dx[n, c, p·stride + k·dilation − before] += filter[o, c, k] · dy[n, o, p]."""
    weights = _weights(problem, filter)
    sizes = [axis.extended().input for axis in problem.own_axes]
    dx = np.zeros((problem.batch, problem.in_channels, *sizes))
    for n in range(problem.batch):
        sums, gradient = _grouped(problem, dx[n]), _as_matrices(_grouped(problem, dy[n]))
        for tap in _taps(problem):
            products = weights[tap.weights].mT.copy() @ gradient
            sums[tap.inputs] += products.reshape(*sums.shape[:2], *dy.shape[2:])[tap.outputs]
    dx = _folded(problem, dx)
    return (dx if bias is None else dx + bias.reshape(-1, *[1] * problem.rank),)


def bias_gradient(problem: BiasGradient, dy: Array) -> tuple[Array]:
    """db[o] = Σ dy[n, o, p]."""
    return (dy.sum(axis=(0, *range(2, dy.ndim))),)
