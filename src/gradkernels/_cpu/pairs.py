"""Two bfloat16 in each float32 lane, for processors that multiply and add both in one instruction.

That instruction takes subnormal numbers for zero, and rounds subnormal sums to zero.
"""

from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, Vector, outlined
from gradkernels._cpu.jit.values import intrinsic


def pays_for(dtype: DType) -> bool:
    """Whether pairs are faster than float32. Processors with AMX have them, but gain nothing."""
    cpu = target.current()
    is_fast = "avx512bf16" in cpu.features and "amx-bf16" not in cpu.features and cpu.lanes == 16
    return is_fast and dtype in (DType.BFLOAT16, DType.HIFLOAT8)


@outlined
def pair_up(memory: Pointer, size: int, distance: int) -> None:
    """In place, put element i in the low half of lane i, and element i + `distance` in the high.

    The elements are float32 that are exact in bfloat16.
    """
    for offset, count in vectors(size - distance):
        near, far = (memory.load(offset + d, count).reinterpret("i32") for d in (0, distance))
        memory.store(offset, (near >> 16 | far).reinterpret("float"), count)


def add_products(a: Vector, b: Vector, sums: Vector) -> Vector:
    """sums + a.low · b.low + a.high · b.high in each lane: `fma` for pairs."""
    halves = (pairs.reinterpret("bfloat", 2 * pairs.lanes) for pairs in (a, b))
    return intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, *halves)
