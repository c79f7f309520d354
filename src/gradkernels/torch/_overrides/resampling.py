"""ATen's average pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core.call import Call
from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._ops.resampling import pooling
from gradkernels._ops.resampling.adaptive import adaptive_avg_pool, adaptive_avg_pool_grad
from gradkernels._ops.resampling.bicubic import resize_bicubic, resize_bicubic_grad
from gradkernels._ops.resampling.resizing import checked_scales, resize, resize_grad
from gradkernels.torch import _internals, _report, _rules, _sampling
from gradkernels.torch._functional.common import in_its_format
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


def _adaptive(data_format: str, recorder: Recorder, *arguments: Any) -> Tensor:
    """The forward of (input, size), or the gradient of (dy, input)."""
    rank, (first, second) = len(data_format) - 2, arguments
    is_gradient = isinstance(second, Tensor)
    input = second if is_gradient else first
    call = describer(adaptive_avg_pool_grad if is_gradient else adaptive_avg_pool)(
        first, second, data_format
    )
    _decline_if_faster(f"{rank}D adaptive pooling", input, call)
    last = rank == 2 and _internals.suggests_channels_last(input)
    result: Tensor = recorder.run(call, last, first.dtype)
    return result


def _decline_if_faster(family: str, like: Tensor, call: Call[Any], skips: bool = False) -> None:
    """Decline a call in `like`'s type and layout, if the rules on speed say so.

    One that `skips` reads only a few sources for each result, however many there are.
    """
    source, result = call.problem.inputs[0], call.problem.results[0]
    assert result is not None
    read, written = math.prod(source.shape), math.prod(result.shape)
    elements = max(min(read, 4 * written) if skips else read, written)
    decline_for(_rules.memory_bound(family, like, elements))
    decline_for(_rules.long_axes(like, elements, result))


class _Resizing(NamedTuple):
    """One of ATen's operators. After the sizes, it takes any `align_corners`, and the scales."""

    rank: int
    mode: str
    antialias: bool = False

    def forward(self, recorder: Recorder, input: Tensor, size: Sizes, *options: Any) -> Tensor:
        sampling, _ = self._sampling(input, input.shape, size, options)
        call = describer(resize)(input, size, **sampling)
        _decline_if_faster(self._family, input, call, skips=not self.antialias)
        y: Tensor = recorder.run(call, _internals.suggests_channels_last(input), input.dtype)
        return y

    def backward(
        self, recorder: Recorder, dy: Tensor, size: Sizes, shape: Sizes, *options: Any
    ) -> Tensor:
        if dy.shape[2:] != tuple(size):
            raise DeclinedError("a gradient of another size")
        sampling, pytorch_errs = self._sampling(dy, shape, size, options)
        call = describer(resize_grad)(dy, shape, **sampling)
        if not pytorch_errs:
            _decline_if_faster(self._family, dy, call)
        keeps_layout = self.mode == "linear" or self.rank == 2
        last = keeps_layout and _internals.suggests_channels_last(dy)
        dx: Tensor = recorder.run(call, last, dy.dtype)
        return dx

    def recorded(self, input: Tensor, size: Sizes, *options: Any) -> Tensor | None:
        """The result with a history of its own, if the input's layout decides which cells it reads.

        ATen's backward is not told that layout. Any other call gives None.
        """
        sampling, is_ambiguous = self._sampling(input, input.shape, size, options)
        if not is_ambiguous:
            return None
        sampling["scales"] = [scale or 0 for scale in sampling["scales"]]
        y: Tensor = torch.ops.gradkernels.resize(in_its_format(input), size, **sampling)
        return y

    @property
    def _family(self) -> str:
        return f"{self.rank}D {self.mode.removesuffix('-exact')} resizing"

    def _sampling(
        self, like: Tensor, shape: Sizes, size: Sizes, options: Sequence[Any]
    ) -> tuple[dict[str, Any], bool]:
        """The arguments for `resize`, and whether PyTorch's gradient may be another forward's."""
        if {len(shape), len(size) + 2, like.ndim} != {self.rank + 2} or min(*shape, *size) < 1:
            raise DeclinedError(_report.REFUSED)
        aligned, *given = options if self.mode == "linear" else (False, *options)
        scales = checked_scales([*given, *[None] * (self.rank - len(given))], self.rank)
        geometry = tuple(shape[2:]), tuple(size), scales
        if self.mode == "linear":
            sampling = _sampling.interpolation(self.mode, *geometry)
            errs = self.antialias and sampling.scales != scales
        else:
            sampling = _sampling.nearest(self.mode, like, *geometry)
            errs = _sampling.kernels_disagree(self.mode, *geometry)
        return sampling._asdict() | {"align_corners": aligned, "antialias": self.antialias}, errs


def _bicubic_rule(first: Tensor, shape: Sizes, size: Sizes, scales: Sequence[Any]) -> None:
    # Along an axis that is scaled but keeps its size, PyTorch's gradient is not its forward's.
    if not any(scale and a == b for scale, a, b in zip(scales, shape[2:], size, strict=False)):
        elements = math.prod(shape[:2]) * max(math.prod(shape[2:]), math.prod(size))
        decline_for(_rules.memory_bound("bicubic resizing", first, elements))


def _bicubic(
    antialias: bool,
    recorder: Recorder,
    input: Tensor,
    size: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    scales = scales_h, scales_w
    _bicubic_rule(input, input.shape, size, scales)
    call = describer(resize_bicubic)(input, size, align_corners, scales, antialias=antialias)
    y: Tensor = recorder.run(call, _internals.suggests_channels_last(input), input.dtype)
    return y


def _bicubic_backward(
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
    _bicubic_rule(dy, shape, size, scales)
    if dy.shape[2:] != tuple(size):
        raise DeclinedError("a gradient of another size")
    call = describer(resize_bicubic_grad)(dy, shape, align_corners, scales, antialias=antialias)
    dx: Tensor = recorder.run(call, False, dy.dtype)
    return dx


_RESIZINGS = {
    **{f"upsample_nearest{rank}d": _Resizing(rank, "nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Resizing(rank, "nearest-exact") for rank in (1, 2, 3)},
    "upsample_linear1d": _Resizing(1, "linear"),
    "upsample_bilinear2d": _Resizing(2, "linear"),
    "upsample_trilinear3d": _Resizing(3, "linear"),
    "_upsample_bilinear2d_aa": _Resizing(2, "linear", antialias=True),
}

OVERRIDES: dict[str, Override] = {
    "avg_pool2d": _pooling(2, pooling.avg_pool2d),
    "avg_pool2d_backward": _pooling(2, pooling.avg_pool2d_grad),
    "avg_pool3d": _pooling(3, pooling.avg_pool3d),
    "avg_pool3d_backward": _pooling(3, pooling.avg_pool3d_grad),
    "_adaptive_avg_pool2d": functools.partial(_adaptive, "NCHW"),
    "_adaptive_avg_pool2d_backward": functools.partial(_adaptive, "NCHW"),
    "_adaptive_avg_pool3d": functools.partial(_adaptive, "NCDHW"),
    "_adaptive_avg_pool3d_backward": functools.partial(_adaptive, "NCDHW"),
    "upsample_bicubic2d": functools.partial(_bicubic, False),
    "upsample_bicubic2d_backward": functools.partial(_bicubic_backward, False),
    "_upsample_bicubic2d_aa": functools.partial(_bicubic, True),
    "_upsample_bicubic2d_aa_backward": functools.partial(_bicubic_backward, True),
    **{name: resizing.forward for name, resizing in _RESIZINGS.items()},
    **{f"{name}_backward": resizing.backward for name, resizing in _RESIZINGS.items()},
}

OUT_OVERLOADS = [
    overload
    for name in (
        *("avg_pool2d", "avg_pool3d", "adaptive_avg_pool3d"),
        *("upsample_bicubic2d", "_upsample_bicubic2d_aa", *_RESIZINGS),
    )
    for overload in (f"{name}.out", f"{name}_backward.grad_input")
]

WITH_HISTORY = {
    name: resizing.recorded
    for name, resizing in _RESIZINGS.items()
    if resizing.rank > 1 and resizing.mode != "linear"
}
