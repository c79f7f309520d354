"""Operations across the lanes of vectors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from gradkernels._cpu.jit import Vector, module, shuffle
from gradkernels._cpu.jit.values import Value, emit, intrinsic

_PERMUTATIONS = {8: ("avx2", "x86.avx2.permps"), 16: ("avx512f", "x86.avx512.permvar.sf.512")}
"""For each number of lanes, the feature and the instruction that permute a vector."""


def split(vector: Vector, lanes: int) -> list[Vector]:
    """`vector` as consecutive vectors of `lanes` lanes."""
    return [shuffle(vector, None, range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


def join(vectors: Sequence[Vector]) -> Vector:
    """The inverse of `split`, for a power of two of vectors."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def fold(vector: Vector, lanes: int) -> Vector:
    """Add the upper half to the lower until `lanes` lanes are left."""
    while vector.lanes > lanes:
        low, high = split(vector, vector.lanes // 2)
        vector = low + high
    return vector


def total(vector: Vector) -> Any:
    """The sum of the lanes, in a fixed order."""
    return fold(vector, 1)[0]


def totals(
    vectors: Sequence[Vector], add: Callable[[Vector, Vector], Vector] = operator.add
) -> Vector:
    """Lane i is the sum of the lanes of `vectors[i]`, of which there are as many as lanes.

    Another way to `add` gives another reduction, such as the maximum.
    """
    if len(vectors) == 1:
        return vectors[0]
    low, high = totals(vectors[: len(vectors) // 2], add), totals(vectors[len(vectors) // 2 :], add)
    return add(*(shuffle(low, high, range(first, 2 * low.lanes, 2)) for first in (0, 1)))


def any_lane(conditions: Vector) -> Any:
    """Whether a comparison of vectors holds in any lane."""
    return conditions.reinterpret(f"i{conditions.lanes}", 0) != 0


def permute(vector: Vector, picks: Vector) -> Vector:
    """Lane i is `vector[picks[i]]`, for float32 and int32. A pick out of range gives any value."""
    needed, name = _PERMUTATIONS.get(vector.lanes, ("", ""))
    if needed in module.current().target.features:  # LLVM misses it for picks from outside a loop.
        return intrinsic(name, vector.type, vector, picks)
    result = Value("poison", vector.type)
    for lane in range(vector.lanes):
        result = emit(result.type, f"insertelement {result}, {vector[picks[lane]]}, i64 {lane}")
    return result


def permute_two(vectors: Sequence[Vector], picks: Vector) -> Vector:
    """`permute` of the 32 lanes of two vectors. It needs AVX-512."""
    low, high = vectors
    return intrinsic("x86.avx512.vpermi2var.ps.512", low.type, low, picks, high)


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose a square: 4×4 blocks within 128-bit lanes, which is cheap, then the blocks."""
    size = len(rows)

    def within_blocks(a: Vector, b: Vector, *picks: int) -> Vector:
        """Picks 0 to 3 are from a block of `a`, and 4 to 7 from the same block of `b`."""
        return shuffle(a, b, [i + p % 4 + p // 4 * size for i in range(0, size, 4) for p in picks])

    result = []
    for first in range(0, size, 4):
        a, b, c, d = rows[first : first + 4]
        for half in (0, 4, 1, 5), (2, 6, 3, 7):
            upper, lower = within_blocks(a, b, *half), within_blocks(c, d, *half)
            result += [within_blocks(upper, lower, *p) for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
    for bit in (4, 8)[: size // 8]:
        low = [size + i - bit if i & bit else i for i in range(size)]
        for row in range(size):
            if not row & bit:
                a, b = result[row], result[row + bit]
                result[row] = shuffle(a, b, low)
                result[row + bit] = shuffle(a, b, [pick + bit for pick in low])
    return result
