"""A kernel: a dataclass of parameters with a traced `run(task)`, compiled into a parallel loop."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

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
from gradkernels._cpu.templates import Size, Unfilled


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
    KERNEL = 7
    """The address of the function that each thread calls with the frame."""
    SCRATCH_BYTES = 8
    SCRATCH = 9
    WORKSPACE = 10
    SLOTS = 11
    """The first of the words that hold the addresses of the call's arrays."""


class Place(NamedTuple):
    """An address in a plan: `offset` bytes after the address in one `word` of the frame."""

    word: int
    offset: int = 0


_OBJECTION = int(Frame.OBJECTION)
_INTEGERS = int, Size
_codes: dict[Hashable, "Code"] = {}


class Code:
    """A kernel's function. It is compiled when its address is first asked for."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._source: tuple[Kernel, Target] | None = kernel, target
        self._address = 0

    def address(self) -> int:
        if self._source:
            with threads.compiling():
                llvm.check_available()  # Before tracing, which would take long to be refused.
                if source := self._source:
                    with ledger.preparing("tracing and loading"):
                        self._address, self._source = compiler.load(trace(*source)), None
        return self._address


def parameters(kernel: Kernel, target: Target, tables: list[Any]) -> tuple[Code, list[int]]:
    """A kernel's code, and a word for each of its leaves.

    The memory that those point to is added to `tables`, which must outlive the words.
    """
    structure, leaves = trees.flatten(kernel)
    kinds: list[object] = []
    for index in [index for index, leaf in enumerate(leaves) if type(leaf) not in _INTEGERS]:
        kind, leaves[index] = _split(leaves[index], tables)
        kinds += index, kind
    key = target, structure, len(leaves), *kinds
    return _codes.get(key) or _codes.setdefault(key, Code(kernel, target)), leaves


def _name(kernel: Kernel) -> str:
    return type(kernel).__name__.strip("_")


def _split(leaf: Any, tables: list[Any]) -> tuple[object, Any]:
    """What the code depends on in a kernel's field that is no integer, and the word to pass."""
    if type(leaf) is Pointer:
        if type(address := leaf.address) is Place:
            return (leaf.dtype, leaf.streams, address.word), address.offset
        tables.append(address)
        word = address if type(address) is Unfilled else address.ctypes.data
        return (leaf.dtype, leaf.streams), word
    if type(leaf) is float:
        return float, struct.unpack("q", struct.pack("d", leaf))[0]
    return (type(leaf), leaf), 0


def _unpack(kernel: Kernel, frame: Pointer, worker: int) -> Kernel:
    """The kernel with traced values for its run-time leaves, read from a word for each leaf."""
    parameters, taken = Pointer.to(DType.INT64, frame[int(Frame.PARAMETERS)]), 0

    def read(leaf: Any) -> Any:
        nonlocal taken
        taken += 1
        if type(leaf) not in (Pointer, float, *_INTEGERS):
            return leaf
        word = parameters[taken - 1]
        if type(leaf) is not Pointer:
            return convert(word.reinterpret("double"), "float") if type(leaf) is float else word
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
