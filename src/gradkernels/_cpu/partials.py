"""The last step of a sum that was split among tasks."""

from dataclasses import dataclass

from gradkernels._cpu.indexing import ceil_div, vectors
from gradkernels._cpu.jit import Pointer, Var, convert, loop, minimum
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Step

_TASK_COLUMNS = 1024


def add_rows(
    rows: Pointer, count: int, pitch: int, size: int, result: Pointer, divisor: int | None = None
) -> None:
    """result[i] = Σ rows[row · pitch + i] over `count` rows, in order and in float64."""
    for column, width in vectors(size):
        running = Var(convert(rows.load(column, width), "double"))
        for row in loop(1, count):
            running.value += convert(rows.load(row * pitch + column, width), "double")
        if divisor is not None:
            running.value /= convert(divisor, "double")
        result.store(column, running.value, width)


@dataclass(frozen=True)
class AddRows(Kernel):
    """`add_rows` for each pair of partial sums and their result. A task is a block of columns."""

    pairs: tuple[tuple[Pointer, Pointer], ...]  # (count, pitch) and (size,)
    count: int
    pitch: int
    size: int
    divisor: int | None

    def run(self, task: int) -> None:
        first = task * _TASK_COLUMNS
        size = minimum(self.size - first, _TASK_COLUMNS)
        for rows, result in self.pairs:
            add_rows(rows + first, self.count, self.pitch, size, result + first, self.divisor)


def adding_step(
    count: int, pitch: int, size: int, *pairs: tuple[Pointer, Pointer], divisor: int | None = None
) -> Step:
    """The step that adds up `count` rows of `size` partial sums into a result, for each pair."""
    kernel = AddRows(pairs, count, pitch, size, divisor)
    return Step(kernel, ceil_div(size, _TASK_COLUMNS), count * size / 2)
