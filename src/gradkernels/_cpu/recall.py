"""The native code of a replayer (`_core/replay.py`): it looks a call's route up, and follows it.

It is a built-in function written against Python's stable C interface, so errors and Ctrl-C are
Python's own. `keys.py` describes the *state* that its parts pass on.
"""

import time
from typing import Any

from gradkernels._core import replay, workspace
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError, UnavailableError
from gradkernels._core.plan import FIRST_ARRAY
from gradkernels._core.recording import Route
from gradkernels._cpu import keys
from gradkernels._cpu.jit import Pointer, Var, branch, loop, select, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.foreign import Native, leave, python, words
from gradkernels._cpu.jit.objects import called, constant, has_raised, item, owned, release
from gradkernels._cpu.jit.values import traced
from gradkernels._cpu.keys import BASE_COUNT, BASES, CLOCK, LENGTH, describe_new
from gradkernels._cpu.runner import walk

_LEFT_TO_THE_FUNCTION = MemoryError, UnavailableError, InvalidArgumentError
"""The errors of a replay after which the function runs, since it may have another way."""


def _field(route: Any, name: str) -> Any:
    return item(route, Route._fields.index(name))


def _words(route: Any) -> Pointer:
    return words(python("PyLong_AsLongLong", _field(route, "words")))


def now() -> Any:
    """`time.perf_counter()`."""
    number = python("PyObject_CallNoArgs", constant(time.perf_counter))
    seconds = python("PyFloat_AsDouble", number, result="double")
    release(number)
    return seconds


def _clock(state: Pointer) -> Pointer:
    return Pointer(DType.FLOAT64, (state + CLOCK).address)


def _count(state: Pointer, cell: Any, calls: Any) -> None:
    """Add so many calls, and the seconds not yet counted, to a cell of the ledger."""
    end, total = now(), Pointer.to(DType.FLOAT64, cell + 8)
    words(cell)[0] += calls
    total[0] += end - _clock(state)[0]
    _clock(state)[0] = end


def _bases(state: Pointer, first: int = 0) -> Any:
    """The bases from `first` on, as Python's bytes."""
    start = (state + BASES + first).integer()
    return python("PyBytes_FromStringAndSize", start, 8 * (state[BASE_COUNT] - first))


def _borrowed(size: Any) -> Any:
    """`workspace.borrow(size)`, which needs no Python if the last spare block is large enough."""
    spare, block = constant(workspace.spare), Var(0)
    with when((count := python("PyList_Size", spare)) > 0):
        last = python("PyList_GetItem", spare, count - 1)
        with when(python("PyLong_AsLongLong", item(last, 2)) >= size):
            block.value = owned(last)
            python("PyList_SetSlice", spare, count - 1, count, 0)
    with when(block.value == 0):
        block.value = called(constant(workspace.borrow), python("PyLong_FromLongLong", size))
    return block.value


@Native
def _run_calls(route: Any, state_address: Any) -> Any:
    """Run a route's calls. It returns 0 if one raised, or a signal's handler did between two."""
    state, head = words(state_address), _words(route)
    block, has_failed, index = Var(0), Var(False), Var(0)
    with when(head[0] > 0):
        block.value = _borrowed(head[0])
        with when(block.value == 0):
            leave(0)
        state[BASES + 1] = python("PyLong_AsLongLong", item(block.value, 1))
    with repeat_while(lambda: (index.value < head[1]) & ~has_failed.value):
        table, team, cell, calls = (head[2 + 4 * index.value + i] for i in range(4))
        needs_python = Var(1)
        with when(table != 0):
            thread = python("PyEval_SaveThread")
            needs_python.value = walk(table, (state + BASES).integer(), team)
            python("PyEval_RestoreThread", thread)
        with when(needs_python.value != 0):
            number = python("PyLong_FromLongLong", index.value)
            release(outcome := called(_field(route, "resume"), number, _bases(state)))
            has_failed.value = outcome == 0
        with when(~has_failed.value):
            _count(state, cell, calls)
        index.value += 1
        with when((index.value < head[1]) & ~has_failed.value):
            has_failed.value = python("PyErr_CheckSignals", result="i32") != 0
    with when(block.value != 0):
        with when(item(block.value, 3) == constant(True)):
            python("PyList_Append", constant(workspace.spare), block.value)
        release(block.value)
    return select(has_failed.value, traced(0), 1)


@Native
def _follow(route: Any, state_address: Any) -> Any:
    """A route's results. It returns 0 if it could not give them, with or without an error."""
    allocators = _field(route, "allocators")
    made = python("PyTuple_New", count := python("PyTuple_Size", allocators))
    for index in loop(count):
        allocator, result = item(allocators, index), Var(0)
        for is_absent in branch(allocator == constant(None)):
            result.value = (
                owned(allocator) if is_absent else python("PyObject_CallNoArgs", allocator)
            )
        python("PyTuple_SetItem", made, index, result.value)
        words(state_address)[LENGTH] = 0  # It is described only to add its address to the bases.
        with when(~describe_new(owned(result.value), words(state_address))):
            release(made)
            leave(0)
    results, returned = python("PyLong_AsLongLong", _field(route, "result_count")), Var(0)
    with when(_run_calls(route, state_address) != 0):
        for is_one in branch(results < 0):
            returned.value = (
                owned(item(made, 0)) if is_one else python("PyTuple_GetSlice", made, 0, results)
            )
    release(made)
    return returned.value


def _missed(replayer: Any, key: Any, state: Pointer, args: Any, kwargs: Any) -> Any:
    """The result of the replayer's `miss`, which takes over the reference to the key."""
    options = select(kwargs != 0, kwargs, constant(None))
    return called(item(replayer, 1), key, _bases(state, FIRST_ARRAY), owned(args), owned(options))


@Native
def _recall(replayer: Any, args: Any, kwargs: Any) -> Any:
    """A call of a replayer."""
    state = keys.new_state()
    _clock(state)[0] = now()
    with when((key := keys.make(state, args, kwargs, item(replayer, 2))) == 0):
        leave(0)
    route = python("PyDict_GetItem", item(replayer, 0), key)
    with when((route == 0) | (route == constant(None))):
        leave(_missed(replayer, key, state, args, kwargs))
    release(key)
    stock = _field(owned(route), "stock")  # Another thread may forget the route while it runs.
    with when(stock != constant(None)):
        with when((results := python("PyObject_Call", stock, args, kwargs)) != 0):
            _count(state, _words(route)[4], 1)
        release(route)
        leave(results)
    results = _follow(route, state.integer())
    release(route)
    with when(results == 0):
        with when((python("PyErr_Occurred") == 0) | has_raised(*_LEFT_TO_THE_FUNCTION)):
            python("PyErr_Clear")
            leave(_missed(replayer, owned(constant(None)), state, args, kwargs))
    return results


replay.compile_recall = _recall.address
