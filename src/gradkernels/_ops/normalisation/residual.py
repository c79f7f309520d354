"""A group, instance or batch norm that adds a residual before its activation, and its gradients.

The gradient reads what PyTorch's own activations save: the sum z, or a ReLU's result, which is
positive where z is. It needs neither if there is no activation.
"""

from dataclasses import fields
from typing import Any

from gradkernels._core.arguments import flag
from gradkernels._core.arrays import Array, operand
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid
from gradkernels._core.operator import declare, describer, operator_of
from gradkernels._core.plan import BackEnds
from gradkernels._ops.activations import Function, Relu, activation_of
from gradkernels._ops.normalisation import problem, reference
from gradkernels._ops.normalisation.back_ends import on_cpu, on_gpu
from gradkernels._ops.normalisation.operators import NOT_BY_STATISTICS, gradients, norm, norm_grad
from gradkernels._ops.normalisation.problem import PARAMETERS

_Five = tuple[Array, Array | None, Array | None, Array | None, Array | None]


def _fields(plain: Call[Any], kind: str) -> list[Any]:
    """The fields of the problem without a residual."""
    described: Any = plain.problem
    if described.statistics.over == "position":
        raise invalid("kind", kind, 'be "group", "instance" or "batch"')
    return [getattr(described, it.name) for it in fields(described)]


def _example(function: Any, name: str, batch: int) -> dict[str, Any]:
    example = operator_of(function).example(batch)
    return example | {name: example["x"]}


def _is_relu(attributes: dict[str, Any]) -> bool:
    return activation_of(attributes["activation"]).function is Relu


def _gradients(tape: Tape, dy: Array) -> Any:
    if activation_of(tape.attributes["activation"]).is_identity:
        return *gradients(tape, dy), dy
    return gradients(tape, dy, _residual_norm_grad, z=tape.further_results[-1])


_READS = "x", *PARAMETERS
_GIVES = "x", *PARAMETERS[:3], "residual"


@declare(
    reference=reference.gradient,
    back_ends=BackEnds(on_cpu, on_gpu),
    example=lambda batch: _example(norm_grad, "z", batch),
)
def _residual_norm_grad(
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
    z: Array,
    slope: float | None = None,
    num_groups: int | None = None,
    out: _Five | None = None,
    implementation: str | None = None,
) -> Call[_Five]:
    """`norm_grad` for a `_residual_norm` with the sum `z`. The fifth result is the residual's."""
    given = gamma, beta, kind, data_format, eps, activation, slopes, running_mean, running_variance
    plain = describer(norm_grad)(dy, mean, rstd, x, *given, slope=slope, num_groups=num_groups)
    described = problem.residual_gradient(*_fields(plain, kind))
    return Call(described, (*plain.inputs, operand("z", z)), out, implementation)


@declare(
    reference=reference.forward,
    back_ends=BackEnds(on_cpu, on_gpu),
    derivative=[
        Rule(_GIVES, _READS, _gradients, _is_relu, reads_result=True),
        Rule(_GIVES, _READS, _gradients, lambda attributes: not _is_relu(attributes)),
        NOT_BY_STATISTICS,
    ],
    example=lambda batch: _example(norm, "residual", batch),
)
def _residual_norm(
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
    residual: Array,
    slope: float | None = None,
    num_groups: int | None = None,
    trains: bool = True,
    out: _Five | None = None,
    implementation: str | None = None,
) -> Call[_Five]:
    """`norm`, with `residual` added before the activation.

    The fifth result is that sum, if the call `trains` and the gradient reads it.
    """
    given = gamma, beta, kind, data_format, eps, activation, slopes, running_mean, running_variance
    plain = describer(norm)(x, *given, slope=slope, num_groups=num_groups)
    reads_z = activation_of(activation).function not in (Function, Relu)
    own: list[Any] = [*_fields(plain, kind), flag("trains", trains) and reads_z]
    described = problem.residual_forward(*own)
    return Call(described, (*plain.inputs, operand("residual", residual)), out, implementation)
