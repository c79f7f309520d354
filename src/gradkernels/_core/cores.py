"""The cores that this process may use, and their cache. Some CPUs have fast and slow cores."""

import contextlib
import ctypes
import os
import struct
import sys
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")

_at_import: set[int] = set()
if hasattr(os, "sched_getaffinity"):
    _at_import.update(os.sched_getaffinity(0), os.sched_getaffinity(os.getpid()))
    os.register_at_fork(after_in_child=_at_import.clear)  # A pinned worker keeps to its CPUs.


def of_process() -> set[int]:
    """The CPUs that the process may use on Linux. Pinning a thread does not take any away."""
    return _at_import | os.sched_getaffinity(os.getpid())


def count() -> int:
    """How many threads are worth starting: Apple's efficiency cores are left out, as by PyTorch."""
    if hasattr(os, "sched_getaffinity"):
        return len(of_process())
    return _sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1


def cache_bytes() -> int:
    """A fast core's share of its second-level cache, or 0 if the system does not say.

    It does not depend on where the process may run, since it decides the order of some sums.
    """
    if sys.platform == "win32":
        return _cache_on_windows()
    if size := _sysctl("hw.perflevel0.l2cachesize"):
        return size // (_sysctl("hw.perflevel0.cpusperl2") or 1)
    return _sysctl("hw.l2cachesize") or _cache_on_linux()


def _sysctl(name: str) -> int:
    """The value of one of macOS's sysctl numbers; 0 if it is unknown, and on other systems."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    if sys.platform == "darwin":
        ask = ctypes.CDLL(None).sysctlbyname
        ask(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _cache_on_linux() -> int:
    """`cache_bytes` from sysfs, for the fastest CPU: on Arm the first is often a slow one."""

    def members(mask: Path) -> int:
        return int(mask.read_text().replace(",", ""), 16).bit_count()

    size = 0
    with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
        capacities = sorted(_CPUS.glob("cpu*/cpu_capacity"))
        fastest = max(capacities, key=lambda path: int(path.read_text()), default=None)
        cpu = fastest.parent if fastest else _CPUS / "cpu0"
        size = int((cpu / "cache/index2/size").read_text().strip().removesuffix("K")) << 10
        sharers = members(cpu / "cache/index2/shared_cpu_map")
        size //= max(sharers // members(cpu / "topology/thread_siblings"), 1)
    return size


if sys.platform == "win32":
    _RECORD = struct.Struct("QI4xB3xI8x")
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION: CPU mask, relation, and a cache's level and size."""
    _CORE, _CACHE = 0, 2

    def _cache_on_windows() -> int:
        ask, length = ctypes.WinDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_ulong()
        ask(None, ctypes.byref(length))
        ask(buffer := ctypes.create_string_buffer(length.value), ctypes.byref(length))
        records = list(_RECORD.iter_unpack(buffer.raw))
        cores = [mask for mask, relation, _, _ in records if relation == _CORE]
        shares = (
            size // max(sum(bool(core & mask) for core in cores), 1)
            for mask, relation, level, size in records
            if (relation, level) == (_CACHE, 2)
        )
        return max(shares, default=0)
