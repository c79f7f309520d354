"""ATen's max pooling."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.call import Call
from gradkernels._core.operator import describer
from gradkernels._ops.resampling.maxima.operators import CHANNELS_FIRST, max_pool, max_pool_grad
from gradkernels.torch import _internals, _rules
from gradkernels.torch._overrides.common import Override, decline_for
from gradkernels.torch._replay import Recorder

_FORWARD: Callable[..., Call[Any]] = describer(max_pool)
_GRADIENT: Callable[..., Call[Any]] = describer(max_pool_grad)


def _gives_channels_last(rank: int, input: Tensor, is_forward: bool) -> bool:
    """The layout of PyTorch's own results. Without a batch, only its 3D forward ever has it."""
    if input.ndim == rank + 2:
        return _internals.suggests_channels_last(input)
    if not (is_forward and (rank, input.ndim) == (3, 4)) or input.is_contiguous():
        return False
    return input.unsqueeze(0).is_contiguous(memory_format=torch.channels_last_3d)


def _pytorch_may_err(problem: Any, channels_last: bool) -> bool:
    """Its index lies outside a window of padding, or of -inf if channels-last and 3D."""
    may_miss_x = any(axis.padding and axis.dilation > axis.input for axis in problem.axes)
    return may_miss_x or (channels_last and len(problem.axes) == 3)


def _forward(rank: int, with_indices: bool, recorder: Recorder, input: Tensor, *window: Any) -> Any:
    last, data_format = _gives_channels_last(rank, input, True), CHANNELS_FIRST[rank]
    call = _FORWARD(input, *window, data_format=data_format, return_indices=with_indices)
    if not _pytorch_may_err(call.problem, last):
        decline_for(_rules.max_pooling(input, call.problem, last))
    return recorder.run(call, last, input.dtype, *[torch.int64] * with_indices)


def _backward(rank: int, recorder: Recorder, dy: Tensor, input: Tensor, *arguments: Any) -> Tensor:
    *window, indices = arguments
    last, data_format = _gives_channels_last(rank, input, False), CHANNELS_FIRST[rank]
    call = _GRADIENT(dy, indices, input, *window, data_format=data_format)
    decline_for(_rules.max_pooling(dy, call.problem, last))
    dx: Tensor = recorder.run(call, last, dy.dtype)
    return dx


WITHOUT_INDICES: dict[str, Override] = {
    f"max_pool{rank}d": functools.partial(_forward, rank, False) for rank in (1, 2, 3)
}
"""PyTorch makes these of the ones with indices, which it drops unless autograd needs them."""

OVERRIDES: dict[str, Override] = WITHOUT_INDICES | {
    "max_pool2d_with_indices": functools.partial(_forward, 2, True),
    "max_pool2d_with_indices_backward": functools.partial(_backward, 2),
    "max_pool3d_with_indices": functools.partial(_forward, 3, True),
    "max_pool3d_with_indices_backward": functools.partial(_backward, 3),
}

OUT_OVERLOADS = [f"max_pool{rank}d_with_indices_backward.grad_input" for rank in (2, 3)]
