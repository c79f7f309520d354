"""Kernels that copy bytes, whatever they mean: between any two strides, and into a filter cache."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arrays import CACHE_LINE, Form
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.jit import Const, Pointer, Var, branch, loop, minimum, module, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.values import Type, Value, emit, intrinsic
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import any_lane

TASK_BYTES = 1 << 16
"""The bytes of one task, which takes a few microseconds."""

_MOST_AXES = 8


def _load(memory: Pointer, offset: int, kind: Type) -> Value:
    return emit(kind, f"load {kind}, {(memory + offset).address}, align 1")


def _store(memory: Pointer, offset: int, value: Value) -> None:
    module.current().write(f"store {value}, {(memory + offset).address}, align 1")


class CopiedAxis(NamedTuple):
    """An axis of a copy: its length, and its strides in bytes in the source and the result."""

    length: int
    source: int
    result: int


@dataclass(frozen=True)
class CopyStrided(Kernel):
    """Copies elements of `size` bytes. A task is a range of them, in the order of `axes`.

    Both pointers are of bytes, and need not be aligned.
    """

    source: Pointer
    result: Pointer
    size: Const[int]
    swaps_bytes: bool
    elements: int
    axes: tuple[CopiedAxis, ...]
    """The innermost is first."""

    @staticmethod
    def between(
        source: tuple[Pointer, Form], result: tuple[Pointer, Form], dense: Form
    ) -> "CopyStrided":
        """The copy in the order of `dense`, one of the two forms. Neighbouring axes merge."""
        forms, axes = (source[1], result[1]), [(1, dense.dtype.size, dense.dtype.size)]
        for axis in sorted(range(len(dense.shape)), key=dense.strides.__getitem__):
            (inner, *steps), length = axes[-1], dense.shape[axis]
            strides = [form.strides[axis] for form in forms]
            if inner == 1 or strides == [inner * step for step in steps]:
                axes[-1] = (inner * length, *(strides if inner == 1 else steps))  # type: ignore[assignment]
            elif length > 1:
                axes.append((length, strides[0], strides[1]))
        axes += [(1, 0, 0)] * (_MOST_AXES - len(axes))
        swaps = forms[0].swapped != forms[1].swapped
        sizes = math.prod(dense.shape), tuple(map(CopiedAxis._make, axes))
        return CopyStrided(source[0], result[0], dense.dtype.size, swaps, *sizes)

    @property
    def tasks(self) -> int:
        return ceil_div(self.elements * self.size, TASK_BYTES)

    def _row(self, source: Pointer, result: Pointer, count: Any) -> None:
        (_, *steps), element = self.axes[0], Type(f"i{8 * self.size}")
        is_dense = (
            (steps[0] == self.size) & (steps[1] == self.size) & (count * self.size >= CACHE_LINE)
        )
        for has_lines in branch(not self.swaps_bytes and is_dense):
            if has_lines:  # The last line overlaps the one before.
                for start in loop(0, count * self.size, CACHE_LINE):
                    offset = minimum(start, count * self.size - CACHE_LINE)
                    _store(result, offset, _load(source, offset, Type("i64", CACHE_LINE // 8)))
                continue
            for index in loop(count):
                value = _load(source, index * steps[0], element)
                if self.swaps_bytes:
                    value = intrinsic(f"bswap.{element}", element, value)
                _store(result, index * steps[1], value)

    def run(self, task: int) -> None:
        index = Var(task * (TASK_BYTES // self.size))
        end = minimum(index.value + TASK_BYTES // self.size, self.elements)
        with repeat_while(lambda: index.value < end):
            rest, source, result = Var(index.value), Var(0), Var(0)
            for length, source_stride, result_stride in self.axes:
                with when(rest.value > 0):
                    source.value += rest.value % length * source_stride
                    result.value += rest.value % length * result_stride
                    rest.value //= length
            count = minimum(self.axes[0][0] - index.value % self.axes[0][0], end - index.value)
            self._row(self.source + source.value, self.result + result.value, count)
            index.value += count


@dataclass(frozen=True)
class Refresh(Kernel):
    """Makes `copy` equal to `source`, and sets `has_changed` unless it was. They are of bytes."""

    source: Pointer
    copy: Pointer
    has_changed: Pointer
    size: int
    """The bytes to compare: at least a cache line."""

    def run(self, task: int) -> None:
        line, first = Type("i64", CACHE_LINE // 8), task * TASK_BYTES
        for start in loop(first, minimum(first + TASK_BYTES, self.size), CACHE_LINE):
            offset = minimum(start, self.size - CACHE_LINE)
            new = _load(self.source, offset, line)
            with when(any_lane(new != _load(self.copy, offset, line))):
                _store(self.copy, offset, new)
                with when(self.has_changed[0] == 0):
                    self.has_changed[0] = 1
