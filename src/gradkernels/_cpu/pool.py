"""The library's own threads, for when PyTorch's cannot be used. They wait and wake in native code.

All callers share the helpers. Each helper has a mailbox: one word that says whether it is idle or
asleep, or holds the frame of the launch that it has been offered or is working on. A caller offers
its frame to as many free helpers as it needs, and works on it itself. Then it takes back the offers
that nobody has taken up, so a helper that is slow to wake delays nothing.
"""

import contextlib
import ctypes
import os
import threading
from typing import Any

from gradkernels._core import cores
from gradkernels._cpu import openmp, threads
from gradkernels._cpu.jit import Pointer, Var, branch, loop, when
from gradkernels._cpu.jit.control import repeat_while
from gradkernels._cpu.jit.foreign import (
    Native,
    call,
    exchange_if,
    load_atomically,
    pause,
    python,
    store_atomically,
    words,
)
from gradkernels._cpu.kernel import Frame

_IDLE, _ASLEEP = 0, 1
_TAKEN = 2
"""Added to a frame's address in a mailbox, once the helper has begun to work on it."""

_LINE = 16
"""The words of a mailbox and of the pool's head, so that no two share a cache line."""

_LOCK = 1
"""The word that has a mailbox's lock, on which its helper sleeps. The head's is never released."""

_MOST_HELPERS = 1023

_PAUSES = 2000
"""How long a thread spins before it sleeps: about 50 µs, longer than Python takes between calls."""

_NAP_MICROSECONDS = 50


def _mailbox(pool: Any, helper: int) -> Pointer:
    return words(pool) + _LINE * (1 + helper)


@Native
def _serve(address: Any) -> None:
    """A helper's whole life."""
    mailbox = words(address)
    with repeat_while(lambda: True):
        waited = Var(0)
        with repeat_while(lambda: (load_atomically(mailbox) == _IDLE) & (waited.value < _PAUSES)):
            pause()
            waited.value += 1
        with when(exchange_if(mailbox, _IDLE, _ASLEEP)):
            python("PyThread_acquire_lock", mailbox[_LOCK], 1, result="i32")
        with when((frame := load_atomically(mailbox)) > _ASLEEP):
            with when(exchange_if(mailbox, frame, frame + _TAKEN)):
                call(words(frame)[int(Frame.KERNEL)], frame)
                store_atomically(mailbox, _IDLE)


@Native
def run_together(kernel: Any, frame: Any, _count: Any, pool: Any) -> None:
    """Call `kernel(frame)` on this thread and on free helpers, and wait for those that began.

    Its parameters are those of `GOMP_parallel`, but the frame says how many helpers to ask.
    """
    wanted, asked = Var(words(frame)[int(Frame.WORKERS)] - 1), Var(0)
    with repeat_while(lambda: (wanted.value > 0) & (asked.value < load_atomically(words(pool)))):
        mailbox = _mailbox(pool, asked.value)
        for state in _IDLE, _ASLEEP:
            with when(exchange_if(mailbox, state, frame)):
                wanted.value -= 1
                if state == _ASLEEP:
                    python("PyThread_release_lock", mailbox[_LOCK])
        asked.value += 1
    call(kernel, frame)
    for helper in loop(asked.value):
        mailbox, waited = _mailbox(pool, helper), Var(0)
        exchange_if(mailbox, frame, _IDLE)
        with repeat_while(lambda: load_atomically(mailbox) == frame + _TAKEN):  # noqa: B023
            waited.value += 1
            for has_spun in branch(waited.value > _PAUSES):
                if has_spun:
                    python("PyThread_acquire_lock_timed", words(pool)[_LOCK], _NAP_MICROSECONDS, 0)
                else:
                    pause()


def _python(name: str, *arguments: int) -> int:
    """Call a function of Python's C interface now, and not from a trace."""
    kinds = [ctypes.c_void_p] * len(arguments)
    return int(
        ctypes.PYFUNCTYPE(ctypes.c_void_p, *kinds)((name, ctypes.pythonapi))(*arguments) or 0
    )


def _held_lock() -> int:
    _python("PyThread_acquire_lock", lock := _python("PyThread_allocate_lock"), 1)
    return lock


def _cpus_for(threads: int) -> set[int]:
    """Where a helper should run; empty to leave it on the CPUs that it inherits from the caller.

    A caller that is pinned to too few would have its helpers take turns with it. They get all the
    CPUs that the process is known to have, which keeps them within what `taskset` allows.
    """
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) >= threads:
        return set()
    return cores.of_process() | openmp.places()


class Pool:
    """A pool is a head that counts the mailboxes, and then those. It outlives the interpreter."""

    def __init__(self) -> None:
        self.address = _python("PyMem_RawCalloc", _LINE * (1 + _MOST_HELPERS), 8)
        self._words = (ctypes.c_int64 * (_LINE * (1 + _MOST_HELPERS))).from_address(self.address)
        self._words[_LOCK] = _held_lock()
        self._helpers: dict[int, threading.Thread] = {}

    def grow(self, wanted: int) -> None:
        """Start helpers until there are as many as `wanted`, as far as the system allows."""
        for place in range(wanted if len(self._helpers) < wanted else 0):
            if place not in self._helpers and not self._start(place, _cpus_for(wanted + 1)):
                return

    def _start(self, place: int, cpus: set[int]) -> bool:
        """Start the helper for one mailbox, unless another caller does. False if none can start."""
        arguments = _serve.address(), place, cpus
        helper = threading.Thread(None, self._serve, "gradkernels", arguments, daemon=True)
        self._words[0] = max(self._words[0], place + 1)
        try:
            # `setdefault` lets one caller fill each place, with no lock to be left held.
            return self._helpers.setdefault(place, helper) is not helper or threads.started(helper)
        finally:
            if not helper.ident and self._helpers.get(place) is helper:
                del self._helpers[place]

    def _serve(self, function: int, place: int, cpus: set[int]) -> None:
        helper = threading.current_thread()
        if self._helpers.setdefault(place, helper) is not helper:
            return  # Ctrl-C made its starter think that it had not started.
        if cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)
        mailbox = _LINE * (1 + place)
        self._words[mailbox + _LOCK] = _held_lock()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(self.address + 8 * mailbox)
