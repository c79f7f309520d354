"""The `gradkernels` command."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from gradkernels import InvalidArgumentError, __version__
from gradkernels._bench import benchmark, info, warmup
from gradkernels._bench.cases import DTYPES, LAYOUTS, Selection
from gradkernels._bench.layers import DIRECTIONS, GRAD, text
from gradkernels._bench.peers import PEERS
from gradkernels._bench.usage import UsageError
from gradkernels._core.errors import UnavailableError

_WRONG_RESULT, _BAD_USAGE, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141

_OWN_LAYER = "\n  ".join(
    [
        "Your own layer takes the place of the suites. x is its input, channels first:",
        *map(text.synopsis, text.KINDS.values()),
    ]
)

_BENCH_EXAMPLES = """examples:
  gradkernels bench --quick
  gradkernels bench bicubic --peers eager,jax --chart bicubic.png
  gradkernels bench conv3d x=2,64,24,24,24 out_channels=64 kernel=3 padding=1
  gradkernels bench models --peers eager,compile"""


def _list_of(choices: Collection[str], empty: str | None = None) -> Callable[[str], list[str]]:
    """Reads a comma-separated list of `choices`. The word `empty` stands for none of them."""

    def read(words: str) -> list[str]:
        chosen = [] if words == empty else list(dict.fromkeys(words.split(",")))
        for word in chosen:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return chosen

    return read


def _thread_count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= 1024):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 1024, got {word!r}")
    return int(word)


def _add_selection(parser: argparse.ArgumentParser, directions: Sequence[str]) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="SUITE", help="see `bench --list`; default: the six usual ones")
    add("--layer", default="", metavar="TEXT", help="only layers whose name contains TEXT")
    for flag, choices, default, shown in (
        ("--dtypes", DTYPES, (), "the first three"),
        ("--layouts", LAYOUTS, LAYOUTS, "channels first and last"),
        ("--directions", DIRECTIONS, directions, ",".join(directions)),
    ):
        text = f"of {','.join(choices)}; default: {shown}"
        add(flag, type=_list_of(choices), default=default, metavar="LIST", help=text)


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--peers",
        type=_list_of(PEERS, empty="none"),
        metavar="LIST",
        help=f"of {','.join(PEERS)}, or none; default: eager on a CPU, all but jax on a GPU",
    )
    add("--threads", type=_thread_count, metavar="N", help="for us and the peers alike")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda runs full model sizes")
    add("--quick", action="store_true", help="one layer of each suite, in float32")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")
    add("--list", action="store_true", help="show the suites and their layers, and run nothing")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gradkernels", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    summary = "check the operators against float64, and time them beside their peers"
    bench = command("bench", summary, f"{_OWN_LAYER}\n\n{_BENCH_EXAMPLES}")
    _add_selection(bench, [GRAD])
    _add_bench_options(bench)
    command("info", "show the CPU, vector width, threads, back ends and cache folder")
    _add_selection(
        command("warmup", "compile the CPU kernels ahead of time", _OWN_LAYER), DIRECTIONS
    )
    return parser


def _run(given: argparse.Namespace) -> int:
    if given.command == "info":
        print(info.report())
        return 0
    selection = Selection(given.words, given.layer, given.dtypes, given.layouts, given.directions)
    if given.command == "warmup":
        warmup.run(selection)
        return 0
    if given.list:
        print(benchmark.listing())
        return 0
    options = benchmark.Options(given.device, given.peers, given.threads, given.json, given.chart)
    if benchmark.run(selection._replace(quick=given.quick), options):
        return 0
    print("gradkernels bench: some results are too far from float64", file=sys.stderr)
    return _WRONG_RESULT


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own. Returns the exit status."""
    given = _parser().parse_args(arguments)
    try:
        status = _run(given)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (UsageError, InvalidArgumentError, UnavailableError, MemoryError, OSError) as error:
        print(
            f"gradkernels {given.command}: error: {str(error) or 'out of memory'}", file=sys.stderr
        )
        return _BAD_USAGE
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    return status
