"""`gradkernels cases`: write test cases for another implementation of an operator."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from gradkernels._bench.cases import DTYPES
from gradkernels._bench.progress import Progress
from gradkernels._bench.usage import UsageError
from gradkernels._cli.selection import add_list
from gradkernels._conformance import files, generating
from gradkernels._conformance.sampler import KINDS, LAYOUTS

SUMMARY = "write test cases for an operator, with float64 answers, as raw files"

_EXAMPLES = """examples:
  gradkernels cases AvgPool3dGrad --count 100 --seed 1 --output cases
  gradkernels cases conv3d_backprop_filter --dtypes float16 --shape 2,16,8,8,8 --output one"""


def _sizes(words: str) -> list[int]:
    try:
        return [int(word) for word in words.replace("x", ",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be sizes such as 2,16,8,8, got {words!r}") from None


def _attribute(words: str) -> tuple[str, Any]:
    name, _, value = words.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:  # A string needs no quotes.
        return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, parser.epilog = parser.add_argument, _EXAMPLES
    add("operator", metavar="OPERATOR", help="the name of our function, or CANN's")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--count", type=int, default=30, metavar="N", help="default: 30")
    add("--seed", type=int, default=0, metavar="S", help="default: 0")
    for flag, choices in ("--dtypes", DTYPES), ("--layouts", LAYOUTS), ("--kinds", KINDS):
        add_list(parser, flag, choices, None, "all")
    add("--shape", type=_sizes, metavar="N,C,...", help="of the forward's input, channels first")
    only = "only cases with this attribute, as case.json spells it; may be repeated"
    add("--only", type=_attribute, action="append", default=[], metavar="NAME=VALUE", help=only)


def run(given: argparse.Namespace) -> int:
    options = given.dtypes, given.layouts, given.kinds, given.shape, dict(given.only)
    cases = generating.generate(given.operator, given.count, given.seed, *options)
    folder = given.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--output must name a new or empty folder, and {folder} is neither")
    first = next(cases)  # If there can be none, no folder is left behind.
    folder.mkdir(parents=True, exist_ok=True)
    with Progress(given.count) as progress:
        for number, case in enumerate(itertools.chain([first], cases), 1):
            progress.begin(case.name)
            files.write(case, folder / case.name)
            progress.say(f"{number}/{given.count} {case.name}")
    print("Write each case's results to its actual/<name>.bin, then run `gradkernels check`.")
    return 0
