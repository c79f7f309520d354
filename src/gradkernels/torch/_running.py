"""Running statistics, kept as PyTorch keeps them."""

import torch
from torch import Tensor


def track(
    running: tuple[Tensor | None, Tensor | None],
    mean: Tensor,
    variance: Tensor,
    terms: int,
    momentum: float,
) -> None:
    """Move the running mean and variance towards those of `terms` values.

    `variance` is biased, and the running one is not. As in PyTorch, autograd is not told.
    """
    is_compiling = torch.compiler.is_compiling()
    for kept, new, unbias in zip(running, (mean, variance), (0, 1), strict=True):
        if kept is not None:
            unseen, value = kept.detach() if is_compiling else kept.data, new.detach()
            share = momentum * terms / (terms - 1) if unbias else momentum
            wide = unseen.float().mul_(1 - momentum).add_(value, alpha=share)
            if kept.dtype != torch.float32:
                unseen.copy_(wide)
