"""Average pooling and bicubic resizing, as `torch.nn.functional` has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape, flag, integer, per_axis, real
from gradkernels._core.errors import InvalidArgumentError, invalid, renaming
from gradkernels.torch._functional.common import (
    NAMES,
    Sizes,
    as_cuda_autocast_would,
    autocast_type,
    in_format_of,
    in_its_format,
    left_to_pytorch,
    ops,
)


def _pooling_window(
    axes: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes
) -> tuple[Shape, Shape, Shape]:
    """The window, checked here so that a wrong one meets our error and not the schema's."""
    kernel = per_axis("kernel_size", kernel_size, axes, 1)
    unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    steps = kernel if unset else per_axis("stride", stride, axes, 1)
    return kernel, steps, per_axis("padding", padding, axes, 0)


def _divisor(
    ceil_mode: bool, count_pad: bool, override: int | None
) -> tuple[bool, bool, int | None]:
    if override is not None:
        override = integer("divisor_override", override, -(2**63), 2**63 - 1)
        if override == 0:  # To the operators it would mean None, but PyTorch refuses it.
            raise invalid("divisor_override", 0, "be None or an integer other than 0")
    return flag("ceil_mode", ceil_mode), flag("count_include_pad", count_pad), override


def _pool(pool: Any, input: Tensor, kernel: Shape, *attributes: Any) -> Tensor:
    is_batch = input.ndim == len(kernel) + 2
    with renaming(NAMES):
        y: Tensor = pool(in_its_format(input) if is_batch else input, kernel, *attributes)
    return y


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`, on (N, C, H, W) with or without N. It saves no tensor.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> avg_pool2d(torch.arange(4.0).reshape(1, 2, 2), 2).item()
        1.5
    """
    pool = functional.avg_pool2d if left_to_pytorch("avg_pool2d", input) else ops.avg_pool2d
    geometry = _pooling_window(2, kernel_size, stride, padding)
    return _pool(pool, input, *geometry, *_divisor(ceil_mode, count_include_pad, divisor_override))


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool3d`, on (N, C, D, H, W) with or without N.

    It saves no tensor and takes half types. Under CPU autocast it gives float32, as PyTorch does.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> avg_pool3d(torch.arange(8.0).reshape(1, 2, 2, 2), 2).item()
        3.5
    """
    if left_to_pytorch("avg_pool3d", input):
        pool = functional.avg_pool3d
    else:
        pool = ops.avg_pool3d
        if input.is_cpu and input.is_floating_point() and autocast_type(input) is not None:
            input = input.float()
    geometry = _pooling_window(3, kernel_size, stride, padding)
    return _pool(pool, input, *geometry, *_divisor(ceil_mode, count_include_pad, divisor_override))


def _scale_factors(scale_factor: Any) -> list[float]:
    given = scale_factor if isinstance(scale_factor, (tuple, list)) else (scale_factor,) * 2
    if len(given) != 2:
        raise invalid("scale_factor", scale_factor, "be one number or two")
    return [real("scale_factor", factor, 0) for factor in given]


def interpolate_bicubic(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    align_corners: bool | None = False,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate(mode="bicubic")`, on (N, C, H, W). It saves no tensor.

    Its gradient is deterministic, and always the transpose of the forward.

    Raises:
        InvalidArgumentError: Not exactly one of `size` and `scale_factor` is given, an argument is
            out of range, or `input` has the wrong rank or type.

    Example:
        >>> interpolate_bicubic(torch.ones(1, 3, 4, 4), scale_factor=1.5).shape
        torch.Size([1, 3, 6, 6])
    """
    if left_to_pytorch("resize_bicubic", input):
        options = "bicubic", align_corners, recompute_scale_factor, antialias
        stock: Tensor = functional.interpolate(input, size, scale_factor, *options)
        return stock
    if input.ndim != 4:
        raise invalid("input", tuple(input.shape), "be (N, C, H, W)")
    if (size is None) == (scale_factor is None):
        raise InvalidArgumentError("size or scale_factor must be given, and only one of them")
    aligned = align_corners is not None and flag("align_corners", align_corners)
    scales = None
    if size is None:
        factors = _scale_factors(scale_factor)
        size = [torch.sym_int(input.shape[2 + i] * factors[i]) for i in range(2)]  # type: ignore[no-untyped-call]
        if size[0] < 1 or size[1] < 1:
            raise invalid("scale_factor", scale_factor, "leave at least one row and column")
        scales = None if recompute_scale_factor else factors
    elif recompute_scale_factor:
        raise invalid("recompute_scale_factor", True, "be None or False when size is given")
    input = as_cuda_autocast_would(input)
    arguments = in_its_format(input), per_axis("size", size, 2, 1), aligned, scales
    with renaming(NAMES):
        y: Tensor = ops.resize_bicubic(*arguments, antialias=flag("antialias", antialias))
    return in_format_of(input, y)
