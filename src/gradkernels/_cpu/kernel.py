"""A kernel: a dataclass of parameters with a traced `run(task)`, compiled into a parallel loop."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gradkernels._core import ledger
from gradkernels._core.dtypes import DType
from gradkernels._cpu import llvm, threads
from gradkernels._cpu.jit import (
    Pointer,
    Var,
    branch,
    compiler,
    convert,
    loop,
    module,
    select,
    trees,
    when,
)
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.memory import ADDRESS
from gradkernels._cpu.jit.values import Type, Value, emit
from gradkernels._cpu.target import Target


class Kernel(ABC):
    """The base of frozen dataclasses whose `run` is traced.

    Integers, floats and pointers among the fields, at any depth, are passed at run time, so a new
    shape compiles nothing. Everything else, and `Const` fields, are compiled in.
    """

    backwards: ClassVar[bool] = False
    """Whether each thread starts at the end of its share, which the last step left in cache."""

    @abstractmethod
    def run(self, task: int) -> None:
        """Do one task. Tasks run in any order, on any thread."""


class Frame(IntEnum):
    """The int64 words that the threads of one launch share."""

    THREAD_NUMBER = 0
    """The address of a function that numbers the threads, or 0 to number them as they arrive."""
    ARRIVED = 1
    WORKERS = 2
    TASKS = 3
    PARAMETERS = 4
    TICKETS = 5
    """The index in the frame of the first worker's task counter. They lie a cache line apart."""
    OBJECTION = 6
    """A flag that a task sets if the values do not suit the plan. Its `Place` is this word."""
    SCRATCH_BYTES = 7
    SCRATCH = 8
    WORKSPACE = 9
    SLOTS = 10
    """The first of the words that hold the addresses of the call's arrays."""


class Place(NamedTuple):
    """An address in a plan: `offset` bytes after the address in one `word` of the frame."""

    word: int
    offset: int = 0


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
                with ledger.preparing("tracing and loading"):
                    address = compiler.load(trace(kernel, target))
                function = _compiled[key] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self._function = function
        self._tables = [leaf.address for leaf in leaves if isinstance(leaf, Pointer)]
        """Keeps alive the memory that the parameters point to."""
        self._parameters = np.array(words, np.int64)
        tickets = Frame.SLOTS + slots
        self._head = 0, workers, tasks, self._parameters.ctypes.data, tickets, 0
        self._new_frame = ctypes.c_int64 * (tickets + target.line_bytes // 8 * workers)
        self._fill = struct.Struct(f"{tickets}q").pack_into
        self._workers = workers

    def __call__(self, memory: Sequence[int], thread_count: int) -> bool:
        """Run every task, and say if one objected. `memory` fills the frame after `OBJECTION`."""
        frame = self._new_frame()
        team = threads.torch_team(thread_count) if self._workers > 1 else None
        self._fill(frame, 0, team.thread_number if team else 0, *self._head, *memory)
        if team:
            team.run(self._function, frame)
        elif self._workers > 1:
            threads.run_together(self._function, frame, self._workers)
        else:
            self._function(frame)
        return bool(frame[_OBJECTION])


def _name(kernel: Kernel) -> str:
    return type(kernel).__name__.strip("_")


def _word(leaf: Any) -> int:
    """The int64 that is passed at run time for a kernel's field, unless that is an integer."""
    if isinstance(leaf, Pointer):
        return leaf.address.offset if isinstance(leaf.address, Place) else leaf.address.ctypes.data
    return int(struct.unpack("q", struct.pack("d", leaf))[0]) if type(leaf) is float else 0


def _compiled_in(leaf: Any) -> object:
    """What the compiled code depends on in a kernel's field, unless that is an integer."""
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


def _worker(frame: Pointer) -> int:
    """This thread's number. On torch's threads it is torch's own, so that each core meets the part
    of a tensor that the operator before left in its caches."""
    ask, number = frame[int(Frame.THREAD_NUMBER)], Var(0)
    for is_numbered in branch(ask != 0):
        if is_numbered:
            function = Pointer.to(DType.INT32, ask).address
            number.value = convert(emit(Type("i32"), f"call i32 {function.name}()"), "i64")
        else:
            number.value = frame.take_ticket(int(Frame.ARRIVED))
    return number.value


def trace(kernel: Kernel, target: Target) -> module.Module:
    """The LLVM function that each thread runs for `kernel`.

    A worker owns a contiguous share of the tasks, so that neighbouring memory stays with one core.
    When it has finished those, it helps with the others' shares.
    """
    with module.tracing(target, _name(kernel), "ptr %frame") as writing:
        frame = Pointer(DType.INT64, Value("%frame", ADDRESS))
        workers, tasks = frame[int(Frame.WORKERS)], frame[int(Frame.TASKS)]
        tickets, apart = frame + frame[int(Frame.TICKETS)], target.line_bytes // 8
        worker = _worker(frame)
        with when(worker < workers):
            traced = _unpack(kernel, frame, worker)
            for turn in loop(worker, worker + workers):
                owner = select(turn < workers, turn, turn - workers)
                first, end = owner * tasks // workers, (owner + 1) * tasks // workers
                task = Var(first + tickets.take_ticket(owner * apart))
                with repeat_while(lambda: task.value < end):  # noqa: B023
                    traced.run(first + end - 1 - task.value if kernel.backwards else task.value)
                    task.value = first + tickets.take_ticket(owner * apart)
        writing.write("fence seq_cst")  # Streamed stores are not ordered like others.
    return writing
