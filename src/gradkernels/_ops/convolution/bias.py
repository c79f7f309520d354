"""The gradient of a convolution's bias, as an operator."""

from typing import Any

from gradkernels._core.arrays import Array, operand
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnds, Implementations
from gradkernels._ops.convolution import reference
from gradkernels._ops.convolution.problem import bias_gradient, channel_axis


def _on_cpu() -> Implementations:
    from gradkernels._ops.convolution.cpu.bias_gradient import plan

    return {"direct": plan}


def _at_every_position(tape: Tape, ddb: Array) -> Any:
    is_last = tape.attributes["data_format"].upper().endswith("C")
    return tape.repeated(
        "dy", ddb.reshape(-1, *[1] * (0 if is_last else len(tape.shape("dy")) - 2))
    )


@declare(
    reference=reference.bias_gradient,
    back_ends=BackEnds(_on_cpu),
    derivative=[Rule(["dy"], [], _at_every_position)],
    example=lambda n: {"dy": (n, 10, 4, 5, 7), "data_format": "NCDHW"},
)
def _channel_sum(dy: Array, data_format: str = "NCDHW", *, out: Array | None = None) -> Call[Array]:
    """Sum dy to a bias's gradient: (C,), in float32. `data_format` says if channels are last."""
    given = operand("dy", dy)
    axis = channel_axis(given.form.shape, data_format)
    return Call(bias_gradient(given.form.shape, axis), (given,), out, None)
