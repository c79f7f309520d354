"""Timing several implementations of one call, so that the machine's noise favours none."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeAlias, TypeVar

K = TypeVar("K", bound=Hashable)

Timer: TypeAlias = Callable[[int], list[float]]
"""A function that makes a call so many times in a row, and returns the seconds that each took."""

_ROUNDS, _BURST_SECONDS, _LONGEST_BURST = 5, 0.01, 20
"""How many bursts each timer gets, how long one should last, and the most calls in one."""
_SLOW_SECONDS = 0.3
"""Seconds from which a call needs no warm-up: cold caches and sleeping threads are lost in it."""


def wall_clock(call: Callable[[], object]) -> Timer:
    """The timer for work that is done when `call` returns."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return lambda count: [once() for _ in range(count)]


def best(timer: Timer) -> float:
    """The seconds of the shortest of a few calls."""
    (first,) = timer(1)
    return first if first > _SLOW_SECONDS else min(timer(3))


def fastest(timers: Iterable[Timer]) -> Timer:
    """The best of several ways to do one thing."""
    first, *others = timers
    return min(first, *others, key=best) if others else first


def interleaved(timers: Mapping[K, Timer]) -> dict[K, float]:
    """Each timer's median. They take turns in short bursts, so that drift hits them all alike.

    A burst starts with an uncounted call, which wakes its threads and refills the caches.
    """
    estimates = {key: timer(1)[0] for key, timer in timers.items()}
    samples: dict[K, list[float]] = {key: [] for key in timers}
    for _ in range(_ROUNDS):
        for key, timer in timers.items():
            warm_up = int(estimates[key] < _SLOW_SECONDS)
            burst = min(1 + int(_BURST_SECONDS / max(estimates[key], 1e-9)), _LONGEST_BURST)
            samples[key] += timer(warm_up + burst)[warm_up:]
    return {key: statistics.median(seconds) for key, seconds in samples.items()}


def keep_freed_memory() -> bool:
    """Stop `free` from returning memory to the system, for good. False unless libc is glibc.

    Otherwise each large result is mapped anew, and the benchmark compares page faults.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    m_trim_threshold, m_mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(m_mmap_max, 0) and mallopt(m_trim_threshold, ctypes.c_int(-1)))
