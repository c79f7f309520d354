"""Max pooling and its gradient, on one to three axes."""

from typing import Any

from gradkernels._core.arguments import PerAxis, Shape, choice, flag
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid, named
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnd, BackEnds, Implementations
from gradkernels._ops.resampling.formats import FORMATS, RANKS, dimensions
from gradkernels._ops.resampling.maxima import reference
from gradkernels._ops.resampling.maxima.problem import Axis, Gradient, Lookup, Maxima, Windows
from gradkernels._ops.resampling.windows import Window
from gradkernels._ops.resampling.windows import window_of as window_of

CHANNELS_FIRST = {1: "NCL", 2: "NCHW", 3: "NCDHW"}
"""The channels-first `data_format` for each number of spatial axes."""


def _back_ends(kind: type[Windows]) -> BackEnds:
    def on_cpu() -> Implementations:
        from gradkernels._ops.resampling.maxima.cpu.plans import IMPLEMENTATIONS

        return IMPLEMENTATIONS[kind]

    def on_gpu() -> BackEnd:
        from gradkernels._ops.resampling.maxima.gpu.plans import BACK_ENDS

        return BACK_ENDS[kind]

    return BackEnds(on_cpu, on_gpu)


@remembered
def _checked(kind: Any, shape: Shape, data_format: str, window: Window, *more: Any) -> Any:
    x = dimensions("x", shape, data_format)
    return kind(x, tuple(map(Axis._make, window.along(x.spatial, names_dilation=True))), *more)


def _problem(kind: type[Windows], shape: Shape, data_format: Any, window: Any, *more: Any) -> Any:
    """The problem for an x of `shape`. `window` has the arguments `kernel_size` to `ceil_mode`."""
    if data_format is not None:
        data_format = choice("data_format", data_format, FORMATS)
    elif (data_format := CHANNELS_FIRST.get(len(shape) - 2)) is None:
        raise invalid("x", shape, f"have 3 to 5 axes, unless {named('data_format')} names them")
    return _checked(kind, shape, data_format, window_of(len(data_format) - 2, *window), *more)


def _example(batch: int, *names: str) -> dict[str, Any]:
    x, y = (batch, 6, 7, 9), (batch, 6, 4, 5)
    window = {"kernel_size": (3, 3), "stride": (2, 2), "padding": (1, 1), "data_format": "NCHW"}
    return {name: x if name == "x" else y for name in names} | window


def _to_cells(tape: Tape, dy: Array, **indices: Array) -> Any:
    dy = tape.stored_like("x", dy)
    return tape.apply(max_pool_grad, grad_output=dy, x=tape.shape("x"), **indices)


def _by_returned_indices(tape: Tape, dy: Array) -> Any:
    return _to_cells(tape, dy, indices=tape.further_results[0])


def _by_pooling_again(tape: Tape, dy: Array) -> Any:
    return _to_cells(tape, dy, indices=tape.apply(max_pool, return_indices=True)[1])


def _to_windows(tape: Tape, ddx: Array) -> Any:
    return tape.apply(_max_pool_lookup, x=ddx)


@declare(
    reference=reference.maxima,
    back_ends=_back_ends(Maxima),
    derivative=[
        Rule(["x"], [], _by_returned_indices, lambda given: given["return_indices"]),
        Rule(["x"], ["x"], _by_pooling_again, lambda given: not given["return_indices"]),
    ],
    example=lambda n: _example(n, "x"),
)
def max_pool(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    data_format: str | None = None,
    *,
    return_indices: bool = False,
    out: Array | tuple[Array, Array] | None = None,
    implementation: str | None = None,
) -> Call[Array | tuple[Array, Array]]:
    """The greatest element of each window of x, over one, two or three axes.

    Of equal elements the first wins. NaN beats every number, and of several NaNs the last wins.

    Args:
        x: (N, C, ...) with one to three spatial axes, unless `data_format` says otherwise.
        kernel_size: One integer, or a list of one or of one per axis.
        stride: Likewise. None or an empty list means `kernel_size`.
        padding: Likewise; at most half of `kernel_size`. Padding never wins.
        dilation: Likewise; the distance between a window's elements.
        ceil_mode: Keep a last window that overhangs the padded input.
        data_format: "NCL", "NCHW", "NCDHW", "NLC", "NHWC" or "NDHWC". With one, N may be absent.
        return_indices: Say where each winner lies, too.
        out: Where to put the result; a pair with `return_indices`.
        implementation: Force one by name.

    Returns:
        The maxima, in x's type. With `return_indices`, those and an int64 array of the same shape:
        each winner's row-major position along the spatial axes. A window that dilation leaves with
        nothing but padding gives -inf and -1.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> x = np.array([[[1, 5, 2, 2]]], np.float32)
        >>> [array.tolist() for array in gk.max_pool(x, 2, return_indices=True)]
        [[[[5.0, 2.0]]], [[[1, 2]]]]
    """
    source, window = operand("x", x), (kernel_size, stride, padding, dilation, ceil_mode)
    wanted = flag("return_indices", return_indices)
    problem = _problem(Maxima, source.form.shape, data_format, window, wanted)
    return Call(problem, (source,), out, implementation)


@declare(
    reference=reference.gradient,
    back_ends=_back_ends(Gradient),
    derivative=[Rule(["grad_output"], ["indices"], _to_windows)],
    example=lambda n: _example(n, "grad_output", "indices", "x"),
)
def max_pool_grad(
    grad_output: Array,
    indices: Array,
    x: ArrayOrShape,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    data_format: str | None = None,
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `max_pool` with respect to x. `max_pool` describes the other arguments.

    Args:
        grad_output: The gradient of the maxima, with their shape.
        indices: As `max_pool` returned them. Each window's gradient is added where its index
            points, and nowhere for -1. Indices outside their windows are taken, but slowly.
        x: The forward input, or its shape.

    Returns:
        An array of x's shape and grad_output's type.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree. For an
            index outside x it is an IndexError too, and `out` may have been written. A GPU cannot
            raise that without making the host wait, and puts NaN in the channel's first cell.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> dy = np.array([[[3, 4]]], np.float32)
        >>> gk.max_pool_grad(dy, np.array([[[1, 2]]], np.int64), (1, 1, 4), 2).tolist()
        [[[0.0, 3.0, 4.0, 0.0]]]
    """
    sources = operand("grad_output", grad_output), operand("indices", indices, holds_indices=True)
    original, shape = operand_or_shape("x", x, RANKS)
    window = kernel_size, stride, padding, dilation, ceil_mode
    problem = _problem(Gradient, shape, data_format, window)
    return Call(problem, (*sources, original), out, implementation)


@declare(
    reference=reference.lookup,
    back_ends=_back_ends(Lookup),
    derivative=[Rule(["x"], ["indices"], _to_cells)],
    example=lambda n: _example(n, "x", "indices"),
)
def _max_pool_lookup(
    x: Array,
    indices: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    data_format: str | None = None,
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Pooling whose winners are given: the transpose of `max_pool_grad`, and so its gradient."""
    sources = operand("x", x), operand("indices", indices, holds_indices=True)
    window = kernel_size, stride, padding, dilation, ceil_mode
    problem = _problem(Lookup, sources[0].form.shape, data_format, window)
    return Call(problem, sources, out, implementation)
