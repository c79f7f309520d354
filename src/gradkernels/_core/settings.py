"""The thread count, the switches for Winograd's algorithm and GPUs, and the library's logger."""

import functools
import logging
import os
from typing import Any

from gradkernels._core import cores, limits
from gradkernels._core.arguments import integer
from gradkernels._core.errors import invalid
from gradkernels._core.optional import loaded_torch
from gradkernels._core.plan import Caution

LOG = logging.getLogger("gradkernels")

_MOST_THREADS = 1024

VARIABLES = "GRADKERNELS_NUM_THREADS", "OMP_NUM_THREADS", "GRADKERNELS_WINOGRAD"
"""Those of the environment that are read on every call."""

chosen: dict[str, Any] = {"threads": None, "winograd": None}
"""What `set_num_threads` and `gradkernels.torch.enable` were told, if anything."""


def set_num_threads(n: int) -> None:
    """Run the CPU kernels on `n` threads, from 1 to 1024. Results do not depend on it.

    Raises:
        InvalidArgumentError: `n` is not such an integer.

    Example:
        >>> import gradkernels as gk
        >>> usual = gk.get_num_threads()
        >>> gk.set_num_threads(3)
        >>> gk.get_num_threads()
        3
        >>> gk.set_num_threads(usual)
    """
    chosen["threads"] = integer("n", n, 1, _MOST_THREADS)


def get_num_threads() -> int:
    """The number of threads that the CPU kernels run on.

    The first of these that is set decides: `set_num_threads`, `GRADKERNELS_NUM_THREADS`, torch's
    thread count if torch is loaded, `OMP_NUM_THREADS`, the CPUs that the process may use.
    The count passes a container's CPU quota only as far as one of the two variables or
    `set_num_threads` asks.

    Raises:
        InvalidArgumentError: `GRADKERNELS_NUM_THREADS` decides, and is not from 1 to 1024.

    Example:
        >>> import gradkernels as gk
        >>> 1 <= gk.get_num_threads() <= 1024
        True
    """
    if chosen["threads"] is not None:
        return int(chosen["threads"])
    if text := os.environ.get("GRADKERNELS_NUM_THREADS"):
        if count := _count(text):
            return count
        raise invalid("GRADKERNELS_NUM_THREADS", text, f"be an integer in [1, {_MOST_THREADS}]")
    count = min(torch_threads() or _openmp_threads() or cores.count(), _MOST_THREADS)
    return count if count <= _quota() else min(count, max(_quota(), _openmp_threads() or 0))


def default_caution() -> Caution:
    """The caution of a call's first plan: `DIRECT` if Winograd's algorithm is switched off."""
    allowed = (
        is_on("GRADKERNELS_WINOGRAD", True) if chosen["winograd"] is None else chosen["winograd"]
    )
    return Caution.NONE if allowed else Caution.DIRECT


def uses_gpus() -> bool:
    """Whether the kernels may earn calls on a GPU that would otherwise go to PyTorch."""
    return is_on("GRADKERNELS_GPU", False)


def check_variables() -> None:
    """Refuse a bad value in any of the environment's settings now, and not in a later call."""
    get_num_threads(), default_caution(), uses_gpus()


def is_on(variable: str, default: bool) -> bool:
    """Whether an environment variable, which must be 0 or 1, is 1."""
    text = os.environ.get(variable) or str(int(default))
    if text not in ("0", "1"):
        raise invalid(variable, text, "be 0 or 1")
    return text == "1"


def torch_threads() -> int | None:
    """torch's thread count; None if torch is not loaded, or another thread is still loading it."""
    ask = getattr(loaded_torch(), "get_num_threads", None)
    return int(ask()) if ask else None


def _count(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and 1 <= int(text) <= _MOST_THREADS else None


def _openmp_threads() -> int | None:
    return _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])


@functools.cache
def _quota() -> int:
    return limits.cpu_quota() or _MOST_THREADS
