"""Normalisation and its gradients, on (sample, group, channel, position) arrays.

They also work on torch's and JAX's arrays, since second derivatives are taken from them.
"""

from collections.abc import Sequence

from gradkernels._core.arrays import Array
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.normalisation.problem import Normalisation, NormForward, NormGradient

AXES = {"group": (2, 3), "batch": (0, 2, 3), "position": (1, 2)}
"""The axes that each kind of statistics is taken over."""

_where = ON_ARRAYS.where


def grouped(problem: Normalisation, activation: Array) -> Array:
    shape = problem.batch, problem.groups, problem.channels // problem.groups, problem.positions
    return activation.ravel().reshape(shape)


def per_channel(problem: Normalisation, values: Array | None, default: float = 0) -> Array:
    return default if values is None else values.reshape(problem.groups, -1, 1)


def per_set(problem: Normalisation, statistic: Array | None) -> Array:
    if statistic is None:
        return 0
    if problem.statistics.over == "position":
        return statistic.reshape(problem.batch, 1, 1, -1)
    return statistic.reshape(-1, problem.groups, 1, 1)


def average(problem: Normalisation, values: Array) -> Array:
    return values.mean(axis=AXES[problem.statistics.over], keepdims=True)


def forward(
    problem: NormForward,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    slopes: Array | None = None,
    running_mean: Array | None = None,
    running_variance: Array | None = None,
    residual: Array | None = None,
) -> Sequence[Array]:
    """y = activation(z); mean; rstd; the biased variance; z = gamma·(x − mean)·rstd + beta.

    A residual is added to z, which is a result only then.
    """
    values = grouped(problem, x)
    if problem.statistics.is_given:
        mean, variance = per_set(problem, running_mean), per_set(problem, running_variance)
    else:
        mean = average(problem, values) if problem.statistics.is_centred else 0
        variance = average(problem, (values - mean) ** 2)
    if problem.statistics.is_clamped:
        rstd = 1 / _where(~(variance < problem.eps), variance, problem.eps) ** 0.5
    else:
        rstd = 1 / (variance + problem.eps) ** 0.5
    z = per_channel(problem, gamma, 1) * ((values - mean) * rstd) + per_channel(problem, beta)
    z = z if residual is None else z + grouped(problem, residual)
    slope = per_channel(problem, slopes, problem.activation.slope)
    y = problem.activation.function.value(ON_ARRAYS, z, slope)
    statistics = zip(problem.results[1:], (mean, rstd, variance), strict=False)
    further = [port and it.reshape(port.shape) for port, it in statistics]
    return y.reshape(x.shape), *further, *[z.reshape(x.shape)] * (residual is not None)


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
    given_z: Array | None = None,
) -> Sequence[Array]:
    """dx, dgamma, dbeta and dslopes, with the statistics as given. `g` is the gradient of z.

    If z is given, g is the last result.
    """
    if running_variance is not None:
        mean, rstd = running_mean, 1 / (running_variance + problem.eps) ** 0.5
    factor, weight = per_set(problem, rstd), per_channel(problem, gamma, 1)
    normalised = (grouped(problem, x) - per_set(problem, mean)) * factor
    z, dy = weight * normalised + per_channel(problem, beta), grouped(problem, dy)
    z = z if given_z is None else grouped(problem, given_z)
    slope = per_channel(problem, slopes, problem.activation.slope)
    g = problem.activation.function.gradient(ON_ARRAYS, dy, z, slope)
    dx = scaled = weight * g
    if not problem.statistics.is_given:
        dx = dx - average(problem, scaled) if problem.statistics.is_centred else dx
        along = average(problem, scaled * normalised)
        dx = dx - normalised * _where(~(factor >= problem.clamped_from), along, 0)
    terms = g * normalised, g, _where(~(z > 0), dy * z, 0)
    sums = [term.sum(axis=(0, 3)).ravel() for term in terms[: len(problem.wanted)]]
    return (factor * dx).reshape(x.shape), *sums, *[g.reshape(x.shape)] * (given_z is not None)
