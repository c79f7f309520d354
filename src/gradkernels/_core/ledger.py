"""Calls and seconds by operator, for this process and for a launcher that adds up several.

If `FOLDER_VARIABLE` names a folder, each process keeps its totals in a mapped file there. They
are then complete whenever it ends, even if it is killed or leaves through `os._exit`.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gradkernels._core.caching import cached_property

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


_RECORD = struct.Struct("qd240s")
"""The layout of a total in the file, followed by its account's text."""

_MOST_RECORDS = 4096


class _Cell(ctypes.Structure):
    """An account's total, which native code adds to as well."""

    _fields_ = ("calls", ctypes.c_int64), ("seconds", ctypes.c_double)


class _Book:
    """The cells of one process. Under a launcher they lie in a memory-mapped file."""

    def __init__(self, carried: dict[Account, Total]) -> None:
        self.cells: dict[Account | None, _Cell] = {None: _Cell()}
        self.carried = carried
        """What `totals` adds to the cells: a parent's totals, or those before `clear`, negated."""
        self._places = itertools.count()

    @cached_property
    def _file(self) -> mmap.mmap | None:
        with contextlib.suppress(OSError):  # This process may have outlived its launcher.
            if _folder:
                with Path(_folder, os.urandom(16).hex()).open("x+b") as file:
                    file.write(bytes(_MOST_RECORDS * _RECORD.size))
                    file.flush()
                    return mmap.mmap(file.fileno(), 0)
        return None

    def cell(self, account: Account | None) -> _Cell:
        if (found := self.cells.get(account)) is not None:
            return found
        file, place, found = self._file, next(self._places), _Cell()
        if account and file and place < _MOST_RECORDS:
            _RECORD.pack_into(file, place * _RECORD.size, 0, 0, "\t".join(account).encode())
            found = _Cell.from_buffer(file, place * _RECORD.size)
        return self.cells.setdefault(account, found)


_folder = os.environ.get(FOLDER_VARIABLE)
_book = _Book({})
_preparing_seconds = 0.0


def _start_anew() -> None:
    global _book
    _book = _Book(totals())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)


def cell(account: Account | None) -> int:
    """The address of an account's calls (int64) and seconds (double). None's are never read."""
    return ctypes.addressof(_book.cell(account))


def add(account: Account | None, seconds: float) -> None:
    """Count one call."""
    found = _book.cell(account)
    found.calls += 1
    found.seconds += seconds


def totals() -> dict[Account, Total]:
    """This process's totals since the last `clear`."""
    found = dict(_book.carried)
    for account, it in list(_book.cells.items()):
        if account:
            found[account] = found.get(account, Total()).plus(it.calls, it.seconds)
    return {account: total for account, total in found.items() if total.calls}


def clear() -> None:
    """Let `totals` start from zero. A launcher still sees all."""
    cells = list(_book.cells.items())
    _book.carried = {account: Total(-it.calls, -it.seconds) for account, it in cells if account}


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
    """The totals of each process that has kept any in `folder`."""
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
