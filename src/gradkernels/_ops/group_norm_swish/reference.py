"""GroupNorm+Swish and its gradients in float64, on (sample, group, channel, position) arrays."""

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._ops.group_norm_swish.problem import Forward, Gradient, Normalisation


def _grouped(problem: Normalisation, activation: NumpyArray) -> NumpyArray:
    dense = np.ascontiguousarray(activation)
    return dense.reshape(problem.batch, problem.groups, -1, problem.positions)


def _per_channel(problem: Normalisation, values: NumpyArray | None, default: float) -> NumpyArray:
    return np.array(default) if values is None else values.reshape(problem.groups, -1, 1)


def _group_average(values: NumpyArray) -> NumpyArray:
    return np.asarray(values.mean(axis=(2, 3), keepdims=True))


def _sigmoid(t: NumpyArray) -> NumpyArray:
    return np.asarray(1 / (1 + np.exp(-t)))


def forward(
    problem: Forward, x: NumpyArray, gamma: NumpyArray | None, beta: NumpyArray | None
) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """y = z·sigmoid(swish_scale·z) with z = gamma·(x − mean)·rstd + beta; mean; rstd."""
    grouped = _grouped(problem, x)
    mean = _group_average(grouped)
    centred = grouped - mean
    rstd = 1 / np.sqrt(_group_average(centred**2) + problem.eps)
    z = _per_channel(problem, gamma, 1) * (centred * rstd) + _per_channel(problem, beta, 0)
    y = z if problem.swish_scale is None else z * _sigmoid(problem.swish_scale * z)
    return y.reshape(x.shape), mean[:, :, 0, 0], rstd[:, :, 0, 0]


def gradient(
    problem: Gradient,
    dy: NumpyArray,
    mean: NumpyArray,
    rstd: NumpyArray,
    x: NumpyArray,
    gamma: NumpyArray | None,
    beta: NumpyArray | None,
) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """dx, dgamma and dbeta, with `mean` and `rstd` as given. `g` is the gradient of z."""
    mean, rstd = (values.reshape(problem.batch, problem.groups, 1, 1) for values in (mean, rstd))
    gamma, beta = _per_channel(problem, gamma, 1), _per_channel(problem, beta, 0)
    normalised = (_grouped(problem, x) - mean) * rstd
    g = _grouped(problem, dy)
    if problem.swish_scale is not None:
        t = problem.swish_scale * (gamma * normalised + beta)
        sigmoid = _sigmoid(t)
        g = g * sigmoid * (1 + t * (1 - sigmoid))
    scaled = gamma * g
    dx = rstd * (scaled - _group_average(scaled) - normalised * _group_average(scaled * normalised))
    dgamma, dbeta = (g * normalised).sum(axis=(0, 3)), g.sum(axis=(0, 3))
    return dx.reshape(x.shape), dgamma.ravel(), dbeta.ravel()
