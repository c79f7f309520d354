"""The public convolution operators: in 3D and in 2D, the forward and its two gradients."""

from gradkernels._core.arguments import Integers, Sizes
from gradkernels._core.arrays import Array
from gradkernels._core.call import Call
from gradkernels._core.operator import declare
from gradkernels._ops.convolution import calls, reference
from gradkernels._ops.convolution.derivatives import Trio

_IN_3D, _IN_2D = Trio("conv3d"), Trio("conv2d")


@declare(
    reference=reference.filter_gradient,
    back_ends=calls.OF_FILTER_GRADIENT,
    derivative=_IN_3D.of_filter_gradient,
    example=lambda n: calls.example(3, n, ["x", "filter_size", "out_backprop"]),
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
    given = calls.attributes(3, strides, pads, dilations, groups, data_format, filter_format)
    return calls.filter_gradient(x, filter_size, out_backprop, given, out, implementation)


@declare(
    reference=reference.forward,
    back_ends=calls.CPU_ONLY,
    derivative=_IN_3D.of_forward,
    example=lambda n: calls.example(3, n, ["x", "filter"]) | {"bias": (10,)},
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
    given = calls.attributes(3, strides, pads, dilations, groups, data_format, filter_format)
    return calls.forward(x, filter, bias, given, out, implementation)


@declare(
    reference=reference.input_gradient,
    back_ends=calls.CPU_ONLY,
    derivative=_IN_3D.of_input_gradient,
    example=lambda n: calls.example(3, n, ["input_size", "filter", "out_backprop"]),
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
    given = calls.attributes(3, strides, pads, dilations, groups, data_format, filter_format)
    return calls.input_gradient(input_size, filter, out_backprop, None, given, out, implementation)


@declare(
    reference=reference.filter_gradient,
    back_ends=calls.OF_FILTER_GRADIENT,
    derivative=_IN_2D.of_filter_gradient,
    example=lambda n: calls.example(2, n, ["x", "filter_size", "out_backprop"]),
)
def conv2d_backprop_filter(
    x: Array,
    filter_size: Sizes,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NHWC",
    *,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Compute the gradient of `conv2d` with respect to its filter.

    Args:
        x: The forward input, 4-D in `data_format`: float32, float16, bfloat16 or HiFloat8.
        filter_size: The result's shape in `filter_format`. Its C is x's channels / groups.
        out_backprop: The gradient of the forward's result, with that result's shape and x's type.
        strides: 4 integers in `data_format` order, of which N and C are 1.
        pads: Top, bottom, left and right.
        dilations: As `strides`.
        groups: Divides both channel counts; 1 for HiFloat8.
        data_format: "NHWC" or "NCHW".
        filter_format: "NCHW", "NHWC" or "HWCN", N being the output channel. By default
            `data_format`.
        out: Where to put the result.
        implementation: Force one by name. "direct" rules out Winograd's algorithm.

    Returns:
        A C-contiguous float32 array of shape `filter_size`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, dy = np.ones((1, 4, 4, 2), np.float32), np.ones((1, 2, 2, 5), np.float32)
        >>> dw = gk.conv2d_backprop_filter(x, (5, 3, 3, 2), dy, (1,) * 4, (0,) * 4)
        >>> dw.shape, dw.item(0)
        ((5, 3, 3, 2), 4.0)
    """
    given = calls.attributes(2, strides, pads, dilations, groups, data_format, filter_format)
    return calls.filter_gradient(x, filter_size, out_backprop, given, out, implementation)


@declare(
    reference=reference.forward,
    back_ends=calls.CPU_ONLY,
    derivative=_IN_2D.of_forward,
    example=lambda n: calls.example(2, n, ["x", "filter"]) | {"bias": (10,)},
)
def conv2d(
    x: Array,
    filter: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NHWC",
    *,
    bias: Array | None = None,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Cross-correlate x with `filter`, and add `bias`: (Cout,), in x's type or float32.

    The result has x's type and, along each axis, (in + before + after - dilation * (k - 1) - 1)
    // stride + 1 positions. `conv2d_backprop_filter` describes the other arguments.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x, w = np.ones((1, 4, 4, 2), np.float32), np.ones((5, 3, 3, 2), np.float32)
        >>> gk.conv2d(x, w, (1,) * 4, (0,) * 4).shape
        (1, 2, 2, 5)
    """
    given = calls.attributes(2, strides, pads, dilations, groups, data_format, filter_format)
    return calls.forward(x, filter, bias, given, out, implementation)


@declare(
    reference=reference.input_gradient,
    back_ends=calls.CPU_ONLY,
    derivative=_IN_2D.of_input_gradient,
    example=lambda n: calls.example(2, n, ["input_size", "filter", "out_backprop"]),
)
def conv2d_backprop_input(
    input_size: Sizes,
    filter: Array,
    out_backprop: Array,
    strides: Integers,
    pads: Integers,
    dilations: Integers = (1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "NHWC",
    *,
    filter_format: str | None = None,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Compute the gradient of `conv2d` with respect to x, whose shape is `input_size`.

    The result has that shape, in `data_format`, and out_backprop's type. `conv2d_backprop_filter`
    describes the other arguments.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> w, dy = np.ones((5, 3, 3, 2), np.float32), np.ones((1, 2, 2, 5), np.float32)
        >>> gk.conv2d_backprop_input((1, 4, 4, 2), w, dy, (1,) * 4, (0,) * 4).shape
        (1, 4, 4, 2)
    """
    given = calls.attributes(2, strides, pads, dilations, groups, data_format, filter_format)
    return calls.input_gradient(input_size, filter, out_backprop, None, given, out, implementation)
