"""The general normalisation, with any statistics and activation, and its gradients."""

from typing import Any

from gradkernels._core.arguments import Shape, choice, integer, real
from gradkernels._core.arrays import Array, operand, optional_operand
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds
from gradkernels._ops.activations import Activation, activation_of
from gradkernels._ops.normalisation import problem, reference
from gradkernels._ops.normalisation.back_ends import on_cpu, on_gpu
from gradkernels._ops.normalisation.problem import PARAMETERS, Statistics

KINDS = {
    "group": Statistics("group"),
    "instance": Statistics("group"),
    "batch": Statistics("batch"),
    "layer": Statistics("position"),
    "rms": Statistics("position", is_centred=False),
    "clamped_rms": Statistics("position", is_centred=False, is_clamped=True),
}
"""The statistics of each `kind`. An instance norm is a group norm whose groups are channels."""


def _present(name: str, value: object, is_needed: bool, condition: str) -> None:
    if (value is not None) != is_needed:
        given = value if value is None or isinstance(value, (int, float)) else type(value).__name__
        raise invalid(name, given, f"be given if {condition}, and only then")


def _activation(name: Any, slope: Any, slopes: Array | None) -> Activation:
    _present("slopes", slopes, activation_of(name).function.learns_slopes, 'activation is "prelu"')
    return activation_of(name, slope)


def _statistics(
    shape: Shape, kind: Any, num_groups: Any, data_format: Any, mean: Any, variance: Any
) -> tuple[Shape, int, Statistics, int]:
    axis, kind = problem.channel_axis(shape, data_format), choice("kind", kind, KINDS)
    _present("num_groups", num_groups, kind == "group", 'kind is "group"')
    _present("running_variance", variance, mean is not None, "running_mean is")
    if mean is not None and kind != "batch":
        raise invalid("kind", kind, 'be "batch", since running statistics are given')
    groups = integer("num_groups", num_groups, 1) if kind == "group" else max(shape[axis], 1)
    return shape, axis, KINDS[kind]._replace(is_given=mean is not None), groups


def _example(batch: int) -> dict[str, Any]:
    arrays = {"x": (batch, 6, 5, 7), "gamma": (6,), "beta": (6,), "slopes": (6,)}
    return arrays | {"kind": "instance", "data_format": "NCHW", "activation": "prelu"}


def gradients(tape: Tape, dy: Array, function: Any = None, **further: Any) -> Any:
    """The gradients of a `norm` by `norm_grad`, or by a `function` with `further` arguments."""
    mean, rstd, *_ = tape.further_results
    if "running_mean" not in tape.attributes:  # Then it is an array.
        mean = rstd = None
    elif not KINDS[tape.attributes["kind"].lower()].is_centred:
        mean = None
    dy = tape.stored_like("x", dy)
    return tape.apply(function or norm_grad, dy=dy, mean=mean, rstd=rstd, **further)


def _refuse(tape: Tape, dy: Array) -> Any:
    raise NotImplementedError("norm has no derivative by running_mean or running_variance")


NOT_BY_STATISTICS = Rule(PARAMETERS[3:], [], _refuse)


@declare(
    reference=reference.gradient,
    back_ends=BackEnds(on_cpu, on_gpu),
    example=lambda n: {"dy": (n, 6, 5, 7), "mean": (n, 6), "rstd": (n, 6)} | _example(n),
)
def norm_grad(
    dy: Array,
    mean: Array | None,
    rstd: Array | None,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    kind: str,
    data_format: str | None = "NCHW",
    eps: float = 1e-5,
    activation: str | None = None,
    slopes: Array | None = None,
    running_mean: Array | None = None,
    running_variance: Array | None = None,
    *,
    slope: float | None = None,
    num_groups: int | None = None,
    out: tuple[Array | None, Array | None, Array | None, Array | None] | None = None,
    implementation: str | None = None,
) -> Call[tuple[Array, Array | None, Array | None, Array | None]]:
    """The gradients of `norm`, from dy, the `mean` and `rstd` that it returned, and its arguments.

    The statistics are used as given, and are None where the forward's are.

    Returns:
        dx, dgamma, dbeta and dslopes, each with the shape and type of its argument, or None if
        that is None.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, gamma = np.array([[1, 7], [-7, 1]], np.float32), np.ones(2, np.float32)
        >>> y, mean, rstd, _ = gk.norm(x, gamma, None, "rms", eps=0)
        >>> dx, dgamma, _, _ = gk.norm_grad(np.ones_like(y), mean, rstd, x, gamma, None, "rms")
        >>> [round(value, 3) for value in dgamma.tolist()]
        [-1.2, 1.6]
    """
    parameters = gamma, beta, slopes, running_mean, running_variance
    gradient, source = operand("dy", dy), operand("x", x)
    saved = optional_operand("mean", mean), optional_operand("rstd", rstd), source
    described = problem.gradient(
        *_statistics(source.form.shape, kind, num_groups, data_format, *parameters[3:]),
        _activation(activation, slope, slopes),
        real("eps", eps, 0),
        (gamma is not None, beta is not None, slopes is not None),
    )
    has_rstd = not described.statistics.is_given
    _present("mean", mean, has_rstd and described.statistics.is_centred, "norm returns one")
    _present("rstd", rstd, has_rstd, "norm returns one")
    inputs = gradient, *saved, *map(optional_operand, PARAMETERS, parameters)
    return Call(described, inputs, out, implementation)


@declare(
    reference=reference.forward,
    back_ends=BackEnds(on_cpu, on_gpu),
    derivative=[
        Rule(["x", *PARAMETERS[:3]], ["x", *PARAMETERS], gradients),
        NOT_BY_STATISTICS,
    ],
    example=_example,
)
def norm(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    kind: str,
    data_format: str | None = "NCHW",
    eps: float = 1e-5,
    activation: str | None = None,
    slopes: Array | None = None,
    running_mean: Array | None = None,
    running_variance: Array | None = None,
    *,
    slope: float | None = None,
    num_groups: int | None = None,
    out: tuple[Array | None, Array | None, Array | None, Array | None] | None = None,
    implementation: str | None = None,
) -> Call[tuple[Array, Array | None, Array | None, Array | None]]:
    """Normalise and activate: y = activation(gamma * (x - mean) * rstd + beta).

    Args:
        x: 2 to 8 axes, of which the first is the batch.
        gamma: (C,), in x's type or float32, or None for ones.
        beta: Likewise, or None for zeros.
        kind: What the statistics are taken over, and so their shape. "group": each sample's group
            of channels, (N, num_groups). "instance": each sample's channel, (N, C). "batch": each
            channel of all samples, (C,). "layer": each position's channels, (N, ...). "rms":
            likewise, with no mean. "clamped_rms": "rms", with `eps` as the least mean square.
        data_format: At any rank, "NCL", "NCHW", "NCDHW", "ND" or None put the channels second;
            "NLC", "NHWC" or "NDHWC" put them last.
        eps: rstd is 1 / sqrt(variance + eps).
        activation: None, or a name such as "relu", "prelu" or "swish". The manual lists all.
        slopes: PReLU's slopes, with gamma's shape and types.
        running_mean: For "batch": like gamma, and used in place of x's own, as in evaluation.
        running_variance: Likewise.
        slope: LeakyReLU's slope, 0.01 by default; or s in Swish's z * sigmoid(s * z), 1 by default.
        num_groups: The number of groups, for "group". It divides C.
        out: Where to put the four results; None for any to allocate or not returned.
        implementation: Force one by name.

    Returns:
        y, with x's shape and type; mean, rstd and the biased variance, in float32. A layer norm has
        no variance, an RMS norm only rstd, and with running statistics all three are None.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x = np.array([[1, 10], [3, 30]], np.float32)
        >>> y, mean, rstd, variance = gk.norm(x, None, None, "batch", eps=0, activation="relu")
        >>> y.round(3).tolist(), mean.tolist(), variance.tolist()
        ([[0.0, 0.0], [1.0, 1.0]], [2.0, 20.0], [1.0, 100.0])
    """
    source, parameters = operand("x", x), (gamma, beta, slopes, running_mean, running_variance)
    described = problem.forward(
        *_statistics(source.form.shape, kind, num_groups, data_format, *parameters[3:]),
        _activation(activation, slope, slopes),
        real("eps", eps, 0),
    )
    inputs = source, *map(optional_operand, PARAMETERS, parameters)
    return Call(described, inputs, out, implementation)
