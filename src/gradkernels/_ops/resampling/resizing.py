"""Resizing and its gradient, in any mode and on one to three axes."""

from collections.abc import Iterator, Sequence
from typing import Any

from gradkernels._core.arguments import Shape, Sizes, flag, integers, listed, real
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.call import Call
from gradkernels._core.errors import invalid
from gradkernels._ops.resampling.declaring import LinearPair
from gradkernels._ops.resampling.formats import RANKS, dimensions
from gradkernels._ops.resampling.problem import Mode, SamplingAxis

SMALLEST_SCALE = 2.0**-31

_MODES = {mode.value: mode for mode in Mode}
_PAIR = LinearPair(("spread", "gather", "matrix", "direct"), example=((5, 7), (8, 11)))


def _scale(name: str, scale: Any) -> float | None:
    if scale is None or (number := real(name, scale)) <= 0:
        return None
    if number < SMALLEST_SCALE:
        raise invalid(name, scale, "be at least 2**-31 if it is positive")
    return number


def checked_scales(scales: Any, rank: int) -> tuple[float | None, ...]:
    """Check the argument `scales`, and give a positive number or None for each axis."""
    items = (None,) * rank if scales is None else listed(scales)
    if not isinstance(items, (tuple, list)) or len(items) != rank:
        wanted = ("one number, for L", "two numbers, for H and W", "three numbers, for D, H and W")
        raise invalid("scales", scales, f"be None or {wanted[rank - 1]}")
    return tuple(_scale(f"scales[{axis}]", item) for axis, item in enumerate(items))


def sampling_axes(before: Shape, after: Shape, *sampling: Any) -> Iterator[SamplingAxis]:
    """The axes of a resizing. `sampling` is `mode`, `align_corners`, `scales` and `antialias`."""
    name, align_corners, scales, antialias = sampling
    if not isinstance(name, str) or (mode := _MODES.get(name)) is None:
        public = [known for known in _MODES if not known.startswith("_")]
        raise invalid("mode", name, f"be one of {', '.join(public)}")
    aligned, antialias = flag("align_corners", align_corners), flag("antialias", antialias)
    if (aligned or antialias) and not mode.interpolates:
        raise invalid("align_corners" if aligned else "antialias", True, f"be False in mode {name}")
    for size, count, scale in zip(before, after, checked_scales(scales, len(before)), strict=True):
        yield SamplingAxis(size, count, mode, aligned, None if aligned else scale, antialias)


@_PAIR.gradient
def resize_grad(
    grad_output: Array,
    x: ArrayOrShape,
    mode: str = "linear",
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    data_format: str | None = None,
    *,
    antialias: bool = False,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `resize` with respect to x: the transpose of that map.

    `grad_output` has the shape of the resized result, and x is the forward input or just its shape.
    `resize` describes the other arguments.

    Returns:
        An array of x's shape and grad_output's type.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> dy = np.ones((1, 1, 6), np.float32)
        >>> gk.resize_grad(dy, (1, 1, 3), "nearest", scales=[2.3]).tolist()
        [[[3.0, 2.0, 1.0]]]
    """
    source, (original, shape) = operand("grad_output", grad_output), operand_or_shape("x", x, RANKS)
    before = dimensions("x", shape, data_format)
    size = before.result_size(source.form.shape, data_format)
    axes = sampling_axes(before.spatial, size, mode, align_corners, scales, antialias)
    return Call(_PAIR.problem(before, axes, backward=True), (source, original), out, implementation)


@_PAIR.forward
def resize(
    x: Array,
    size: Sizes,
    mode: str = "linear",
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    data_format: str | None = None,
    *,
    antialias: bool = False,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Resize x to the spatial size `size`.

    Args:
        x: An activation with one to three spatial axes.
        size: An integer for each of those.
        mode: "linear" or "cubic" interpolates along each axis. With r inputs for each result,
            "nearest" copies input floor(j · r) to result j, and "nearest-exact" input
            floor((j + 0.5) · r); r and these products are float32.
        align_corners: Map the centres of the corner cells onto each other. Not in nearest modes.
        scales: For each axis. A positive one is 1 / r, unless corners align; else the sizes set r.
        data_format: None for (N, C, ...); or "NCL", "NCHW", "NCDHW", "NLC", "NHWC" or "NDHWC", and
            then N may be absent.
        antialias: Widen the filter when shrinking. Not in nearest modes.
        out: Where to put the result.
        implementation: Force one by name.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.resize(np.array([[[0, 4]]], np.float32), [4]).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    source = operand("x", x)
    before = dimensions("x", source.form.shape, data_format)
    size = integers("size", size, (len(before.spatial),), 1)
    axes = sampling_axes(before.spatial, size, mode, align_corners, scales, antialias)
    return Call(_PAIR.problem(before, axes), (source,), out, implementation)
