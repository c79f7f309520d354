"""A *replayer* stands for a Python function, and repeats its calls without running any Python.

Native code makes a *key* of each call's arguments, with every array's shape, strides and type but
not its address (`_cpu/keys.py`). If a route (`recording.py`) is stored under that key, it allocates
the results and runs the route's plans (`_cpu/recall.py`). Otherwise the function runs, with a
`Recorder` that makes the route.
"""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradkernels._core import dispatch, recording, settings, workspace
from gradkernels._core.arrays import Allocator
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.errors import UnavailableError
from gradkernels._core.optional import is_tensor, loaded_torch
from gradkernels._core.recording import Recorder, Route

BY_ITEMS, BY_IDENTITY, AS_BUFFER = object(), object(), object()

KINDS: dict[type, Any] = {
    list: BY_ITEMS,
    tuple: BY_ITEMS,
    type(None): BY_IDENTITY,
    np.ndarray: AS_BUFFER,
}
"""The way in which a key describes the values of each type, besides numbers and strings.

It is one of the three above, a function whose result is described instead, or a `TensorKind`. A
call with a value of another type has no key.
"""


class TensorKind(NamedTuple):
    """The functions that describe a class of tensors. Native code reads them by their order."""

    exchange_api: Any
    """A capsule with DLPack's table of C functions, which give the address, axes and type."""
    is_neg: Callable[[Any], bool]
    storage_offset: Callable[[Any], int]
    requires_grad: Callable[[Any], bool]


def _learn(value: Any) -> None:
    """Enter the types of a value and of its items in `KINDS`, as far as a key can describe them."""
    kind = type(value)
    if isinstance(value, (list, tuple)):
        KINDS.setdefault(kind, BY_ITEMS)
        for item in value:
            _learn(item)
    elif is_tensor(value) and kind.__torch_dispatch__ is loaded_torch().Tensor.__torch_dispatch__:
        questions = kind.is_neg, kind.storage_offset, kind.requires_grad.__get__
        KINDS.setdefault(kind, TensorKind(kind.__dlpack_c_exchange_api__, *questions))


Function: TypeAlias = Callable[..., Any]
"""A replayer's function. It takes a `Recorder`, and then the call's arguments."""


class Routes(dict[bytes, Route | None]):
    """The routes of one replayer, by key. None stands for a key that was seen and has none."""

    waits = False
    """Whether only the second call with a key is recorded."""


class _Replayer(NamedTuple):
    """The `self` of a replayer. Native code reads the fields by their order."""

    routes: Routes
    miss: Callable[..., Any]
    """Runs a call that has no route, given its key, its arrays' addresses, and its arguments."""
    probes: tuple[Callable[[], Any], ...]
    """Functions whose results are a part of each key."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run a call while there is no native code."""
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
"""Gives the address of the native function. The CPU's back end sets it when that is imported, so
a program that plans no call on the CPU does not load the compiler for it."""

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
"""Whether Python has its global lock, which guards the lists and routes that native code reads."""

_every: weakref.WeakValueDictionary[int, Routes] = weakref.WeakValueDictionary()


_MOST_RECORDED_CALLS = 4 * KEPT_CALLS
"""The calls of the kernels that all routes may have together. Each keeps a plan of some KiB."""
_recorded_calls = 0


def forget_routes() -> None:
    """Drop the routes of all replayers."""
    global _recorded_calls
    _recorded_calls = 0
    for reference in _every.valuerefs():  # A copy, since another thread may be adding one.
        if routes := reference():
            routes.clear()


dispatch.on_forgetting.append(forget_routes)
if hasattr(os, "register_at_fork"):  # A child has other threads, and a ledger of its own.
    os.register_at_fork(after_in_child=forget_routes)


def _miss(
    routes: Routes, function: Function, key: bytes | None, addresses: bytes, args: Any, kwargs: Any
) -> Any:
    """Run a call that has no route, and make one if it has a key."""
    global _recorded_calls
    is_recording, kwargs = key is not None and (key in routes or not routes.waits), kwargs or {}
    recorder = Recorder(array("q", addresses), is_recording)
    results = function(recorder, *args, **kwargs)
    if key is None:
        _learn([*args, *kwargs.values()])
        if compile_recall and _HAS_GIL and _method.function == _IN_PYTHON:
            with contextlib.suppress(UnavailableError, MemoryError):
                _method.function = compile_recall()
    else:
        _learn(results)
        if len(routes) >= KEPT_CALLS:
            routes.clear()
        if _recorded_calls >= _MOST_RECORDED_CALLS:
            forget_routes()
        routes[key] = route = recorder.route(results) if is_recording else None
        _recorded_calls += recorder.call_count if route and not route.stock else 0
    return results


CALLED_FROM_NATIVE = _Replayer.__call__, _miss, recording.resume, workspace.borrow, Allocator.array
"""The Python functions that a replayer calls. A tracer of Python must be told to keep out."""


def replayer(
    function: Function, *probes: Callable[[], Any], waits: bool = False
) -> Callable[..., Any]:
    """A built-in function that is `function` without its recorder, and is native on repeated calls.

    What `function` does may depend on its arguments but for their arrays' values, on the library's
    settings, and on what the `probes` return. One that `waits` records only a call that recurs.
    """
    routes = Routes()
    _every[id(routes)], routes.waits = routes, waits
    choices = (functools.partial(settings.chosen.get, name) for name in settings.chosen)
    own = _Replayer(routes, functools.partial(_miss, routes, function), (*choices, *probes))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    made: Callable[..., Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(_method), own, None
    )
    return made
