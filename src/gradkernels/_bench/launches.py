"""Timing the kernels' parallel loops, for the share of a step that runs on one thread.

The timer is native code. One in Python would add about as much serial time as there is to measure.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._core.settings import get_num_threads
from gradkernels._cpu import recall, teams
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.jit.foreign import Native, call, linked, python, words

_fork, _seconds = ctypes.c_int64(), ctypes.c_double()
"""The team's own `fork`, and the time spent in it."""


def _now() -> Any:
    """The time, for code that may not hold Python's lock."""
    state = python("PyGILState_Ensure", result="i32")
    seconds = recall.now()
    python("PyGILState_Release", state)
    return seconds


@Native
def _timed_fork(first: Any, second: Any, third: Any, fourth: Any) -> None:
    total, start = Pointer.to(DType.FLOAT64, linked(ctypes.addressof(_seconds))), _now()
    call(words(linked(ctypes.addressof(_fork)))[0], first, second, third, fourth)
    total[0] += _now() - start


@contextlib.contextmanager
def parallel_seconds() -> Iterator[ctypes.c_double]:
    """A sum of the seconds of this thread's launches on several threads, while the block runs."""
    team = teams.team_for(get_num_threads(), get_num_threads())
    _fork.value, _seconds.value, team.fork = team.fork, 0, _timed_fork.address()
    try:
        yield _seconds
    finally:
        team.fork = _fork.value
