"""A CPU plan: kernels that run one after another, and the memory they work in."""

import copy
import ctypes
import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradkernels._core import dispatch
from gradkernels._core.arrays import CACHE_LINE, Form, NumpyArray, address_of, empty_bytes
from gradkernels._core.caching import cached_property
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import (
    ABSENT,
    FIRST_ARRAY,
    WORKSPACE,
    Buffer,
    Caution,
    Location,
    Setting,
    Stage,
)
from gradkernels._core.workspace import whole_lines
from gradkernels._cpu import recall, runner, target, teams  # noqa: F401 (recall installs itself)
from gradkernels._cpu.copying import TASK_BYTES, CopyStrided, Refresh
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.kernel import Code, Frame, Kernel, Place, parameters
from gradkernels._cpu.templates import Size, Unfilled
from gradkernels._cpu.transposing import Transpose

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
    if (given := np.asarray(values)).dtype == object:
        return Pointer(dtype, Unfilled(given.ravel().tolist(), dtype))
    aligned = empty_bytes(given.size * dtype.size)
    np.ndarray(given.shape, dtype.numpy, aligned)[...] = given
    dispatch.count_table(len(aligned))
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


Keep: TypeAlias = Callable[[Hashable, int], int | None]
"""From a key and a size to the address of memory that outlasts the call, if there is room."""


@functools.cache
def _walk() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(runner.walk.address())


def _after(location: Location, offset: int) -> Location:
    return location[0], location[1] + offset


def _bytes(word: int, offset: int = 0) -> Pointer:
    return Pointer(DType.HIFLOAT8, Place(word, offset))


class NativePlan(ABC):
    """A plan that native code runs in one call, from a table (`runner.py`)."""

    tiling: str
    workspace_bytes: int
    fallback: Caution | None
    threads: int
    workers: int
    """The most that any launch has."""
    slots: int
    """How many of the call's arrays it has to be given."""

    @abstractmethod
    def segments(self, bases: Sequence[Location], keep: Keep | None) -> list[list[int]]:
        """The words of each of its segments, given where its workspace and its arrays are."""

    def objection(self) -> Exception:
        """The error for values that a kernel has objected to."""
        return DeclinedError("the values need more caution")

    def table(self, bases: Sequence[Location], keep: Keep | None = None) -> "array[int]":
        """The table. It compiles the kernels, unless they have been."""
        segments = self.segments(bases, keep)
        return array("q", [self.workers, len(segments), *[word for it in segments for word in it]])

    def team(self) -> teams.Team:
        """The threads that a call from this thread runs on."""
        return teams.team_for(self.threads, self.workers)

    @cached_property
    def _own_table(self) -> "array[int]":
        return self.table([(base, 0) for base in range(FIRST_ARRAY + self.slots)])

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Run the launches in order, unless one objects to the values."""
        table, bases = self._own_table, array("q", [0, workspace, *addresses])
        if _walk()(table.buffer_info()[0], bases.buffer_info()[0], ctypes.addressof(self.team())):
            raise self.objection()

    def staged(self, stages: Sequence[Stage], offset: int) -> "Chain":
        """This plan on dense copies of some arrays, which take the workspace up to `offset`."""
        slots = [(FIRST_ARRAY + slot, 0) for slot in range(max(self.slots, stages[-1].slot + 1))]
        before: list[Link] = []
        after: list[Link] = []
        for stage in stages:
            ours = _after(WORKSPACE, stage.offset)
            if stage.is_result:
                plan = copying(stage.dense, stage.form, stage.dense, self.threads)
                after.append(Link(plan, [ours, slots[stage.slot]]))
            else:
                plan = copying(stage.form, stage.dense, stage.dense, self.threads)
                before.append(Link(plan, [slots[stage.slot], ours]))
            slots[stage.slot] = ours
        return Chain(self.tiling, [*before, Link(self, slots, offset), *after], self)


class _Launches(NamedTuple):
    """The words of some steps' launches (`runner.py`), still without their kernels' addresses."""

    words: Sequence[Any]
    starts: list[int]
    codes: list[Code]
    tables: list[Any]
    """The memory that the words point to."""

    @staticmethod
    def of(steps: Sequence[Step], threads: int) -> "_Launches":
        words: list[Any] = []
        found = _Launches(words, [], [], [])
        for kernel, tasks, cycles in steps:
            code, given = parameters(kernel, target.current(), found.tables)
            workers: Any = max(1, min(threads, tasks, cycles // _CYCLES_PER_WORKER))
            workers = workers if type(workers) is Size else int(workers)
            found.starts.append(len(words))
            found.codes.append(code)
            words += 0, tasks, workers, len(given), *given
        return found

    def linked(self) -> "array[int]":
        """The words with those addresses. It compiles the kernels, unless they have been."""
        words = array("q", self.words)
        for start, code in zip(self.starts, self.codes, strict=True):
            words[start] = code.address()
        return words


class Program(NativePlan):
    """The plan of a CPU implementation: kernels that run in turn. It compiles when first run."""

    def __init__(
        self, tiling: str, memory: Memory, steps: Sequence[Step], prelude: Prelude | None = None
    ) -> None:
        self._prelude = prelude and (prelude, memory.setting.buffers[prelude.array])
        self.tiling, self.fallback, self.threads = tiling, memory.fallback, memory.setting.threads
        self.slots = max((1 + buffer.slot for buffer in memory.setting.buffers.values()), default=0)
        self._shared_bytes, self._scratch_bytes = memory.shared_bytes, memory.scratch_bytes
        self._launches = _Launches.of(steps, self.threads)
        self.workers = max(self._launches.words[start + 2] for start in self._launches.starts)
        self.workspace_bytes = self._shared_bytes + self.workers * self._scratch_bytes
        self._owned: list[Any] = []
        assert self.slots <= runner.MOST_SLOTS

    def filled(self, values: Sequence[Any], tiling: str) -> "Program":
        """This template with a number in the place of each `Size`."""
        twin, launches = copy.copy(self), self._launches
        vars(twin).update({n: values[it.place] for n, it in vars(self).items() if type(it) is Size})
        twin._owned, words = [], list(launches.words)
        for index in self._varying:
            if type(word := words[index]) is Unfilled:
                twin._owned.append(table(word.filled(values), word.dtype).address)
            words[index] = (
                address_of(twin._owned[-1]) if type(word) is Unfilled else values[word.place]
            )
        twin.tiling, twin._launches = tiling, launches._replace(words=array("q", words))
        return twin

    @cached_property
    def _varying(self) -> list[int]:
        return [index for index, word in enumerate(self._launches.words) if type(word) is not int]

    @cached_property
    def _linked(self) -> "array[int]":
        self._owned.append(words := self._launches.linked())
        return words

    def segments(self, bases: Sequence[Location], keep: Keep | None) -> list[list[int]]:
        words, starts, shared = self._linked, self._launches.starts, bases[1]
        scratch, slots = _after(shared, self._shared_bytes), bases[FIRST_ARRAY:][: self.slots]

        def segment(address: int, count: int, guard: Location = ABSENT) -> list[int]:
            places = [word for it in (guard, scratch, shared, *slots) for word in it]
            return [address, count, self._scratch_bytes, len(places) // 2, *places]

        start, count = words.buffer_info()[0], len(starts)
        if not (keep and self._prelude):
            return [segment(start, count)]
        (first, _, elements), buffer = self._prelude
        size = elements * buffer.dtype.size
        key = words[: starts[first]].tobytes(), self._shared_bytes, size
        if size < CACHE_LINE or not (kept := keep(key, CACHE_LINE + self._shared_bytes + size)):
            return [segment(start, count)]
        guard, shared = (0, kept), (0, kept + CACHE_LINE)  # The filter's copy follows.
        rest = segment(start + 8 * starts[first], count - first)
        return [segment(self._refresh.buffer_info()[0], 1), segment(start, first, guard), rest]

    @cached_property
    def _refresh(self) -> "array[int]":
        """The launch that sets the prelude's guard if the filter differs from its cached copy."""
        assert self._prelude
        (_, _, elements), buffer = self._prelude
        size = elements * buffer.dtype.size
        has_changed = Pointer(DType.INT64, Place(Frame.WORKSPACE, -CACHE_LINE))
        arrays = _bytes(Frame.SLOTS + buffer.slot), _bytes(Frame.WORKSPACE, self._shared_bytes)
        step = Step(Refresh(*arrays, has_changed, size), ceil_div(size, TASK_BYTES), size / 16)
        self._owned.append(words := _Launches.of([step], self.workers).linked())
        return words


def copying(source: Form, result: Form, dense: Form, threads: int) -> Program:
    """The plan that copies the array in slot 0 to that in slot 1, in the order of `dense`."""
    ends = (_bytes(Frame.SLOTS), source), (_bytes(Frame.SLOTS + 1), result)
    copy = CopyStrided.between(*ends, dense)
    is_plain = all(form.aligned and not form.swapped for form in (source, result))
    kernel = (is_plain and Transpose.instead_of(copy, dense.dtype)) or copy
    setting = Setting({"result": Buffer(1, result.dtype, False)}, threads, False)
    return Program("a copy", Memory(setting), [Step(kernel, kernel.tasks, copy.elements)])


class Link(NamedTuple):
    """A plan within a `Chain`: where its arrays are, and where its own workspace starts."""

    plan: NativePlan
    slots: Sequence[Location]
    offset: int = 0


class Chain(NativePlan):
    """Plans that run in turn, of which only `main` may object to the values."""

    def __init__(self, tiling: str, links: Sequence[Link], main: NativePlan) -> None:
        self.tiling, self._links, self._main = tiling, links, main
        self.fallback, self.threads = main.fallback, main.threads
        self.workers = max(link.plan.workers for link in links)
        self.workspace_bytes = max(link.offset + link.plan.workspace_bytes for link in links)
        self.slots = 1 + max(base for link in links for base, _ in link.slots) - FIRST_ARRAY

    def objection(self) -> Exception:
        return self._main.objection()

    def segments(self, bases: Sequence[Location], keep: Keep | None) -> list[list[int]]:
        found = []
        for plan, slots, offset in self._links:
            arrays = [_after(bases[base], it) for base, it in slots]
            found += plan.segments([ABSENT, _after(bases[1], offset), *arrays], keep)
        return found
