"""Two bfloat16 in each float32 lane, for processors that multiply and add both in one instruction.

That instruction takes subnormal numbers for zero, and rounds subnormal sums to zero.
"""

from dataclasses import dataclass
from typing import Any, cast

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


def _pair(low: Any, high: Any) -> Vector:
    """Two float32 that are exact in bfloat16, as the halves of one."""
    pair: Vector = (low.reinterpret("i32") >> 16 | high.reinterpret("i32")).reinterpret("float")
    return pair


@dataclass(frozen=True)
class Apart:
    """An array of bfloat16 that reads as pairs: each element with the one `distance` after it."""

    memory: Pointer
    distance: int

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def __add__(self, offset: int) -> "Apart":
        return Apart(self.memory + offset, self.distance)

    def __getitem__(self, offset: int) -> Any:
        return _pair(self.memory[offset], self.memory[offset + self.distance])

    def load(self, offset: int, count: int | None = None) -> Vector:
        return _pair(*(self.memory.load(offset + it, count) for it in (0, self.distance)))


def read_as_pairs(memory: Pointer, distance: int | None) -> Pointer:
    """For a plan: bfloat16 to read as pairs whose halves lie `distance` apart; None for no pairs.

    Neighbours are a float32 already, so then offsets count pairs.
    """
    if distance is None:
        return memory
    if distance == 1:
        return Pointer(DType.FLOAT32, memory.address)
    return cast("Pointer", Apart(memory, distance))


@outlined
def pair_up(memory: Pointer, size: int, distance: int) -> None:
    """In place, put element i in the low half of lane i, and element i + `distance` in the high.

    The elements are float32 that are exact in bfloat16.
    """
    for offset, count in vectors(size - distance):
        near, far = (memory.load(offset + d, count) for d in (0, distance))
        memory.store(offset, _pair(near, far), count)


def add_products(a: Vector, b: Vector, sums: Vector) -> Vector:
    """sums + a.low · b.low + a.high · b.high in each lane: `fma` for pairs."""
    halves = (pairs.reinterpret("bfloat", 2 * pairs.lanes) for pairs in (a, b))
    return intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, *halves)
