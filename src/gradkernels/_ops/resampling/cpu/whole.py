"""Global average pooling, whose one window covers all positions, and its gradient.

Squeeze-and-excitation does this to small tensors, where any work for each row would count.
Arrays are [outer, positions, inner]; `inner` is the channels if they lie last, or 1.
"""

import math
from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, covering_vectors, even_step, unravel, vectors
from gradkernels._cpu.jit import Pointer, Var, convert, loop, minimum, splat, vector_lanes
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import fold, totals
from gradkernels._cpu.program import Memory, Step, table
from gradkernels._ops.resampling.bands import Separable
from gradkernels._ops.resampling.cpu.passes import ROW_VECTORS, strips

_TASK_ELEMENTS = 1 << 15
"""The elements that a task reads or writes: 128 KiB in float32."""

_MOST_TERMS = 64
"""The most additions into one float32 lane."""

_FEWEST_POSITIONS = 16
"""The fewest positions in a sum, so that the partial sums are small beside the source."""

_TOGETHER = 4
"""The planes whose sums hide each other's latency, and share the additions across lanes."""

_NOT_WHOLE = "the window is not the whole input"


@dataclass(frozen=True)
class Chunks(Kernel):
    """The base of the kernels whose task is a chunk of the positions, in some of `outer`."""

    source: Pointer
    result: Pointer
    outer: int
    positions: int
    inner: int
    outer_step: int
    chunk: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.positions, self.chunk)

    def _box(self, task: int) -> tuple[int, int, int, int]:
        """A task's range of `outer`, its chunk's number, and the positions in that."""
        block, number = unravel(task, [self.chunks])
        first, rest = block * self.outer_step, self.positions - number * self.chunk
        stop = minimum(first + self.outer_step, self.outer)
        return first, stop, number, minimum(rest, self.chunk)

    def _start(self, array: Pointer, outer: int, number: int) -> Pointer:
        return array + (outer * self.positions + number * self.chunk) * self.inner


@dataclass(frozen=True)
class SumPlanes(Chunks):
    """result[chunk, plane] = the chunk's sum, channels first. Each lane adds in order."""

    def run(self, task: int) -> None:
        first, stop, number, size = self._box(task)
        for plane in loop(first, stop, _TOGETHER):
            planes = [minimum(plane + i, stop - 1) for i in range(_TOGETHER)]
            sums = [(self._start(self.source, it, number), Var(splat(0.0))) for it in planes]
            for offset, count in vectors(size):
                for row, sum_ in sums:
                    sum_.value += row.load(offset, count)
            found = totals([fold(sum_.value, _TOGETHER) for _, sum_ in sums])
            self.result.store(number * self.outer + plane, found, minimum(stop - plane, _TOGETHER))


@dataclass(frozen=True)
class SumChannels(Chunks):
    """result[sample, chunk, channel] = the chunk's sum, channels last, in order."""

    def run(self, task: int) -> None:
        (first, stop, number, size), lanes = self._box(task), vector_lanes()
        for sample in loop(first, stop):
            source = self._start(self.source, sample, number)
            result = self.result + (sample * self.chunks + number) * self.inner
            for offset, width, count in strips(self.inner, 2 * ROW_VECTORS):
                sums = [Var(splat(0.0)) for _ in range(width)]
                for position in loop(size):
                    row = source + (position * self.inner + offset)
                    for i, sum_ in enumerate(sums):
                        sum_.value += row.load(i * lanes, count)
                for i, sum_ in enumerate(sums):
                    result.store(offset + i * lanes, sum_.value, count)


@dataclass(frozen=True)
class Means(Kernel):
    """result[row, i] = Σ sums[row, chunk, i] / divisor, in float64 and in order."""

    sums: Pointer
    result: Pointer
    divisor: Pointer
    chunks: int
    length: int
    step: int
    """The elements of a row in a task."""

    def run(self, task: int) -> None:
        row, part = unravel(task, [ceil_div(self.length, self.step)])
        first, divisor = part * self.step, self.divisor[0]
        for offset, count in vectors(minimum(first + self.step, self.length), first):
            sum_ = Var(convert(splat(0.0), "double"))
            for chunk in loop(row * self.chunks, (row + 1) * self.chunks):
                sum_.value += convert(self.sums.load(chunk * self.length + offset, count), "double")
            self.result.store(row * self.length + offset, sum_.value / divisor, count)


@dataclass(frozen=True)
class FillPlanes(Chunks):
    """result[plane, position] = source[plane] / divisor: the gradient, channels first."""

    divisor: float

    def run(self, task: int) -> None:
        first, stop, number, size = self._box(task)
        for plane in loop(first, stop):
            value = splat(self.source[plane] / self.divisor)
            row = self._start(self.result, plane, number)
            for offset, count in covering_vectors(size):
                row.store(offset, value, count)


@dataclass(frozen=True)
class FillChannels(Chunks):
    """result[sample, position, channel] = source[sample, channel] / divisor: the gradient."""

    divisor: float

    def run(self, task: int) -> None:
        (first, stop, number, size), lanes = self._box(task), vector_lanes()
        for sample in loop(first, stop):
            source = self.source + sample * self.inner
            result = self._start(self.result, sample, number)
            for offset, width, count in strips(self.inner, 2 * ROW_VECTORS):
                places = [offset + i * lanes for i in range(width)]
                values = [source.load(place, count) / self.divisor for place in places]
                for position in loop(size):
                    for place, value in zip(places, values, strict=True):
                        result.store(position * self.inner + place, value, count)


def _divisor(mapping: Separable) -> float:
    """The one number by which a map divides, whether by its weights or by its division."""
    divisors = [1 / band.weights for band in mapping.bands]
    divisors += mapping.division.divisors if mapping.division else []
    if any(len(it) > 1 for it in divisors):
        raise DeclinedError(_NOT_WHOLE)
    return math.prod(float(it[0]) for it in divisors)


def _cut(outer: int, positions: int, inner: int) -> tuple[int, int]:
    """The elements of `outer` in a task, and the positions in a chunk."""
    if inner == 1:
        lanes = target.current().lanes
        chunk = even_step(positions, _MOST_TERMS * lanes, lanes)
        return even_step(outer, _TASK_ELEMENTS // chunk, _TOGETHER), chunk
    chunk = even_step(positions, min(max(_TASK_ELEMENTS // inner, _FEWEST_POSITIONS), _MOST_TERMS))
    return even_step(outer, _TASK_ELEMENTS // (chunk * inner)), chunk


def plan(mapping: Separable, memory: Memory) -> tuple[str, list[Step]]:
    """Plan the forward or the gradient, if there is one window. The thread count is ignored."""
    bands, outer, inner, lanes = mapping.bands, mapping.outer, mapping.inner, target.current().lanes
    is_forward = all(band.size == 1 and band.count[0] == band.source_size for band in bands)
    if not (is_forward or all(band.source_size == 1 and band.count.all() for band in bands)):
        raise DeclinedError(_NOT_WHOLE)
    divisor, positions = _divisor(mapping), math.prod(it.size * it.source_size for it in bands)
    if (positions < _FEWEST_POSITIONS or 1 < inner < lanes // 2) and not memory.setting.forced:
        raise DeclinedError("the positions or the channels are few")
    outer_step, chunk = _cut(outer, positions, inner)
    sizes, elements = (outer, positions, inner, outer_step, chunk), outer * positions * inner
    chunks, source = ceil_div(positions, chunk), memory.array(mapping.source)
    tasks = ceil_div(outer, outer_step) * chunks
    tiling = f"{tasks} tasks of {outer_step}×{min(chunk, positions)} positions"
    if not is_forward:
        kind, run = (FillPlanes, positions) if inner == 1 else (FillChannels, inner)
        result = memory.written_once(mapping.result, elements, run)
        return tiling, [Step(kind(source, result, *sizes, divisor), tasks, elements / 2)]
    sums = memory.shared(outer * chunks * inner)
    summing = (SumPlanes if inner == 1 else SumChannels)(source, sums, *sizes)
    rows, length = (1, outer) if inner == 1 else (outer, inner)
    step, result = even_step(length, _TASK_ELEMENTS // chunks, lanes), memory.array(mapping.result)
    means = Means(sums, result, table([divisor], DType.FLOAT64), chunks, length, step)
    return tiling, [
        Step(summing, tasks, elements / 2),
        Step(means, rows * ceil_div(length, step), outer * inner * (chunks + 2) / 2),
    ]
