"""The gradient of a fused convolution's activation, as an operator."""

from gradkernels._core.arrays import Array, operand
from gradkernels._core.call import Call
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._ops.activations import nonlinearity
from gradkernels._ops.convolution import reference
from gradkernels._ops.convolution.problem import ActivationGradient, channel_axis


def _on_cpu() -> Implementations:
    from gradkernels._ops.convolution.cpu.activation_gradient import plan

    return {"direct": plan}


@declare(
    reference=reference.activation_gradient,
    back_ends=BackEnds(_on_cpu),
    example=lambda n: (
        dict.fromkeys(["dy", "z"], (n, 10, 5, 7)) | {"activation": "gelu", "data_format": "NCHW"}
    ),
)
def _activation_gradient(
    dy: Array,
    z: Array,
    activation: str,
    slope: float | None = None,
    data_format: str = "NCHW",
    *,
    out: Array | None = None,
) -> Call[Array]:
    """Multiply dy by the activation's derivative at z. `data_format` says if channels are last."""
    inputs = operand("dy", dy), operand("z", z)
    shape = inputs[0].form.shape
    axis = channel_axis(shape, data_format)
    return Call(ActivationGradient(shape, axis, nonlinearity(activation, slope)), inputs, out, None)
