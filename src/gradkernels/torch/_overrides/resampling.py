"""ATen's average pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._ops.resampling import pooling
from gradkernels._ops.resampling.resizing import resize_bicubic, resize_bicubic_grad
from gradkernels.torch import _internals, _rules
from gradkernels.torch._overrides.common import Override, Sizes, decline_for
from gradkernels.torch._replay import Recorder


def _pooling(axes: int, function: Callable[..., Any]) -> Callable[..., Tensor]:
    """A forward or a gradient: ATen's arguments are the library's."""
    tensors = 2 if function.__name__.endswith("_grad") else 1

    def override(recorder: Recorder, *arguments: Any) -> Tensor:
        first, input = arguments[0], arguments[tensors - 1]
        decline_for(_rules.memory_bound(f"{axes}D pooling", first, input.numel()))
        if arguments[tensors + 5 :] == (0,):
            raise DeclinedError("a divisor of 0")
        # PyTorch's 3D results are contiguous whatever the input.
        last = axes == 2 and _internals.suggests_channels_last(input)
        call = describer(function)(*arguments)
        decline_for(_rules.long_axes(first, input.numel(), call.problem.results[0]))
        result: Tensor = recorder.run(call, last, first.dtype)
        return result

    return override


def _resizing_rule(first: Tensor, shape: Sizes, size: Sizes, scales: Sequence[Any]) -> None:
    # Along an axis that is scaled but keeps its size, PyTorch's gradient is not its forward's.
    if not any(scale and a == b for scale, a, b in zip(scales, shape[2:], size, strict=False)):
        elements = math.prod(shape[:2]) * max(math.prod(shape[2:]), math.prod(size))
        decline_for(_rules.memory_bound("resizing", first, elements))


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


OVERRIDES: dict[str, Override] = {
    "avg_pool2d": _pooling(2, pooling.avg_pool2d),
    "avg_pool2d_backward": _pooling(2, pooling.avg_pool2d_grad),
    "avg_pool3d": _pooling(3, pooling.avg_pool3d),
    "avg_pool3d_backward": _pooling(3, pooling.avg_pool3d_grad),
    "upsample_bicubic2d": functools.partial(_resize, False),
    "upsample_bicubic2d_backward": functools.partial(_resize_backward, False),
    "_upsample_bicubic2d_aa": functools.partial(_resize, True),
    "_upsample_bicubic2d_aa_backward": functools.partial(_resize_backward, True),
}

OUT_OVERLOADS = [
    overload
    for name in ("avg_pool2d", "avg_pool3d", "upsample_bicubic2d", "_upsample_bicubic2d_aa")
    for overload in (f"{name}.out", f"{name}_backward.grad_input")
]
