"""Cutting work into programs, Triton's thread blocks. Plans are sized for an H100."""

import math

from gradkernels._core.dtypes import DType

PROCESSORS = 132
"""An H100 SXM's streaming multiprocessors. Other chips get the same number of programs."""

VECTOR_BYTES = 16
"""The bytes of one thread's widest load or store."""

SHORT_SUM = 128
"""The most terms of a plain float32 sum. If all are equal, the worst case, its error is 2e-6."""


def ceiling(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return -(-size // step)


def covering(size: int, most: int, least: int = 1) -> int:
    """The smallest power of two in [least, most] that holds `size`, else `most`."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def fitting(size: int, most: int, least: int = 1) -> int:
    """The largest power of two in [least, most] whose blocks pad `size` by an eighth at most.

    Where none does, it is the largest of those that pad least.
    """
    blocks = [most >> shift for shift in range((most // min(least, most)).bit_length())]
    return min(blocks, key=lambda block: max(8 * ceiling(size, block) * block, 9 * size))


def vector(dtype: DType, *sizes: int) -> int:
    """The most elements of one access, where runs start at multiples of each of `sizes`."""
    return math.gcd(VECTOR_BYTES // dtype.size, *sizes)
