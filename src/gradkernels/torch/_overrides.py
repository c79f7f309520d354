"""ATen operators on the kernels. Each gives PyTorch's types and memory formats, or declines.

A forward may run here and its backward in PyTorch, or the other way round, and compiled graphs
assume PyTorch's strides; so nothing but rounding may tell the two apart.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.call import Call
from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._ops.convolution import any_rank, windows
from gradkernels._ops.convolution.bias import _channel_sum
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.normalisation.operators import group_norm_swish, group_norm_swish_grad
from gradkernels._ops.resampling import pooling
from gradkernels._ops.resampling.resizing import resize_bicubic, resize_bicubic_grad
from gradkernels.torch import _internals, _rules
from gradkernels.torch._filters import as_filter
from gradkernels.torch._replay import Recorder

Sizes = Sequence[int]

_forward = describer(any_rank._convolution)
_input_gradient = describer(any_rank._convolution_backprop_input)
_filter_gradient = describer(any_rank._convolution_backprop_filter)


def _decline_for(reason: str | None) -> None:
    if reason:
        raise DeclinedError(reason)


def _window(
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> tuple[tuple[Any, ...], Sizes]:
    """The kernels' attributes, and a transposed convolution's result shape."""
    if _internals.in_jit_trace():  # The tracer records not this operator but the one it calls.
        raise DeclinedError("torch.jit.trace")
    if (weight.ndim, weight.dtype) != (input.ndim, input.dtype):
        raise DeclinedError("a weight of another rank or type")
    if not 1 <= (rank := input.ndim - 2) <= 3:
        raise DeclinedError("not one to three spatial axes")
    window, data_format = windows.window(rank, stride, padding, dilation), data_formats(rank)[1]
    if not transposed:
        return (*window, groups, data_format), ()
    window, size, covered = windows.transposition(
        input.shape[2:], weight.shape[2:], window, output_padding
    )
    if covered != size:
        raise DeclinedError("output padding beyond the stride")
    return (*window, groups, data_format), (input.shape[0], weight.shape[1] * groups, *size)


def _convolution(
    recorder: Recorder, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    attributes, transposed_shape = _window(input, weight, *geometry)
    filter, order = as_filter(weight)
    describe: Callable[..., Call[Any]] = _forward
    inputs: tuple[Any, ...] = input, filter
    if transposed_shape:
        describe, inputs = _input_gradient, (transposed_shape, filter, input)
    call = describe(*inputs, *attributes, bias=bias, filter_format=order)
    _decline_for(_rules.convolution(input, call.problem.flops))
    channels_last = _internals.convolution_is_channels_last(input, weight, *geometry)
    has_onednn = functools.partial(_internals.convolution_has_onednn, input, weight, *geometry)
    _decline_for(_rules.modelled([call.problem], input, channels_last, has_onednn))
    y: Tensor = recorder.run(call, channels_last, input.dtype)
    return y


def _convolution_backward(
    recorder: Recorder,
    dy: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    *geometry, (needs_dx, needs_dw, needs_db) = rest
    attributes, transposed = _window(input, weight, *geometry)
    positions = math.prod((input if transposed else dy).shape[2:]) * input.shape[0]
    _decline_for(_rules.convolution(input, 2 * positions * weight.numel()))
    channels_last = _internals.convolution_is_channels_last(input, weight, *geometry)
    if 0 in dy.stride() and needs_dx + needs_dw + needs_db > 1:  # Else each call would copy it.
        dy = dy.contiguous()
    of_filter = of_input = dx = dw = db = None
    if needs_dw:
        last, first = data_formats(input.ndim - 2)
        order = last if channels_last else first
        size = [weight.shape[first.index(axis)] for axis in order]
        inputs = (dy, size, input) if transposed else (input, size, dy)
        of_filter = _filter_gradient(*inputs, *attributes, filter_format=order)
    if needs_dx:
        filter, order = as_filter(weight)
        if transposed:
            of_input = _forward(dy, filter, *attributes, filter_format=order)
        else:
            of_input = _input_gradient(input.shape, filter, dy, *attributes, filter_format=order)
    if input.dtype != torch.float32:
        problems = [call.problem for call in (of_filter, of_input) if call]
        has_onednn = functools.partial(_internals.convolution_has_onednn, input, weight, *geometry)
        _decline_for(_rules.modelled(problems, input, channels_last, has_onednn))
    if of_filter:
        dw = recorder.run(of_filter, False, weight.dtype)
        dw = dw.movedim(-1, 1) if channels_last else dw
    if needs_db:
        db = recorder.run(describer(_channel_sum)(dy), False, weight.dtype)
    if of_input:
        dx = recorder.run(of_input, channels_last, input.dtype)
    return dx, dw, db


def _pooling(axes: int, function: Callable[..., Any]) -> Callable[..., Tensor]:
    """A forward or a gradient: ATen's arguments are the library's."""
    tensors = 2 if function.__name__.endswith("_grad") else 1

    def override(recorder: Recorder, *arguments: Any) -> Tensor:
        first, input = arguments[0], arguments[tensors - 1]
        _decline_for(_rules.memory_bound(f"{axes}D pooling", first, input.numel()))
        if arguments[tensors + 5 :] == (0,):
            raise DeclinedError("a divisor of 0")
        # PyTorch's 3D results are contiguous whatever the input.
        last = axes == 2 and _internals.suggests_channels_last(input)
        call = describer(function)(*arguments)
        _decline_for(_rules.long_axes(first, input.numel(), call.problem.results[0]))
        result: Tensor = recorder.run(call, last, first.dtype)
        return result

    return override


def _resizing_rule(first: Tensor, shape: Sizes, size: Sizes, scales: Sequence[Any]) -> None:
    # Along an axis that is scaled but keeps its size, PyTorch's gradient is not its forward's.
    if not any(scale and a == b for scale, a, b in zip(scales, shape[2:], size, strict=False)):
        elements = math.prod(shape[:2]) * max(math.prod(shape[2:]), math.prod(size))
        _decline_for(_rules.memory_bound("resizing", first, elements))


def _resize(
    antialias: bool,
    recorder: Recorder,
    input: Tensor,
    size: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    scales = scales_h, scales_w
    _resizing_rule(input, input.shape, size, scales)
    call = describer(resize_bicubic)(input, size, align_corners, scales, antialias=antialias)
    y: Tensor = recorder.run(call, _internals.suggests_channels_last(input), input.dtype)
    return y


def _resize_backward(
    antialias: bool,
    recorder: Recorder,
    dy: Tensor,
    size: Sizes,
    shape: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    scales = scales_h, scales_w
    _resizing_rule(dy, shape, size, scales)
    if dy.shape[2:] != tuple(size):
        raise DeclinedError("a gradient of another size")
    call = describer(resize_bicubic_grad)(dy, shape, align_corners, scales, antialias=antialias)
    dx: Tensor = recorder.run(call, False, dy.dtype)
    return dx


def _check_dimensions(input: Tensor, batch: int, channels: int, positions: int) -> None:
    if input.shape[:2] != (batch, channels) or input.numel() != batch * channels * positions:
        raise DeclinedError("sizes that are not the input's")


def _group_norm(
    recorder: Recorder, input: Tensor, weight: Tensor | None, bias: Tensor | None, *attributes: Any
) -> tuple[Tensor, ...]:
    *dimensions, groups, eps = attributes
    _decline_for(_rules.memory_bound("normalisation", input, input.numel()))
    _check_dimensions(input, *dimensions)
    call = describer(group_norm_swish)(input, weight, bias, groups, eps=eps, activate=False)
    statistics = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    last = _internals.suggests_channels_last(input)
    results: tuple[Tensor, ...] = recorder.run(call, last, input.dtype, statistics, statistics)
    return results


def _group_norm_backward(
    recorder: Recorder,
    dy: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *attributes: Any,
) -> tuple[Tensor | None, ...]:
    *dimensions, groups, (needs_dx, needs_dgamma, needs_dbeta) = attributes
    last = _internals.suggests_channels_last(input)
    if needs_dx or not last:  # PyTorch's kernel crashes the process on the remaining case.
        _decline_for(_rules.memory_bound("normalisation", input, input.numel()))
    _check_dimensions(input, *dimensions)
    if (needs_dgamma or needs_dbeta) and weight is None:
        weight = mean.new_ones(input.shape[1])
    bias = weight if needs_dbeta else None  # Without an activation, its values are not read.
    call = describer(group_norm_swish_grad)(
        dy, mean, rstd, input, weight, bias, groups, dgamma_is_require=needs_dgamma, activate=False
    )
    parameters = mean.dtype if weight is None else weight.dtype
    dx, dgamma, dbeta = recorder.run(call, last, input.dtype, parameters, parameters)
    return dx if needs_dx else None, dgamma, dbeta


OVERRIDES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "avg_pool2d": _pooling(2, pooling.avg_pool2d),
    "avg_pool2d_backward": _pooling(2, pooling.avg_pool2d_grad),
    "avg_pool3d": _pooling(3, pooling.avg_pool3d),
    "avg_pool3d_backward": _pooling(3, pooling.avg_pool3d_grad),
    "upsample_bicubic2d": functools.partial(_resize, False),
    "upsample_bicubic2d_backward": functools.partial(_resize_backward, False),
    "_upsample_bicubic2d_aa": functools.partial(_resize, True),
    "_upsample_bicubic2d_aa_backward": functools.partial(_resize_backward, True),
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
}
"""By ATen's name. Each takes a recorder, then ATen's arguments. The first has a kernel type."""
