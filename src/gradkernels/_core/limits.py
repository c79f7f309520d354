"""The most memory that this process may have. Limits can change, so each question reads them."""

import contextlib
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
    """The tightest limit that the system tells of, whatever is in use already."""
    addressable = Limit(min(1 << 46, sys.maxsize), "a process can address")
    return min([addressable, *_physical(), *_of_process(), *_of_cgroups()])


def _physical() -> Iterator[Limit]:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            yield Limit(pages * os.sysconf("SC_PAGE_SIZE"), "this machine has")


def _of_process() -> Iterator[Limit]:
    try:
        import resource
    except ImportError:
        return
    for kind, flag in (resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d"):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Limit(size, f"`ulimit {flag}` allows")


def _of_cgroups() -> Iterator[Limit]:
    """Those of the process's group and of each above it, in either version of the interface.

    A container often sees its own group as the root, and none of the folders on the way to it.
    """
    for line in _read(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            root, name = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUPS / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in group, *group.parents:
            if (text := _read(root / folder / name)).isdecimal():
                yield Limit(int(text), "this process's cgroup allows")


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
