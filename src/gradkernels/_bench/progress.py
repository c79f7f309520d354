"""A progress bar on standard error, if that is a terminal. Results go above it."""

import sys

import rich.console
import rich.progress


class Progress(rich.progress.Progress):
    """A bar that counts `total` steps within a `with` block."""

    def __init__(self, total: int) -> None:
        console = rich.console.Console(stderr=True)
        super().__init__(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # A thread of its own would disturb the timing.
            transient=True,
            redirect_stdout=False,
            disable=not (sys.stderr.isatty() and console.is_interactive),
        )
        self._task, self._warned = self.add_task("", total=total), set[str]()

    def stop(self) -> None:
        if not self.disable:  # Rich would print an empty line.
            super().stop()

    def begin(self, doing: str) -> None:
        """Start the next step."""
        self.update(self._task, advance=1, description=doing, refresh=True)

    def say(self, text: str) -> None:
        """Print on standard output."""
        self.stop()
        print(text, flush=True)
        self.start()

    def warn(self, text: str) -> None:
        """Print on standard error, once."""
        if text not in self._warned:
            self._warned.add(text)
            print(text, file=sys.stderr)

    def failed(self, peer: str, error: Exception) -> None:
        """Say why a peer is missing from a race."""
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        self.warn(f"{peer} is left out where it fails: {reason}")
