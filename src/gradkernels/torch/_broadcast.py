"""`torch.ops.gradkernels._broadcast`: a bias at every position, whose gradient is the kernels' sum.

It is an operator because a strict `torch.export` drops a plain autograd function's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SCHEMA = "(Tensor bias, SymInt[] size, ScalarType dtype) -> Tensor"


def broadcast(bias: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    """The kernel, and its own shape inference."""
    return bias.to(dtype, copy=True).reshape(-1, *[1] * (len(size) - 2)).expand(size)


class Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], arguments: Any, bias: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, Tensor]:
        return None, None, torch.ops.gradkernels._channel_sum(dy)
