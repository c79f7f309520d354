"""Starting a command as the launcher's caller would have: in the same environment and state."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn


class NotStartedError(OSError):
    """The system refused to start a command."""


def initial_environment() -> dict[str, str]:
    """The environment that this process was given. Python adds `LC_CTYPE` in the C locale."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            return dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
    return dict(os.environ)


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process by the command. Windows cannot, so there the command is a child."""
    if sys.platform == "win32":
        end_like(run_on_windows(command, environment))
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them from its start.
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    words = (ctypes.c_char_p * (len(command) + 1))(*map(os.fsencode, command))
    ctypes.CDLL(None, use_errno=True).execvp(words[0], words)  # Unlike Python's, needs no `#!`.
    raise NotStartedError(code := ctypes.get_errno(), os.strerror(code))


def end_like(status: int) -> NoReturn:
    """Exit with a child's status, or die of the signal whose number is `-status`."""
    if sys.platform == "win32":
        sys.exit(ctypes.c_int32(status).value)  # Python takes a crash's code only if signed.
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would replace the child's.
        raise_by_default(-status)
    sys.exit(status if status >= 0 else 128 - status)  # A container's first process cannot die.


def raise_by_default(number: int) -> None:
    """Take a signal's default action, and put its handler back if this process goes on."""
    can_be_caught = number not in (signal.SIGKILL, signal.SIGSTOP)
    handler = signal.signal(number, signal.SIG_DFL) if can_be_caught else None
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    if handler:
        signal.signal(number, handler)


if sys.platform == "win32":
    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SPARE_GRANDCHILDREN = 9, 0x2000, 0x1000

    def run_on_windows(command: list[str], environment: dict[str, str]) -> int:
        """Run the command as a child that ends with this process, and return its status."""
        program = shutil.which(command[0]) or command[0]  # Windows looks beside Python first.
        if not program:
            raise NotStartedError(errno.ENOENT, "")
        if program.lower().endswith((".bat", ".cmd")):  # cmd.exe would act on & and %.
            raise NotStartedError(
                errno.ENOEXEC, "a batch file needs a shell: put `cmd /c` before it"
            )
        try:
            child = subprocess.Popen([program, *command[1:]], env=environment, close_fds=False)
        except OSError as error:
            raise NotStartedError(error.errno, error.strerror) from error
        system = ctypes.WinDLL("kernel32")
        system.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(system.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = _KILL_ON_CLOSE | _SPARE_GRANDCHILDREN
        system.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        system.AssignProcessToJobObject(job, ctypes.c_void_p(child._handle))
        for number in signal.SIGINT, signal.SIGBREAK:  # The console sends them to the child too.
            signal.signal(number, signal.SIG_IGN)
        return child.wait()
