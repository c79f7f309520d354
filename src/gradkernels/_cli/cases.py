"""`gradkernels cases`: write test cases for another implementation of an operator."""

import argparse
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradkernels._bench.cases import DTYPES
from gradkernels._bench.progress import Progress
from gradkernels._bench.usage import UsageError
from gradkernels._cli.selection import add_list
from gradkernels._conformance import files, generating, shrinking
from gradkernels._conformance.case import Case
from gradkernels._conformance.sampler import KINDS, LAYOUTS

SUMMARY = "write test cases for an operator, with float64 answers, as raw files"

_EXAMPLES = """examples:
  gradkernels cases AvgPool3dGrad --count 100 --seed 1 --output cases
  gradkernels cases conv3d_backprop_filter --dtypes float16 --shape 2,16,8,8,8 --output one
  gradkernels cases --shrink cases/avg_pool3d_grad-0007-edges-bfloat16-first --output smaller"""


def _sizes(words: str) -> list[int]:
    try:
        sizes = list(map(float, re.sub(r"[][(),x×]", " ", words).split()))
        if not all(it.is_integer() for it in sizes):
            raise ValueError
        return list(map(int, sizes))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be sizes such as 2,16,8,8, got {words!r}") from None


def _attribute(words: str) -> tuple[str, Any]:
    """An attribute's name and value, which is spelled as in JSON or in Python."""
    name, _, value = map(str.strip, words.partition("="))
    plain = value.lower().replace("none", "null").strip("()[]")
    is_list = "," in value or value.startswith(("[", "("))
    try:
        return name, files.parsed(f"[{plain.rstrip(', ')}]" if is_list else plain)
    except ValueError:  # A string needs no quotes.
        return name, value.strip("\"'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, parser.epilog = parser.add_argument, _EXAMPLES
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("operator", nargs="?", metavar="OPERATOR", help="the name of our function, or CANN's")
    source("--shrink", type=Path, metavar="CASE", help="write smaller neighbours of this case")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--count", type=int, metavar="N", help="default: 30, or with --shrink 150")
    add("--seed", type=int, default=0, metavar="S", help="default: 0")
    for flag, choices in ("--dtypes", DTYPES), ("--layouts", LAYOUTS):
        add_list(parser, flag, choices, None, "all")
    add_list(parser, "--kinds", KINDS, None, "all but huge")
    add("--shape", type=_sizes, metavar="N,C,...", help="of the forward's input, channels first")
    only = "only cases with this attribute, as case.json spells it; may be repeated"
    add("--only", type=_attribute, action="append", default=[], metavar="NAME=VALUE", help=only)


def _cases(given: argparse.Namespace) -> tuple[int, Iterator[Case]]:
    """How many cases the command line asks for, and those."""
    options = given.dtypes, given.layouts, given.kinds, given.shape, dict(given.only)
    count = (150 if given.shrink else 30) if given.count is None else given.count
    if not given.shrink:
        return count, generating.generate(given.operator, count, given.seed, *options)
    if any(options):
        raise UsageError("--shrink takes only --count, --seed and --output: the case has the rest")
    try:
        found = shrinking.neighbours(files.read(given.shrink), count, given.seed)
    except files.UnreadableError as error:
        raise UsageError(f"--shrink must name one case's folder. {given.shrink}: {error}") from None
    return len(found), iter(found)


def run(given: argparse.Namespace) -> int:
    count, cases = _cases(given)
    folder = given.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--output must name a new or empty folder, and {folder} is neither")
    first = next(cases)  # If there can be none, no folder is left behind.
    folder.mkdir(parents=True, exist_ok=True)
    with Progress(count) as progress:
        for number, case in enumerate(itertools.chain([first], cases), 1):
            progress.begin(case.name)
            files.write(case, folder / case.name)
            progress.say(f"{number}/{count} {case.name}")
    print("Write each case's results to its actual/<name>.bin, then run `gradkernels check`.")
    return 0
