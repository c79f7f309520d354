"""Average pooling and its gradient, on two or three axes."""

from typing import Any

from gradkernels._core.arguments import Pair, Shape, Triple, choice, flag, integer
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.errors import named
from gradkernels._ops.resampling.declaring import LinearPair
from gradkernels._ops.resampling.formats import dimensions
from gradkernels._ops.resampling.problem import Names, PoolingAxis
from gradkernels._ops.resampling.windows import window_of

_FORMATS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_WHY = "that of pooling {} with this {}, stride, padding and {}"
_NAMES = Names(why=_WHY.format(*map(named, ("x", "kernel_size", "ceil_mode"))))


def _pair(rank: int) -> LinearPair:
    example = (5, 7, 9)[-rank:], (2, 4, 5)[-rank:]
    window = {"kernel_size": (2, 3, 3)[-rank:], "stride": (2,) * rank, "padding": (0, 1, 1)[-rank:]}
    return LinearPair(("spread", "whole", "gather", "matrix", "direct"), example, window, _NAMES)


_POOLING_2D, _POOLING_3D = _pair(2), _pair(3)


@remembered
def _problem(pair: LinearPair, backward: bool, shape: Shape, data_format: str, *rest: Any) -> Any:
    (window, counts_padding, divisor), x = rest, dimensions("x", shape, data_format)
    # A window's divisor is the product of its axes', so the last axis alone takes the override.
    divisors = [divisor and 1] * (len(x.spatial) - 1) + [divisor]
    along = zip(window.along(x.spatial, names_dilation=False), divisors, strict=True)
    axes = [PoolingAxis._make((*sizes[:5], counts_padding, it)) for sizes, it in along]
    return pair.problem(x, axes, backward)


def _call(
    pair: LinearPair, arrays: tuple[Any, ...], data_format: str, arguments: Any, *rest: Any
) -> Call[Array]:
    """Check a call on (x,), or on (grad_output, x). `rest` is `out` and `implementation`."""
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor = arguments
    rank, backward = len(pair.example[0]), len(arrays) == 2
    window = window_of(rank, kernel_size, stride, padding, 1, ceil_mode)
    if divisor is not None:
        divisor = integer("divisor_override", divisor, -(2**63), 2**63 - 1) or None
    if backward:
        original, shape = operand_or_shape("x", arrays[1], (rank + 1, rank + 2))
        inputs: Any = operand("grad_output", arrays[0]), original
    else:
        inputs = (operand("x", arrays[0]),)
        shape = inputs[0].form.shape
    checked = window, flag("count_include_pad", count_include_pad), divisor
    data_format = choice("data_format", data_format, _FORMATS[rank])
    return Call(_problem(pair, backward, shape, data_format, *checked), inputs, *rest)


@_POOLING_3D.gradient
def avg_pool3d_grad(
    grad_output: Array,
    x: ArrayOrShape,
    kernel_size: Triple,
    stride: Triple | None = None,
    padding: Triple = 0,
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
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _call(_POOLING_3D, (grad_output, x), data_format, window, out, implementation)


@_POOLING_2D.gradient
def avg_pool2d_grad(
    grad_output: Array,
    x: ArrayOrShape,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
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
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _call(_POOLING_2D, (grad_output, x), data_format, window, out, implementation)


@_POOLING_3D.forward
def avg_pool3d(
    x: Array,
    kernel_size: Triple,
    stride: Triple | None = None,
    padding: Triple = 0,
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
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _call(_POOLING_3D, (x,), data_format, window, out, implementation)


@_POOLING_2D.forward
def avg_pool2d(
    x: Array,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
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
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _call(_POOLING_2D, (x,), data_format, window, out, implementation)
