"""GroupNorm as `torch.nn.functional` has it, and with a Swish."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import integer, real
from gradkernels._core.errors import renaming
from gradkernels.torch import _internals, _report
from gradkernels.torch._functional.common import (
    NAMES,
    autocast_type,
    check_parameter,
    in_its_format,
    left_to_pytorch,
    ops,
    quantised_like,
)

_report.operators.add("group_norm")


def _normalised(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, **swish: Any
) -> Tensor:
    check_parameter("weight", weight)
    check_parameter("bias", bias)
    if autocast_type(input) is not None:  # A half-precision model then meets other types too.
        weight, bias = (
            p if p is None or p.dtype == input.dtype else p.float() for p in (weight, bias)
        )
    attributes = integer("num_groups", groups, 1), "NCHW", real("eps", eps, 0)
    with renaming(NAMES):
        results = ops.group_norm_swish(in_its_format(input), weight, bias, *attributes, **swish)
    y: Tensor = results[0]
    return y


def _stock_group_norm(input: Tensor, *arguments: Any) -> Tensor:
    input = input.dequantize() if input.is_quantized else input
    # PyTorch's channels-last gradient crashes the process if the input needs none.
    is_safe = input.requires_grad and not _internals.in_jit_trace()  # A trace meets other inputs.
    return functional.group_norm(input if is_safe else input.contiguous(), *arguments)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, on (N, C, ...) with up to 8 axes.

    `weight` and `bias` are (C,), in `input`'s type or float32.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, eps=0).tolist()
        [[-1.0, 1.0]]
    """
    if left_to_pytorch("group_norm", input, weight, bias, eps=eps):
        return quantised_like(input, _stock_group_norm(input, num_groups, weight, bias, eps))
    return _normalised(input, num_groups, weight, bias, eps, activate=False)


def group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    """z * sigmoid(swish_scale * z), where z is `group_norm` of the other arguments.

    For its gradient it saves the input, the parameters and two numbers for each group.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm_swish(torch.tensor([[1.0, 3.0]]), 1).round(decimals=3)
        tensor([[-0.2690,  0.7310]])
    """
    if left_to_pytorch("group_norm_swish", input, weight, bias, eps=eps):
        z = _stock_group_norm(input, num_groups, weight, bias, eps)
        y = functional.silu(z) if swish_scale == 1 else z * torch.sigmoid(swish_scale * z)
        return quantised_like(input, y)
    scale = real("swish_scale", swish_scale)
    return _normalised(input, num_groups, weight, bias, eps, swish_scale=scale)
