"""RMS norm over the last axes or over the channels, with an activation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import real
from gradkernels._core.errors import invalid
from gradkernels.torch import _internals, _report, _turning
from gradkernels.torch._functional.activation import Activation, activation_of
from gradkernels.torch._functional.common import (
    check_parameter,
    dequantised,
    left_to_pytorch,
    quantised_like,
    records,
)
from gradkernels.torch._functional.normalisation import normalised

_report.operators.update(["rms_norm", "channel_rms_norm"])


def takes_eps(eps: object) -> bool:
    """Whether eps and its reciprocal leave room in the kernels' float32 statistics."""
    return not isinstance(eps, (int, float)) or eps == 0 or 1e-30 <= eps <= 1e15


def along(
    axis: int,
    input: Tensor,
    parameters: tuple[Tensor | None, Tensor | None],
    kind: str,
    eps: float,
    activation: Activation,
) -> Tensor:
    """Normalise along one axis. Like an elementwise result, y has its axes in the input's order."""
    order = list(range(input.ndim))
    is_saved_by_pytorch = input.requires_grad and input.dtype == torch.float32
    if not is_saved_by_pytorch and records(input, *parameters):
        input = _turning.copied(input)  # So a program may change it before the backward pass.
    if axis == 1 and (input.is_contiguous() or input.movedim(1, -1).is_contiguous()):
        return normalised(input, *parameters, kind, eps, activation)[0]
    if not input.is_contiguous():
        for end in range(1, input.ndim):  # A sort that Dynamo can follow on symbolic strides.
            for i in range(end, 0, -1):
                if 0 < input.stride(order[i - 1]) < input.stride(order[i]):
                    order[i - 1], order[i] = order[i], order[i - 1]
    stored, place = input.permute(order), order.index(axis)
    x = _turning.contiguous(stored).view(math.prod(stored.shape[:place]), stored.shape[place], -1)
    y = normalised(x, *parameters, kind, eps, activation)[0]
    y = _internals.reshaped(y, stored.shape)
    return y if order == sorted(order) else y.permute([order.index(it) for it in range(y.ndim)])


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, and then activated as `group_norm` describes.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> rms_norm(torch.tensor([[1.0, -7.0]]), [2], eps=0, activation="relu")
        tensor([[0.2000, 0.0000]])
    """
    chosen = activation_of(activation, slope)
    if left_to_pytorch("rms_norm", input, weight, chosen.weight, eps=eps or 0, cpu_only=True):
        z = functional.rms_norm(dequantised(input), list(normalized_shape), weight, eps)
        return quantised_like(input, chosen.stock(z))
    return over_last_axes(input, normalized_shape, weight, eps, chosen)


def over_last_axes(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    chosen: Activation,
) -> Tensor:
    """`rms_norm` on the kernels, which raise what they refuse."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else ()
    if not shape or input.shape[-len(shape) :] != shape:
        allowed = f"list the last sizes of input's shape {tuple(input.shape)}"
        raise invalid("normalized_shape", normalized_shape, allowed)
    check_parameter("weight", weight)
    if weight is not None:
        if weight.shape != shape:
            raise invalid("weight", tuple(weight.shape), f"have shape {shape}")
        _turning.check_copy(weight)
        weight = weight.flatten() if weight.dtype == input.dtype else weight.flatten().float()
    is_last = _internals.suggests_channels_last(input)
    x = (input if is_last else _turning.contiguous(input)).flatten(-len(shape))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    # A PReLU's weights go along axis 1, whichever is normalised.
    is_apart = chosen.weight is not None and chosen.weight.numel() > 1 and input.ndim != 2
    y = along(x.ndim - 1, x, (weight, None), "rms", eps, Activation() if is_apart else chosen)
    y = y if y.ndim == input.ndim else _internals.reshaped(y, input.shape)
    if is_last:
        y = _turning.contiguous(y.movedim(1, -1)).movedim(-1, 1)
    return chosen.stock(y) if is_apart else y


def channel_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-12,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """normalize(input, dim=1, eps=eps) * sqrt(C) * weight + bias, as in Wan's VAE; then activated.

    `input` is (N, C, ...), and the parameters are (C,). The result has the type that PyTorch's
    arithmetic promotes them to. `group_norm` describes `activation` and `slope`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> channel_rms_norm(torch.tensor([[[1.0], [-7.0]]])).flatten()
        tensor([ 0.2000, -1.4000])
    """
    chosen = activation_of(activation, slope)
    is_left = left_to_pytorch(
        "channel_rms_norm", input, weight, bias, chosen.weight, eps=eps, cpu_only=True
    ) or not takes_eps(eps)
    if input.ndim < 2:
        raise invalid("input", tuple(input.shape), "have at least 2 axes")
    x, channels = dequantised(input), input.shape[1]
    if is_left:
        z, shape = functional.normalize(x, dim=1, eps=eps) * channels**0.5, [1] * (x.ndim - 2)
        z = z if weight is None else z * weight.view(-1, *shape)
        return quantised_like(input, chosen.stock(z if bias is None else z + bias.view(-1, *shape)))
    for name, parameter in ("weight", weight), ("bias", bias):
        check_parameter(name, parameter)
        if parameter is not None and parameter.dtype != x.dtype:
            _turning.check_copy(x)
            _turning.check_copy(parameter)
            x = x.to(torch.promote_types(x.dtype, parameter.dtype))
    weight, bias = (None if it is None else it.to(x.dtype) for it in (weight, bias))
    floor = real("eps", eps, 0) ** 2 / channels
    return along(1, x, (weight, bias), "clamped_rms", floor, chosen)
