"""Convolution's public functions."""

from typing import Any, NamedTuple, TypeAlias

from gradkernels._core.arguments import Integers, Shape, choice, integer, integers, per_axis
from gradkernels._core.arrays import Array, encodable_operand, operand, optional_operand
from gradkernels._core.call import Call, describer, runs
from gradkernels._core.errors import invalid
from gradkernels._ops.conv3d.problem import FilterGradient, Forward, InputGradient, convolution

_DATA_FORMATS = ("NDHWC", "NCDHW")
_FILTER_FORMATS = ("NDHWC", "NCDHW", "DHWCN")

_Attributes: TypeAlias = tuple[Shape, Shape, Shape, int, str, str]


def _attributes(
    strides: Any,
    pads: Any,
    dilations: Any,
    groups: int,
    data_format: str,
    filter_format: str | None,
) -> _Attributes:
    data_format = choice("data_format", data_format, _DATA_FORMATS)
    if isinstance(pads, str):
        advice = 'gradkernels.same_pads gives those of "SAME", and "VALID" is six zeros'
        raise invalid("pads", pads, "be a list of 6 integers", advice)
    return (
        integers("strides", strides, (5,), 1),
        integers("pads", pads, (6,), 0),
        integers("dilations", dilations, (5,), 1),
        integer("groups", groups, 1),
        data_format,
        data_format
        if filter_format is None
        else choice("filter_format", filter_format, _FILTER_FORMATS),
    )


def _check_ascend_limits(filter_size: Shape, attributes: _Attributes) -> None:
    """Conv3DBackpropFilterV2's upper limits. They belong to that interface, not to the kernels."""
    strides, pads, dilations, groups, data_format, filter_format = attributes
    height, filter_height = data_format.index("H"), filter_format.index("H")
    if max(filter_size[filter_height : filter_height + 2]) > 511:
        raise invalid("filter_size", filter_size, f"have H and W of {filter_format} in [1, 511]")
    if strides[height - 1] > 255 or max(strides[height : height + 2]) > 63:
        allowed = f"have D in [1, 255] and H and W in [1, 63] of {data_format}"
        raise invalid("strides", strides, allowed)
    if max(pads) > 255:
        raise invalid("pads", pads, "be in [0, 255]")
    if max(dilations) > 255:
        raise invalid("dilations", dilations, "be in [1, 255]")
    if groups > 65535:
        raise invalid("groups", groups, "be in [1, 65535]")


def unlimited_filter_gradient(
    x: Array,
    filter_size: Integers,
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
    """`conv3d_backprop_filter`'s call without its upper limits, for the other front ends."""
    attributes = _attributes(strides, pads, dilations, groups, data_format, filter_format)
    size = integers("filter_size", filter_size, (5,), 1)
    return _filter_gradient(x, size, out_backprop, attributes, out, implementation)


def _filter_gradient(
    x: Array,
    size: Shape,
    dy: Array,
    attributes: _Attributes,
    out: Array,
    implementation: str | None,
) -> Call[Array]:
    inputs = encodable_operand("x", x), encodable_operand("out_backprop", dy)
    problem = convolution(FilterGradient, inputs[0].form.shape, size, *attributes)
    return Call(problem, inputs, out, implementation)


@runs
def conv3d_backprop_filter(
    x: Array,
    filter_size: Integers,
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
    _check_ascend_limits(size, attributes)
    return _filter_gradient(x, size, out_backprop, attributes, out, implementation)


@runs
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


@runs
def conv3d_backprop_input(
    input_size: Integers,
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


def transposed_convolution(*args: Any, bias: Array | None = None, **kwargs: Any) -> Call[Array]:
    """`conv3d_backprop_input`'s call, with a bias that is added before the result is rounded."""
    call = describer(conv3d_backprop_input)(*args, **kwargs)
    call.inputs = *call.inputs[:2], optional_operand("bias", bias)
    return call


def same_pads(
    input_dhw: Integers, filter_dhw: Integers, strides_dhw: Integers, dilations_dhw: Integers
) -> Shape:
    """The six pads of "SAME": ceil(in / stride) outputs, with an odd pad's extra one at the end.

    Raises:
        InvalidArgumentError: An argument is not three positive integers.

    Example:
        >>> import gradkernels as gk
        >>> gk.same_pads((8, 8, 8), (1, 3, 4), (1, 1, 1), (1, 1, 1))
        (0, 0, 1, 1, 1, 2)
    """
    pads: list[int] = []
    for size, taps, stride, dilation in zip(
        integers("input_dhw", input_dhw, (3,), 1),
        integers("filter_dhw", filter_dhw, (3,), 1),
        integers("strides_dhw", strides_dhw, (3,), 1),
        integers("dilations_dhw", dilations_dhw, (3,), 1),
        strict=True,
    ):
        last_start = (size - 1) // stride * stride
        total = max(last_start + dilation * (taps - 1) + 1 - size, 0)
        pads += total // 2, total - total // 2
    return tuple(pads)


class Window(NamedTuple):
    """The `strides`, `pads` and `dilations` of a call in NCDHW, from PyTorch's attributes."""

    strides: Shape
    pads: Shape
    dilations: Shape


def window(axes: int, stride: Any, padding: Any, dilation: Any) -> Window:
    """The window of PyTorch's convolution over the last `axes` of D, H and W."""
    padding = (0,) * (3 - axes) + per_axis("padding", padding, axes, 0)
    return Window(
        (1,) * (5 - axes) + per_axis("stride", stride, axes, 1),
        (padding[0], padding[0], padding[1], padding[1], padding[2], padding[2]),
        (1,) * (5 - axes) + per_axis("dilation", dilation, axes, 1),
    )


class Transposition(NamedTuple):
    """PyTorch's transposed convolution, as the input gradient of a plain one."""

    window: Window
    size: Shape
    """The D, H and W of the transposed convolution's result."""
    covered: Shape
    """Those of the plain convolution's input. Output padding beyond it holds only the bias."""


def transposition(
    axes: int, input_dhw: Shape, filter_dhw: Shape, plain: Window, output_padding: Any
) -> Transposition:
    """The transpose of the convolution with window `plain`, over the last `axes` of D, H and W."""
    extras = (0,) * (3 - axes) + per_axis("output_padding", output_padding, axes, 0)
    pads, sizes, covered = [], [], []
    for axis, extra in enumerate(extras):
        stride, dilation = plain.strides[axis + 2], plain.dilations[axis + 2]
        pad = plain.pads[2 * axis]
        if extra >= max(stride, dilation):
            raise invalid("output_padding", output_padding, "be less than stride or dilation")
        reach = dilation * (filter_dhw[axis] - 1) + 1
        size = (input_dhw[axis] - 1) * stride + reach - 2 * pad + extra
        if size < 1:
            allowed = f"leave a result along {'DHW'[axis]}, where the input has {input_dhw[axis]}"
            raise invalid("padding", pad, allowed)
        pads += [pad, max(pad - extra, 0)]
        sizes.append(size)
        covered.append(size - max(extra - pad - stride + 1, 0))
    return Transposition(
        Window(plain.strides, tuple(pads), plain.dilations), tuple(sizes), tuple(covered)
    )
