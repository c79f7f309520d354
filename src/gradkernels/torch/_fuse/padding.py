"""The call of a convolution module whose `padding_mode` is not zeros, without the padding step."""

import math
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.errors import InvalidArgumentError
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.convolution.windows import window
from gradkernels.torch import _internals, _report, _rules
from gradkernels.torch._filters import as_filter
from gradkernels.torch._functional.common import autocast_type, left_to_pytorch, ops
from gradkernels.torch._functional.convolution import convolution_inputs


def _has_pytorchs_layout(module: Any, x: Tensor, weight: Tensor, pads: list[int]) -> bool:
    """Whether padding and convolving would give a result in the layout of x, as the kernel does."""
    formats = _internals.suggests_channels_last(x), _internals.suggests_channels_last(weight)
    if not all(formats) or x.is_contiguous():
        return not any(formats)
    sizes = [size + sum(pads[2 * axis : 2 * axis + 2]) for axis, size in enumerate(x.shape[2:])]
    padded, zeros = x.new_empty(()).expand(*x.shape[:2], *sizes), [0] * len(sizes)
    geometry = module.stride, zeros, module.dilation, False, zeros, module.groups
    return _internals.convolution_is_channels_last(padded, weight, *geometry)


def _convolved(module: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | str:
    """The result, or why PyTorch should pad and convolve."""
    rank, backwards = len(module.stride), _internals.pads_of(module)
    if not input.is_cpu:
        return "no GPU kernel"
    positions = input.numel() // max(module.in_channels, 1) // math.prod(module.stride)
    typed = input.new_empty(0, dtype=autocast_type(input))
    if reason := _rules.convolution(typed, 2 * positions * weight.numel()):
        return reason
    pads = [backwards[2 * axis + end] for axis in reversed(range(rank)) for end in (0, 1)]
    x, weight, bias = convolution_inputs(rank, input, weight, bias)
    if not _has_pytorchs_layout(module, x, weight, pads):
        return "PyTorch's result has another memory format"
    if torch.is_grad_enabled() and weight.requires_grad and x.dtype == input.dtype:
        x = x.clone()  # PyTorch saves its padded copy, so a program may change the input.
    strides, _, dilations = window(rank, module.stride, 0, module.dilation)
    attributes = strides, pads, dilations, module.groups, data_formats(rank)[1]
    (filter, order), modes = as_filter(weight), [module.padding_mode] * rank
    y: Tensor = ops._convolution(
        x, filter, *attributes, bias=bias, filter_format=order, padding_modes=modes
    )
    return y if input.ndim == x.ndim else y.squeeze(0)


def padded_convolution(
    module: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """What the module's `_conv_forward` computes; None for a call that is left to it.

    A compiler is left all, since it can fold the padding better itself.
    """
    name = f"conv{len(module.stride)}d"
    if torch.compiler.is_compiling() or left_to_pytorch(name, input, cpu_only=True):
        return None
    try:
        outcome = _convolved(module, input, weight, bias)
    except InvalidArgumentError:
        outcome = _report.REFUSED
    if isinstance(outcome, str):
        _report.record(name, outcome)
        return None
    return outcome
