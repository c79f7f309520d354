"""Changing a tensor's layout. PyTorch transposes one element at a time; the kernel, 16 × 16."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradkernels._core import workspace

KERNEL_TYPES = torch.float32, torch.bfloat16, torch.float16

_FEWEST_ELEMENTS = 1 << 17
"""PyTorch is through fewer before the kernel has been reached."""


def contiguous(tensor: Tensor) -> Tensor:
    """As `tensor.contiguous()`, and faster if it is only its second or last axis that has moved."""
    if tensor.is_contiguous() or not tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.contiguous()
    if type(tensor) is Tensor:  # An expanded one may be vast. A tracer's takes no memory.
        workspace.check_fits(f"a copy of shape {tuple(tensor.shape)}", tensor.nbytes)
    if tensor.ndim > 2 and tensor.dtype in KERNEL_TYPES and tensor.numel() >= _FEWEST_ELEMENTS:
        turn: Callable[[Tensor], Tensor] = torch.ops.gradkernels._contiguous.default
        if tensor.movedim(1, -1).is_contiguous():
            return turn(tensor)
        if tensor.movedim(-1, 1).is_contiguous():
            return turn(tensor.flatten(1, -2)).view(tensor.shape)
    return tensor.contiguous()
