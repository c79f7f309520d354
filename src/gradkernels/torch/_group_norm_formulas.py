"""GroupNorm+Swish's gradients in PyTorch's own operators, in float32, for second derivatives."""

import math

import torch
from torch import Tensor


def _is_channels_last(data_format: str | None) -> bool:
    return data_format is not None and data_format.upper().endswith("C")


def per_channel(values: Tensor, rank: int, data_format: str | None) -> Tensor:
    """(C,) values, shaped to broadcast over an activation."""
    return values if _is_channels_last(data_format) else values.reshape(-1, *[1] * (rank - 2))


def _grouped(activation: Tensor, groups: int, data_format: str | None) -> Tensor:
    """As (N, groups, channels of a group, positions)."""
    first = activation.movedim(-1, 1) if _is_channels_last(data_format) else activation
    batch, channels, *spatial = first.shape
    return first.reshape(batch, groups, channels // groups, math.prod(spatial)).float()


def _ungrouped(grouped: Tensor, like: Tensor, data_format: str | None) -> Tensor:
    if _is_channels_last(data_format):
        return grouped.reshape(like.movedim(-1, 1).shape).movedim(1, -1).to(like.dtype)
    return grouped.reshape(like.shape).to(like.dtype)


def gradients(
    dy: Tensor,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    *,
    num_groups: int,
    data_format: str | None,
    swish_scale: float,
    dgamma_is_require: bool,
    dbeta_is_require: bool,
    activate: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What `group_norm_swish_grad` computes."""
    mean, rstd = (values.float().reshape(x.shape[0], num_groups, 1, 1) for values in (mean, rstd))
    scale = 1.0 if gamma is None else gamma.float().reshape(num_groups, -1, 1)
    normalised = (_grouped(x, num_groups, data_format) - mean) * rstd
    g = _grouped(dy, num_groups, data_format)
    if activate:
        shift = 0.0 if beta is None else beta.float().reshape(num_groups, -1, 1)
        t = swish_scale * (scale * normalised + shift)
        sigmoid = torch.sigmoid(t)
        g = g * sigmoid * (1 + t * (1 - sigmoid))
    scaled = scale * g
    projection = (scaled * normalised).mean((2, 3), keepdim=True)
    dx = rstd * (scaled - scaled.mean((2, 3), keepdim=True) - normalised * projection)
    dgamma = dbeta = None
    if gamma is not None and dgamma_is_require:
        dgamma = (g * normalised).sum((0, 3)).flatten().to(gamma.dtype)
    if beta is not None and dbeta_is_require:
        dbeta = g.sum((0, 3)).flatten().to(beta.dtype)
    return _ungrouped(dx, x, data_format), dgamma, dbeta


def statistics_gradient(
    dmean: Tensor | None,
    drstd: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    data_format: str | None,
) -> Tensor:
    """What the gradients of `mean` and `rstd`, each (N, groups), add to that of x."""
    centred = _grouped(x, mean.shape[1], data_format) - mean[..., None, None]
    dx = torch.zeros_like(centred)
    if dmean is not None:
        dx = dx + dmean[..., None, None]
    if drstd is not None:
        dx = dx - (drstd * rstd**3)[..., None, None] * centred
    return _ungrouped(dx / (centred.shape[2] * centred.shape[3]), x, data_format)
