"""The CPU, and the calls that PyTorch runs faster there than the kernels would.

The rules leave PyTorch few calls in half types, since it refuses some and sums others in half
precision. Only oneDNN, which sums in float32, may be given one, and max pooling that sums nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import UnavailableError
from gradkernels._core.settings import default_caution
from gradkernels._cpu import target
from gradkernels._ops.convolution.problem import Forward
from gradkernels.torch import _internals
from gradkernels.torch._devices.base import Device

FEWEST_FLOPS = 4_000_000
"""The smallest convolution that repays a fused module's Python, or oneDNN's preparations."""

SHORTEST_SIDE = 8
"""The least size of a matrix product. Packing a filter does not pay for fewer rows."""

FEWEST_SPARED = 2_000_000
"""The intermediate elements that a chain must spare to repay planning it for each new shape."""

_K, _M = 1 << 10, 1 << 20

FEWEST_ELEMENTS = {
    "group norm": (_M, _M),
    "instance norm": (128 * _K, 128 * _K),
    "batch norm": (_M, _M),
    "norm of rows": (256 * _K, 256 * _K),
    "channel norm": (64 * _K, 256 * _K),
    "costly activation": (256 * _K, 256 * _K),
}
"""The smallest norms that are fused in eager mode, channels-first and channels-last. Around these
sizes, a forward and backward pass gains what it loses in Python on the way through autograd."""

SCATTER_MARGIN = 1.4
"""The factor by which max pooling's gradient must win in its model, which ignores memory."""

FEWEST_ROWS = 8
"""Elements for each one along the result's longest axis. With fewer, as in the gradient of one
sound wave, a pooling's tables are larger than its data, and take longer than PyTorch does."""

LONE_IMAGE = 4, 1 << 20
"""The most planes and elements of an image that a data loader might resize. Each then has a size of
its own, and building the tables takes longer than PyTorch's linear and nearest kernels do."""

MATRIX_UNITS = {torch.bfloat16: {"amx-bf16"}, torch.float16: {"amx-fp16"}}
"""Processor features, as LLVM names them, with which PyTorch convolves faster in each type."""

MOST_HANDICAP = 1.45
"""Our modelled time over that of an ideal direct kernel, beyond which oneDNN is likely to win."""

_TOO_SMALL = "too small to gain"
_SLOWER = "modelled to be faster in PyTorch"


def obstacle() -> str | None:
    """Why this process has never been able to load a kernel; None if it has."""
    try:
        target.current()
    except UnavailableError as error:
        return str(error.args[0])
    return None


class Cpu(Device):
    """The CPU has a kernel for every operator, in a process that may load machine code."""

    dispatch_key = "CPU"
    autocast_widens = "avg_pool3d", "adaptive_avg_pool3d", "max_pool3d"

    def refusal(self, operator: str, is_implicit: bool) -> str | None:
        return None if _internals.is_tracing() else obstacle()

    def few_flops(self, input: Tensor, flops: int) -> str | None:
        return _TOO_SMALL if input.dtype == torch.float32 and flops < FEWEST_FLOPS else None

    def slower_type(self, input: Tensor) -> str | None:
        has_units = MATRIX_UNITS.get(input.dtype, set()) & target.current().features
        return "this processor has matrix units for the type" if has_units else None

    def slower_by_model(
        self, problem: Any, input: Tensor, is_last: bool, has_library: Callable[[], bool]
    ) -> str | None:
        """oneDNN is near the ideal only in a channels-last forward of several inputs.

        In bfloat16 it pads an odd number of those for the dot instructions, and we do not.
        """
        is_foreseen = input.dtype != torch.float16 and is_last and type(problem) is Forward
        is_large = problem.flops >= FEWEST_FLOPS and problem.group_inputs > 1
        if not (is_foreseen and is_large and target.current().is_x86 and has_library()):
            return None
        from gradkernels._cpu import pairs
        from gradkernels._ops.convolution.cpu.choice import handicap

        if input.dtype == torch.bfloat16:
            is_odd = problem.group_inputs % 2 and problem.group_outputs >= target.current().lanes
            return _SLOWER if is_odd and pairs.pays_for(DType.BFLOAT16) else None
        return _SLOWER if handicap(problem, default_caution()) > MOST_HANDICAP else None

    def slower_product(self, input: Tensor, sizes: Sequence[int], is_weight: bool) -> str | None:
        """PyTorch's library is near the limit on Intel's and Apple's processors, not on AMD's.

        A few rows meet a weight as dot products, for which nothing is packed.
        """
        from gradkernels._ops.convolution.cpu.direct.dots import MOST_DOTTED

        is_taken = input.dtype == torch.float32 and "sse4a" in target.current().features
        is_large = min(sizes) >= SHORTEST_SIDE and 2 * math.prod(sizes) >= FEWEST_FLOPS
        is_dotted = is_weight and sizes[0] <= MOST_DOTTED and min(sizes[1:]) >= SHORTEST_SIDE
        return None if is_taken and (is_large or is_dotted) else _SLOWER

    def slower_chain(self, elements: int, steps: int, varies: bool) -> str | None:
        return _TOO_SMALL if varies and elements * (steps - 1) < FEWEST_SPARED else None

    def few_elements(self, family: str, input: Tensor) -> str | None:
        is_last = input.ndim > 3 and input.stride(1) < input.stride(-1)
        is_small = input.dtype == torch.float32 and input.numel() < FEWEST_ELEMENTS[family][is_last]
        return _TOO_SMALL if is_small else None

    def few_rows(self, input: Tensor, elements: int, longest: int) -> str | None:
        are_few = input.dtype == torch.float32 and elements < FEWEST_ROWS * longest
        return "too few rows to gain" if are_few else None

    def lone_image(self, input: Tensor, size: Sequence[int]) -> str | None:
        if input.ndim != 4 or input.dtype != torch.float32:
            return None
        batch, channels, height, width = input.shape
        elements = (planes := batch * channels) * max(height * width, math.prod(size))
        is_lone = planes <= LONE_IMAGE[0] and elements <= LONE_IMAGE[1]
        return "one small image" if is_lone else None

    def slower_scatter(self, problem: Any, input: Tensor, is_last: bool) -> str | None:
        """PyTorch gets it right in any type, unless it has to add."""
        from gradkernels._ops.resampling.maxima.cpu import costs
        from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry

        shape, rank = Geometry.laid_out(problem, is_last), len(problem.axes)
        if input.dtype != torch.float32 and max(shape.overlaps) > 1:
            return None
        if is_last and rank == 3:  # There PyTorch is slower than any of the kernels.
            return None
        ours = SCATTER_MARGIN * min(costs.spread(shape), costs.scatter(shape))
        return _SLOWER if ours > costs.rival(shape, input.element_size()) else None
