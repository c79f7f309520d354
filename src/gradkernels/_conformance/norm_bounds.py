"""A first-order analysis of the float32 errors in a normalisation and in its gradients.

A name with an extra `d` bounds the error of the quantity without it: `dz` for z, `ddx` for dx.
Arrays have the axes (sample, group, channel, position), and z is the activation's input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels._conformance.rounding import UNIT, sum_error
from gradkernels._core.arrays import Array
from gradkernels._ops.activations import Function, Swish
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.normalisation.problem import Normalisation
from gradkernels._ops.normalisation.reference import average, grouped, per_channel, per_set

_FAST_MATH = 16 * UNIT
"""The error allowed for a fast sigmoid or error function."""


def _average_error(problem: Normalisation, values: Array) -> Array:
    mean = average(problem, values)
    return sum_error(values.size // mean.size, average(problem, np.abs(values)), mean)


class _Statistics(NamedTuple):
    mean: Array
    rstd: Array
    dmean: Array = 0
    dvariance: Array = 0

    @property
    def rstd_error(self) -> Array:
        """The relative error of rstd."""
        return 4 * UNIT + self.dvariance * self.rstd**2 / 2

    def normalised(self, x: Array) -> tuple[Array, Array]:
        """x̂ and its error. That allows for x · rstd − mean · rstd."""
        normalised = (x - self.mean) * self.rstd
        shift = (self.dmean + 4 * UNIT * np.abs(self.mean)) * self.rstd
        return normalised, shift + np.abs(normalised) * (self.rstd_error + 4 * UNIT)


def _measured(problem: Normalisation, x: Array) -> _Statistics:
    """The statistics of x, with their errors."""
    _, is_centred, is_clamped, _ = problem.statistics
    mean, dmean = (average(problem, x), _average_error(problem, x)) if is_centred else (0, 0)
    variance = average(problem, squares := (x - mean) ** 2)
    rstd = (np.maximum(variance, problem.eps) if is_clamped else variance + problem.eps) ** -0.5
    # Welford's and Chan's updates subtract rounded means.
    of_updates = 4 * UNIT * np.abs(mean) * variance**0.5
    dvariance = _average_error(problem, squares) + dmean**2 + of_updates
    return _Statistics(mean, rstd, dmean, dvariance)


def _running(problem: Normalisation, mean: Array, variance: Array) -> _Statistics:
    return _Statistics(per_set(problem, mean), (per_set(problem, variance) + problem.eps) ** -0.5)


def _affine(problem: Normalisation, normalised: tuple[Array, Array], gamma: Any, beta: Any) -> Any:
    """z = gamma · x̂ + beta and its error, from x̂ and its error."""
    weight, bias = per_channel(problem, gamma, 1), per_channel(problem, beta)
    scaled = weight * normalised[0]
    dz = np.abs(weight) * normalised[1] + 2 * UNIT * (np.abs(scaled) + np.abs(bias))
    return scaled + bias, dz


def forward(
    problem: Normalisation, x: Array, gamma: Any, beta: Any, slopes: Any = None, *running: Any
) -> Sequence[Array]:
    """The bounds on y and on the statistics."""
    values = grouped(problem, x)
    is_running = problem.statistics.is_given
    statistics = _running(problem, *running) if is_running else _measured(problem, values)
    z, dz = _affine(problem, statistics.normalised(values), gamma, beta)
    function = problem.activation.function
    slope = per_channel(problem, slopes, problem.activation.slope)
    steepness = slope if function.is_rectifier else function.gradient(ON_ARRAYS, 1.0, z, slope)
    size = np.maximum(np.abs(z), np.abs(function.value(ON_ARRAYS, z, slope)) * function.is_costly)
    dy = np.maximum(np.abs(steepness), 1.2) * (dz + _FAST_MATH * size)
    errors = statistics.dmean, statistics.rstd * statistics.rstd_error, statistics.dvariance
    given = zip(problem.results[1:], errors, strict=False)
    return dy.reshape(x.shape), *(port and it.reshape(port.shape) for port, it in given)


def _derivative_error(function: type[Function], slope: Array, z: Array, dz: Array) -> Array:
    """The error of the activation's derivative. At a kink, either side will do."""
    error = 0
    for kink in function.kinks:
        sides = np.float64(kink - 1e-9), np.float64(kink + 1e-9)
        below, above = (function.gradient(ON_ARRAYS, 1.0, side, slope) for side in sides)
        error += (np.abs(z - kink) <= dz) * np.abs(above - below) + UNIT * np.abs(below)
    if function is Function or function.is_rectifier:
        return error
    scale = np.abs(slope) if function is Swish else 2
    curvature = scale * np.minimum(0.6, 20 / (1 + (scale * z) ** 2))  # At least |f″(z)|.
    return error + _FAST_MATH * (1 + np.minimum(np.abs(scale * z), 20)) + curvature * dz


def gradient(
    has_own_statistics: bool,
    problem: Any,
    dy: Array,
    mean: Any,
    rstd: Any,
    x: Array,
    *parameters: Any,
) -> Sequence[Array]:
    """The bounds on dx and on the parameters' gradients. `g` is the gradient of z."""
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

    ddx = np.abs(weight) * (dg + statistics.rstd_error * np.abs(g))
    if not problem.statistics.is_given:
        along = np.abs(average(problem, weight * product))
        dalong = average(problem, np.abs(weight) * dproduct)
        dalong = dalong + _average_error(problem, weight * product)
        ddx = (
            ddx
            + np.abs(normalised) * (dalong + statistics.rstd_error * along)
            + dnormalised * along
        )
        if problem.statistics.is_centred:
            ddx = ddx + average(problem, np.abs(weight) * dg) + _average_error(problem, weight * g)

    def of_sum(terms: Array, dterms: Array) -> Array:
        total, size, errors = (it.sum(axis=(0, 3)).ravel() for it in (terms, abs(terms), dterms))
        return errors + sum_error(math.prod(terms.shape[::3]), size, total)

    below = dy * np.minimum(z, 0), np.abs(dy) * dz * (z <= dz)
    sums = [of_sum(*it) for it in [(product, dproduct), (g, dg), below][: len(problem.wanted)]]
    return (statistics.rstd * ddx).reshape(x.shape), *sums
