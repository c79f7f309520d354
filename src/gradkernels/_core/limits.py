"""The most memory and CPU time that this process may have. They are read anew on each call."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    """A size in bytes. `source` completes "the memory that ..."."""

    size: int
    source: str


def memory() -> Limit:
    """The tightest known limit on memory. What is in use already is not subtracted."""
    limits = [Limit(min(1 << 46, sys.maxsize), "a process can address"), *_of_process()]
    if size := _physical_bytes():
        limits.append(Limit(size, "this machine has"))
    for group in _cgroups("memory"):
        if (text := _read(group / "memory.max", group / "memory.limit_in_bytes")).isdecimal():
            limits.append(Limit(int(text), "this process's cgroup allows"))
    return min(limits)


def cpu_quota() -> int | None:
    """The CPUs' worth of time that a cgroup allows, as by `docker run --cpus`, rounded up."""
    quotas = []
    for group in _cgroups("cpu"):
        words = _read(*(group / f"cpu.{n}" for n in ("max", "cfs_quota_us", "cfs_period_us")))
        match [int(word) if word.isdecimal() else 0 for word in words.split()]:
            case [quota, period] if quota and period:
                quotas.append(-(-quota // period))
    return min(quotas, default=None)


def _physical_bytes() -> int:
    """The machine's memory, or 0 if the system does not say."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[1])
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return max(os.sysconf("SC_PHYS_PAGES"), 0) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _of_process() -> Iterator[Limit]:
    try:
        import resource
    except ImportError:
        return
    for kind, flag in (resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d"):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Limit(size, f"`ulimit {flag}` allows")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of each above it, in either version of the interface.

    A container often sees its own group as the root, and none of the folders on the way to it.
    """
    for line in _read(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / (controllers and controller), Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _read(*paths: Path) -> str:
    """The joined text of the files that exist."""
    texts = []
    for path in paths:
        with contextlib.suppress(OSError):
            texts.append(os.fsdecode(path.read_bytes()).strip())
    return " ".join(texts)
