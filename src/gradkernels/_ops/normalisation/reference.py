"""GroupNorm+Swish and its gradients, on (sample, group, channel, position) arrays.

They work on tensors as well as on NumPy arrays, since second derivatives are taken from them.
"""

import numpy as np

from gradkernels._core.arrays import Array
from gradkernels._ops.normalisation.problem import Normalisation, NormForward, NormGradient


def _grouped(problem: Normalisation, activation: Array) -> Array:
    shape = problem.batch, problem.groups, problem.channels // problem.groups, problem.positions
    return activation.ravel().reshape(shape)


def _per_channel(problem: Normalisation, values: Array | None, default: float) -> Array:
    return default if values is None else values.reshape(problem.groups, -1, 1)


def _group_average(values: Array) -> Array:
    return values.mean(axis=(2, 3), keepdims=True)


def _sigmoid(t: Array) -> Array:
    return 1 / (1 + np.exp(-t)) if isinstance(t, np.ndarray) else t.sigmoid()


def forward(
    problem: NormForward, x: Array, gamma: Array | None, beta: Array | None
) -> tuple[Array, Array, Array]:
    """y = z·sigmoid(swish_scale·z) with z = gamma·(x − mean)·rstd + beta; mean; rstd."""
    grouped = _grouped(problem, x)
    mean = _group_average(grouped)
    centred = grouped - mean
    rstd = 1 / (_group_average(centred**2) + problem.eps) ** 0.5
    z = _per_channel(problem, gamma, 1) * (centred * rstd) + _per_channel(problem, beta, 0)
    y = z if problem.swish_scale is None else z * _sigmoid(problem.swish_scale * z)
    return y.reshape(x.shape), mean[:, :, 0, 0], rstd[:, :, 0, 0]


def gradient(
    problem: NormGradient,
    dy: Array,
    mean: Array,
    rstd: Array,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
) -> tuple[Array, Array, Array]:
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
