"""Compiled kernels on disk.

An entry is named after a hash of all that the compiler was given, the traced IR included, so it
cannot go stale. It is an object file followed by a checksum, and appears under its name only when
whole. The cache is disposable: a damaged entry is compiled again, and a failed write is ignored.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def folder() -> Path | None:
    """`GRADKERNELS_CACHE_DIR`, else a folder in the user's cache; None if there is no home."""
    if chosen := os.environ.get("GRADKERNELS_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradkernels"
    except RuntimeError:
        return None


class Entry:
    """The place for the code compiled from `description`."""

    def __init__(self, name: str, description: str) -> None:
        self._key = hashlib.sha256(description.encode()).digest()
        root = folder()
        self._path = root and root / f"{name}-{self._key.hex()[:32]}.o"

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key + code).digest()

    def read(self) -> bytes | None:
        """The code, if it is there and intact."""
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        code, checksum = stored[:-32], stored[-32:]
        return code if checksum == self._checksum(code) else None

    def write(self, code: bytes) -> bool:
        """Keep the code if the folder allows it, and say whether it did."""
        if self._path is None:
            return False
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as private:
                draft = Path(private) / "draft"
                draft.write_bytes(code + self._checksum(code))
                draft.replace(self._path)
            return True
        return False
