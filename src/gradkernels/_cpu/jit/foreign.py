"""What the runtime needs of the tracer besides arithmetic: C functions, returns and atomics.

Here every argument and result is a 64-bit word unless it says otherwise, so an address is an
integer.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

from gradkernels._core import ledger
from gradkernels._core.dtypes import DType
from gradkernels._cpu import llvm, target, threads
from gradkernels._cpu.jit import compiler, module
from gradkernels._cpu.jit.memory import ADDRESS, Pointer
from gradkernels._cpu.jit.values import Type, Value, convert, emit, intrinsic, traced

_WORD = Type("i64")


class Native:
    """A decorator for a function of words that is traced and compiled on first use.

    Calling it from a trace, its own included, calls the compiled code.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body, self._name, self.__doc__ = body, body.__name__.strip("_"), body.__doc__
        self._address = 0

    def address(self) -> int:
        """Where the compiled code lies."""
        if not self._address:
            llvm.check_available()  # Before tracing, which would take long to be refused.
            with threads.compiling(), ledger.preparing("tracing and loading"):
                self._address = self._address or compiler.load(self._traced())
        return self._address

    def _traced(self) -> module.Module:
        names = inspect.signature(self._body).parameters
        parameters = [Value(f"%{name}", _WORD) for name in names]
        with module.tracing(
            target.current(), self._name, ", ".join(map(str, parameters)), "i64"
        ) as it:
            leave(0 if (result := self._body(*parameters)) is None else result)
        return it

    def __call__(self, *arguments: Any) -> Any:
        is_own = module.current().function == self._name
        return call(Value(f"@{self._name}", ADDRESS) if is_own else self.address(), *arguments)


def linked(address: int) -> Any:
    """An address of this process as a traced word. It stays out of the cached code."""
    return emit(_WORD, f"load i64, ptr {module.current().link(address)}")


def call(function: Any, *arguments: Any, result: str = "i64") -> Any:
    """Call the C function at an address. A `result` of type "i32" is widened."""
    callee = linked(function) if isinstance(function, int) else function
    callee = callee if callee.type == ADDRESS else words(callee).address
    passed = ", ".join(str(traced(it)) for it in arguments)
    value = emit(Type(result), f"call {result} {callee.name}({passed})")
    return convert(value, "i64") if result == "i32" else value


def address_in(library: Any, name: str) -> int:
    """The address of a function or a variable that a library exports."""
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


def python(name: str, *arguments: Any, result: str = "i64") -> Any:
    """Call a function of Python's C interface."""
    return call(address_in(ctypes.pythonapi, name), *arguments, result=result)


def leave(value: Any) -> None:
    """Return from the function that is being traced."""
    writing = module.current()
    writing.write(f"ret {traced(value)}\n{writing.name('unreached')}:")


words: Callable[[Any], Pointer] = functools.partial(Pointer.to, DType.INT64)
"""The 64-bit words at a traced address."""


def stack_words(count: Any) -> Pointer:
    """Uninitialised words on the stack, on a cache line, whose number is known only at run time."""
    return Pointer(DType.INT64, emit(ADDRESS, f"alloca i64, {traced(count)}, align 64"))


def load_atomically(word: Pointer) -> Any:
    """Read a word that other threads write."""
    return emit(_WORD, f"load atomic i64, {word.address} seq_cst, align 8")


def store_atomically(word: Pointer, value: Any) -> None:
    """Write a word, after all that this thread has written before."""
    module.current().write(f"store atomic {traced(value)}, {word.address} seq_cst, align 8")


def exchange_if(word: Pointer, expected: Any, new: Any) -> Any:
    """Compare and swap: whether the word held `expected`, and so now holds `new`."""
    pair = emit(_WORD, f"cmpxchg {word.address}, {traced(expected)}, {traced(new)} seq_cst seq_cst")
    return emit(Type("i1"), f"extractvalue {{i64, i1}} {pair.name}, 1")


def pause() -> None:
    """Idle for some tens of nanoseconds, in a loop that waits for another thread."""
    if module.current().target.is_x86:
        intrinsic("x86.sse2.pause", None)
    elif module.current().target.triple.startswith(("aarch64", "arm64")):
        intrinsic("aarch64.isb", None, convert(15, "i32"))
