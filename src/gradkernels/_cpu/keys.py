"""Native code that makes a call's key, under which a replayer (`_core/replay.py`) finds a route.

A key is 64-bit words that describe the arguments and the settings. Tensors are read through
DLPack's exchange functions, and NumPy's arrays as buffers. The key grows in the call's *state*,
words on the stack that also collect the arrays' addresses as *bases* (`_core/recording.py`).
"""

import ctypes
import sys
from typing import Any

from gradkernels._core import replay, settings
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import FIRST_ARRAY
from gradkernels._core.recording import MOST_ARRAYS
from gradkernels._cpu.jit import Pointer, Var, branch, convert, loop, on_stack, select, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.foreign import Native, address_in, call, leave, python, words
from gradkernels._cpu.jit.objects import (
    applied,
    constant,
    has_raised,
    item,
    owned,
    release,
    type_of,
)
from gradkernels._cpu.jit.values import Type, emit, traced

_MOST_WORDS = 12 * MOST_ARRAYS
"""The longest key. A tensor of five axes takes 14 words."""

_MOST_DEPTH = 4
"""The most lists and tuples around a value."""

_ROOM = 160
"""The words that one value may add to a key: enough for NumPy's 64 axes."""

CLOCK, LENGTH, BASE_COUNT, BASES = range(4)
KEY = BASES + FIRST_ARRAY + MOST_ARRAYS
"""Where a state's parts start: a time, the key's length, the bases' number, those, the key."""

_WITH_STRIDES = 0x18
"""Python's `PyBUF_STRIDES`."""

_DESCRIBING_FUNCTION = 5
"""The word of DLPack's exchange table that has `dltensor_from_py_object_no_sync`."""


def _put(state: Pointer, *values: Any) -> None:
    """Append words to the key."""
    for index, value in enumerate(values):
        state[KEY + state[LENGTH] + index] = value
    state[LENGTH] += len(values)


def _put_array(state: Pointer, address: Any, rank: Any, shape: Any, strides: Any) -> None:
    """Describe an array's axes, and note its address. One with elements must have memory."""
    elements = Var(1)
    _put(state, rank)
    for axis in loop(rank):
        _put(state, words(shape)[axis], words(strides)[axis])
        elements.value *= words(shape)[axis]
    with when((address == 0) & (elements.value != 0)):
        leave(0)
    state[BASES + state[BASE_COUNT]] = select(elements.value != 0, address, 0)
    state[BASE_COUNT] += 1


def _give_up_if(has_failed: Any) -> None:
    """Return 0, so that the call has no key. Of the exceptions, only Ctrl-C and its like stay."""
    with when(has_failed):
        with when(has_raised(Exception)):
            python("PyErr_Clear")
        leave(0)


def _put_tensor(state: Pointer, tensor: Any, kind: Any) -> None:
    """Describe a tensor by its `TensorKind`, unless its values are not those at its address."""
    capsule, found = item(kind, 0), on_stack(6, DType.INT64)
    table = python("PyCapsule_GetPointer", capsule, python("PyCapsule_GetName", capsule))
    _give_up_if(
        call(words(table)[_DESCRIBING_FUNCTION], tensor, found.integer(), result="i32") != 0
    )
    answers = []
    for method in range(1, len(replay.TensorKind._fields)):
        _give_up_if((answer := applied(item(kind, method), tensor)) == 0)
        answers.append(python("PyLong_AsLongLong", answer))
        release(answer)
        _give_up_if(answers[-1] < 0)
    is_negated, offset, requires_grad = answers
    # A `DLTensor`'s words: data, device, rank and type, shape, strides, offset in bytes.
    address, rank, element_bytes = found[0] + found[5], found[2] & 0xFFFFFFFF, found[2] >> 43 & 31
    is_freed = (offset != 0) & (address == offset * element_bytes)
    _give_up_if((is_negated != 0) | is_freed | (rank > 64))
    _put(state, found[1], found[2], requires_grad)
    _put_array(state, address, rank, found[3], found[4])


def _put_numpy(state: Pointer, array: Any) -> None:
    """Describe an array. Its type counts by its hash: a byte-swapped one is new each time."""
    view, dtype = on_stack(10, DType.INT64), python("PyObject_GetAttr", array, constant("dtype"))
    _put(state, type_of(dtype), python("PyObject_Hash", dtype))
    release(dtype)
    _give_up_if(
        python("PyObject_GetBuffer", array, view.integer(), _WITH_STRIDES, result="i32") != 0
    )
    # A `Py_buffer` has the address in word 0, the item's size in 3, the rank in 4, then the axes.
    _put(state, view[0] & (view[3] - 1))  # Whether it is aligned.
    _put_array(state, view[0], view[4] >> 32, view[6], view[7])
    python("PyBuffer_Release", view.integer())


@Native
def _describe(value: Any, state_address: Any, depth: Any) -> Any:
    """Append a value to the key, and its arrays' addresses to the bases; or return 0."""
    state, kind = words(state_address), type_of(value)
    _give_up_if(
        (state[LENGTH] > _MOST_WORDS - _ROOM)
        | (state[BASE_COUNT] >= MOST_ARRAYS)
        | (depth > _MOST_DEPTH)
    )
    _put(state, kind)
    with when((kind == constant(int)) | (kind == constant(bool))):
        (overflows := on_stack(1, DType.INT64))[0] = 0
        _put(state, python("PyLong_AsLongLongAndOverflow", value, overflows.integer()))
        leave(select(overflows[0] == 0, traced(1), 0))
    with when(kind == constant(float)):
        _put(state, python("PyFloat_AsDouble", value, result="double").reinterpret("i64"))
        leave(1)
    with when(kind == constant(str)):
        _put(state, python("PyObject_Hash", value))
        leave(1)
    _give_up_if((way := python("PyDict_GetItem", constant(replay.KINDS), kind)) == 0)
    with when(way == constant(replay.BY_IDENTITY)):
        _put(state, value)
        leave(1)
    with when(way == constant(replay.BY_ITEMS)):
        _put(state, count := python("PySequence_Size", value))
        for index in loop(count):
            _give_up_if((entry := python("PySequence_GetItem", value, index)) == 0)
            is_described = _describe(entry, state_address, depth + 1)
            release(entry)
            _give_up_if(is_described == 0)
        leave(1)
    with when(way == constant(replay.AS_BUFFER)):
        _put_numpy(state, value)
        leave(1)
    with when(type_of(way) == constant(replay.TensorKind)):
        _put_tensor(state, value, way)
        leave(1)
    _give_up_if(~describe_new(applied(way, value), state))
    return 1


def describe_new(reference: Any, state: Pointer) -> Any:
    """Whether a new reference, which may be an error's 0, could be described. It is released."""
    is_described = Var(0)
    with when(reference != 0):
        is_described.value = _describe(reference, state.integer(), 0)
        release(reference)
    return is_described.value != 0


def _put_environment(state: Pointer) -> None:
    """Describe the variables that the settings read, each by a digest of its bytes."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    for name in settings.VARIABLES:
        text = call(
            address_in(library, "getenv"), python("PyBytes_AsString", constant(name.encode()))
        )
        characters, digest = Var(text), Var(0)
        with when(text != 0):
            with repeat_while(lambda: _byte(characters.value) != 0):  # noqa: B023
                digest.value = digest.value * 257 + _byte(characters.value)
                characters.value += 1
        _put(state, digest.value)


def _put_aliases(state: Pointer) -> None:
    """Describe which of the arrays have one address: for each, the last that has its own."""
    for index in loop(FIRST_ARRAY, state[BASE_COUNT]):
        twin = Var(index)
        for other in loop(index, state[BASE_COUNT]):
            twin.value = select(state[BASES + other] == state[BASES + index], other, twin.value)
        _put(state, twin.value)


def _byte(address: Any) -> Any:
    return convert(emit(Type("i8"), f"load i8, {words(address).address}"), "i64", signed=False)


def new_state() -> Pointer:
    """A state with an empty key, and with no bases but the first two."""
    state = on_stack(KEY + _MOST_WORDS, DType.INT64)
    state[LENGTH], state[BASE_COUNT], state[BASES], state[BASES + 1] = 0, FIRST_ARRAY, 0, 0
    return state


def make(state: Pointer, args: Any, kwargs: Any, probes: Any) -> Any:
    """A call's key as Python's bytes, or None if it has none; 0 if something has raised."""
    _put_environment(state)
    has_key = Var(_describe(args, state.integer(), 0) != 0)
    with when(has_key.value & (kwargs != 0)):
        has_key.value = describe_new(python("PyDict_Items", kwargs), state)
    for index in loop(python("PyTuple_Size", probes)):
        with when(has_key.value):
            has_key.value = describe_new(python("PyObject_CallNoArgs", item(probes, index)), state)
    key = Var(0)
    for fits in branch(has_key.value & (state[LENGTH] + state[BASE_COUNT] <= _MOST_WORDS)):
        if fits:
            _put_aliases(state)
            start = (state + KEY).integer()
            key.value = python("PyBytes_FromStringAndSize", start, 8 * state[LENGTH])
        else:
            with when(python("PyErr_Occurred") == 0):
                key.value = owned(constant(None))
    return key.value
