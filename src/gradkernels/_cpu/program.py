"""A CPU plan: kernels that run one after another, and the memory they work in."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from gradkernels._core import dispatch, filter_cache
from gradkernels._core.arrays import CACHE_LINE, NumpyArray, empty_bytes
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution, Setting
from gradkernels._core.workspace import whole_lines
from gradkernels._cpu import target
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.kernel import Frame, Kernel, Launch, Place

_CYCLES_PER_WORKER = 30_000
"""The least work that repays waking a thread: about 10 µs."""

_STREAMED_BYTES = 8 << 20
"""The smallest result that is stored past the caches, which it would leave before being read."""


class Memory:
    """Hands out the pointers of a plan, and adds up the workspace they need."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.shared_bytes = 0
        self.scratch_bytes = 0
        self.fallback: Caution | None = None

    def array(self, name: str) -> Pointer:
        """One of the call's arrays."""
        return self.element(name, 0)

    def element(self, name: str, offset: int) -> Pointer:
        """A pointer to the element at `offset` in one of the call's arrays."""
        buffer = self.setting.buffers[name]
        return Pointer(buffer.dtype, Place(Frame.SLOTS + buffer.slot, offset * buffer.dtype.size))

    def written_once(self, name: str, count: int, run: int) -> Pointer:
        """A result of `count` elements that is written in runs of `run`, and never read.

        A large one is streamed, unless runs share cache lines: mixing the two kinds of store in a
        line is many times slower than either.
        """
        result = self.array(name)
        size = result.dtype.size
        streams = count * size >= _STREAMED_BYTES and run * size % CACHE_LINE == 0
        return Pointer(result.dtype, result.address, streams)

    def optional_array(self, name: str) -> Pointer | None:
        """One of the call's arrays, or None if the call has no such."""
        return self.array(name) if name in self.setting.buffers else None

    def objection(self, fallback: Caution) -> Pointer:
        """A word for a task to set to 1 if the values need a plan of caution `fallback` instead."""
        self.fallback = fallback
        return Pointer(DType.INT64, Place(Frame.OBJECTION))

    def shared(self, count: int, dtype: DType = DType.FLOAT32) -> Pointer:
        """Uninitialised elements that all threads and kernels see."""
        pointer = Pointer(dtype, Place(Frame.WORKSPACE, self.shared_bytes))
        self.shared_bytes += whole_lines(count * dtype.size)
        return pointer

    def scratch(self, count: int, dtype: DType = DType.FLOAT32) -> Pointer:
        """Uninitialised elements that each thread has to itself for the length of a task."""
        pointer = Pointer(dtype, Place(Frame.SCRATCH, self.scratch_bytes))
        self.scratch_bytes += whole_lines(count * dtype.size)
        return pointer


def table(values: NumpyArray | Sequence[float], dtype: DType = DType.INT64) -> Pointer:
    """A pointer to a copy of `values`, which the plan owns."""
    flat = np.ravel(values)
    aligned = empty_bytes(flat.size * dtype.size).view(dtype.numpy)
    aligned[:] = flat
    dispatch.count_table(aligned.nbytes)
    return Pointer(dtype, aligned)


class Step(NamedTuple):
    """A parallel loop over a kernel's tasks."""

    kernel: Kernel
    tasks: int
    cycles: float
    """Roughly the cycles of all tasks together, which sets how many threads take part."""


class Prelude(NamedTuple):
    """A plan's first `steps`, if they fill all its shared memory from one `array` alone.

    They are skipped if the filter cache holds their result.
    """

    steps: int
    array: str
    elements: int


class Program:
    """The plan of every CPU implementation. It compiles when it first runs."""

    def __init__(
        self, tiling: str, memory: Memory, steps: Sequence[Step], prelude: Prelude | None = None
    ) -> None:
        self._prelude = prelude and (prelude, memory.setting.buffers[prelude.array])
        self.tiling = tiling
        self.fallback = memory.fallback
        self._steps: Sequence[Step | Launch] = steps
        self._target = target.current()
        self._threads = memory.setting.threads
        self._slots = 1 + max(buffer.slot for buffer in memory.setting.buffers.values())
        self._shared_bytes, self._scratch_bytes = memory.shared_bytes, memory.scratch_bytes
        most_workers = max(map(self._workers, steps))
        self.workspace_bytes = self._shared_bytes + most_workers * self._scratch_bytes

    def _workers(self, step: Step) -> int:
        return max(1, min(self._threads, step.tasks, int(step.cycles / _CYCLES_PER_WORKER)))

    def _launches(self) -> list[Launch]:
        """The compiled steps. The `Step`s are dropped, since they slow garbage collection."""
        steps: Any = self._steps
        if isinstance(steps[0], Step):
            self._steps = steps = [
                Launch(s.kernel, self._target, s.tasks, self._workers(s), self._slots)
                for s in steps
            ]
        return cast("list[Launch]", steps)

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Run the steps in order, unless one objects to the values. A cached prelude is skipped."""
        if self._prelude and (cache := filter_cache.current.cache):
            (steps, _, elements), buffer = self._prelude
            address, size = addresses[buffer.slot], elements * buffer.dtype.size
            if item := cache.item((self, address), size, self._shared_bytes):
                content = ctypes.string_at(address, size)
                first = steps if content == item.made_from else 0
                item.made_from = b""  # A run that ends early may leave the memory half written.
                self._run(addresses, workspace, item.memory.ctypes.data, first)
                item.made_from = content
                return
        self._run(addresses, workspace, workspace, 0)

    def _run(self, addresses: Sequence[int], workspace: int, shared: int, first: int) -> None:
        scratch = self._scratch_bytes, workspace + self._shared_bytes
        memory = *scratch, shared, *addresses[: self._slots]
        for launch in self._launches()[first:]:
            if launch(memory, self._threads):
                raise DeclinedError("the values need more caution")
