"""Compiled kernels on disk.

An entry is named after a hash of all that the compiler was given, the traced IR included, so it
cannot go stale. It is an object file followed by a checksum, so one that is damaged or only half
written is compiled again. It is code that the process will run, so it is used only if nobody else
could have written it. The cache is disposable: without it, each process compiles in memory.
"""

import contextlib
import functools
import hashlib
import os
import stat
from pathlib import Path

import platformdirs


def folder() -> Path | None:
    """`GRADKERNELS_CACHE_DIR`, else a folder in the user's cache; None if that needs a home."""
    try:
        if chosen := os.environ.get("GRADKERNELS_CACHE_DIR"):
            return Path(chosen).expanduser()
        return platformdirs.user_cache_path("gradkernels", appauthor=False).expanduser()
    except RuntimeError:
        return None


def entries() -> list[Path]:
    """The cached kernels' files. Raises `OSError` as `prepare` does."""
    return list(prepare(folder()).glob("*.o"))


def _check_private(status: os.stat_result) -> None:
    if hasattr(os, "geteuid"):  # Windows keeps such rights in lists, and a profile is private.
        if status.st_uid != os.geteuid():
            raise PermissionError("another user owns it")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("others can write to it")


def prepare(root: Path | None) -> Path:
    """Make the cache's folder if need be. Raises `OSError` unless it is this user's alone."""
    if root is None:
        raise FileNotFoundError("there is no home folder")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(root.stat())
    return root


def check_writable() -> Path:
    """The cache's folder, once a trial file has been made in it. Raises `OSError` otherwise.

    `tempfile` would not do: on Windows it takes a refusal for a name in use, and tries 2³¹ more.
    """
    trial = prepare(folder()) / os.urandom(16).hex()
    trial.touch()
    trial.unlink()
    return trial.parent


def trouble(error: OSError) -> str:
    """What to tell the user about an error of `prepare` or of `Entry.write`."""
    return (
        f"{folder() or 'the kernel cache'} cannot be used: {error.strerror or error}. "
        "Set GRADKERNELS_CACHE_DIR to a folder that you own and that only you can write."
    )


class Entry:
    """The cache's file for the code that is compiled from `description`."""

    def __init__(self, name: str, description: str, suffix: str = ".o") -> None:
        self._key = hashlib.sha256(description.encode()).digest()
        self._root, self._name = folder(), f"{name}-{self._key.hex()[:32]}{suffix}"

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key + code).digest()

    def read(self) -> bytes | None:
        """The code, if it is there, intact and ours."""
        if self._root is None:
            return None
        try:
            _check_private(self._root.stat())
            with (self._root / self._name).open("rb") as file:
                _check_private(os.fstat(file.fileno()))  # The folder may have been swapped since.
                stored = file.read()
        except OSError:
            return None
        code, checksum = stored[:-32], stored[-32:]
        return code if checksum == self._checksum(code) else None

    def write(self, code: bytes) -> None:
        """Keep the code, or raise `OSError`."""
        path, private = prepare(self._root) / self._name, functools.partial(os.open, mode=0o600)
        path.unlink(missing_ok=True)
        # If it exists again, another process is writing the same.
        with contextlib.suppress(FileExistsError), open(path, "xb", opener=private) as file:
            file.write(code + self._checksum(code))
