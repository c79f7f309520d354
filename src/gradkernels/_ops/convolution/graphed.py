"""The calls that only a graph makes: x may be a concatenation, and a batch norm may follow.

They are not operators, since a graph has been differentiated before it gets here.
"""

from dataclasses import replace
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, Operand, operand, optional_operand
from gradkernels._core.call import Call
from gradkernels._core.errors import invalid
from gradkernels._ops.activations import Activation
from gradkernels._ops.convolution.calls import CPU_ONLY
from gradkernels._ops.convolution.problem import (
    Attributes,
    Convolution,
    FilterGradient,
    Forward,
    Joint,
    convolution,
    fused,
)


def _over(
    kind: type[Convolution], parts: list[Operand], axis: int, filter: Shape, given: Attributes
) -> Convolution:
    """The problem whose x is one array, or two joined along `axis`."""
    shape = list(parts[0].form.shape)
    joint, shape[axis] = Joint(axis, shape[axis]), sum(it.form.shape[axis] for it in parts)
    problem = convolution(kind, tuple(shape), filter, given)
    if len(parts) == 1:
        return problem
    if problem.copies_padding or axis == 0 or joint.length in (0, shape[axis]):
        raise invalid(
            "appendix", parts[1].form.shape, "join a sample that has elements, and pads with zeros"
        )
    return replace(problem, joint=joint)


def _call(problem: Convolution, *inputs: Operand | None) -> Call[Array]:
    call: Call[Array] = Call(problem, inputs, None, None)
    call.back_ends = CPU_ONLY
    return call


def forward(
    parts: list[Array],
    axis: int,
    filter: Array,
    given: Attributes,
    activation: Activation,
    bias: Array | None = None,
    residual: Array | None = None,
    *affine: Any,
) -> Call[Array]:
    """The call of activation((convolution + bias) · scale + shift + residual).

    x is one or two `parts`, joined along `axis`. `affine` is the scale and the shift, or empty.
    """
    x, *appendix = sources = list(map(operand, ("x", "appendix"), parts))
    weights = operand("filter", filter)
    plain = _over(Forward, sources, axis, weights.form.shape, given)
    terms = optional_operand("bias", bias), optional_operand("residual", residual)
    vectors = map(operand, ("scale", "shift"), affine)
    return _call(fused(plain, activation, bool(affine)), x, weights, *terms, *vectors, *appendix)


def filter_gradient(
    parts: list[Array], axis: int, filter_size: Shape, dy: Array, given: Attributes
) -> Call[Array]:
    """The call of dw, for x as in `forward`."""
    x, *appendix = sources = list(map(operand, ("x", "appendix"), parts))
    problem = _over(FilterGradient, sources, axis, filter_size, given)
    return _call(problem, x, operand("out_backprop", dy), *appendix)
