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
from gradkernels._cpu import llvm, threads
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
    OBJECTION = 5
    """A task sets it if the values do not suit the plan. Its `Place` is the word itself."""
    SCRATCH_BYTES = 6
    SCRATCH = 7
    WORKSPACE = 8
    SLOTS = 9
    """The call's arrays follow."""


class Place(NamedTuple):
    """A pointer in a plan: so many bytes after the address in a word of the frame."""

    word: int
    offset: int = 0


_TICKET_WORDS = CACHE_LINE // 8
_OBJECTION = int(Frame.OBJECTION)
_compiled: dict[Hashable, Any] = {}


class Launch:
    """A compiled kernel with its parameters packed, ready to run on any arrays."""

    def __init__(
        self, kernel: Kernel, target: Target, tasks: int, workers: int, slots: int
    ) -> None:
        structure, leaves = trees.flatten(kernel)
        words = [leaf if type(leaf) is int else _word(leaf) for leaf in leaves]
        key = target, structure, *[type(leaf) is int or _compiled_in(leaf) for leaf in leaves]
        with threads.compiling():
            if (function := _compiled.get(key)) is None:
                llvm.check_available()  # Before tracing, which would take long to be refused.
                address = compiler.load(trace(kernel, target))
                function = _compiled[key] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._function = function
        self._tables = [leaf.address for leaf in leaves if isinstance(leaf, Pointer)]
        """Keeps alive the memory that the parameters point to."""
        self._parameters = np.array(words, np.int64)
        tickets = Frame.SLOTS + slots
        self._head = 0, workers, tasks, address_of(self._parameters), tickets, 0
        self._new_frame = ctypes.c_int64 * (tickets + _TICKET_WORDS * workers)
        self._fill = struct.Struct(f"{tickets}q").pack_into
        self._workers = workers

    def __call__(self, memory: Sequence[int], thread_count: int) -> bool:
        """Run every task, and say if one objected. `memory` fills the frame after `OBJECTION`."""
        frame = self._new_frame()
        self._fill(frame, 0, *self._head, *memory)
        if self._workers == 1:
            self._function(frame)
        else:
            threads.run_together(self._function, frame, self._workers, thread_count)
        return bool(frame[_OBJECTION])


def _name(kernel: Kernel) -> str:
    return type(kernel).__name__.strip("_")


def _word(leaf: Any) -> int:
    """What is passed at run time for a leaf other than an integer."""
    if isinstance(leaf, Pointer):
        return leaf.address.offset if isinstance(leaf.address, Place) else address_of(leaf.address)
    return int(struct.unpack("q", struct.pack("d", leaf))[0]) if type(leaf) is float else 0


def _compiled_in(leaf: Any) -> object:
    """What the compiled code depends on, for a leaf other than an integer."""
    if isinstance(leaf, Pointer):
        return leaf.dtype, leaf.streams, isinstance(leaf.address, Place) and leaf.address.word
    return float if type(leaf) is float else (type(leaf), leaf)


def _unpack(kernel: Kernel, frame: Pointer, worker: int) -> Kernel:
    """The kernel with traced values for its run-time leaves, read from a word for each leaf."""
    parameters, taken = Pointer.to(DType.INT64, frame[int(Frame.PARAMETERS)]), 0

    def read(leaf: Any) -> Any:
        nonlocal taken
        taken += 1
        if type(leaf) not in (Pointer, int, float):
            return leaf
        word = parameters[taken - 1]
        if type(leaf) is not Pointer:
            return word if type(leaf) is int else convert(word.reinterpret("double"), "float")
        if isinstance(leaf.address, Place):
            if leaf.address.word == _OBJECTION:
                return frame + _OBJECTION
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
