"""Running a command as if its caller had: with the same files, signals and exit status."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator


def _signals(*names: str) -> list[int]:
    """Those that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_OF_KEYBOARD = _signals("SIGINT", "SIGQUIT", "SIGBREAK")
_PASSED_ON = _OF_KEYBOARD + _signals("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_IGNORED_BY_PYTHON = _signals("SIGPIPE", "SIGXFSZ")


class NotStartedError(Exception):
    """The system refused to start a command. The cause is its `OSError`."""


@contextlib.contextmanager
def _starting(command: list[str]) -> Iterator[None]:
    try:
        if not command[0]:
            raise FileNotFoundError
        yield
    except OSError as error:
        raise NotStartedError(error.strerror) from error


def _has_keyboard() -> bool:
    """Whether a terminal's Ctrl-C reaches this process, and so its child too."""
    if os.name != "posix":
        return True
    with contextlib.suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _as_windows_needs(command: list[str]) -> list[str]:
    """With the program that PATH names: Windows would look beside the base interpreter first."""
    program = shutil.which(command[0]) or command[0]
    if program.lower().endswith((".bat", ".cmd")):  # Its shell would act on & and % in arguments.
        raise OSError(errno.ENOEXEC, "a batch file needs a shell: put `cmd /c` before it")
    return [program, *command[1:]]


def run(command: list[str], environment: dict[str, str]) -> int:
    """Wait for a child, and pass signals on to it. Gives its status, or minus its fatal signal."""
    child, early = None, []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _OF_KEYBOARD and _has_keyboard()):
            child.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup. The child inherits it.
            signal.signal(number, pass_on)
    with _starting(command):
        words = command if os.name == "posix" else _as_windows_needs(command)
        child = subprocess.Popen(words, env=environment, close_fds=False)
    for number in early:
        child.send_signal(number if os.name == "posix" else signal.SIGTERM)
    return child.wait()


def end_like(status: int) -> int:
    """Die of the signal that a child died of, if it did. Else return its status."""
    if os.name != "posix":
        return ctypes.c_int32(status).value  # `sys.exit` takes a crash's code only with a sign.
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def become(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process by the command. Windows cannot, so there it is a child."""
    if os.name != "posix":
        return end_like(run(command, environment))
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    with _starting(command):
        return os.execvpe(command[0], command, environment)
