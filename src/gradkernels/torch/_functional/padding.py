"""A convolution with one of the `padding_mode`s of PyTorch's modules, without a padded copy."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.errors import renaming
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.convolution.windows import window
from gradkernels.torch import _internals, _report, _rules
from gradkernels.torch._filters import as_filter
from gradkernels.torch._functional.common import (
    NAMES,
    autocast_type,
    dequantised,
    left_to_pytorch,
    ops,
    quantised_like,
)
from gradkernels.torch._functional.convolution import convolution_inputs


def _reason_against(input: Tensor, weight: Tensor, stride: Sequence[int]) -> str | None:
    """Why PyTorch should pad and convolve, as `report` shows it."""
    if not input.is_cpu:
        return "no GPU kernel"
    if not input.is_floating_point() or input.layout != torch.strided or input.is_nested:
        return _report.REFUSED
    if _internals.suggests_channels_last(input) != _internals.suggests_channels_last(weight):
        return "input and weight differ in memory format"  # The result's depends on the mode.
    if torch.compiler.is_compiling():
        return None
    positions = input.numel() // (input.shape[1 - weight.ndim] or 1) // math.prod(stride)
    typed = input.new_empty(0, dtype=autocast_type(input))
    return _rules.convolution(typed, 2 * positions * weight.numel())


def _left_to_pytorch(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]
) -> bool:
    if left_to_pytorch(name, input, weight, bias) or input.ndim < weight.ndim - 1:
        return True
    reason = _reason_against(input, weight, stride)
    if reason and not torch.compiler.is_compiling():
        _report.record(name, reason)
    return bool(reason)


def padded_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    pads: Sequence[int],
    mode: str,
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve `functional.pad(input, pads, mode)`. As there, `pads` start with the last axis."""
    rank = len(stride)
    if _left_to_pytorch(name := f"conv{rank}d", input, weight, bias, stride):
        stock: Callable[..., Tensor] = getattr(functional, name)
        padded = functional.pad(dequantised(input), pads, "constant" if mode == "zeros" else mode)
        return quantised_like(input, stock(padded, weight, bias, stride, 0, dilation, groups))
    x, weight, bias = convolution_inputs(rank, input, weight, bias)
    strides, _, dilations = window(rank, stride, 0, dilation)
    in_order = [pads[2 * axis + end] for axis in reversed(range(rank)) for end in (0, 1)]
    attributes = strides, in_order, dilations, groups, data_formats(rank)[1]
    filter, order = as_filter(weight)
    with renaming(NAMES):
        y: Tensor = ops._convolution(
            x, filter, *attributes, bias=bias, filter_format=order, padding_modes=[mode] * rank
        )
    return y if input.ndim == x.ndim else y.squeeze(0)
