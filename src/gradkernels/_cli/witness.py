"""A helper process that tells the launcher which signals went to their whole process group.

`relay.py` runs it as a script, with the ids of the launcher and the command, in their group and
with every signal blocked. For each signal's number on stdin, it answers whether it got that signal
too. It also passes on the signals that the launcher cannot catch: SIGKILL, and on Linux SIGSTOP.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

STOPPING = 0
"""The message on stdin that the command has stopped, and that the launcher is about to."""

_POLL_SECONDS = 0.1
"""Seconds between looks at whether the launcher is stopped."""
_GRACE_SECONDS = 0.01
"""Seconds to wait for a sender that signals the processes one by one, as systemd does."""

_SET_PARENT_DEATH_SIGNAL = 1


def _got(number: int) -> bool:
    """Whether this signal is pending here. Asking takes it away."""
    if number not in signal.sigpending():
        time.sleep(_GRACE_SECONDS)
    if number in (pending := signal.sigpending()):
        signal.signal(number, signal.signal(number, signal.SIG_IGN))  # `sigwait` could hang.
        return True
    job_control = {signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    return number in job_control and bool(pending & job_control)  # These discard each other.


def _is_stopped(process: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].startswith(b" T")
    return False


def _serve(launcher: int, command: int) -> None:
    """Answer until the launcher is gone, and let neither process stay stopped alone."""
    question = b""
    while True:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (question := os.read(0, 1)):
                return
            os.write(1, bytes([question[0] != STOPPING and _got(question[0])]))
        elif _is_stopped(launcher) and not _is_stopped(command):
            if question == bytes([STOPPING]):  # The command alone was continued, or killed.
                signal.raise_signal(signal.SIGCONT)  # So the launcher will not pass it on.
                os.kill(launcher, signal.SIGCONT)
            elif signal.SIGCONT not in signal.sigpending():
                os.kill(command, signal.SIGSTOP)


if __name__ == "__main__":
    launcher, command = map(int, sys.argv[1:3])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: None)  # macOS keeps no ignored signal pending.
    if sys.platform == "linux":  # The whole group may be stopped when the launcher is killed.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGCONT))
    with contextlib.suppress(BrokenPipeError):
        _serve(launcher, command)
    os.kill(command, signal.SIGKILL)
