"""The terms of a pointwise layer at very few positions, as dot products with the filter's rows.

Such a layer, like a classifier or a squeeze-and-excitation, takes as long as its filter takes to
read. So the filter is read where it lies, and a vector's lanes run along the inputs.
"""

from typing import Any

from gradkernels._core.arrays import CACHE_LINE
from gradkernels._cpu import target
from gradkernels._cpu.indexing import blocks, ceil_div, vectors
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    fma,
    loop,
    minimum,
    outlined,
    pinned,
    splat,
    vector_lanes,
)
from gradkernels._cpu.lanes import totals
from gradkernels._cpu.product import SHORT_SUM, Product
from gradkernels._ops.convolution.cpu.prices import prices

MOST_DOTTED = 4
"""The most positions for which reading the filter for each is faster than transposing it once."""


def dot_cycles(rows: Any, columns: int, depth: float) -> Any:
    """What `dots` takes, for so many vectors of outputs."""
    vector = target.current().lanes
    each = ceil_div(int(depth), vector) * prices().channel_vector + 2
    return prices().product_call + rows * columns * vector * each


@outlined
def dots(product: Product, outputs: int) -> None:
    """result = left × right + bias, where both factors are contiguous along the depth.

    Each lane adds up its terms in order, `SHORT_SUM` of them in a register. Then the lanes are
    added. The right matrix's next columns are fetched meanwhile.
    """
    (_, left, right, result, *_), lanes = product, vector_lanes()
    bias, size = Pointer.to(left.memory.dtype, product.bias), right.memory.dtype.size
    for output, count in blocks(outputs, lanes):
        own = [right.memory + (output + minimum(i, count - 1)) * right.column for i in range(lanes)]
        ahead = right.memory + (output + lanes) * right.column
        for row in loop(left.row_count):
            x, total = left.memory + (left.rows[row] + left.steps[0]), Var(bias.load(output))
            for first, depth in blocks(left.depth, SHORT_SUM * lanes):
                sums = [Var(splat(0.0)) for _ in own]
                for k, width in vectors(first + depth, first):
                    for line in range(0, lanes**2, CACHE_LINE // size):
                        ahead.prefetch(k * lanes + line, level=2)
                    factor = x.load(k, width)
                    for weights, sum_ in zip(own, sums, strict=True):
                        sum_.value = pinned(fma(factor, weights.load(k, width), sum_.value))
                total.value += totals([sum_.value for sum_ in sums])
            result.memory.store(left.places[row] + output, total.value)
