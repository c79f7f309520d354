"""A kernel: a dataclass of parameters with a traced `run(task)`, compiled into a parallel loop."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arrays import CACHE_LINE, address_of
from gradkernels._core.dtypes import DType
from gradkernels._cpu import threads
from gradkernels._cpu.jit import Pointer, Var, compiler, convert, loop, module, select, trees, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.memory import ADDRESS
from gradkernels._cpu.jit.values import Value
from gradkernels._cpu.target import Target


class Kernel(ABC):
    """The base of frozen dataclasses whose `run` is traced.

    Integers, floats and pointers among the fields, at any depth, are passed at run time, so a new
    shape compiles nothing. Everything else, and `Const` fields, are compiled in.
    """

    @abstractmethod
    def run(self, task: int) -> None:
        """Do one task. Tasks run in any order, on any thread."""


class Frame(IntEnum):
    """The int64 words that the threads of one launch share."""

    ARRIVED = 0
    WORKERS = 1
    TASKS = 2
    PARAMETERS = 3
    TICKETS = 4
    """Where in the frame the workers' task counters start, a cache line apart."""
    SCRATCH_BYTES = 5
    SCRATCH = 6
    WORKSPACE = 7
    SLOTS = 8
    """The call's arrays follow."""


class Place(NamedTuple):
    """A pointer in a plan: so many bytes after the address in a word of the frame."""

    word: int
    offset: int = 0


_TICKET_WORDS = CACHE_LINE // 8
_compiled: dict[Hashable, Any] = {}


class Launch:
    """A compiled kernel with its parameters packed, ready to run on any arrays."""

    def __init__(
        self, kernel: Kernel, target: Target, tasks: int, workers: int, slots: int
    ) -> None:
        words: list[int] = []
        key = target, trees.structure(kernel, lambda leaf: _pack(leaf, words))
        with threads.compiling():
            if key not in _compiled:
                address = compiler.load(trace(kernel, target))
                _compiled[key] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._function = _compiled[key]
        self._kernel = kernel  # It owns the tables that the parameters point to.
        self._parameters = np.array(words, np.int64)
        tickets = Frame.SLOTS + slots
        self._head = 0, workers, tasks, address_of(self._parameters), tickets
        self._new_frame = ctypes.c_int64 * (tickets + _TICKET_WORDS * workers)
        self._fill = struct.Struct(f"{tickets}q").pack_into
        self._workers = workers

    def __call__(self, memory: Sequence[int], thread_count: int) -> None:
        """Run every task. `memory` holds the frame's words from `SCRATCH_BYTES` on."""
        frame = self._new_frame()
        self._fill(frame, 0, *self._head, *memory)
        if self._workers == 1:
            self._function(frame)
        else:
            threads.run_together(self._function, frame, self._workers, thread_count)


def _name(kernel: Kernel) -> str:
    return type(kernel).__name__.strip("_")


def _pack(leaf: Any, words: list[int]) -> object:
    """Append a run-time leaf's word, and return what the compiled code depends on."""
    if isinstance(leaf, Pointer):
        place = leaf.address
        words.append(place.offset if isinstance(place, Place) else address_of(place))
        return leaf.dtype, leaf.streams, place.word if isinstance(place, Place) else None
    if type(leaf) is int:
        words.append(leaf)
    elif type(leaf) is float:
        words.extend(struct.unpack("q", struct.pack("d", leaf)))
    else:
        return type(leaf), leaf
    return type(leaf)


def _unpack(kernel: Kernel, frame: Pointer, worker: int) -> Kernel:
    """The kernel with traced values for its run-time leaves; the inverse of `_pack`."""
    parameters, taken = Pointer.to(DType.INT64, frame[int(Frame.PARAMETERS)]), 0

    def read(leaf: Any) -> Any:
        nonlocal taken
        if type(leaf) not in (Pointer, int, float):
            return leaf
        word, taken = parameters[taken], taken + 1
        if type(leaf) is not Pointer:
            return word if type(leaf) is int else convert(word.reinterpret("double"), "float")
        if isinstance(leaf.address, Place):
            word += frame[int(leaf.address.word)]
            if leaf.address.word == Frame.SCRATCH:
                word += worker * frame[int(Frame.SCRATCH_BYTES)]
        return leaf.moved(Pointer.to(leaf.dtype, word).address)

    return trees.replace_leaves(kernel, read)


def trace(kernel: Kernel, target: Target) -> module.Module:
    """The function that each thread runs.

    A worker owns a contiguous share of the tasks, so that neighbouring memory stays with one core.
    When it has finished those, it helps with the others' shares.
    """
    with module.tracing(target, _name(kernel), "ptr %frame") as writing:
        frame = Pointer(DType.INT64, Value("%frame", ADDRESS))
        workers, tasks = frame[int(Frame.WORKERS)], frame[int(Frame.TASKS)]
        tickets = frame + frame[int(Frame.TICKETS)]
        worker = frame.take_ticket(int(Frame.ARRIVED))
        with when(worker < workers):
            traced = _unpack(kernel, frame, worker)
            for turn in loop(worker, worker + workers):
                owner = select(turn < workers, turn, turn - workers)
                first, end = owner * tasks // workers, (owner + 1) * tasks // workers
                task = Var(first + tickets.take_ticket(owner * _TICKET_WORDS))
                with repeat_while(lambda: task.value < end):  # noqa: B023
                    traced.run(task.value)
                    task.value = first + tickets.take_ticket(owner * _TICKET_WORDS)
        writing.write("fence seq_cst")  # Streamed stores are not ordered like others.
    return writing
