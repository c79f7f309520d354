"""`gradkernels warmup`: compile kernels ahead of time, by calling the public functions."""

import argparse
import itertools
import operator
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.layers import DIRECTIONS
from gradkernels._bench.progress import Progress
from gradkernels._bench.usage import UsageError
from gradkernels._cli.selection import add_selection, selected
from gradkernels._cpu.jit import cache

SUMMARY = "compile the CPU kernels ahead of time"

_LAYER = operator.attrgetter("suite", "direction", "name")

_PATTERN = 4099
"""Values that repeat throughout each array. A prime, so that no channel gets a single one."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser, DIRECTIONS)


def run(given: argparse.Namespace) -> int:
    """Call each chosen layer, and its relatives, once in every type and layout."""
    selection = selected(given)
    if not (cases := list(selection.cases())):
        raise UsageError("no layer matches; `gradkernels bench --list` shows them")
    folder = _writable_cache()
    first_count = count = len(cache.entries())
    with Progress(len(cases) * len(selection.layouts)) as progress:
        for (suite, direction, name), group in itertools.groupby(cases, _LAYER):
            start, label = time.perf_counter(), f"{suite}, {direction}, {name}"
            for case, layout in itertools.product(group, selection.layouts):
                progress.begin(f"{label}, {case.dtype}, channels {layout}")
                for layer in case.layer, *case.layer.relatives():
                    _call(replace(case, layer=layer), layout == "last")
            before, count = count, len(cache.entries())
            progress.say(f"{label:45}{count - before:4} new{time.perf_counter() - start:7.1f} s")
    print(f"{folder} holds {count} kernels, {count - first_count} of them new")
    return 0


def _call(case: Case, last: bool) -> None:
    """With fractions of both signs, and with ones, which Winograd leaves to a direct kernel."""
    fractions = np.random.default_rng(0).standard_normal(_PATTERN) / 16
    for pattern in fractions, np.ones(_PATTERN):
        arrays = case.layer.arrays(partial(np.resize, pattern.astype(case.stored.numpy)))
        case.ours(arranged(arrays, last), last)()


def _writable_cache() -> Path:
    """The library itself ignores a cache that it cannot write, which would waste this run."""
    try:
        return cache.check_writable()
    except OSError as error:
        raise UsageError(cache.trouble(error)) from error
