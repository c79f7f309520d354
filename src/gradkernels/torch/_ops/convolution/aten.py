"""ATen's convolution and its gradients."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradkernels._core.arguments import Shape
from gradkernels._core.call import Call
from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.convolution import any_rank, windows
from gradkernels._ops.convolution.bias import _channel_sum
from gradkernels._ops.convolution.problem import data_formats
from gradkernels.torch import _internals
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.convolution.stock import as_filter
from gradkernels.torch._ops.spellings import override
from gradkernels.torch._route import decline_for
from gradkernels.torch._tensors import in_layout

_COPIED_ONCE = 1 << 20
"""The elements from which a gradient with gaps, such as that of a part of `cat`, is copied before
the calls that read it. Each would make a copy of its own, but could then be replayed."""

_forward = describer(any_rank._convolution)
_input_gradient = describer(any_rank._convolution_backprop_input)
_filter_gradient = describer(any_rank._convolution_backprop_filter)


def _window(
    input: Tensor,
    weight: Tensor,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> tuple[tuple[Any, ...], Shape]:
    """The kernels' attributes, and a transposed convolution's result shape."""
    if _internals.in_jit_trace():  # The tracer records not this operator but the one it calls.
        raise DeclinedError("torch.jit.trace")
    if (weight.ndim, weight.dtype) != (input.ndim, input.dtype):
        raise DeclinedError("a weight of another rank or type")
    decline_for(device_of(input).slower_type(input))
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
    channels_last = _internals.convolution_is_channels_last(input, weight, *geometry)
    has_onednn = functools.partial(_internals.convolution_has_onednn, input, weight, *geometry)
    decline_for(device_of(input).slower_by_model(call.problem, input, channels_last, has_onednn))
    y: Tensor = recorder.run(call, channels_last, input.dtype)
    return y


def _convolution_backward(
    recorder: Recorder,
    dy: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Shape | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    *geometry, (needs_dx, needs_dw, needs_db) = rest
    attributes, transposed = _window(input, weight, *geometry)
    channels_last = _internals.convolution_is_channels_last(input, weight, *geometry)
    if needs_dx + needs_dw + needs_db > 1 and dy.numel() >= _COPIED_ONCE:
        dy = in_layout(dy, dy.stride(1) == 1 < dy.stride(-1))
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
    if of_filter:
        dw = recorder.run(of_filter, False, weight.dtype)
        dw = dw.movedim(-1, 1) if channels_last else dw
    if needs_db:
        db = recorder.run(describer(_channel_sum)(dy), False, weight.dtype)
    if of_input:
        dx = recorder.run(of_input, channels_last, input.dtype)
    return dx, dw, db


override("convolution", _convolution)
override("convolution_backward", _convolution_backward)
