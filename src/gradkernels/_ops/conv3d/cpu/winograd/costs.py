"""What the cost models of the Winograd kernels share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkernels._ops.conv3d.cpu.geometry import Geometry
from gradkernels._ops.conv3d.cpu.patches import overflow
from gradkernels._ops.conv3d.cpu.winograd.levels import Staircase
from gradkernels._ops.conv3d.cpu.winograd.tiles import Tiling

_MOST_SCRATCH_BYTES = 48 << 20
"""Of a thread's levels and sums. With the smaller buffers, a thread stays under 64 MiB."""


def refusal(source: Staircase, result: Staircase, other_floats: int = 0) -> Any:
    """Infinite cycles for bricks whose scratch is too large, and 0 for the others."""
    floats = sum(source.sizes) + sum(result.sizes) + other_floats
    return np.where(4 * floats > _MOST_SCRATCH_BYTES, np.inf, 0)


LEAST_CYCLES_PER_VECTOR = 2.5
"""What `cycles_per_vector` comes to in cache."""


def cycles_per_vector(floats: Any) -> Any:
    """Of writing a buffer and reading it again, with `floats` elements in use between the two."""
    halvings = overflow(floats)
    return LEAST_CYCLES_PER_VECTOR + 1.7 * halvings + 1.5 * np.maximum(halvings - 3, 0)


def fetching_cycles(floats: Any) -> Any:
    """For each vector of an array of `floats` that the products go through, fetching ahead."""
    return 0.5 + 0.5 * overflow(floats)


def transform_cycles(source: Staircase, result: Staircase) -> Any:
    """Of taking both activations through their levels."""
    both = [a + b for a, b in zip(source.sizes, result.sizes, strict=True)]
    costs = [cycles_per_vector(sum(both[level:])) for level in range(3)]
    return source.cycles(costs) + result.cycles(costs)


def total_tiles(geometry: Geometry, tilings: Sequence[Tiling]) -> int:
    """Of all samples."""
    samples, *sizes = geometry.positions
    return samples * math.prod(map(Tiling.tiles, tilings, sizes))


def label(tilings: Sequence[Tiling]) -> str:
    """For `explain`."""
    return " × ".join(f"F({tiling.tile.results},{tiling.tile.taps})" for tiling in tilings) + ", "
