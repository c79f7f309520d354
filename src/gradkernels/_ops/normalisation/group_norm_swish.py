"""GroupNorm with or without Swish, and its gradients, with CANN's interfaces."""

from typing import Any

from gradkernels._core.arguments import Shape, flag, integer, real
from gradkernels._core.arrays import Array, operand, optional_operand
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds
from gradkernels._ops.activations import Activation, Swish, checked_slope
from gradkernels._ops.normalisation import problem, reference
from gradkernels._ops.normalisation.back_ends import on_cpu, on_gpu
from gradkernels._ops.normalisation.problem import Statistics


def _normalisation(
    shape: Shape, num_groups: int, data_format: str | None, swish_scale: float, activate: bool
) -> tuple[Shape, int, Statistics, int, Activation]:
    """Check the arguments of both operators, and give their problems' first fields."""
    axis = problem.channel_axis(shape, data_format)
    scale = checked_slope("swish_scale", swish_scale)
    groups = integer("num_groups", num_groups, 1)
    activation = Activation(Swish.name, scale) if flag("activate", activate) else Activation()
    return shape, axis, Statistics("group"), groups, activation


def _example(batch: int) -> dict[str, Any]:
    arrays = {"x": (batch, 6, 5, 7), "gamma": (6,), "beta": (6,)}
    return arrays | {"num_groups": 3, "data_format": "NCHW"}


def _gradients(tape: Tape, dy: Array) -> Any:
    mean, rstd = tape.further_results
    wanted = {"dgamma_is_require": tape.needs("gamma"), "dbeta_is_require": tape.needs("beta")}
    dy = tape.stored_like("x", dy)
    return tape.apply(group_norm_swish_grad, dy=dy, mean=mean, rstd=rstd, **wanted)


@declare(
    reference=reference.gradient,
    back_ends=BackEnds(on_cpu, on_gpu),
    example=lambda n: {"dy": (n, 6, 5, 7), "mean": (n, 3), "rstd": (n, 3)} | _example(n),
)
def group_norm_swish_grad(
    dy: Array,
    mean: Array,
    rstd: Array,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    num_groups: int,
    data_format: str | None = "NCHW",
    swish_scale: float = 1.0,
    dgamma_is_require: bool = True,
    dbeta_is_require: bool = True,
    *,
    activate: bool = True,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    implementation: str | None = None,
) -> Call[tuple[Array, Array | None, Array | None]]:
    """The gradients of `group_norm_swish` (GroupNormSwishGrad).

    Args:
        dy: The gradient of y, with x's shape and type.
        mean: The forward's, (N, num_groups) or flat, in x's type or float32. Used as given.
        rstd: Likewise.
        x: The forward input, with 2 to 8 axes.
        gamma: (C,), in x's type or float32, or None for ones.
        beta: Likewise, or None for zeros.
        num_groups: Divides C.
        data_format: At any rank, "NCL", "NCHW", "NCDHW", "ND" or None put the channels second;
            "NLC", "NHWC" or "NDHWC" put them last.
        swish_scale: The activation is z * sigmoid(swish_scale * z).
        dgamma_is_require: Whether to return dgamma.
        dbeta_is_require: Whether to return dbeta.
        activate: False for plain GroupNorm.
        out: Where to put the three results; None for any to allocate or not asked for.
        implementation: Force one by name.

    Returns:
        dx, dgamma and dbeta, each with the shape and type of its argument. dgamma and dbeta are
        None if they are not required or their parameter is None.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, gamma = np.ones((2, 8, 5, 5), np.float32), np.ones(8, np.float32)
        >>> y, mean, rstd = gk.group_norm_swish(x, gamma, None, 4)
        >>> dx, dgamma, dbeta = gk.group_norm_swish_grad(y, mean, rstd, x, gamma, None, 4)
        >>> dx.shape, dgamma.shape, dbeta
        ((2, 8, 5, 5), (8,), None)
    """
    required = [*map(operand, ("dy", "mean", "rstd", "x"), (dy, mean, rstd, x))]
    inputs = *required, optional_operand("gamma", gamma), optional_operand("beta", beta)
    _, of_mean, of_rstd, shape = (it.form.shape for it in required)
    wanted = (
        flag("dgamma_is_require", dgamma_is_require) and gamma is not None,
        flag("dbeta_is_require", dbeta_is_require) and beta is not None,
    )
    gradient = problem.group_norm_swish_gradient(
        *_normalisation(shape, num_groups, data_format, swish_scale, activate),
        0.0,  # No eps: it is in rstd.
        wanted,
        (len(of_mean) == 1, len(of_rstd) == 1),
    )
    return Call(gradient, inputs, out, implementation)


@declare(
    reference=reference.forward,
    back_ends=BackEnds(on_cpu, on_gpu),
    derivative=[Rule(["x", "gamma", "beta"], ["x", "gamma", "beta"], _gradients)],
    example=_example,
)
def group_norm_swish(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    num_groups: int,
    data_format: str | None = "NCHW",
    eps: float = 1e-5,
    swish_scale: float = 1.0,
    *,
    activate: bool = True,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    implementation: str | None = None,
) -> Call[tuple[Array, Array, Array]]:
    """GroupNorm and Swish: y = z * sigmoid(swish_scale * z), z = gamma * (x - mean) * rstd + beta.

    `eps` is added to the biased variance; `group_norm_swish_grad` describes the other arguments.

    Returns:
        y, with x's shape and type; mean and rstd, (N, num_groups) in float32.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x = np.array([[1, 3, 10, 30]], np.float32)
        >>> gk.group_norm_swish(x, None, None, 2)[1].tolist()
        [[2.0, 20.0]]
    """
    inputs = operand("x", x), optional_operand("gamma", gamma), optional_operand("beta", beta)
    forward = problem.group_norm_swish(
        *_normalisation(inputs[0].form.shape, num_groups, data_format, swish_scale, activate),
        real("eps", eps, 0),
    )
    return Call(forward, inputs, out, implementation)
