"""Running a call again without its Python: only the addresses differ from last time.

A *replayer* stands for a Python function. Native code (`_cpu/recall.py`) makes a key of each call's
arguments, with every array's shape, strides and type, and looks a `Route` up under it. If there is
one, it allocates the results and runs the route's plans. Otherwise the function runs, with a
`Recorder` that makes the route.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from gradkernels._core import dispatch, layouts, ledger, settings, workspace
from gradkernels._core.arrays import Allocator, Array, Form, operand
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import UnavailableError
from gradkernels._core.optional import is_tensor, loaded_torch
from gradkernels._core.plan import ABSENT, FIRST_ARRAY, WORKSPACE, Location

MOST_ARRAYS = 256
"""The most arrays among the arguments and the results of a call that can be replayed."""

_LARGEST_SHARED_ARENA = 32 << 20
"""The most bytes of arrays between a route's calls that lie in the workspace, which is kept."""

BY_ITEMS, BY_IDENTITY, AS_BUFFER = object(), object(), object()

KINDS: dict[type, Any] = {
    list: BY_ITEMS,
    tuple: BY_ITEMS,
    type(None): BY_IDENTITY,
    np.ndarray: AS_BUFFER,
}
"""How a key describes the values of each type besides numbers and strings: in one of those ways, by
a function's result, or for tensors by a tuple of functions. A call with another type has no key."""


class Route(NamedTuple):
    """What a replayer does for one key. Native code reads the fields by their order."""

    words: int
    """The address of the workspace's size and the number of calls, and then for each call of its
    table, its team, its `ledger.cell`, and what it adds to the count there."""
    stock: Callable[..., Any] | None
    """If set, it takes the call instead, and its time goes to the one cell in `words`."""
    allocators: tuple[Callable[[], Array] | None, ...]
    """For each result, and then perhaps for the *arena*, which holds the arrays between calls."""
    result_count: int
    """-1 for one array that is not in a tuple."""
    resume: Callable[[int, bytes], None] | None
    """Runs a call that has no table, or whose table objected, given its index and the bases."""
    owned: Any
    """The memory that `words` leads to."""


class _Recorded(NamedTuple):
    binding: dispatch.Binding
    slots: list[int | None]
    """For each of the plan's slots, an index among the recorder's arrays."""
    account: ledger.Account | None
    is_first: bool
    """Whether it is the first call under its account, and so counts."""


class _Life:
    """An array that a call has made: its bytes, and the numbers of the first and last to use it."""

    def __init__(self, size: int, first: int) -> None:
        self.size, self.first, self.last = size, first, first


class Recorder:
    """Runs the calls of a replayer's function, which must change no array in any other way."""

    def __init__(self, arguments: Sequence[int] = (), is_recording: bool = False) -> None:
        self.maker: Callable[[Allocator, bool], Callable[[], Array]] = lambda it, _: it.maker()
        """What allocates a result in a replay; or, if told so, an arena."""
        self.keep: Callable[[Hashable, int], Any] | None = None
        """Gives memory that outlasts the call, as `FilterCache.item` does."""
        self._arguments = len(arguments)
        self._live = {address: index for index, address in enumerate(arguments) if address}
        """The index of the array at each address. The arguments come first. If two of them have
        one address, the key says so, and either will do."""
        self.is_recording = is_recording
        """Whether a replay could do all that has been done so far."""
        self._made: list[_Life] = []
        self._alive: dict[int, Array] = {}
        self._calls: list[_Recorded] = []
        self._account: ledger.Account | None = None
        self._is_first = False
        self._stock: Callable[..., Any] | None = None

    def count_as(self, account: ledger.Account) -> None:
        """In a replay, count the calls that follow as one call under `account`."""
        self._account, self._is_first = account, True

    def fall_back(
        self, stock: Callable[..., Any] | None, account: ledger.Account | None = None
    ) -> None:
        """If the calls cannot be replayed, let a replay call `stock` with its arguments instead."""
        self._stock, self._account = stock, account

    def give_up(self) -> None:
        """Note that the function has done something that a replay could not."""
        self.is_recording = False

    def run(self, call: Call[Any], channels_last: bool, *dtypes: Any) -> Any:
        """Run a call on the CPU, with results of the given layout and torch types."""
        forms = tuple(
            port
            and layouts.dense_form(port.shape, port.order(channels_last), DType.of_torch(it), "cpu")
            for port, it in zip(call.problem.results, dtypes, strict=True)
        )
        binding = call.bind(outs=forms)
        addresses = call.addresses()
        results = [None] * len(forms)
        for index, form in enumerate(forms):
            if form:
                results[index], addresses[len(call.inputs) + index] = Allocator(form)()
        return self._run(
            call, binding, addresses, results[0] if len(forms) == 1 else tuple(results)
        )

    def run_as_it_is(self, call: Call[Any], is_in_place: bool = False) -> Any:
        """Run a call. Its results are new arrays, unless it changes arguments `is_in_place`."""
        return self._run(call, *call.prepare(), is_in_place)

    def _run(
        self,
        call: Call[Any],
        binding: dispatch.Binding,
        addresses: list[int],
        results: Any,
        is_in_place: bool = False,
    ) -> Any:
        binding.run(addresses)
        if not self.is_recording:
            return results
        number, listed = len(self._calls), _listed(results)
        arrays: Any = *(it and it.array for it in call.inputs), *listed
        slots: list[int | None] = []
        for slot, (given, address) in enumerate(zip(arrays, addresses, strict=True)):
            if given is None or not given.nbytes:
                slots.append(None)
                continue
            if slot >= len(call.inputs) and not is_in_place:
                self._live[address], self._alive[address] = self._arguments + len(self._made), given
                self._made.append(_Life(given.nbytes, number))
            slots.append(index := self._live.get(address))
            if index is None:
                self.give_up()
            elif index >= self._arguments:
                self._made[index - self._arguments].last = number
        self._calls.append(_Recorded(binding, slots, self._account, self._is_first))
        self._is_first = False
        return results

    def keep_only(self, arrays: Sequence[Array]) -> None:
        """Let go of all that the calls have made but `arrays`, since nothing else is read again."""
        for address in self._alive.keys() - {it.data_ptr() for it in arrays}:
            del self._alive[address], self._live[address]

    def route(self, returned: Any) -> Route | None:
        """The route of the function that gave `returned`; None if it has to run every time."""
        if self.is_recording and self._calls and (route := self._own_route(returned)):
            return route
        words = array("q", [0, 1, 0, 0, ledger.cell(self._account), 1])
        return self._stock and Route(words.buffer_info()[0], self._stock, (), 0, None, words)

    def _own_route(self, returned: Any) -> Route | None:
        results = [
            it if it is None else operand("result", it, "int64" in str(it.dtype))
            for it in _listed(returned)
        ]
        places = {index: (FIRST_ARRAY + index, 0) for index in range(self._arguments)}
        base = FIRST_ARRAY + self._arguments
        for result in filter(None, results):
            if result.form.nbytes:
                index = self._live.get(result.address("result"), 0)
                if (
                    index in places
                    or self._made[index - self._arguments].size != result.form.nbytes
                ):
                    return None
                places[index] = base, 0
            base += 1
        if base >= MOST_ARRAYS:
            return None
        allocators = [self.maker(Allocator(it.form), False) if it else None for it in results]
        between = {i: it for i, it in enumerate(self._made, self._arguments) if i not in places}
        offsets, size = _packed(between)
        plans = [it.binding.plan for it in self._calls]
        start = workspace.whole_lines(
            max(it.workspace_bytes * hasattr(it, "table") for it in plans)
        )
        if size <= _LARGEST_SHARED_ARENA:
            places |= {index: (WORKSPACE[0], start + it) for index, it in offsets.items()}
        else:
            places |= {index: (base, offset) for index, offset in offsets.items()}
            arena, size = Form((size,), (1,), DType.HIFLOAT8, "cpu"), 0
            allocators.append(self.maker(Allocator(arena), True))
        count = len(results) if isinstance(returned, tuple) else -1
        owned, calls = self._table(places, start + size)
        resume = functools.partial(_resume, calls)
        return Route(owned[0].buffer_info()[0], None, tuple(allocators), count, resume, owned)

    def _table(self, places: dict[int, Location], size: int) -> tuple[list[Any], list[Any]]:
        """A route's words with all that they lead to, and each call's binding and arrays."""
        words = array("q", [size, len(self._calls)])
        calls, owned = [], [words]
        for number, (binding, slots, account, is_first) in enumerate(self._calls):
            located = [ABSENT if index is None else places[index] for index in slots]
            calls.append((binding, located))
            plan, table, team = cast("Any", binding.plan), 0, 0
            if hasattr(plan, "table"):
                keep = self.keep and functools.partial(_kept, self.keep, number, owned)
                owned.append(plan.table([ABSENT, WORKSPACE, *located], keep))
                table, team = owned[-1].buffer_info()[0], ctypes.addressof(plan.team())
            words.extend([table, team, ledger.cell(account), is_first])
        return owned, calls


def _kept(keep: Any, number: int, owned: list[Any], key: Hashable, size: int) -> int | None:
    owned.append(memory := keep((number, key), size))
    return None if memory is None else int(memory.ctypes.data)


def _resume(calls: Sequence[Any], index: int, bases: bytes) -> None:
    (binding, located), known = calls[index], array("q", bases)
    again = binding.fallback if binding.plan.fallback else binding
    again.run([known[base] + offset for base, offset in located])


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _packed(lives: dict[int, _Life]) -> tuple[dict[int, int], int]:
    """The offset of each array in an arena, and that arena's size. The largest are placed first.

    Two whose lives do not overlap may share memory.
    """
    spans: dict[int, tuple[int, int]] = {}
    for index, life in sorted(lives.items(), key=lambda item: -item[1].size):
        offset, size = 0, workspace.whole_lines(life.size)
        meeting = [i for i in spans if lives[i].first <= life.last and life.first <= lives[i].last]
        for start, end in sorted(map(spans.__getitem__, meeting)):
            offset = offset if offset + size <= start else max(offset, end)
        spans[index] = offset, offset + size
    size = max((end for _, end in spans.values()), default=0)
    return {index: start for index, (start, _) in spans.items()}, size


def _learn(value: Any) -> None:
    """Enter the types of a value and of its items in `KINDS`, as far as a key can describe them."""
    kind = type(value)
    if isinstance(value, (list, tuple)):
        KINDS.setdefault(kind, BY_ITEMS)
        for item in value:
            _learn(item)
    elif is_tensor(value) and kind.__torch_dispatch__ is loaded_torch().Tensor.__torch_dispatch__:
        questions = kind.is_neg, kind.storage_offset, kind.requires_grad.__get__
        KINDS.setdefault(kind, (kind.__dlpack_c_exchange_api__, *questions))


Function: TypeAlias = Callable[..., Any]
"""A replayer's function. It takes a `Recorder`, and then the call's arguments."""


class Routes(dict[bytes, Route | None]):
    """The routes of one replayer, by key. None stands for a key that was seen and has none."""

    waits = False
    """Whether only the second call with a key is recorded."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


class _Replayer(NamedTuple):
    """The `self` of a replayer. Native code reads the fields by their order."""

    routes: Routes
    miss: Callable[..., Any]
    """Runs a call that has no route, given its key, its arrays' addresses, and its arguments."""
    probes: tuple[Callable[[], Any], ...]
    """Their results are a part of each key."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.miss(None, b"", args, kwargs)


class _Method(ctypes.Structure):
    """Python's `PyMethodDef`. All replayers share one, so that all become native at once."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_TAKES_TUPLE_AND_DICT = 3
_IN_PYTHON = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p).value
_method = _Method(b"replayer", _IN_PYTHON, _TAKES_TUPLE_AND_DICT)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_method))  # Replayers may outlive this module.

compile_recall: Callable[[], int] | None = None
"""Gives the address of the native function. The CPU's back end sets it when that is imported."""

_every: weakref.WeakSet[Routes] = weakref.WeakSet()


def forget_routes() -> None:
    """Drop the routes of all replayers."""
    for routes in list(_every):
        routes.clear()


dispatch.on_forgetting.append(forget_routes)
if hasattr(os, "register_at_fork"):  # A child has other threads, and a ledger of its own.
    os.register_at_fork(after_in_child=forget_routes)


def _miss(
    routes: Routes, function: Function, key: bytes | None, addresses: bytes, args: Any, kwargs: Any
) -> Any:
    """Run a call that has no route, and make one."""
    is_recording, kwargs = key is not None and (key in routes or not routes.waits), kwargs or {}
    recorder = Recorder(array("q", addresses), is_recording)
    results = function(recorder, *args, **kwargs)
    if key is None:
        _learn([*args, *kwargs.values()])
        if compile_recall and _method.function == _IN_PYTHON:
            with contextlib.suppress(UnavailableError):
                _method.function = compile_recall()
    else:
        _learn(results)
        if len(routes) >= KEPT_CALLS:
            routes.clear()
        routes[key] = recorder.route(results) if is_recording else None
    return results


CALLED_FROM_NATIVE = _Replayer.__call__, _miss, _resume, workspace.borrow, Allocator.array
"""The Python functions that a replayer calls. A tracer of Python must be told to keep out."""


def replayer(
    function: Function, *probes: Callable[[], Any], waits: bool = False
) -> Callable[..., Any]:
    """A built-in function that is `function` without its recorder, and is native on repeated calls.

    What `function` does may depend on its arguments but for their arrays' values, on the library's
    settings, and on what the `probes` return. One that `waits` records only a call that recurs.
    """
    _every.add(routes := Routes())
    routes.waits = waits
    choices = (functools.partial(settings.chosen.get, name) for name in settings.chosen)
    own = _Replayer(routes, functools.partial(_miss, routes, function), (*choices, *probes))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    made: Callable[..., Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(_method), own, None
    )
    return made
