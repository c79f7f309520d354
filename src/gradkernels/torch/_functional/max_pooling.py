"""Max pooling, as `torch.nn.functional` has it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import flag
from gradkernels._core.errors import renaming
from gradkernels._ops.resampling.maxima.operators import CHANNELS_FIRST, window_of
from gradkernels.torch._functional.common import (
    NAMES,
    Sizes,
    autocast_type,
    in_its_format,
    left_to_pytorch,
    ops,
)


def _pool(stock: Any, rank: int, input: Tensor, window: Any, return_indices: bool) -> Any:
    """`window` has the arguments from `kernel_size` to `ceil_mode`."""
    window, return_indices = window_of(rank, *window), flag("return_indices", return_indices)
    if left_to_pytorch("max_pool", input, cpu_only=True):
        return stock(input, *window, return_indices=return_indices)
    if rank == 3 and not return_indices and input.is_cpu and autocast_type(input) is not None:
        input = input.float()
    needs_indices = return_indices or (input.requires_grad and torch.is_grad_enabled())
    x = in_its_format(input) if input.ndim == rank + 2 else input
    with renaming(NAMES):
        y, indices = ops.max_pool(x, *window, CHANNELS_FIRST[rank], return_indices=needs_indices)
    return (y, indices) if return_indices else y


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool1d`, on (N, C, L) with or without N.

    It saves the indices, and not its input.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> max_pool1d(torch.tensor([[1.0, 5, 2, 2]]), 2, return_indices=True)
        (tensor([[5., 2.]]), tensor([[1, 2]]))
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _pool(functional.max_pool1d, 1, input, window, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`, on (N, C, H, W) with or without N.

    It saves the indices, and not its input.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> max_pool2d(torch.arange(4.0).reshape(1, 2, 2), 2).item()
        3.0
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _pool(functional.max_pool2d, 2, input, window, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool3d`, on (N, C, D, H, W) with or without N.

    It saves the indices, and not its input.

    Under CPU autocast and without `return_indices` it gives float32, as PyTorch does.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> max_pool3d(torch.arange(8.0).reshape(1, 2, 2, 2), 2).item()
        7.0
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _pool(functional.max_pool3d, 3, input, window, return_indices)
