"""The two-phase convolution backward: up to three of the library's calls.

A transposed convolution is the input gradient of a plain one. So its own input gradient is that
plain convolution, and its weight gradient is the plain one's with the activations swapped.
"""

from typing import Any

from gradkernels._core import hifloat8, signature
from gradkernels._core.arguments import Integers, Shape, flag, integer, integers, listed
from gradkernels._core.arrays import Array, encodable_operand, operand
from gradkernels._core.errors import invalid, renaming
from gradkernels._core.plan import Caution
from gradkernels._ops.convolution import any_rank, bias, windows
from gradkernels._ops.convolution.problem import data_formats
from gradkernels.aclnn._executor import Executor, Part, first_phase, parts_of, second_phase

_NAMES = {
    "filter": "weight",
    "filter_size": "weight",
    "input_size": "input",
    "strides": "stride",
    "pads": "padding",
    "dilations": "dilation",
    "output_padding": "outputPadding",
}
_PLAIN_NAMES = _NAMES | {"x": "input", "out_backprop": "gradOutput"}
_TRANSPOSED_NAMES = _NAMES | {"x": "gradOutput", "out_backprop": "input"}
_OUTPUTS = "gradInput", "gradWeight", "gradBias"


def caution_of(cubeMathType: Any) -> Caution:
    """Which algorithms a `cubeMathType` allows: 0 only direct sums, 1 to 4 Winograd's too."""
    return Caution.NONE if integer("cubeMathType", cubeMathType, 0, 4) else Caution.DIRECT


def _check_rank(name: str, array: Array, rank: int) -> None:
    shape = (encodable_operand if name == "gradOutput" else operand)(name, array).form.shape
    if len(shape) != rank:
        raise invalid(name, shape, f"have {rank} axes, like input")


def _covered(grad_output: Array, size: Shape, covered: Shape) -> Array:
    """The part of a transposed convolution's gradOutput that the input reached."""
    if tuple(grad_output.shape[2:]) != size:
        allowed = f"have the spatial sizes of the transposed convolution, {size}"
        raise invalid("gradOutput", tuple(grad_output.shape), allowed)
    index, is_encoded = (..., *map(slice, covered)), type(grad_output) is hifloat8.Array
    return hifloat8.Array(grad_output._bits[index]) if is_encoded else grad_output[index]


def _parts(
    grad_output: Array,
    input: Array,
    weight: Array,
    stride: Integers,
    padding: Integers,
    dilation: Integers,
    transposed: bool,
    output_padding: Integers,
    groups: int,
    outputs: tuple[Array | None, ...],
) -> list[Part]:
    """The library's calls that fill `outputs`: gradInput, gradWeight and gradBias, or None."""
    rank = len(shape := encodable_operand("input", input).form.shape)
    if not 3 <= rank <= 5:
        raise invalid("input", shape, "have 3 to 5 axes")
    x, w, dy, (dx, dw, db) = input, weight, grad_output, outputs
    for name, array in ("weight", w), ("gradOutput", dy):
        _check_rank(name, array, rank)
    for name, output in zip(_OUTPUTS, (dx, dw), strict=False):
        if output is not None:
            _check_rank(name, output, rank)
    window = windows.window(rank - 2, stride, padding, dilation)
    if transposed:
        with renaming(_NAMES):
            window, *sizes = windows.transposition(x.shape[2:], w.shape[2:], window, output_padding)
        dy = _covered(dy, *sizes)
        names, filter_inputs = _TRANSPOSED_NAMES, (dy, w.shape, x)
        to_input: tuple[Any, ...] = any_rank._convolution, dy, w
    else:
        names, filter_inputs = _PLAIN_NAMES, (x, w.shape, dy)
        to_input = any_rank._convolution_backprop_input, x.shape, w, dy
    attributes = *window, groups, data_formats(rank - 2)[1]

    # The weight gradient meets all three shapes, so it checks them whatever is asked for.
    to_weight = any_rank._convolution_backprop_filter, *filter_inputs
    (of_weight,) = parts_of(names | {"out": "gradWeight"}, *to_weight, *attributes, out=dw)
    with renaming(of_weight.names):
        signature.check_shapes(of_weight.call.problem, *of_weight.call.forms())
    parts = [] if dw is None else [of_weight]
    if dx is not None:
        parts += parts_of(names | {"out": "gradInput"}, *to_input, *attributes, out=dx)
    if db is not None:
        bias_names = {"dy": "gradOutput", "out": "gradBias"}
        parts += parts_of(bias_names, bias._channel_sum, grad_output, out=db)
    return parts


def _asked_for(mask: Any, outputs: tuple[Array | None, ...]) -> tuple[Array | None, ...]:
    """The outputs that `outputMask` selects, and None in place of the others."""
    items = listed(mask)
    if not isinstance(items, (tuple, list)) or len(items) != 3:
        raise invalid("outputMask", mask, "be a list of 3 booleans")
    wanted = [flag(f"outputMask[{index}]", item) for index, item in enumerate(items)]
    for name, asked, array in zip(_OUTPUTS, wanted, outputs, strict=True):
        if asked and array is None:
            raise invalid(name, None, "be an array, since outputMask asks for it")
    return tuple(array if asked else None for asked, array in zip(wanted, outputs, strict=True))


def aclnnConvolutionBackwardGetWorkspaceSize(
    gradOutput: Array,
    input: Array,
    weight: Array,
    biasSizes: Integers | None,
    stride: Integers,
    padding: Integers,
    dilation: Integers,
    transposed: bool,
    outputPadding: Integers,
    groups: int,
    outputMask: Any,
    cubeMathType: int,
    gradInput: Array | None,
    gradWeight: Array | None,
    gradBias: Array | None,
) -> tuple[int, Executor]:
    """Check and plan a convolution's gradients; return the workspace size and an executor.

    Args:
        gradOutput: (N, Cout, ...), with one, two or three spatial axes.
        input: (N, Cin, ...). It and `gradOutput` may be HiFloat8 if `groups` is 1 and only
            `gradWeight` is asked for.
        weight: (Cout, Cin / groups, ...), or (Cin, Cout / groups, ...) if `transposed`.
        biasSizes: [Cout], or None or empty.
        stride: One integer, or one for each spatial axis.
        padding: Likewise; on both sides.
        dilation: Likewise.
        transposed: Whether the forward is a transposed convolution.
        outputPadding: Like `stride`. Ignored unless `transposed`.
        groups: Divides Cin and Cout.
        outputMask: Three booleans: which of the outputs to fill. The others may be None.
        cubeMathType: 0 keeps full precision, with direct sums. 1 to 4 allow Winograd's algorithm.
        gradInput: With the shape of `input`.
        gradWeight: With the shape of `weight`.
        gradBias: (Cout,).

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> x, w, dy = (np.ones((1, 1, n), np.float32) for n in (4, 3, 2))
        >>> dx, db = np.empty_like(x), np.empty(1, np.float32)
        >>> size, executor = aclnnConvolutionBackwardGetWorkspaceSize(
        ...     dy, x, w, [1], [1], [0], [1], False, [0], 1, [True, False, True], 0, dx, None, db
        ... )
        >>> aclnnConvolutionBackward(np.empty(size, np.uint8), size, executor)
        >>> dx.tolist(), db.tolist()
        ([[[1.0, 2.0, 2.0, 1.0]]], [2.0])
    """
    caution = caution_of(cubeMathType)
    outputs = _asked_for(outputMask, (gradInput, gradWeight, gradBias))
    attributes = stride, padding, dilation, flag("transposed", transposed), outputPadding, groups
    arguments = gradOutput, input, weight, *attributes, outputs
    planned = first_phase("ConvolutionBackward", _parts, *arguments, caution=caution)
    if outputs[2] is not None and biasSizes is not None:
        channels = gradOutput.shape[1]
        if integers("biasSizes", biasSizes, (0, 1), 0) not in ((), (channels,)):
            raise invalid("biasSizes", biasSizes, f"be [{channels}], gradOutput's channels")
    return planned


aclnnConvolutionBackward = second_phase("ConvolutionBackward")
