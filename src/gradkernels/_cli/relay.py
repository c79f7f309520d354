"""Waiting for a command on POSIX, while the signals that are meant for it reach this process.

The report has to be written before the launcher's caller goes on, so the launcher must outlive the
command. The command stays in the launcher's process group, and so has the same terminal. A signal
to that group has reached it already, and one to the launcher alone has to be passed on. No system
tells the two apart, so a third member of the group does: `witness.py`.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from gradkernels._cli import process, witness


class _Inbox:
    """This process's signals in order of arrival, whichever thread they interrupted."""

    def __init__(self) -> None:
        self._pipe, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: None)
        self._numbers: list[int] = []

    def has(self, number: int) -> bool:
        """Whether this signal has arrived and is still queued."""
        if select.select([self._pipe], [], [], 0)[0]:
            self._numbers += os.read(self._pipe, 1 << 16)
        return number in self._numbers

    def remove(self, number: int) -> None:
        self._numbers.remove(number)

    def wait(self) -> int:
        return self._numbers.pop(0) if self._numbers else os.read(self._pipe, 1)[0]


def run(command: list[str], environment: dict[str, str]) -> int:
    """Run the command as a child. Returns its status, or minus its fatal signal."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ours, its = socket.socketpair()
    if (child := os.fork()) == 0:
        ours.close()
        _start_when_told(its, command, environment, mask)
    its.close()
    _close_inherited_files()
    inbox = _Inbox()
    # `pkill -f` should match the witness if it matches the command, and not for our name alone.
    script, pipe = Path(witness.__file__), subprocess.PIPE
    words = [sys.executable, "-IS", script.name, str(os.getpid()), str(child), *command]
    helper = subprocess.Popen(words, 0, stdin=pipe, stdout=pipe, cwd=script.parent)
    try:
        _ask(helper, signal.SIGCHLD)  # Any answer shows that it is ready.
        ours.send(b"!")
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        status = _relay(child, inbox, helper)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        helper.kill()
        helper.communicate()
    if code := ours.recv(1):
        raise process.NotStartedError(code[0], os.strerror(code[0]))
    return status


def _start_when_told(
    parent: socket.socket, command: list[str], environment: dict[str, str], mask: Iterable[int]
) -> NoReturn:
    """In the child: become the command once the witness is ready, or send back the `errno`."""
    try:
        if parent.recv(1):
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            process.become(command, environment)
    except process.NotStartedError as error:
        parent.send(bytes(error.args[:1]))
    finally:
        os._exit(1)


def _close_inherited_files() -> None:
    """Keep only stderr, so that a pipe's other end notices when the command closes it."""
    for path in Path("/dev/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (number := int(path.name)) != 2 and os.get_inheritable(number):
                os.close(number)


def _relay(child: int, inbox: _Inbox, helper: subprocess.Popen[bytes]) -> int:
    """Pass signals on to the child, and stop when it stops, until it ends."""
    while True:
        if (number := inbox.wait()) == signal.SIGCHLD:
            has_changed, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
            if has_changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if has_changed and not inbox.has(signal.SIGCONT):
                _ask(helper, witness.STOPPING)
                process.raise_by_default(os.WSTOPSIG(status))
            continue
        with contextlib.suppress(OSError):  # The child has ended, or belongs to another user now.
            # A command that has made its own group would, without us, be leading this one.
            if not _ask(helper, number) or os.getpid() == os.getpgrp() != os.getpgid(child):
                os.kill(child, number)
                continue
        while inbox.has(number):  # At the witness, these may have merged with the first.
            inbox.remove(number)
            _ask(helper, number)


def _ask(helper: Any, number: int) -> bool:
    """Whether the witness got this signal too. False if it has been killed."""
    if helper.poll() is not None:
        return False
    helper.stdin.write(bytes([number]))
    return any(helper.stdout.read(1))
