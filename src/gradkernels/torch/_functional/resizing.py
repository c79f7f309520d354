"""Resizing and adaptive pooling, as `torch.nn.functional` has them.

Whatever is not plainly a call for the kernels goes to PyTorch, so the errors are PyTorch's own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._ops.resampling.resizing import SMALLEST_SCALE
from gradkernels.torch import _report, _sampling, _turning
from gradkernels.torch._functional.common import (
    Sizes,
    autocast_type,
    in_format_of,
    in_its_format,
    left_to_pytorch,
    ops,
)

_MODES = {
    (1, "linear"): "linear",
    (2, "bilinear"): "linear",
    (3, "trilinear"): "linear",
    (2, "bicubic"): "cubic",
    **{(rank, mode): mode for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact", "area")},
}
"""Ours, by the rank and PyTorch's name."""

_FORMATS = {2: "NCHW", 3: "NCDHW"}


def _is_for_pytorch(name: str, input: Tensor, is_regular: bool) -> bool:
    """As `left_to_pytorch`. `is_regular` says whether the other arguments suit the kernels."""
    if left_to_pytorch(name, input, cpu_only=True):
        return True
    if not is_regular and not torch.compiler.is_compiling():
        _report.record(name, _report.REFUSED)
    return not is_regular


def _per_axis(values: Any, rank: int) -> list[Any]:
    return list(values) if isinstance(values, (tuple, list)) else [values] * rank


def _is_size(size: list[Any], rank: int) -> bool:
    kinds = int, np.integer, torch.SymInt
    are_integers = all(isinstance(n, kinds) and not isinstance(n, bool) for n in size)
    return len(size) == rank and are_integers and all(n > 0 for n in size)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    size = _per_axis(output_size, rank)
    is_regular = isinstance(input, Tensor) and input.ndim in (rank + 1, rank + 2)
    if is_regular and rank > 1 and output_size is not None and len(size) == rank:
        size = [input.shape[axis] if n is None else n for axis, n in enumerate(size, -rank)]
    if _is_for_pytorch("adaptive_avg_pool", input, is_regular and _is_size(size, rank)):
        stock: Tensor = getattr(functional, f"adaptive_avg_pool{rank}d")(input, output_size)
        return stock
    if rank == 1:  # As in PyTorch, which gives the result a 2D one's memory format.
        return _adaptive_avg_pool(2, input.unsqueeze(-2), [1, *size]).squeeze(-2)
    if rank == 3 and input.is_cpu and autocast_type(input) is not None:
        input = input.float()
    arranged = in_its_format(input) if input.ndim == rank + 2 else _turning.contiguous(input)
    y: Tensor = ops.adaptive_avg_pool(arranged, size, _FORMATS[rank])
    return y


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool1d`, on (N, C, L) with or without N.

    It saves no tensor.

    Raises:
        InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's own errors.

    Example:
        >>> adaptive_avg_pool1d(torch.tensor([[1.0, 3.0, 7.0]]), 2).tolist()
        [[2.0, 5.0]]
    """
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`, on (N, C, H, W) with or without N.

    It saves no tensor. A size of None keeps the input's.

    Raises:
        InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's own errors.

    Example:
        >>> adaptive_avg_pool2d(torch.ones(2, 3, 9, 9), (None, 4)).shape
        torch.Size([2, 3, 9, 4])
    """
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool3d`, on (N, C, D, H, W) with or without N.

    It saves no tensor. Half types are summed in float32. Under CPU autocast it gives float32, as
    PyTorch does.

    Raises:
        InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's own errors.

    Example:
        >>> adaptive_avg_pool3d(torch.full((1, 32, 32, 32), 3.0).bfloat16(), 2).unique().item()
        3.0
    """
    return _adaptive_avg_pool(3, input, output_size)


def _scaled_size(input: Tensor, factors: list[Any]) -> list[Any]:
    """The result's size; empty unless there is a usable factor for each axis."""
    are_usable = all(type(f) in (int, float) and SMALLEST_SCALE <= f < 2**31 for f in factors)
    if not are_usable or len(factors) != input.ndim - 2:
        return []
    return [torch.sym_int(input.shape[2 + i] * f) for i, f in enumerate(factors)]  # type: ignore[no-untyped-call]


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate`. It saves no tensor.

    Its gradient is deterministic, and always the transpose of the forward. Mode "lanczos" runs in
    PyTorch.

    Raises:
        InvalidArgumentError: `input` is not a tensor. Other mistakes raise PyTorch's own errors.

    Example:
        >>> x = torch.ones(1, 1, 3, requires_grad=True)
        >>> interpolate(x, scale_factor=2.3).sum().backward()
        >>> x.grad.tolist()
        [[[3.0, 2.0, 1.0]]]
    """
    rank = input.ndim - 2 if isinstance(input, Tensor) else 0
    ours = _MODES.get((rank, mode), "") if isinstance(mode, str) else ""
    factors = _per_axis(scale_factor, rank)
    after = _scaled_size(input, factors) if size is None and ours else _per_axis(size, rank)
    interpolates = ours in ("linear", "cubic")
    is_regular = (
        ours != ""
        and _is_size(after, rank)
        and (size is None or (scale_factor is None and not recompute_scale_factor))
        and (align_corners is None or (interpolates and type(align_corners) is bool))
        and (not antialias or (interpolates and rank == 2))
    )
    if _is_for_pytorch("resize", input, is_regular):
        options = mode, align_corners, recompute_scale_factor, antialias
        stock: Tensor = functional.interpolate(input, size, scale_factor, *options)
        return stock
    if ours == "area":
        return _adaptive_avg_pool(rank, input, after)
    keeps_scales = size is None and not recompute_scale_factor
    geometry = input.shape[2:], after, tuple(factors if keeps_scales else [None] * rank)
    if not interpolates:
        ours, scales = _sampling.nearest(ours, input, *geometry)
    else:
        scales = geometry[2]
        if ours == "linear" or antialias:
            _, scales = _sampling.interpolation(ours, *geometry)
    sampling = ours, bool(align_corners), [float(scale or 0) for scale in scales]
    y: Tensor = ops.resize(in_its_format(input), after, *sampling, antialias=bool(antialias))
    return in_format_of(input, y)
