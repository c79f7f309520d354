"""Two bfloat16 in each float32 lane, for processors that multiply and add both in one instruction.

That instruction takes subnormal numbers for zero, and rounds subnormal sums to zero.
"""

from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, Vector, outlined
from gradkernels._cpu.jit.values import intrinsic


def pays_for(dtype: DType) -> bool:
    """Processors with matrix units have the instruction too, but at no more than float32's rate."""
    cpu = target.current()
    is_fast = "avx512bf16" in cpu.features and "amx-bf16" not in cpu.features and cpu.lanes == 16
    return is_fast and dtype in (DType.BFLOAT16, DType.HIFLOAT8)


@outlined
def pair_up(memory: Pointer, size: int, distance: int) -> None:
    """In place, give each float32 that is exact in bfloat16 the one `distance` further on."""
    for offset, count in vectors(size - distance):
        near, far = (memory.load(offset + d, count).reinterpret("i32") for d in (0, distance))
        memory.store(offset, (near >> 16 | far).reinterpret("float"), count)


def add_products(a: Vector, b: Vector, sums: Vector) -> Vector:
    """`fma` for pairs."""
    halves = (pairs.reinterpret("bfloat", 2 * pairs.lanes) for pairs in (a, b))
    return intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, *halves)
