"""The arguments with which `bench` and `warmup` choose what to run, and the cases they select."""

import argparse
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gradkernels._bench.cases import DTYPES, LAYOUTS, Case, Suite
from gradkernels._bench.jax_suites import JAX_SUITES
from gradkernels._bench.layers import DIRECTIONS, KINDS, Layer, text
from gradkernels._bench.networks import NETWORK_SUITES
from gradkernels._bench.suites import SUITES
from gradkernels._bench.usage import UsageError
from gradkernels._conformance.case import type_label
from gradkernels._core.dtypes import DType

DEVICES = "cpu", "cuda", "npu"
ALL_SUITES = SUITES | NETWORK_SUITES | JAX_SUITES

_LISTS = "--dtypes", "--layouts", "--kinds", "--directions", "--shape", "--only"

_OWN_LAYER = "Your own layer takes the place of the suites. x is its input, channels first:"


def with_whole_lists(arguments: Sequence[str]) -> list[str]:
    """A command line in which a list that the shell has split, as `a, b`, is one word again."""
    words: list[str] = []
    for word in arguments:
        is_open = words and words[-1].endswith(",") and not re.match(r"-\D", word)
        if is_open and any(it.partition("=")[0] in _LISTS for it in words[-2:]):
            words[-1] += word
        else:
            words.append(word)
    return words


def add_list(
    parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: Any, shown: str
) -> None:
    """Add an option that takes comma-separated `choices`. `shown` is its default in words.

    If "none" is among the choices, that word alone gives an empty list.
    """

    def read(words: str) -> list[str]:
        listed = words.replace(",", " ").split() or [words]
        for word in (chosen := list(dict.fromkeys(map(type_label, listed)))):
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return [] if chosen == ["none"] else chosen

    told = f"comma-separated, of {', '.join(choices)}; default: {shown}"
    parser.add_argument(flag, type=read, default=default, metavar="LIST", help=told)


def add_selection(parser: argparse.ArgumentParser, directions: Sequence[str]) -> None:
    """Add the arguments that choose layers. `directions` are the default ones."""
    forms = map(text.synopsis, KINDS.values())
    add, parser.epilog = parser.add_argument, "\n  ".join([_OWN_LAYER, *forms])
    add("words", nargs="*", metavar="SUITE", help="see `bench --list`; default: the usual ones")
    add("--layer", default="", metavar="TEXT", help="only layers whose name contains TEXT")
    add_list(parser, "--dtypes", DTYPES, (), "the first three")
    add_list(parser, "--layouts", LAYOUTS, LAYOUTS, "channels first and last")
    add_list(parser, "--directions", DIRECTIONS, directions, ",".join(directions))


def _suites(words: Sequence[str]) -> dict[str, Suite]:
    """The suites that `words` name, or else the usual ones; or one of the layer that they spell."""
    if words and (words[0] in KINDS.keys() - SUITES or any("=" in word for word in words)):
        layer = text.parse(words)
        return {"custom": Suite("", {layer.operator: layer})}
    for name in words:
        if name not in ALL_SUITES:
            raise UsageError(f"there is no suite {name!r}; choose from {', '.join(ALL_SUITES)}")
    names = words or [name for name, suite in ALL_SUITES.items() if suite.by_default]
    return {name: ALL_SUITES[name] for name in names}


def _is_supported(subject: object, direction: str, dtype: DType) -> bool:
    if not isinstance(subject, Layer):
        return dtype is not DType.HIFLOAT8
    takes_type = dtype is not DType.HIFLOAT8 or subject.takes_hifloat8(direction)
    return direction in subject.directions and takes_type


def selected(given: argparse.Namespace, quick: bool, full_size: bool) -> Iterator[Case[Any]]:
    """The supported cases of a parsed command line, grouped by suite and direction.

    `quick` keeps only each suite's first match, and the first of its default types.
    """
    count = 1 if quick else None
    for title, suite in _suites(given.words).items():
        subjects = suite.subjects(full_size)
        names = [name for name in subjects if given.layer.lower() in name.lower()][:count]
        directions = [suite.direction] if suite.direction else given.directions
        dtypes = [DTYPES[name] for name in given.dtypes] or suite.dtypes[:count]
        for direction, name, dtype in itertools.product(directions, names, dtypes):
            if _is_supported(subjects[name], direction, dtype):
                yield Case(title, name, subjects[name], direction, dtype)
