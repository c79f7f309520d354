"""From a command line to a subcommand, and from its errors to an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from gradkernels import InvalidArgumentError, __version__
from gradkernels._bench.usage import UsageError
from gradkernels._cli import bench, cases, check, info, run, warmup
from gradkernels._cli.selection import with_whole_lists
from gradkernels._core.errors import UnavailableError

_COMMANDS = {it.__name__.rpartition(".")[2]: it for it in (run, bench, cases, check, info, warmup)}
"""The subcommands' modules. Each is named for its command."""
_BAD_USAGE, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gradkernels", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        own = commands.add_parser(name, help=command.SUMMARY, allow_abbrev=False)
        own.description, own.formatter_class = command.SUMMARY, argparse.RawDescriptionHelpFormatter
        command.add_arguments(own)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own. Returns the exit status."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # On Windows a pipe would get a code page.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    words = sys.argv[1:] if arguments is None else list(arguments)
    given = _parser().parse_args(words if words[:1] == ["run"] else with_whole_lists(words))
    try:
        status: int = _COMMANDS[given.command].run(given)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (UsageError, InvalidArgumentError, UnavailableError, MemoryError, OSError) as error:
        reason = str(error) or "out of memory"
        print(f"gradkernels {given.command}: error: {reason}", file=sys.stderr)
        return _BAD_USAGE
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    return status
