"""The arguments with which `bench` and `warmup` choose their layers."""

import argparse
from collections.abc import Callable, Collection, Sequence

from gradkernels._bench.cases import DTYPES, LAYOUTS, Selection
from gradkernels._bench.layers import DIRECTIONS, text

_OWN_LAYER = "\n  ".join(
    [
        "Your own layer takes the place of the suites. x is its input, channels first:",
        *map(text.synopsis, text.KINDS.values()),
    ]
)


def list_of(choices: Collection[str], empty: str | None = None) -> Callable[[str], list[str]]:
    """Reads a comma-separated list of `choices`. The word `empty` stands for none of them."""

    def read(words: str) -> list[str]:
        chosen = [] if words == empty else list(dict.fromkeys(words.split(",")))
        for word in chosen:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return chosen

    return read


def add_selection(parser: argparse.ArgumentParser, directions: Sequence[str]) -> None:
    """Add the arguments that choose layers. `directions` are the default ones."""
    add, parser.epilog = parser.add_argument, _OWN_LAYER
    add("words", nargs="*", metavar="SUITE", help="see `bench --list`; default: the usual ones")
    add("--layer", default="", metavar="TEXT", help="only layers whose name contains TEXT")
    for flag, choices, default, shown in (
        ("--dtypes", DTYPES, (), "the first three"),
        ("--layouts", LAYOUTS, LAYOUTS, "channels first and last"),
        ("--directions", DIRECTIONS, directions, ",".join(directions)),
    ):
        text = f"of {','.join(choices)}; default: {shown}"
        add(flag, type=list_of(choices), default=default, metavar="LIST", help=text)


def selected(given: argparse.Namespace) -> Selection:
    """The layers that a parsed command line chooses."""
    return Selection(given.words, given.layer, given.dtypes, given.layouts, given.directions)
