"""The native code of a replayer (`_core/replay.py`): it makes a call's key, and follows its route.

It is a built-in function written against Python's stable C interface, so errors and Ctrl-C are
Python's own. Tensors are read through DLPack's exchange functions, and NumPy's arrays as buffers.
"""

import ctypes
import sys
import time
from typing import Any

from gradkernels._core import replay, settings, workspace
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import UnavailableError
from gradkernels._core.plan import FIRST_ARRAY
from gradkernels._core.replay import MOST_ARRAYS, Route
from gradkernels._cpu.jit import Pointer, Var, branch, convert, loop, on_stack, select, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.foreign import Native, address_in, call, leave, linked, python, words
from gradkernels._cpu.jit.values import Type, emit, traced
from gradkernels._cpu.runner import walk

_MOST_WORDS = 12 * MOST_ARRAYS
"""The longest key. A tensor of five axes takes 14 words."""

_MOST_DEPTH = 4
_ROOM = 160
"""The words that one value may add to a key: enough for NumPy's 64 axes."""

_CLOCK, _LENGTH, _BASE_COUNT, _BASES = range(4)
_KEY = _BASES + FIRST_ARRAY + MOST_ARRAYS
"""Where the parts of a call's *state* start: a time, two counts, its arrays' addresses, its key."""

_WITH_STRIDES = 0x18
_DESCRIBING_FUNCTION = 5
"""The word of DLPack's exchange table that has `dltensor_from_py_object_no_sync`."""


def _object(value: object) -> Any:
    """A Python object as a traced address. It is never freed."""
    ctypes.pythonapi.Py_IncRef(reference := ctypes.py_object(value))
    return linked(ctypes.c_void_p.from_buffer(reference).value or 0)


def _release(*objects: Any) -> None:
    for reference in objects:
        python("Py_DecRef", reference)


def _called(function: Any, *arguments: Any) -> Any:
    """`function(*arguments)`; 0 if that raised. It takes over the references to the arguments."""
    given = python("PyTuple_New", len(arguments))
    for index, argument in enumerate(arguments):
        python("PyTuple_SetItem", given, index, argument)
    result = python("PyObject_CallObject", function, given)
    _release(given)
    return result


def _applied(function: Any, argument: Any) -> Any:
    """`function(argument)`, without a tuple between them; 0 if that raised."""
    (given := on_stack(1, DType.INT64))[0] = argument
    return python("PyObject_Vectorcall", function, given.integer(), 1, 0)


def _type_of(value: Any) -> Any:
    _release(kind := python("PyObject_Type", value))
    return kind


def _owned(reference: Any) -> Any:
    python("Py_IncRef", reference)
    return reference


def _item(sequence: Any, index: Any) -> Any:
    return python("PyTuple_GetItem", sequence, index)


def _put(state: Pointer, *values: Any) -> None:
    """Append words to the key."""
    for index, value in enumerate(values):
        state[_KEY + state[_LENGTH] + index] = value
    state[_LENGTH] += len(values)


def _put_array(state: Pointer, address: Any, rank: Any, shape: Any, strides: Any) -> None:
    """Describe an array's axes, and note its address. One with elements must have memory."""
    elements = Var(1)
    _put(state, rank)
    for axis in loop(rank):
        _put(state, words(shape)[axis], words(strides)[axis])
        elements.value *= words(shape)[axis]
    with when((address == 0) & (elements.value != 0)):
        leave(0)
    state[_BASES + state[_BASE_COUNT]] = select(elements.value != 0, address, 0)
    state[_BASE_COUNT] += 1


def _give_up_if(has_failed: Any) -> None:
    with when(has_failed):
        python("PyErr_Clear")
        leave(0)


def _put_tensor(state: Pointer, tensor: Any, kind: Any) -> None:
    """`kind` has DLPack's table, then `is_neg`, `storage_offset` and `requires_grad`'s getter."""
    capsule, found = _item(kind, 0), on_stack(6, DType.INT64)
    table = python("PyCapsule_GetPointer", capsule, python("PyCapsule_GetName", capsule))
    _give_up_if(
        call(words(table)[_DESCRIBING_FUNCTION], tensor, found.integer(), result="i32") != 0
    )
    answers = []
    for method in 1, 2, 3:
        _give_up_if((answer := _applied(_item(kind, method), tensor)) == 0)
        answers.append(python("PyLong_AsLongLong", answer))
        _release(answer)
    address, rank, element_bytes = found[0] + found[5], found[2] & 0xFFFFFFFF, found[2] >> 43 & 31
    is_freed = (answers[1] != 0) & (address == answers[1] * element_bytes)
    _give_up_if((answers[0] != 0) | is_freed | (rank > 64))
    _put(state, found[1], found[2], answers[2])  # The first have the device, the rank and the type.
    _put_array(state, address, rank, found[3], found[4])


def _put_numpy(state: Pointer, array: Any) -> None:
    """The type counts by its hash, since a byte-swapped one is a new object each time."""
    view, dtype = on_stack(10, DType.INT64), python("PyObject_GetAttr", array, _object("dtype"))
    _put(state, _type_of(dtype), python("PyObject_Hash", dtype))
    _release(dtype)
    _give_up_if(
        python("PyObject_GetBuffer", array, view.integer(), _WITH_STRIDES, result="i32") != 0
    )
    _put(state, view[0] & (view[3] - 1))  # Whether it is aligned.
    _put_array(state, view[0], view[4] >> 32, view[6], view[7])
    python("PyBuffer_Release", view.integer())


@Native
def _describe(value: Any, state_address: Any, depth: Any) -> Any:
    """Append a value to the key, and its arrays' addresses to the bases; or return 0."""
    state, kind = words(state_address), _type_of(value)
    _give_up_if(
        (state[_LENGTH] > _MOST_WORDS - _ROOM)
        | (state[_BASE_COUNT] >= MOST_ARRAYS)
        | (depth > _MOST_DEPTH)
    )
    _put(state, kind)
    with when((kind == _object(int)) | (kind == _object(bool))):
        (overflows := on_stack(1, DType.INT64))[0] = 0
        _put(state, python("PyLong_AsLongLongAndOverflow", value, overflows.integer()))
        leave(select(overflows[0] == 0, traced(1), 0))
    with when(kind == _object(float)):
        _put(state, python("PyFloat_AsDouble", value, result="double").reinterpret("i64"))
        leave(1)
    with when(kind == _object(str)):
        _put(state, python("PyObject_Hash", value))
        leave(1)
    _give_up_if((way := python("PyDict_GetItem", _object(replay.KINDS), kind)) == 0)
    with when(way == _object(replay.BY_IDENTITY)):
        _put(state, value)
        leave(1)
    with when(way == _object(replay.BY_ITEMS)):
        _put(state, count := python("PySequence_Size", value))
        for index in loop(count):
            _give_up_if((item := python("PySequence_GetItem", value, index)) == 0)
            is_described = _describe(item, state_address, depth + 1)
            _release(item)
            _give_up_if(is_described == 0)
        leave(1)
    with when(way == _object(replay.AS_BUFFER)):
        _put_numpy(state, value)
        leave(1)
    with when(_type_of(way) == _object(tuple)):
        _put_tensor(state, value, way)
        leave(1)
    _give_up_if(~_describe_new(_applied(way, value), state))
    return 1


def _describe_new(reference: Any, state: Pointer) -> Any:
    """Whether a new reference, which may be an error's 0, could be described. It is released."""
    is_described = Var(0)
    with when(reference != 0):
        is_described.value = _describe(reference, state.integer(), 0)
        _release(reference)
    return is_described.value != 0


def _put_environment(state: Pointer) -> None:
    """Describe the variables that the settings read, each by a digest of its bytes."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    for name in settings.VARIABLES:
        text = call(
            address_in(library, "getenv"), python("PyBytes_AsString", _object(name.encode()))
        )
        characters, digest = Var(text), Var(0)
        with when(text != 0):
            with repeat_while(lambda: _byte(characters.value) != 0):  # noqa: B023
                digest.value = digest.value * 257 + _byte(characters.value)
                characters.value += 1
        _put(state, digest.value)


def _put_aliases(state: Pointer) -> None:
    """Describe which of the arrays have one address: for each, the last that has its own."""
    for index in loop(FIRST_ARRAY, state[_BASE_COUNT]):
        twin = Var(index)
        for other in loop(index, state[_BASE_COUNT]):
            twin.value = select(state[_BASES + other] == state[_BASES + index], other, twin.value)
        _put(state, twin.value)


def _byte(address: Any) -> Any:
    return convert(emit(Type("i8"), f"load i8, {words(address).address}"), "i64", signed=False)


def _now() -> Any:
    """`time.perf_counter()`."""
    number = python("PyObject_CallNoArgs", _object(time.perf_counter))
    seconds = python("PyFloat_AsDouble", number, result="double")
    _release(number)
    return seconds


def _clock(state: Pointer) -> Pointer:
    return Pointer(DType.FLOAT64, (state + _CLOCK).address)


def _count(state: Pointer, cell: Any, calls: Any) -> None:
    """Add so many calls, and the seconds not yet counted, to a cell of the ledger."""
    now, total = _now(), Pointer.to(DType.FLOAT64, cell + 8)
    words(cell)[0] += calls
    total[0] += now - _clock(state)[0]
    _clock(state)[0] = now


def _bases(state: Pointer, first: int = 0) -> Any:
    """The bases from `first` on, as Python's bytes."""
    start = (state + _BASES + first).integer()
    return python("PyBytes_FromStringAndSize", start, 8 * (state[_BASE_COUNT] - first))


def _borrowed(size: Any) -> Any:
    """`workspace.borrow(size)`, which needs no Python if the last spare block is large enough."""
    spare, block = _object(workspace.spare), Var(0)
    with when((count := python("PyList_Size", spare)) > 0):
        last = python("PyList_GetItem", spare, count - 1)
        with when(python("PyLong_AsLongLong", _item(last, 2)) >= size):
            block.value = _owned(last)
            python("PyList_SetSlice", spare, count - 1, count, 0)
    with when(block.value == 0):
        block.value = _called(_object(workspace.borrow), python("PyLong_FromLongLong", size))
    return block.value


@Native
def _run_calls(route: Any, state_address: Any) -> Any:
    """Run a route's calls. It returns 0 if one raised, or a signal's handler did between two."""
    state, head = (
        words(state_address),
        words(python("PyLong_AsLongLong", _item(route, _field("words")))),
    )
    block, has_failed, index = Var(0), Var(False), Var(0)
    with when(head[0] > 0):
        block.value = _borrowed(head[0])
        with when(block.value == 0):
            leave(0)
        state[_BASES + 1] = python("PyLong_AsLongLong", _item(block.value, 1))
    with repeat_while(lambda: (index.value < head[1]) & ~has_failed.value):
        table, team, cell, calls = (head[2 + 4 * index.value + i] for i in range(4))
        needs_python = Var(1)
        with when(table != 0):
            thread = python("PyEval_SaveThread")
            needs_python.value = walk(table, (state + _BASES).integer(), team)
            python("PyEval_RestoreThread", thread)
        with when(needs_python.value != 0):
            number = python("PyLong_FromLongLong", index.value)
            _release(outcome := _called(_item(route, _field("resume")), number, _bases(state)))
            has_failed.value = outcome == 0
        with when(~has_failed.value):
            _count(state, cell, calls)
        index.value += 1
        with when((index.value < head[1]) & ~has_failed.value):
            has_failed.value = python("PyErr_CheckSignals", result="i32") != 0
    with when(block.value != 0):
        with when(_item(block.value, 3) == _object(True)):
            python("PyList_Append", _object(workspace.spare), block.value)
        _release(block.value)
    return select(has_failed.value, traced(0), 1)


def _field(name: str) -> int:
    return Route._fields.index(name)


@Native
def _follow(route: Any, state_address: Any) -> Any:
    """A route's results. It returns 0 if it could not give them, with or without an error."""
    allocators = _item(route, _field("allocators"))
    made = python("PyTuple_New", count := python("PyTuple_Size", allocators))
    for index in loop(count):
        allocator, result = _item(allocators, index), Var(0)
        for is_absent in branch(allocator == _object(None)):
            result.value = (
                _owned(allocator) if is_absent else python("PyObject_CallNoArgs", allocator)
            )
        python("PyTuple_SetItem", made, index, result.value)
        words(state_address)[_LENGTH] = 0
        with when(~_describe_new(_owned(result.value), words(state_address))):
            _release(made)
            leave(0)
    results, returned = python("PyLong_AsLongLong", _item(route, _field("result_count"))), Var(0)
    with when(_run_calls(route, state_address) != 0):
        for is_one in branch(results < 0):
            returned.value = (
                _owned(_item(made, 0)) if is_one else python("PyTuple_GetSlice", made, 0, results)
            )
    _release(made)
    return returned.value


def _missed(replayer: Any, key: Any, state: Pointer, args: Any, kwargs: Any) -> Any:
    options = select(kwargs != 0, kwargs, _object(None))
    return _called(
        _item(replayer, 1), key, _bases(state, FIRST_ARRAY), _owned(args), _owned(options)
    )


@Native
def _recall(replayer: Any, args: Any, kwargs: Any) -> Any:
    """A call of a replayer."""
    state = on_stack(_KEY + _MOST_WORDS, DType.INT64)
    state[_LENGTH], state[_BASE_COUNT], state[_BASES], state[_BASES + 1] = 0, FIRST_ARRAY, 0, 0
    _clock(state)[0] = _now()
    _put_environment(state)
    has_key, probes = Var(_describe(args, state.integer(), 0) != 0), _item(replayer, 2)
    with when(kwargs != 0):
        has_key.value &= _describe_new(python("PyDict_Items", kwargs), state)
    for index in loop(python("PyTuple_Size", probes)):
        with when((answer := python("PyObject_CallNoArgs", _item(probes, index))) == 0):
            leave(0)
        has_key.value &= _describe_new(answer, state)
    with when(~has_key.value | (state[_LENGTH] + state[_BASE_COUNT] > _MOST_WORDS)):
        leave(_missed(replayer, _owned(_object(None)), state, args, kwargs))
    _put_aliases(state)
    key = python("PyBytes_FromStringAndSize", (state + _KEY).integer(), 8 * state[_LENGTH])
    route = python("PyDict_GetItem", _item(replayer, 0), key)
    with when((route == 0) | (route == _object(None))):
        leave(_missed(replayer, key, state, args, kwargs))
    _release(key)
    results, stock = Var(0), _item(_owned(route), _field("stock"))
    for is_ours in branch(stock == _object(None)):
        if is_ours:
            results.value = _follow(route, state.integer())
        else:
            results.value = python("PyObject_Call", stock, args, kwargs)
            with when(results.value != 0):
                head = words(python("PyLong_AsLongLong", _item(route, _field("words"))))
                _count(state, head[4], 1)
    is_ours = stock == _object(None)
    _release(route)
    with when((results.value == 0) & is_ours):  # The function knows what to do without memory.
        is_lacking = python(
            "PyErr_ExceptionMatches", _object((MemoryError, UnavailableError)), result="i32"
        )
        with when((python("PyErr_Occurred") == 0) | (is_lacking != 0)):
            python("PyErr_Clear")
            leave(_missed(replayer, _owned(_object(None)), state, args, kwargs))
    return results.value


replay.compile_recall = _recall.address
