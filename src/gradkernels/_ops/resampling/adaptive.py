"""Adaptive average pooling and its gradient, on one to three axes."""

from gradkernels._core.arguments import Sizes, integers
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.call import Call
from gradkernels._ops.resampling.declaring import LinearPair
from gradkernels._ops.resampling.formats import RANKS, dimensions
from gradkernels._ops.resampling.problem import AdaptiveAxis

_PAIR = LinearPair(("whole", "spread", "gather", "matrix", "direct"), example=((5, 7), (3, 4)))


@_PAIR.gradient
def adaptive_avg_pool_grad(
    grad_output: Array,
    x: ArrayOrShape,
    data_format: str | None = None,
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `adaptive_avg_pool` with respect to x.

    Args:
        grad_output: The gradient of the pooled result, with that result's shape.
        x: The forward input, or its shape.
        data_format: As in `adaptive_avg_pool`.
        out: Where to put the result.
        implementation: Force one by name.

    Returns:
        An array of x's shape and grad_output's type.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.adaptive_avg_pool_grad(np.ones((1, 1, 2), np.float32), (1, 1, 3)).tolist()
        [[[0.5, 1.0, 0.5]]]
    """
    source, (original, shape) = operand("grad_output", grad_output), operand_or_shape("x", x, RANKS)
    before = dimensions("x", shape, data_format)
    axes = map(AdaptiveAxis, before.spatial, before.result_size(source.form.shape, data_format))
    return Call(_PAIR.problem(before, axes, backward=True), (source, original), out, implementation)


@_PAIR.forward
def adaptive_avg_pool(
    x: Array,
    size: Sizes,
    data_format: str | None = None,
    *,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Average x over windows that leave it with the spatial size `size`.

    From n inputs to m results, window j is [floor(j · n / m), ceil((j + 1) · n / m)).

    Args:
        x: An activation with one to three spatial axes.
        size: An integer for each of those.
        data_format: None for (N, C, ...); or "NCL", "NCHW", "NCDHW", "NLC", "NHWC" or "NDHWC", and
            then N may be absent.
        out: Where to put the result.
        implementation: Force one by name.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.adaptive_avg_pool(np.array([[[1, 3, 7]]], np.float32), [2]).tolist()
        [[[2.0, 5.0]]]
    """
    source = operand("x", x)
    before = dimensions("x", source.form.shape, data_format)
    axes = map(AdaptiveAxis, before.spatial, integers("size", size, (len(before.spatial),), 1))
    return Call(_PAIR.problem(before, axes), (source,), out, implementation)
