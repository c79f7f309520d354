"""The thread count."""

import os
import sys

from gradkernels._core.arguments import integer
from gradkernels._core.errors import invalid

_MOST_THREADS = 1024
_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Run the CPU kernels on `n` threads, from 1 to 1024. Results do not depend on it.

    Raises:
        InvalidArgumentError: `n` is not such an integer.
    """
    global _chosen
    _chosen = integer("n", n, 1, _MOST_THREADS)


def get_num_threads() -> int:
    """The number of threads that the CPU kernels run on.

    The first of these that is set decides: `set_num_threads`, `GRADKERNELS_NUM_THREADS`, torch's
    thread count if torch is loaded, `OMP_NUM_THREADS`, the CPUs that the process may use.
    """
    if _chosen is not None:
        return _chosen
    if text := os.environ.get("GRADKERNELS_NUM_THREADS"):
        if count := _count(text):
            return count
        raise invalid("GRADKERNELS_NUM_THREADS", text, f"be an integer in [1, {_MOST_THREADS}]")
    if torch := sys.modules.get("torch"):
        return min(int(torch.get_num_threads()), _MOST_THREADS)
    return _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]) or _usable_cpus()


def _count(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and 1 <= int(text) <= _MOST_THREADS else None


def _usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _MOST_THREADS)
