"""Average pooling and its gradient, on two or three axes."""

from typing import Any

from gradkernels._core.arguments import Pair, Shape, Triple, choice, flag, integer, per_axis
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid, named
from gradkernels._core.operator import declare
from gradkernels._ops.resampling.back_ends import back_ends
from gradkernels._ops.resampling.formats import FORWARD, Activation
from gradkernels._ops.resampling.problem import Names, PoolingAxis, Resampling
from gradkernels._ops.resampling.reference import resample
from gradkernels._ops.resampling.windows import check_padding, checked_stride, count_windows

_FORMATS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_BACK_ENDS = back_ends("spread", "whole", "matrix", "direct")

_POOLED = "that of pooling {} with this {}, stride, padding and {}"
_GRADIENT = Names(
    "grad_output", "dx", "x", _POOLED.format(*map(named, ("x", "kernel_size", "ceil_mode")))
)


@remembered
def _problem(names: Names, shape: Shape, data_format: str, *window: Any) -> Resampling:
    """Validate the pooling of an x of `shape`."""
    kernel, stride, padding, ceil_mode, count_include_pad, divisor = window
    batch, channels, last, spatial = Activation.of("x", shape, data_format)
    check_padding(padding, kernel)
    # A window's divisor is the product of its axes'.
    divisors = [divisor and 1] * (len(kernel) - 1) + [divisor]
    axes = tuple(
        PoolingAxis(size, count_windows(size, k, s, p, ceil_mode), k, s, p, count_include_pad, d)
        for size, k, s, p, d in zip(spatial, kernel, stride, padding, divisors, strict=True)
    )
    if any(axis.output < 1 for axis in axes):
        allowed = f"leave at least one window in {named('x')}'s {spatial} with padding {padding}"
        raise invalid("kernel_size", kernel, allowed)
    return Resampling(names, batch, channels, last, axes)


def _attributes(rank: int, data_format: str, *window: Any) -> tuple[Any, ...]:
    """`data_format`, then the arguments from `kernel_size` to `divisor_override`."""
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor = window
    kernel = per_axis("kernel_size", kernel_size, rank, 1)
    if divisor is not None:
        divisor = integer("divisor_override", divisor, -(2**63), 2**63 - 1) or None
    return (
        choice("data_format", data_format, _FORMATS[rank]),
        kernel,
        checked_stride(stride, kernel),
        per_axis("padding", padding, rank, 0),
        flag("ceil_mode", ceil_mode),
        flag("count_include_pad", count_include_pad),
        divisor,
    )


def _forward(x: Array, attributes: Any, out: Array, implementation: str | None) -> Call[Array]:
    source = operand("x", x)
    return Call(_problem(FORWARD, source.form.shape, *attributes), (source,), out, implementation)


def _backward(
    dy: Array, x: Any, attributes: Any, out: Array, implementation: str | None
) -> Call[Array]:
    source, rank = operand("grad_output", dy), len(attributes[1])
    original, shape = operand_or_shape("x", x, (rank + 1, rank + 2))
    return Call(_problem(_GRADIENT, shape, *attributes), (source, original), out, implementation)


def _example(batch: int, rank: int, *names: str) -> dict[str, Any]:
    x, y = (batch, 6, *(5, 7, 9)[-rank:]), (batch, 6, *(2, 4, 5)[-rank:])
    window = {"kernel_size": (2, 3, 3)[-rank:], "stride": (2,) * rank, "padding": (0, 1, 1)[-rank:]}
    return dict(zip(names, (x, y), strict=False)) | window | {"data_format": _FORMATS[rank][0]}


def _spread(tape: Tape, dy: Array) -> Any:
    gradient = avg_pool3d_grad if "D" in tape.attributes["data_format"].upper() else avg_pool2d_grad
    return tape.apply(gradient, grad_output=tape.stored_like("x", dy), x=tape.shape("x"))


def _pooled_again(tape: Tape, ddx: Array) -> Any:
    pool = avg_pool3d if "D" in tape.attributes["data_format"].upper() else avg_pool2d
    return tape.apply(pool, x=ddx)


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["grad_output"], [], _pooled_again)],
    example=lambda n: _example(n, 3, "x", "grad_output"),
)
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
    return _backward(grad_output, x, _attributes(3, data_format, *window), out, implementation)


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["grad_output"], [], _pooled_again)],
    example=lambda n: _example(n, 2, "x", "grad_output"),
)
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
    return _backward(grad_output, x, _attributes(2, data_format, *window), out, implementation)


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["x"], [], _spread)],
    example=lambda n: _example(n, 3, "x"),
)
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
    return _forward(x, _attributes(3, data_format, *window), out, implementation)


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["x"], [], _spread)],
    example=lambda n: _example(n, 2, "x"),
)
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
    return _forward(x, _attributes(2, data_format, *window), out, implementation)
