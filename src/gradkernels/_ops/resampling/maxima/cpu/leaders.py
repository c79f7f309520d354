"""The contest for a window's greatest cell, one in each lane."""

import math
from collections.abc import Callable
from typing import Any

from gradkernels._cpu.jit import Var, Vector, convert, maximum, minimum, select, splat, when
from gradkernels._cpu.lanes import any_lane, split
from gradkernels._ops.resampling.maxima.problem import NO_CELL


class Leaders:
    """Cells must enter from the last to the first.

    A cell takes the lead unless the leader is greater or NaN. So the first of equals wins, and the
    last NaN; and since any cell beats the -inf that a lane starts with, a window of -inf needs no
    care. Without an `index_type`, a cell costs a comparison and a masked maximum.
    """

    def __init__(self, lanes: int, index_type: str | None) -> None:
        self.values = Var(splat(-math.inf, lanes))
        self.indices = Var(splat(convert(NO_CELL, index_type), lanes)) if index_type else None

    def enter(self, values: Vector, indices: Any, exists: Any = True) -> None:
        """`indices` is a vector, or a scalar for all lanes. `exists` is false in the padding."""
        best = self.values.value
        is_open = (best == best) & exists
        if self.indices is None:
            self.values.value = select(is_open, maximum(values, best), best)
        else:
            leads, held = is_open & ~(best > values), self.indices.value
            self.values.value = select(leads, values, best)
            self.indices.value = select(leads, convert(indices, held.type.element), held)

    def winner(self) -> Any:
        """Where all lanes had cells of one window: its index. Some lane must have had one."""
        assert self.indices is not None
        values, indices = self.values.value, self.indices.value
        highest = 2 ** (indices.type.bits - 1) - 1
        ties = (values == _fold(maximum, values)) & (indices != NO_CELL)
        index = Var(_fold(minimum, select(ties, indices, highest)))
        with when(any_lane(values != values)):
            index.value = _fold(maximum, select(values != values, indices, NO_CELL))
        return convert(index.value, "i64")


def _fold(better: Callable[[Vector, Vector], Vector], vector: Vector) -> Any:
    while vector.lanes > 1:
        vector = better(*split(vector, vector.lanes // 2))
    return vector[0]
