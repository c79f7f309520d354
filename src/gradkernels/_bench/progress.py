"""A line on the terminal that says what is running."""

import shutil
import sys


class Progress:
    """Counts `total` steps on standard error, if that is a terminal. Results go above the line."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._started = 0
        self._warned: set[str] = set()

    def start(self, doing: str) -> None:
        """Begin the next step."""
        self._started += 1
        self._show(f"[{self._started}/{self._total}] {doing}")

    def say(self, text: str) -> None:
        """Print on standard output."""
        self._show("")
        print(text, flush=True)

    def warn(self, text: str) -> None:
        """Print on standard error, once."""
        if text not in self._warned:
            self._warned.add(text)
            self._show("")
            print(text, file=sys.stderr, flush=True)

    def failed(self, peer: str, error: Exception) -> None:
        """Say why a peer is missing from a race."""
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        self.warn(f"{peer} is left out where it fails: {reason}")

    def _show(self, text: str) -> None:
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{text[:width]:{width}}\r", end="", file=sys.stderr, flush=True)
