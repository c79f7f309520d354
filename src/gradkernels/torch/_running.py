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
    shares = momentum, momentum * terms / (terms - 1)
    for kept, new, share in zip(running, (mean, variance), shares, strict=True):
        if kept is not None:
            unseen = kept.detach() if torch.compiler.is_compiling() else kept.data
            unseen.copy_((unseen.float() * (1 - momentum)).add_(new.detach(), alpha=share))
