"""`gradkernels run`, the launcher: start a command with the kernels enabled under its PyTorch."""

import argparse
import contextlib
import errno
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from _gradkernels_hook import VARIABLE
from gradkernels._bench.usage import UsageError
from gradkernels._cli import process, relay
from gradkernels._core import ledger, settings
from gradkernels._core.statement import statement

SUMMARY = "run a command with the kernels under PyTorch, in it and in all its children"

_EXAMPLES = """examples:
  gradkernels run nnUNetv2_predict -i scans -o labels -d 3 -c 3d_fullres -device cpu
  gradkernels run --report python train.py"""

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [-h] [--report] COMMAND ...", _EXAMPLES
    add = parser.add_argument
    add("--report", action="store_true", help="at the end, print to stderr where the time went")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="and its arguments, as they are")


def _report(folder: Path) -> str:
    """The report on the calls and times that the command's processes have left in `folder`."""
    processes = ledger.collected(folder)
    if not processes:
        return f"gradkernels: no process computed with the PyTorch in {sys.prefix}"
    totals: dict[ledger.Account, ledger.Total] = {}
    for account, total in (entry for own in processes for entry in own.items()):
        totals[account] = totals.get(account, ledger.Total()).plus(*total)
    count = f"{len(processes)} processes" if len(processes) > 1 else "1 process"
    return f"\ngradkernels: summed over {count}\n\n{statement(totals, times=True)}"


def _run_with_report(command: list[str], environment: dict[str, str]) -> NoReturn:
    if sys.platform == "win32":
        wait_for = process.run_on_windows
    else:
        wait_for = relay.run
    with tempfile.TemporaryDirectory(prefix="gradkernels-", ignore_cleanup_errors=True) as folder:
        status = wait_for(command, environment | {ledger.FOLDER_VARIABLE: folder})
        with contextlib.suppress(OSError):  # The command's status counts, whatever stderr is.
            os.write(2, f"{_report(Path(folder))}\n".encode(errors="replace"))
    process.end_like(status)


def run(given: argparse.Namespace) -> int:
    """Run the command and exit as it does. If it cannot start, return a shell's 127 or 126."""
    command = given.words[given.words[:1] == ["--"] :]
    if not command:
        raise UsageError("name a command, as in `gradkernels run python train.py`")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise UsageError("TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading us: unset it")
    settings.check_variables()
    environment = process.initial_environment() | {VARIABLE: "1"}
    try:
        (_run_with_report if given.report else process.become)(command, environment)
    except process.NotStartedError as error:
        is_missing = error.errno == errno.ENOENT
        reason = "command not found" if is_missing else error.strerror
        print(f"gradkernels run: {command[0]!r}: {reason}", file=sys.stderr)
        return _NOT_FOUND if is_missing else _NOT_EXECUTABLE
