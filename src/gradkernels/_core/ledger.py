"""Calls and seconds by operator, for this process and for a launcher that adds up several.

If `FOLDER_VARIABLE` names a folder, each process mirrors its totals into a mapped file there. They
are then complete whenever it ends, even if it is killed or leaves through `os._exit`.
"""

import contextlib
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "_GRADKERNELS_LEDGER"

OURS, PYTORCHS, UNCOVERED, PREPARATION = "gradkernels", "PyTorch", "uncovered", "preparation"
"""Where time goes: to the kernels, to PyTorch in their place, to operators that they do not cover,
and to making the kernels."""


class Account(NamedTuple):
    """The key that calls are counted under. Reasons are fixed texts, so keys are few."""

    operator: str
    ran_on: str
    reason: str = ""


class Total(NamedTuple):
    calls: int = 0
    seconds: float = 0.0

    def plus(self, calls: int, seconds: float) -> "Total":
        return Total(self.calls + calls, self.seconds + seconds)


_NOTHING = Total()

totals: dict[Account, Total] = {}
"""This process's totals. Whoever reads them may clear them."""

_TOTAL, _RECORD = struct.Struct("qd"), struct.Struct("qd240s")
"""The layouts of a total in the file, and of a total followed by its account's text."""
_MOST_RECORDS = 4096


class _Mirror:
    """A memory-mapped file that holds a copy of `totals`, with a record for each account."""

    def __init__(self, folder: str) -> None:
        with Path(folder, os.urandom(16).hex()).open("x+b") as file:
            file.write(bytes(_MOST_RECORDS * _RECORD.size))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        self._places: dict[Account, int] = {}

    def add(self, account: Account, seconds: float) -> None:
        if (place := self._places.get(account)) is None:
            if len(self._places) == _MOST_RECORDS:
                return
            place = self._places[account] = len(self._places) * _RECORD.size
            _RECORD.pack_into(self._memory, place, 0, 0, "\t".join(account).encode())
        calls, before = _TOTAL.unpack_from(self._memory, place)
        _TOTAL.pack_into(self._memory, place, calls + 1, before + seconds)


_folder = os.environ.get(FOLDER_VARIABLE)
_mirror: _Mirror | None = None
_lock = threading.RLock()
_preparing_seconds = 0.0


def _start_anew() -> None:
    global _mirror, _lock
    _mirror, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)


def add(account: Account, seconds: float) -> None:
    """Count one call."""
    global _folder, _mirror
    with _lock:
        totals[account] = totals.get(account, _NOTHING).plus(1, seconds)
        if _folder:
            try:
                _mirror = _mirror or _Mirror(_folder)
                _mirror.add(account, seconds)
            except OSError:  # This process has outlived its launcher.
                _folder = None


def now() -> float:
    """A clock in seconds that stands still while a kernel is being prepared."""
    return time.perf_counter() - _preparing_seconds


@contextlib.contextmanager
def preparing(step: str) -> Iterator[None]:
    """Count the block's time under `step`, and not under whatever it is a part of."""
    global _preparing_seconds
    start = now()
    yield
    seconds = max(now() - start, 0)
    _preparing_seconds += seconds
    add(Account(step, PREPARATION), seconds)


def collected(folder: Path) -> list[dict[Account, Total]]:
    """The totals of each process that has mirrored any into `folder`."""
    processes = []
    for content in map(Path.read_bytes, folder.iterdir()):
        whole = content[: len(content) - len(content) % _RECORD.size]
        processes.append(
            {
                Account(*text.rstrip(b"\0").decode(errors="ignore").split("\t", 2)): Total(*total)
                for *total, text in _RECORD.iter_unpack(whole)
                if total[0]
            }
        )
    return processes
