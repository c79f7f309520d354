"""The register tile under every convolution kernel."""

from collections.abc import Callable, Iterable, Sequence

from gradkernels._cpu.jit import Var, Vector, fma, loop, splat

Operands = Callable[[int], Iterable[Vector]]

_UNROLL = 2


def outer_products(
    rows: int, columns: int, depth: int, left: Operands, right: Operands
) -> Sequence[Sequence[Vector]]:
    """sums[r][c] = Σ left(k)[r] · right(k)[c] over k < depth, in order, all held in registers.

    The shorter side is loaded first and stays in registers while the other goes by, so a tile
    needs rows · columns + min(rows, columns) + 1 of them. Pass generators, which load on demand.
    """
    sums = [[Var(splat(0.0)) for _ in range(columns)] for _ in range(rows)]

    def step(k: int) -> None:
        if columns <= rows:
            held, passing, lines = list(right(k)), left(k), sums
        else:
            held, passing, lines = list(left(k)), right(k), list(map(list, zip(*sums, strict=True)))
        for factor, line in zip(passing, lines, strict=True):
            for other, sum_ in zip(held, line, strict=True):
                sum_.value = fma(factor, other, sum_.value)

    unrolled = depth - depth % _UNROLL
    for k in loop(0, unrolled, _UNROLL):
        for i in range(_UNROLL):
            step(k + i)
    for k in loop(unrolled, depth):
        step(k)
    return [[sum_.value for sum_ in line] for line in sums]
