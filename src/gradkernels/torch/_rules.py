"""When `enable` leaves a call to PyTorch although the kernels could run it.

The rules are static: they look at types, sizes and the processor, never at a clock, so a program
takes the same route on every run. Each returns the reason that `report` shows, or None.

A call in a half type is never too small. PyTorch refuses some of those, and sums others in half
precision. Only oneDNN, which sums in float32, may be given one, and max pooling that sums nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Buffer
from gradkernels._core.problem import Port
from gradkernels._core.settings import default_caution
from gradkernels._cpu import target
from gradkernels._ops.convolution.problem import Forward
from gradkernels._ops.resampling.maxima.problem import Maxima

FEWEST_FLOPS = 4_000_000
"""Of a convolution. PyTorch is through a smaller one before the kernels have been reached."""

_K, _M = 1 << 10, 1 << 20

FEWEST_ELEMENTS = {
    "2D pooling": (32 * _K, _M),
    "3D pooling": (32 * _K, 32 * _K),
    "2D adaptive pooling": (512 * _K, 2 * _M),
    "3D adaptive pooling": (128 * _K, 64 * _K),
    "max pooling's gradient": (256 * _K, 512 * _K),
    "bicubic resizing": (4 * _K, 4 * _K),
    "1D nearest resizing": (512 * _K, 512 * _K),
    "2D nearest resizing": (64 * _K, 2 * _M),
    "3D nearest resizing": (128 * _K, _M),
    "1D linear resizing": (128 * _K, 128 * _K),
    "2D linear resizing": (32 * _K, _M),
    "3D linear resizing": (32 * _K, _M),
    "group norm": (512 * _K, 256 * _K),
    "batch norm": (512 * _K, 2 * _M),
    "batch norm in evaluation": (2 * _M, 2 * _M),
    "RMS norm": (512 * _K, 512 * _K),
    "fused group norm": (_M, _M),
    "fused instance norm": (128 * _K, 128 * _K),
    "fused batch norm": (_M, _M),
    "fused RMS norm": (256 * _K, 256 * _K),
    "fused channel norm": (64 * _K, 256 * _K),
    "fused Swish or GELU": (256 * _K, 256 * _K),
}
"""Of the larger activation, channels-first and channels-last. Around these sizes, a forward and
backward pass stops losing more to the way through Python than it gains."""

MOST_NAIVE_TERMS = 128
"""For each channel. Channels-last, PyTorch's batch norm adds them one by one in float32, and more
would put the mean off by several roundings. A call that has more is never too small."""

FEWEST_COMPARISONS = 32 * _K, 512 * _K, 768 * _K
"""Of a max pooling: where PyTorch's kernel is scalar, where it has vectors, and where it has those
and the indices are wanted too."""

SCATTER_MARGIN = 1.4
"""By which max pooling's gradient must win in its model, which leaves out the waits for memory."""

FEWEST_ROWS = 8
"""Elements for each one along the result's longest axis. With fewer, as in the gradient of one
sound wave, a pooling's tables are larger than its data, and take longer than PyTorch does."""

MATRIX_UNITS = {torch.bfloat16: {"amx-bf16"}, torch.float16: {"amx-fp16"}}
"""Processor features, as LLVM names them, with which PyTorch convolves faster in each type."""

MOST_HANDICAP = {1: 1.45, 2: 1.1}
"""Our modelled time over that of an ideal direct kernel, beyond which oneDNN is likely to win; by
the terms that its instructions add to a lane. In float32 it seldom reaches that ideal."""

_TOO_SMALL = "too small to gain"


def convolution(input: Tensor, flops: int) -> str | None:
    """The reason against a convolution of `flops` operations, or against its gradients."""
    if input.dtype == torch.float32:
        return _TOO_SMALL if flops < FEWEST_FLOPS else None
    if MATRIX_UNITS[input.dtype] & target.current().features:
        return "this processor has matrix units for the type"
    return None


def modelled(
    problems: Sequence[Any],
    input: Tensor,
    channels_last: bool,
    has_onednn: Callable[[], bool],
) -> str | None:
    """The reason against the problems of one call, wherever oneDNN's time can be foreseen.

    That is in a channels-last forward, and with the dot instructions of bfloat16.
    """
    cpu = target.current()
    has_dots = input.dtype == torch.bfloat16 and "avx512bf16" in cpu.features
    is_forward = [type(problem) for problem in problems] == [Forward]
    is_foreseen = has_dots or (input.dtype == torch.float32 and channels_last and is_forward)
    if not (is_foreseen and problems and cpu.is_x86 and has_onednn()):
        return None
    from gradkernels._ops.convolution.cpu.choice import handicap

    dtype, terms = (DType.BFLOAT16, 2) if has_dots else (DType.FLOAT32, 1)
    layout = Buffer(0, dtype, channels_last)
    is_slower = handicap(problems, layout, default_caution(), terms) > MOST_HANDICAP[terms]
    return "modelled to be faster in PyTorch" if is_slower else None


def memory_bound(family: str, input: Tensor, elements: int) -> str | None:
    """The reason against a call of one of the families in `FEWEST_ELEMENTS`."""
    channels_last = input.ndim > 3 and input.stride(1) < input.stride(-1)
    small = input.dtype == torch.float32 and elements < FEWEST_ELEMENTS[family][channels_last]
    return _TOO_SMALL if small else None


def max_pooling(first: Tensor, problem: Any, channels_last: bool) -> str | None:
    """The reason against a max pooling or its gradient.

    PyTorch gets those right in any type, unless it has to add.
    """
    from gradkernels._ops.resampling.maxima.cpu import costs
    from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry

    shape, rank = Geometry.laid_out(problem, channels_last), len(problem.axes)
    if type(problem) is Maxima:
        has_vectors = shape.channels >= 8 or (rank == 1 and not problem.return_indices)
        fewest = FEWEST_COMPARISONS[has_vectors and 1 + problem.return_indices]
        return _TOO_SMALL if problem.comparisons < fewest else None
    if first.dtype != torch.float32 and max(shape.overlaps) > 1:
        return None
    if shape.elements < FEWEST_ELEMENTS["max pooling's gradient"][channels_last]:
        return _TOO_SMALL
    if channels_last and rank == 3:  # There PyTorch is slower than any of the kernels.
        return None
    ours = min(costs.spread(shape), costs.scatter(shape))
    is_slower = SCATTER_MARGIN * ours > costs.rival(shape, first.element_size())
    return "modelled to be faster in PyTorch" if is_slower else None


def long_axes(input: Tensor, elements: int, result: Port | None) -> str | None:
    """The reason against a pooling or resizing whose larger activation has so many elements."""
    assert result is not None
    few = input.dtype == torch.float32 and elements < FEWEST_ROWS * max(result.spatial)
    return "too few rows to gain" if few else None
