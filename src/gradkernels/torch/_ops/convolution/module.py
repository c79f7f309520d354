"""The call of a convolution module whose `padding_mode` is not zeros, without the padding step."""

import math
from typing import Any

from torch import Tensor, nn

from gradkernels._core.errors import DeclinedError
from gradkernels._ops.activations import Activation
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.convolution.windows import Window, window
from gradkernels.torch import _internals, _route
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.convolution.functions import convolution_inputs
from gradkernels.torch._ops.convolution.stock import as_filter
from gradkernels.torch._ops.spellings import MODULES, Fusable, Originals, ops
from gradkernels.torch._tensors import autocast_type, records


def _has_pytorchs_layout(x: Tensor, weight: Tensor, window: Window, groups: int) -> bool:
    """Whether padding and convolving would give a result in the layout of x, as the kernel does."""
    formats = _internals.suggests_channels_last(x), _internals.suggests_channels_last(weight)
    if not all(formats) or x.is_contiguous():
        return not any(formats)
    sizes = [
        size + sum(window.pads[2 * axis : 2 * axis + 2]) for axis, size in enumerate(x.shape[2:])
    ]
    padded, zeros = x.new_empty(()).expand(*x.shape[:2], *sizes), [0] * len(sizes)
    geometry = window.strides[2:], zeros, window.dilations[2:], False, zeros, groups
    return _internals.convolution_is_channels_last(padded, weight, *geometry)


def _convolved(module: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rank, backwards = weight.ndim - 2, _internals.pads_of(module)
    if len(backwards) != 2 * rank or not 1 <= rank <= 3:
        raise DeclinedError(_route.REFUSED)
    pads = tuple(backwards[2 * axis + end] for axis in reversed(range(rank)) for end in (0, 1))
    geometry = window(rank, module.stride, 0, module.dilation)._replace(pads=pads)
    positions = (
        input.numel() // max(weight.shape[1] * module.groups, 1) // math.prod(geometry.strides)
    )
    typed = input.new_empty((0,), dtype=autocast_type(input))
    _route.decline_for(device_of(input).slower_type(typed))
    _route.decline_for(device_of(input).few_flops(typed, 2 * positions * weight.numel()))
    x, weight, bias = convolution_inputs(rank, input, weight, bias)
    if not _has_pytorchs_layout(x, weight, geometry, module.groups):
        raise DeclinedError("PyTorch's result has another memory format")
    if records(weight) and x.dtype == input.dtype:
        x = x.clone()  # PyTorch saves its padded copy, so a program may change the input.
    attributes = *geometry, module.groups, data_formats(rank)[1]
    (filter, order), modes = as_filter(weight), [module.padding_mode] * rank
    y: Tensor = ops._convolution(
        x, filter, *attributes, bias=bias, filter_format=order, padding_modes=modes
    )
    return y if input.ndim == x.ndim else y.squeeze(0)


def _padded(module: Any, _: Activation, input: Tensor, weight: Tensor, bias: Any) -> Tensor | None:
    """The module's `_conv_forward`. A compiler is left all calls, since it folds padding itself."""
    name = f"conv{weight.ndim - 2}d"
    if module.padding_mode == "zeros" or _internals.is_tracing():
        return None
    if _route.left_to_pytorch(name, input, operator="_convolution", is_implicit=True):
        return None
    outcome = _route.or_reason(_convolved, module, input, weight, bias)
    return None if isinstance(outcome, str) and _route.handed_over(name, outcome) else outcome


def _gain(module: Any) -> str | None:
    return None if module.padding_mode == "zeros" else f"with its {module.padding_mode} padding"


for _rank, _kind in enumerate([nn.Conv1d, nn.Conv2d, nn.Conv3d], 1):
    _skipped = Originals("nn.functional.pad", f"nn.functional.conv{_rank}d")
    MODULES[_kind] = Fusable(
        _kind._conv_forward, _padded, _skipped, False, _gain, is_inherited=True
    )
