"""The convolution's operators: the forward, and the gradients of its input, filter and bias."""

from typing import Any

from gradkernels._core.arguments import Integers, Shape, Sizes, choice, integer, integers
from gradkernels._core.arrays import Array, encodable_operand, operand, optional_operand
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid
from gradkernels._core.operator import declare, describer
from gradkernels._core.plan import BackEnd, BackEnds, Implementations
from gradkernels._ops.convolution import reference
from gradkernels._ops.convolution.problem import (
    FilterGradient,
    Forward,
    InputGradient,
    bias_gradient,
    convolution,
)

_DATA_FORMATS = ("NDHWC", "NCDHW")
_FILTER_FORMATS = ("NDHWC", "NCDHW", "DHWCN")


def _attributes(
    strides: Any, pads: Any, dilations: Any, groups: int, data_format: str, filter_format: Any
) -> tuple[Shape, Shape, Shape, int, str, str]:
    data_format = choice("data_format", data_format, _DATA_FORMATS)
    filter_format = data_format if filter_format is None else filter_format
    if isinstance(pads, str):
        advice = 'gradkernels.same_pads gives those of "SAME", and "VALID" is six zeros'
        raise invalid("pads", pads, "be a list of 6 integers", advice)
    return (
        integers("strides", strides, (5,), 1),
        integers("pads", pads, (6,), 0),
        integers("dilations", dilations, (5,), 1),
        integer("groups", groups, 1),
        data_format,
        choice("filter_format", filter_format, _FILTER_FORMATS),
    )


def _on_cpu() -> Implementations:
    from gradkernels._ops.convolution.cpu.choice import IMPLEMENTATIONS

    return IMPLEMENTATIONS


def _bias_gradient_on_cpu() -> Implementations:
    from gradkernels._ops.convolution.cpu.bias_gradient import plan

    return {"direct": plan}


def _filter_gradient_on_gpu() -> BackEnd:
    from gradkernels._ops.convolution.gpu.plans import BACK_END

    return BACK_END


def _example(batch: int, *names: str) -> dict[str, Any]:
    x, filter, y = (batch, 6, 4, 5, 7), (10, 6, 3, 3, 3), (batch, 10, 4, 5, 7)
    shapes = {"x": x, "input_size": x, "filter": filter, "filter_size": filter, "out_backprop": y}
    window = {"strides": (1,) * 5, "pads": (1,) * 6, "dilations": (1,) * 5, "data_format": "NCDHW"}
    return {name: shapes[name] for name in names} | window


# The three operators are one sum of products x · filter · dy, each with another factor left out.
# So the gradient of a factor is the operator that leaves it out.


def _dx(tape: Tape, **factors: Array) -> Any:
    return tape.apply(conv3d_backprop_input, input_size=tape.shape("x"), **factors)


def _dw(tape: Tape, **factors: Array) -> Any:
    return tape.apply(conv3d_backprop_filter, filter_size=tape.shape("filter"), **factors)


def _y(tape: Tape, **factors: Array) -> Any:
    return tape.apply(conv3d, bias=None, **factors)


def _db(tape: Tape, dy: Array) -> Any:
    return tape.apply(_channel_sum, dy=dy)


def _at_every_position(tape: Tape, ddb: Array) -> Any:
    is_last = tape.attributes["data_format"].upper().endswith("C")
    return tape.repeated(
        "dy", ddb.reshape(-1, *[1] * (0 if is_last else len(tape.shape("dy")) - 2))
    )


_OF_FORWARD = [
    Rule(["filter"], ["x"], lambda tape, dy: _dw(tape, out_backprop=dy)),
    Rule(["bias"], [], _db),
    Rule(["x"], ["filter"], lambda tape, dy: _dx(tape, out_backprop=dy)),
]
_OF_INPUT_GRADIENT = [
    Rule(["filter"], ["out_backprop"], lambda tape, ddx: _dw(tape, x=ddx)),
    Rule(["out_backprop"], ["filter"], lambda tape, ddx: _y(tape, x=ddx)),
]
_OF_FILTER_GRADIENT = [
    Rule(["x"], ["out_backprop"], lambda tape, ddw: _dx(tape, filter=ddw)),
    Rule(["out_backprop"], ["x"], lambda tape, ddw: _y(tape, filter=ddw)),
]

_CPU_ONLY = BackEnds(_on_cpu)


@declare(
    reference=reference.filter_gradient,
    back_ends=BackEnds(_on_cpu, _filter_gradient_on_gpu),
    derivative=_OF_FILTER_GRADIENT,
    example=lambda n: _example(n, "x", "filter_size", "out_backprop"),
)
def conv3d_backprop_filter(
    x: Array,
    filter_size: Sizes,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NDHWC",
    *,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `conv3d` with respect to its filter (Conv3DBackpropFilterV2).

    Args:
        x: The forward input, 5-D in `data_format`: float32, float16, bfloat16 or HiFloat8.
        filter_size: The result's shape in `filter_format`. Its C is x's channels / groups; its H
            and W are at most 511.
        out_backprop: The gradient of the forward's result, with that result's shape and x's type.
        strides: 5 integers in `data_format` order: N and C are 1, D up to 255, H and W up to 63.
        pads: Front, back, top, bottom, left and right, each in [0, 255].
        dilations: 5 integers in `data_format` order: N and C are 1, the others at most 255.
        groups: In [1, 65535], dividing both channel counts; 1 for HiFloat8.
        data_format: "NDHWC" or "NCDHW".
        filter_format: "NCDHW", "NDHWC" or "DHWCN", N being the output channel. By default
            `data_format`.
        out: Where to put the result.
        implementation: Force one by name. "direct" rules out Winograd's algorithm.

    Returns:
        A C-contiguous float32 array of shape `filter_size`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, dy = np.ones((1, 4, 4, 4, 2), np.float32), np.ones((1, 2, 2, 2, 5), np.float32)
        >>> dw = gk.conv3d_backprop_filter(x, (5, 3, 3, 3, 2), dy, (1,) * 5, (0,) * 6)
        >>> dw.shape, dw.item(0)
        ((5, 3, 3, 3, 2), 8.0)
    """
    attributes = _attributes(strides, pads, dilations, groups, data_format, filter_format)
    size = integers("filter_size", filter_size, (5,), 1)
    inputs = encodable_operand("x", x), encodable_operand("out_backprop", out_backprop)
    problem = convolution(FilterGradient, inputs[0].form.shape, size, *attributes)
    return Call(problem, inputs, out, implementation)


@declare(
    reference=reference.forward,
    back_ends=_CPU_ONLY,
    derivative=_OF_FORWARD,
    example=lambda n: _example(n, "x", "filter") | {"bias": (10,)},
)
def conv3d(
    x: Array,
    filter: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NDHWC",
    *,
    bias: Array | None = None,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Cross-correlate x with `filter`, and add `bias`: (Cout,), in x's type or float32.

    The result has x's type and, along each axis, (in + before + after - dilation * (k - 1) - 1)
    // stride + 1 positions. `conv3d_backprop_filter` describes the other arguments; its upper
    limits do not apply here.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, w = np.ones((1, 4, 4, 4, 2), np.float32), np.ones((5, 3, 3, 3, 2), np.float32)
        >>> gk.conv3d(x, w, (1,) * 5, (0,) * 6).shape
        (1, 2, 2, 2, 5)
    """
    inputs = operand("x", x), operand("filter", filter), optional_operand("bias", bias)
    attributes = _attributes(strides, pads, dilations, groups, data_format, filter_format)
    problem = convolution(Forward, inputs[0].form.shape, inputs[1].form.shape, *attributes)
    return Call(problem, inputs, out, implementation)


@declare(
    reference=reference.input_gradient,
    back_ends=_CPU_ONLY,
    derivative=_OF_INPUT_GRADIENT,
    example=lambda n: _example(n, "input_size", "filter", "out_backprop"),
)
def conv3d_backprop_input(
    input_size: Sizes,
    filter: Array,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NDHWC",
    *,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `conv3d` with respect to x, whose shape in `data_format` is `input_size`.

    The result has that shape and out_backprop's type. `conv3d_backprop_filter` describes the other
    arguments; its upper limits do not apply here.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> w, dy = np.ones((5, 3, 3, 3, 2), np.float32), np.ones((1, 2, 2, 2, 5), np.float32)
        >>> gk.conv3d_backprop_input((1, 4, 4, 4, 2), w, dy, (1,) * 5, (0,) * 6).shape
        (1, 4, 4, 4, 2)
    """
    inputs = operand("out_backprop", out_backprop), operand("filter", filter), None
    attributes = _attributes(strides, pads, dilations, groups, data_format, filter_format)
    size = integers("input_size", input_size, (5,), 0)
    problem = convolution(InputGradient, size, inputs[1].form.shape, *attributes)
    return Call(problem, inputs, out, implementation)


@declare(
    reference=reference.input_gradient,
    back_ends=_CPU_ONLY,
    derivative=[*_OF_INPUT_GRADIENT, Rule(["bias"], [], _db)],
    example=lambda n: _example(n, "input_size", "filter", "out_backprop") | {"bias": (6,)},
)
def _conv_transpose3d(
    input_size: Sizes,
    filter: Array,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NDHWC",
    *,
    bias: Array | None = None,
    filter_format: str | None = None,
) -> Call[Array]:
    """`conv3d_backprop_input` with a bias, which is added before the result is rounded."""
    arguments = input_size, filter, out_backprop, strides, pads, dilations, groups, data_format
    call = describer(conv3d_backprop_input)(*arguments, filter_format=filter_format)
    call.inputs = *call.inputs[:2], optional_operand("bias", bias)
    return call


@declare(
    reference=reference.bias_gradient,
    back_ends=BackEnds(_bias_gradient_on_cpu),
    derivative=[Rule(["dy"], [], _at_every_position)],
    example=lambda n: {"dy": (n, 10, 4, 5, 7), "data_format": "NCDHW"},
)
def _channel_sum(dy: Array, data_format: str = "NCDHW", *, out: Array | None = None) -> Call[Array]:
    """The gradient of a bias: (C,), in float32. The channels are last if `data_format` says so."""
    given = operand("dy", dy)
    axis = len(given.form.shape) - 1 if data_format.upper().endswith("C") else 1
    return Call(bias_gradient(given.form.shape, axis), (given,), out, None)
