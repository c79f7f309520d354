"""Changing a tensor's layout. PyTorch transposes one element at a time; the kernel, 16 × 16."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

from gradkernels._core import workspace

KERNEL_TYPES = torch.float32, torch.bfloat16, torch.float16

_FEWEST_ELEMENTS = 1 << 17
"""PyTorch is through fewer before the kernel has been reached."""


def check_copy(tensor: Tensor) -> None:
    """Refuse an expanded tensor whose copy would not fit in memory. A tracer's takes none."""
    if not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) in (Tensor, Parameter):
        workspace.check_fits(f"a copy of shape {tuple(tensor.shape)}", tensor.nbytes)


def copied(tensor: Tensor) -> Tensor:
    """As `tensor.clone()`, unless the copy would not fit in memory."""
    check_copy(tensor)
    return tensor.clone()


def contiguous(tensor: Tensor) -> Tensor:
    """As `tensor.contiguous()`, and faster if it is only its second or last axis that has moved."""
    if tensor.is_contiguous() or not tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.contiguous()
    check_copy(tensor)
    if tensor.ndim > 2 and tensor.dtype in KERNEL_TYPES and tensor.numel() >= _FEWEST_ELEMENTS:
        turn: Callable[[Tensor], Tensor] = torch.ops.gradkernels._contiguous.default
        if tensor.movedim(1, -1).is_contiguous():
            return turn(tensor)
        if tensor.movedim(-1, 1).is_contiguous():
            return turn(tensor.flatten(1, -2)).view(tensor.shape)
    return tensor.contiguous()
