"""Bicubic resizing's public functions."""

from collections.abc import Sequence
from typing import Any

from gradkernels._core.arguments import Integers, choice, flag, integers, listed, real
from gradkernels._core.arrays import Array, operand, operand_or_shape
from gradkernels._core.call import Call, runs
from gradkernels._core.errors import invalid
from gradkernels._ops.resize_bicubic.problem import image_size, resizing

_FORMATS = ("NCHW", "NHWC")
_SMALLEST_SCALE = 2.0**-31


def _scale(name: str, scale: Any) -> float | None:
    if scale is None or (number := real(name, scale)) <= 0:
        return None
    if number < _SMALLEST_SCALE:
        raise invalid(name, scale, "be at least 2**-31 if it is positive")
    return number


def _sampling(
    align_corners: bool, scales: Any, antialias: bool
) -> tuple[bool, tuple[float | None, ...], bool]:
    pair: tuple[float | None, ...] = (None, None)
    if scales is not None:
        items = listed(scales)
        if not isinstance(items, (tuple, list)) or len(items) != 2:
            raise invalid("scales", scales, "be None or two numbers, for H and W")
        pair = _scale("scales[0]", items[0]), _scale("scales[1]", items[1])
    return flag("align_corners", align_corners), pair, flag("antialias", antialias)


@runs
def resize_bicubic_grad(
    grads: Array,
    original_image: Array | Integers,
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    data_format: str = "NCHW",
    *,
    antialias: bool = False,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """The gradient of `resize_bicubic` with respect to its image (ResizeBicubicV2Grad).

    Args:
        grads: The gradient of the resized image: (N, C, H', W') or (N, H', W', C).
        original_image: The forward input, or just its shape: (N, C, H, W) or (N, H, W, C).
        align_corners: Map the centres of the corner pixels onto each other.
        scales: For H and W. A positive one replaces the ratio of the sizes, unless corners align.
        data_format: "NCHW" or "NHWC".
        antialias: Widen the filter when shrinking.
        out: Where to put the result.
        implementation: Force one by name.

    Returns:
        An array of original_image's shape and grads' type.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.resize_bicubic_grad(np.ones((1, 3, 8, 8), np.float32), (1, 3, 4, 4)).shape
        (1, 3, 4, 4)
    """
    data_format = choice("data_format", data_format, _FORMATS)
    gradient = operand("grads", grads)
    original, shape = operand_or_shape("original_image", original_image, (4,))
    size = image_size("grads", gradient.form.shape, data_format)
    problem = resizing(True, shape, size, data_format, *_sampling(align_corners, scales, antialias))
    return Call(problem, (gradient, original), out, implementation)


@runs
def resize_bicubic(
    image: Array,
    size: Integers,
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    data_format: str = "NCHW",
    *,
    antialias: bool = False,
    out: Array | None = None,
    implementation: str | None = None,
) -> Call[Array]:
    """Resize an image to `size`, (H', W'), by bicubic interpolation.

    The image is (N, C, H, W) for "NCHW" or (N, H, W, C) for "NHWC", and so is the result, with H'
    and W'. `resize_bicubic_grad` describes the other arguments.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> gk.resize_bicubic(np.ones((1, 3, 4, 4), np.float32), (8, 6)).shape
        (1, 3, 8, 6)
    """
    source = operand("image", image)
    problem = resizing(
        False,
        source.form.shape,
        integers("size", size, (2,), 1),
        choice("data_format", data_format, _FORMATS),
        *_sampling(align_corners, scales, antialias),
    )
    return Call(problem, (source,), out, implementation)
