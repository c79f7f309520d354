"""PyTorch's resizing in the terms of `resize`: which cells its kernels read.

The CPU has two kernels for the nearest modes. The general one is `resize`'s formula, but for a
fused multiply-add. The one for channels-last and small images ignores the scale of an axis that
keeps or doubles its size. PyTorch's gradient is always the second one's, whichever ran forward.
A GPU's kernels are `resize`'s formulas, except along an axis that is scaled but keeps its size.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradkernels._core.caching import remembered
from gradkernels._ops.resampling.problem import Mode, SamplingAxis
from gradkernels._ops.resampling.weights import nearest_inputs
from gradkernels.torch import _internals
from gradkernels.torch._devices import device_of

Scales: TypeAlias = tuple[float | None, ...]

_FEWEST_CHANNELS = 4
_LARGEST_SMALL_IMAGE = 128
"""The result's height plus its width."""


class Sampling(NamedTuple):
    """The arguments of `resize` that have these names."""

    mode: str
    scales: Scales


_EXACT_IN_PYTORCH = _internals.probe("_upsample_nearest_exact1d")


@_internals.constant
def _general_exact_mode() -> str:
    """The mode of PyTorch's general kernel. If it has a fused multiply-add, result 23 of 47 moves.

    That is up to PyTorch's compiler and the CPU. Asking at import would settle which instructions
    PyTorch uses, before the program could set `ATEN_CPU_CAPABILITY`.
    """
    fuses = _EXACT_IN_PYTORCH(np.array([[[0, 1]]], np.float32), [47])[0, 0, 23]
    return str((Mode.NEAREST_FUSED if fuses else Mode.NEAREST_EXACT).value)


def _without_scales_at(
    ratios: Sequence[int], before: Sequence[int], after: Sequence[int], scales: Scales
) -> Scales:
    kept = [
        None if scale is None or any(b == ratio * a for ratio in ratios) else scale
        for a, b, scale in zip(before, after, scales, strict=True)
    ]
    return tuple(kept)


def interpolation(
    mode: str, before: Sequence[int], after: Sequence[int], scales: Scales
) -> Sampling:
    """The sampling of all but plain bicubic resizing: an axis that keeps its size is copied."""
    return Sampling(mode, _without_scales_at([1], before, after, scales))


def unforeseen(before: Sequence[int], after: Sequence[int], scales: Scales) -> str | None:
    """The reason against a resizing for which a GPU's kernels follow different rules."""
    axes = zip(before, after, scales, strict=True)
    is_odd = any(a == b and it not in (None, 1) for a, b, it in axes)
    return "an axis that is scaled but keeps its size" if is_odd else None


def _kernels(
    mode: str, before: Sequence[int], after: Sequence[int], scales: Scales
) -> tuple[Sampling, Sampling]:
    """The sampling of PyTorch's general kernel, and that of its other one."""
    if mode == "nearest-exact":
        return Sampling(_general_exact_mode(), scales), Sampling(mode, scales)
    return Sampling(mode, scales), Sampling(mode, _without_scales_at([1, 2], before, after, scales))


def _is_small_image(after: Sequence[int]) -> bool:
    return len(after) == 2 and after[0] + after[1] <= _LARGEST_SMALL_IMAGE


def nearest(
    mode: str, like: Tensor, before: Sequence[int], after: Sequence[int], scales: Scales
) -> Sampling:
    """The sampling of the kernel that PyTorch runs for `like`'s channels and layout."""
    if device_of(like).is_gpu:
        return Sampling(mode, scales)
    general, other = _kernels(mode, before, after, scales)
    layout = torch.channels_last if like.ndim == 4 else torch.channels_last_3d
    is_last = like.size(1) >= _FEWEST_CHANNELS and like.is_contiguous(memory_format=layout)
    return other if is_last or _is_small_image(after) else general


@remembered
def kernels_disagree(
    mode: str, before: Sequence[int], after: Sequence[int], scales: Scales
) -> bool:
    """Whether the general kernel can run, and reads other cells than PyTorch's gradient writes."""

    def cells(sampling: Sampling) -> list[np.ndarray]:
        return [
            nearest_inputs(SamplingAxis(a, b, Mode(sampling.mode), False, scale, False))
            for a, b, scale in zip(before, after, sampling.scales, strict=True)
        ]

    pairs = map(cells, _kernels(mode, before, after, scales))
    return not (_is_small_image(after) or all(map(np.array_equal, *pairs)))
