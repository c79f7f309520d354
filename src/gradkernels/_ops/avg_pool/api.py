"""Average pooling's public functions."""

from typing import Any, TypeAlias

from gradkernels._core.arguments import Integers, Shape, choice, flag, integer, per_axis
from gradkernels._core.arrays import Array, operand, operand_or_shape
from gradkernels._core.call import Call, runs
from gradkernels._ops.avg_pool.problem import pooling

_FORMATS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}

_Window: TypeAlias = tuple[str, Shape, Shape, Shape, bool, bool, int | None]


def _window(
    axes: int,
    data_format: str,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> _Window:
    kernel = per_axis("kernel_size", kernel_size, axes, 1)
    listed = isinstance(stride, (tuple, list)) or getattr(stride, "ndim", 0) == 1
    unset = stride is None or (listed and len(stride) == 0)
    return (
        choice("data_format", data_format, _FORMATS[axes]),
        kernel,
        kernel if unset else per_axis("stride", stride, axes, 1),
        per_axis("padding", padding, axes, 0),
        flag("ceil_mode", ceil_mode),
        flag("count_include_pad", count_include_pad),
        None
        if divisor is None
        else integer("divisor_override", divisor, -(2**63), 2**63 - 1) or None,
    )


def _forward(x: Array, window: _Window, out: Array, implementation: str | None) -> Call[Array]:
    source = operand("x", x)
    return Call(pooling(False, source.form.shape, *window), (source,), out, implementation)


def _backward(
    axes: int, grad_output: Array, x: Any, window: _Window, out: Array, implementation: str | None
) -> Call[Array]:
    gradient = operand("grad_output", grad_output)
    original, shape = operand_or_shape("x", x, (axes + 1, axes + 2))
    return Call(pooling(True, shape, *window), (gradient, original), out, implementation)


@runs
def avg_pool3d_grad(
    grad_output: Array,
    x: Array | Integers,
    kernel_size: int | Integers,
    stride: int | Integers | None = None,
    padding: int | Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    data_format: str = "NCDHW",
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `avg_pool3d` with respect to x (AvgPool3dGrad).

    Args:
        grad_output: The gradient of the pooled result, with that result's shape.
        x: The forward input, or its shape: (N, C, D, H, W) or (N, D, H, W, C). N may be absent.
        kernel_size: One integer, or a list of one or of one per axis.
        stride: Likewise. None or an empty list means `kernel_size`.
        padding: Likewise; at most half of `kernel_size`.
        ceil_mode: Keep a last window that overhangs the padded input.
        count_include_pad: Count padding in a window's divisor.
        divisor_override: Unless None or 0, the divisor of every window.
        data_format: "NCDHW" or "NDHWC".
        out: Where to put the result.
        implementation: Force one by name.

    Returns:
        An array of x's shape and grad_output's type.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> dy = np.ones((1, 1, 1, 1, 1), np.float32)
        >>> gk.avg_pool3d_grad(dy, (1, 1, 2, 2, 2), 2).item(0)
        0.125
    """
    window = _window(
        3, data_format, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    return _backward(3, grad_output, x, window, out, implementation)


@runs
def avg_pool2d_grad(
    grad_output: Array,
    x: Array | Integers,
    kernel_size: int | Integers,
    stride: int | Integers | None = None,
    padding: int | Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    data_format: str = "NCHW",
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `avg_pool2d` with respect to x.

    As `avg_pool3d_grad`, on two axes: x is (N, C, H, W) for "NCHW" or (N, H, W, C) for "NHWC".

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> dy = np.ones((1, 1, 1, 1), np.float32)
        >>> gk.avg_pool2d_grad(dy, (1, 1, 2, 2), 2).item(0)
        0.25
    """
    window = _window(
        2, data_format, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    return _backward(2, grad_output, x, window, out, implementation)


@runs
def avg_pool3d(
    x: Array,
    kernel_size: int | Integers,
    stride: int | Integers | None = None,
    padding: int | Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    data_format: str = "NCDHW",
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Average x over 3D windows.

    x is (N, C, D, H, W) for "NCDHW" or (N, D, H, W, C) for "NDHWC"; N may be absent. The result has
    one element for each window. `avg_pool3d_grad` describes the other arguments.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.avg_pool3d(np.ones((1, 3, 4, 4, 4), np.float32), 2).shape
        (1, 3, 2, 2, 2)
    """
    window = _window(
        3, data_format, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    return _forward(x, window, out, implementation)


@runs
def avg_pool2d(
    x: Array,
    kernel_size: int | Integers,
    stride: int | Integers | None = None,
    padding: int | Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    data_format: str = "NCHW",
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Average x over 2D windows.

    x is (N, C, H, W) for "NCHW" or (N, H, W, C) for "NHWC"; N may be absent. The result has
    one element for each window. `avg_pool3d_grad` describes the other arguments.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.avg_pool2d(np.ones((1, 3, 4, 4), np.float32), 2).shape
        (1, 3, 2, 2)
    """
    window = _window(
        2, data_format, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    return _forward(x, window, out, implementation)
