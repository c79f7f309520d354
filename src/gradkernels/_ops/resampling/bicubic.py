"""Bicubic resizing and its gradient."""

from collections.abc import Sequence
from typing import Any

from gradkernels._core.arguments import Shape, Sizes, choice, flag, integers
from gradkernels._core.arrays import Array, ArrayOrShape, operand, operand_or_shape
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.errors import invalid, named
from gradkernels._core.operator import declare
from gradkernels._ops.resampling.back_ends import back_ends
from gradkernels._ops.resampling.problem import Mode, Names, Resampling, SamplingAxis
from gradkernels._ops.resampling.reference import resample
from gradkernels._ops.resampling.resizing import checked_scales

_FORMATS = ("NCHW", "NHWC")
_BACK_ENDS = back_ends("matrix", "direct")

_FORWARD = Names("image", "the resized image")
_GRADIENT = Names(
    "grads",
    "the gradient",
    "original_image",
    f"with {named('original_image')}'s batch and channels",
)


def _image_size(name: str, shape: Shape, data_format: str) -> Shape:
    if len(shape) != 4:
        raise invalid(name, shape, f"have the 4 axes {data_format}")
    size = shape[1:3] if data_format == "NHWC" else shape[2:]
    if size[0] == 0 or size[1] == 0:
        raise invalid(name, shape, "have a height and width of at least 1")
    return size


@remembered
def _problem(
    names: Names, shape: Shape, size: Shape, data_format: str, *sampling: Any
) -> Resampling:
    """Validate the resizing of an image of `shape` to `size`."""
    (aligned, scales, antialias), last = sampling, data_format == "NHWC"
    original = _image_size(names.original or names.source, shape, data_format)
    axes = tuple(
        SamplingAxis(before, after, Mode.CUBIC, aligned, None if aligned else scale, antialias)
        for before, after, scale in zip(original, size, scales, strict=True)
    )
    return Resampling(names, shape[:1], shape[3 if last else 1], last, axes)


def _sampling(align_corners: bool, scales: Any, antialias: bool) -> tuple[Any, ...]:
    pair = checked_scales(scales, 2)
    return flag("align_corners", align_corners), pair, flag("antialias", antialias)


def _resized_again(tape: Tape, ddx: Array) -> Any:
    size = _image_size("grads", tape.shape("grads"), tape.attributes["data_format"].upper())
    return tape.apply(resize_bicubic, image=ddx, size=size)


def _spread(tape: Tape, dy: Array) -> Any:
    grads = tape.stored_like("image", dy)
    return tape.apply(resize_bicubic_grad, grads=grads, original_image=tape.shape("image"))


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["grads"], [], _resized_again)],
    example=lambda n: {
        "grads": (n, 6, 8, 11),
        "original_image": (n, 6, 5, 7),
        "data_format": "NCHW",
    },
)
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
    data_format = choice("data_format", data_format, _FORMATS)
    gradient = operand("grads", grads)
    original, shape = operand_or_shape("original_image", original_image, (4,))
    size = _image_size("grads", gradient.form.shape, data_format)
    sampling = _sampling(align_corners, scales, antialias)
    problem = _problem(_GRADIENT, shape, size, data_format, *sampling)
    return Call(problem, (gradient, original), out, implementation)


@declare(
    reference=resample,
    back_ends=_BACK_ENDS,
    derivative=[Rule(["image"], [], _spread)],
    example=lambda n: {"image": (n, 6, 5, 7), "size": (8, 11), "data_format": "NCHW"},
)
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
    data_format = choice("data_format", data_format, _FORMATS)
    sampling = _sampling(align_corners, scales, antialias)
    problem = _problem(_FORWARD, source.form.shape, size, data_format, *sampling)
    return Call(problem, (source,), out, implementation)
