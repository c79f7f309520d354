"""Normalisation and its gradients, on (sample, group, channel, position) arrays.

They also work on torch's and JAX's arrays, since second derivatives are taken from them.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradkernels._core.arrays import Array
from gradkernels._core.optional import is_tensor
from gradkernels._ops.activations import Function
from gradkernels._ops.normalisation.problem import (
    Normalisation,
    NormForward,
    NormGradient,
    Statistics,
)

_AXES = {Statistics.GROUP: (2, 3), Statistics.BATCH: (0, 2, 3)}
"""Those that the statistics are taken over. An RMS norm's are the channels."""


def grouped(problem: Normalisation, activation: Array) -> Array:
    shape = problem.batch, problem.groups, problem.channels // problem.groups, problem.positions
    return activation.ravel().reshape(shape)


def per_channel(problem: Normalisation, values: Array | None, default: float = 0) -> Array:
    return default if values is None else values.reshape(problem.groups, -1, 1)


def per_set(problem: Normalisation, statistic: Array | None) -> Array:
    if problem.statistics.is_rms:
        return 0 if statistic is None else statistic.reshape(problem.batch, 1, 1, -1)
    assert statistic is not None
    return statistic.reshape(-1, problem.groups, 1, 1)


def average(problem: Normalisation, values: Array) -> Array:
    return values.mean(axis=_AXES.get(problem.statistics, (1, 2)), keepdims=True)


def _where(condition: Array, if_true: Array, if_false: Array) -> Array:
    if is_tensor(if_true):
        return if_true.where(condition, if_false)
    return if_true.__array_namespace__().where(condition, if_true, if_false)


def _exp(t: Array) -> Array:
    return np.exp(t) if isinstance(t, np.ndarray) else t.exp()


def _sigmoid(t: Array) -> Array:
    if is_tensor(t):
        return t.sigmoid()
    functions = t.__array_namespace__()  # In this form no derivative overflows.
    return functions.exp(-functions.logaddexp(0, -t))


def _normal_distribution(z: Array) -> Array:
    t = -z * math.sqrt(0.5)
    return (np.vectorize(math.erfc)(t) if isinstance(t, np.ndarray) else t.erfc()) / 2


def _activated(function: Function, slope: Array, z: Array) -> Array:
    match function:
        case Function.RELU:
            return _where(~(z <= 0), z, 0)
        case Function.LEAKY_RELU:
            return _where(z > 0, z, slope * z)
        case Function.SWISH:
            return z * _sigmoid(slope * z)
        case Function.GELU:
            return z * _normal_distribution(z)
    return z


def through(function: Function, slope: Array, z: Array, dy: Array) -> Array:
    """The gradient of z."""
    match function:
        case Function.RELU:
            return _where(~(z <= 0), dy, 0)
        case Function.LEAKY_RELU:
            return _where(z > 0, dy, slope * dy)
        case Function.SWISH:
            sigmoid = _sigmoid(slope * z)
            return dy * sigmoid * (1 + slope * z * (1 - sigmoid))
        case Function.GELU:
            return dy * (_normal_distribution(z) + z * _exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return dy


def forward(
    problem: NormForward,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    slopes: Array | None = None,
    running_mean: Array | None = None,
    running_variance: Array | None = None,
) -> Sequence[Array]:
    """y = activation(gamma·(x − mean)·rstd + beta); mean; rstd; the biased variance."""
    values = grouped(problem, x)
    if problem.statistics is Statistics.RUNNING:
        mean, variance = per_set(problem, running_mean), per_set(problem, running_variance)
    else:
        mean = 0 if problem.statistics.is_rms else average(problem, values)
        variance = average(problem, (values - mean) ** 2)
    if problem.statistics is Statistics.CLAMPED_RMS:
        rstd = 1 / _where(~(variance < problem.eps), variance, problem.eps) ** 0.5
    else:
        rstd = 1 / (variance + problem.eps) ** 0.5
    z = per_channel(problem, gamma, 1) * ((values - mean) * rstd) + per_channel(problem, beta)
    function, slope = problem.activation
    y = _activated(function, per_channel(problem, slopes, slope), z)
    statistics = zip(problem.results[1:], (mean, rstd, variance), strict=False)
    return y.reshape(x.shape), *(port and it.reshape(port.shape) for port, it in statistics)


def gradient(
    problem: NormGradient,
    dy: Array,
    mean: Array | None,
    rstd: Array | None,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    slopes: Array | None = None,
    running_mean: Array | None = None,
    running_variance: Array | None = None,
) -> Sequence[Array]:
    """dx, dgamma, dbeta and dslopes, with the statistics as given. `g` is the gradient of z."""
    if running_variance is not None:
        mean, rstd = running_mean, 1 / (running_variance + problem.eps) ** 0.5
    factor, weight = per_set(problem, rstd), per_channel(problem, gamma, 1)
    normalised = (grouped(problem, x) - per_set(problem, mean)) * factor
    z, dy = weight * normalised + per_channel(problem, beta), grouped(problem, dy)
    function, slope = problem.activation
    g = through(function, per_channel(problem, slopes, slope), z, dy)
    dx = scaled = weight * g
    if problem.statistics in _AXES:
        dx = dx - average(problem, scaled)
    if problem.statistics is not Statistics.RUNNING:
        along = average(problem, scaled * normalised)
        dx = dx - normalised * _where(~(factor >= problem.clamped_from), along, 0)
    terms = g * normalised, g, _where(~(z > 0), dy * z, 0)
    sums = [term.sum(axis=(0, 3)).ravel() for term in terms[: len(problem.wanted)]]
    return (factor * dx).reshape(x.shape), *sums
