"""A first-order analysis of the errors in a normalisation and in its gradients.

Each `d…` bounds the error of the quantity that it is named after. Arrays are the reference's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._conformance.rounding import UNIT, sum_error
from gradkernels._core.arrays import Array
from gradkernels._core.operator import Formula
from gradkernels._ops.activations import Function, Swish
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.normalisation.problem import Normalisation, NormForward
from gradkernels._ops.normalisation.reference import average, grouped, per_channel, per_set

_GATE = 16 * UNIT
"""The error of a fast sigmoid or error function."""


def _average_error(problem: Normalisation, values: Array) -> Array:
    mean = average(problem, values)
    return sum_error(values.size // mean.size, average(problem, np.abs(values)), mean)


class _Statistics(NamedTuple):
    mean: Array
    rstd: Array
    dmean: Array = 0
    dvariance: Array = 0

    @property
    def drift(self) -> Array:
        """The relative error of rstd."""
        return 4 * UNIT + self.dvariance * self.rstd**2 / 2

    def normalised(self, x: Array) -> tuple[Array, Array]:
        """x̂ and its error. That allows for x · rstd − mean · rstd."""
        normalised = (x - self.mean) * self.rstd
        shift = (self.dmean + 4 * UNIT * np.abs(self.mean)) * self.rstd
        return normalised, shift + np.abs(normalised) * (self.drift + 4 * UNIT)


def _measured(problem: Normalisation, x: Array) -> _Statistics:
    mean, dmean = (
        (average(problem, x), _average_error(problem, x))
        if problem.statistics.is_centred
        else (0, 0)
    )
    variance = average(problem, squares := (x - mean) ** 2)
    is_clamped = problem.statistics.is_clamped
    rstd = (np.maximum(variance, problem.eps) if is_clamped else variance + problem.eps) ** -0.5
    # Welford's and Chan's updates subtract rounded means.
    dvariance = (
        _average_error(problem, squares) + dmean**2 + 4 * UNIT * np.abs(mean) * variance**0.5
    )
    return _Statistics(mean, rstd, dmean, dvariance)


def _running(problem: Normalisation, mean: Array, variance: Array) -> _Statistics:
    return _Statistics(per_set(problem, mean), (per_set(problem, variance) + problem.eps) ** -0.5)


def _affine(problem: Normalisation, normalised: tuple[Array, Array], gamma: Any, beta: Any) -> Any:
    """z and its error."""
    weight, bias = per_channel(problem, gamma, 1), per_channel(problem, beta)
    scaled = weight * normalised[0]
    dz = np.abs(weight) * normalised[1] + 2 * UNIT * (np.abs(scaled) + np.abs(bias))
    return scaled + bias, dz


def _forward(
    problem: Normalisation, x: Array, gamma: Any, beta: Any, slopes: Any = None, *running: Any
) -> Sequence[Array]:
    values = grouped(problem, x)
    is_running = problem.statistics.is_given
    statistics = _running(problem, *running) if is_running else _measured(problem, values)
    z, dz = _affine(problem, statistics.normalised(values), gamma, beta)
    function, slope = (
        problem.activation.function,
        per_channel(problem, slopes, problem.activation.slope),
    )
    steepness = slope if function.is_rectifier else function.gradient(ON_ARRAYS, 1.0, z, slope)
    size = np.maximum(np.abs(z), np.abs(function.value(ON_ARRAYS, z, slope)) * function.is_costly)
    dy = np.maximum(np.abs(steepness), 1.2) * (dz + _GATE * size)
    errors = statistics.dmean, statistics.rstd * statistics.drift, statistics.dvariance
    given = zip(problem.results[1:], errors, strict=False)
    return dy.reshape(x.shape), *(port and it.reshape(port.shape) for port, it in given)


def _derivative_error(function: type[Function], slope: Array, z: Array, dz: Array) -> Array:
    """The error of the activation's derivative. At a kink, either side will do."""
    error = 0
    for kink in function.kinks:
        below, above = (
            function.gradient(ON_ARRAYS, 1.0, np.float64(kink + it), slope) for it in (-1e-9, 1e-9)
        )
        error += (np.abs(z - kink) <= dz) * np.abs(above - below) + UNIT * np.abs(below)
    if function is Function or function.is_rectifier:
        return error
    scale = np.abs(slope) if function is Swish else 2
    curvature = scale * np.minimum(0.6, 20 / (1 + (scale * z) ** 2))
    return error + _GATE * (1 + np.minimum(np.abs(scale * z), 20)) + curvature * dz


def _gradient(
    has_own_statistics: bool,
    problem: Any,
    dy: Array,
    mean: Any,
    rstd: Any,
    x: Array,
    *parameters: Any,
) -> Sequence[Array]:
    gamma, beta, slopes, *running = (*parameters, None, None, None)[:5]
    values, dy, weight = grouped(problem, x), grouped(problem, dy), per_channel(problem, gamma, 1)
    if problem.statistics.is_given:
        statistics = _running(problem, *running)
    else:
        statistics = _Statistics(per_set(problem, mean), per_set(problem, rstd))
        if has_own_statistics:
            _, _, dmean, dvariance = _measured(problem, values)
            statistics = statistics._replace(dmean=dmean, dvariance=dvariance)
    normalised, dnormalised = statistics.normalised(values)
    z, dz = _affine(problem, (normalised, dnormalised), gamma, beta)
    function = problem.activation.function
    slope = per_channel(problem, slopes, problem.activation.slope)
    g = function.gradient(ON_ARRAYS, dy, z, slope)
    dg = np.abs(dy) * _derivative_error(function, slope, z, dz) + 4 * UNIT * np.abs(g)
    product, dproduct = g * normalised, dg * np.abs(normalised) + np.abs(g) * dnormalised

    ddx = np.abs(weight) * (dg + statistics.drift * np.abs(g))
    if not problem.statistics.is_given:
        along = np.abs(average(problem, weight * product))
        dalong = average(problem, np.abs(weight) * dproduct)
        dalong = dalong + _average_error(problem, weight * product)
        ddx = ddx + np.abs(normalised) * (dalong + statistics.drift * along) + dnormalised * along
        if problem.statistics.is_centred:
            ddx = ddx + average(problem, np.abs(weight) * dg) + _average_error(problem, weight * g)

    def of_sum(terms: Array, dterms: Array) -> Array:
        total, magnitude, errors = (
            it.sum(axis=(0, 3)).ravel() for it in (terms, np.abs(terms), dterms)
        )
        return errors + sum_error(math.prod(terms.shape[::3]), magnitude, total)

    below = dy * np.minimum(z, 0), np.abs(dy) * dz * (z <= dz)
    sums = [of_sum(*it) for it in [(product, dproduct), (g, dg), below][: len(problem.wanted)]]
    return (statistics.rstd * ddx).reshape(x.shape), *sums


def formula(problem: Normalisation, has_own_statistics: bool) -> Formula:
    """What gives the bounds in the place of the problem's results."""
    if isinstance(problem, NormForward):
        return _forward
    return functools.partial(_gradient, has_own_statistics)
