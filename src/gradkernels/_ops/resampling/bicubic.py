"""Bicubic resizing and its gradient."""

from collections.abc import Sequence

from gradkernels._core.arguments import Shape, Sizes, choice, integers
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.errors import invalid, named
from gradkernels._ops.resampling.declaring import LinearPair
from gradkernels._ops.resampling.formats import Dimensions, dimensions
from gradkernels._ops.resampling.problem import Names
from gradkernels._ops.resampling.resizing import sampling_axes

_WHY = f"with {named('original_image')}'s batch and channels"
_NAMES = Names("image", "the resized image", "grads", "original_image", "the gradient", _WHY)
_PAIR = LinearPair(("matrix", "direct"), example=((5, 7), (8, 11)), names=_NAMES)


@remembered
def _image(name: str, shape: Shape, data_format: str) -> Dimensions:
    """Check the shape of argument `name`, which has to be a batch of images."""
    data_format = choice("data_format", data_format, ("NCHW", "NHWC"))
    if len(shape) != 4:
        raise invalid(name, shape, f"have the 4 axes {data_format}")
    if any(size == 0 for size in (shape[1:3] if data_format == "NHWC" else shape[2:])):
        raise invalid(name, shape, "have a height and width of at least 1")
    return dimensions(name, shape, data_format)


@_PAIR.gradient
def resize_bicubic_grad(
    grads: Array,
    original_image: ArrayOrShape,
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
    gradient = operand("grads", grads)
    original, shape = operand_or_shape("original_image", original_image, (4,))
    size = _image("grads", gradient.form.shape, data_format).spatial
    x = _image("original_image", shape, data_format)
    axes = sampling_axes(x.spatial, size, "cubic", align_corners, scales, antialias)
    return Call(_PAIR.problem(x, axes, backward=True), (gradient, original), out, implementation)


@_PAIR.forward
def resize_bicubic(
    image: Array,
    size: Sizes,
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
    source, size = operand("image", image), integers("size", size, (2,), 1)
    x = _image("image", source.form.shape, data_format)
    axes = sampling_axes(x.spatial, size, "cubic", align_corners, scales, antialias)
    return Call(_PAIR.problem(x, axes), (source,), out, implementation)
