"""Python's objects in a trace. Each is a word: its address, or 0 where a function has raised.

The code must run on a thread that holds Python's global lock.
"""

import ctypes
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit.foreign import linked, python
from gradkernels._cpu.jit.memory import on_stack


def constant(value: object) -> Any:
    """A Python object as a traced address. It is never freed."""
    ctypes.pythonapi.Py_IncRef(reference := ctypes.py_object(value))
    return linked(ctypes.c_void_p.from_buffer(reference).value or 0)


def release(reference: Any) -> None:
    """Drop a reference, which may be 0."""
    python("Py_DecRef", reference)


def called(function: Any, *arguments: Any) -> Any:
    """`function(*arguments)`; 0 if that raised. It takes over the references to the arguments."""
    given = python("PyTuple_New", len(arguments))
    for index, argument in enumerate(arguments):
        python("PyTuple_SetItem", given, index, argument)
    result = python("PyObject_CallObject", function, given)
    release(given)
    return result


def applied(function: Any, argument: Any) -> Any:
    """`function(argument)`, without a tuple between them; 0 if that raised."""
    (given := on_stack(1, DType.INT64))[0] = argument
    return python("PyObject_Vectorcall", function, given.integer(), 1, 0)


def type_of(value: Any) -> Any:
    """A borrowed reference to an object's class."""
    release(kind := python("PyObject_Type", value))
    return kind


def owned(reference: Any) -> Any:
    """A new reference to the same object."""
    python("Py_IncRef", reference)
    return reference


def item(sequence: Any, index: Any) -> Any:
    """A borrowed reference to an item of a tuple."""
    return python("PyTuple_GetItem", sequence, index)


def has_raised(*kinds: type[BaseException]) -> Any:
    """Whether an exception is pending that is of one of these classes."""
    return python("PyErr_ExceptionMatches", constant(kinds), result="i32") != 0
