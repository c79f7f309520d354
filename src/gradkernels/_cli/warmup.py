"""`gradkernels warmup`: compile kernels ahead of time, by calling the public functions."""

import argparse
import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np

from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.layers import DIRECTIONS, Layer
from gradkernels._bench.progress import Progress
from gradkernels._bench.usage import UsageError
from gradkernels._cli.selection import add_selection, selected
from gradkernels._cpu.jit import cache

SUMMARY = "compile the CPU kernels ahead of time"

_PATTERN = 4099
"""Elements in the pattern that fills each array. A prime, so that no channel is constant."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser, DIRECTIONS)


def run(given: argparse.Namespace) -> int:
    """Call each chosen layer, and its variants, once in every type and layout."""
    chosen = selected(given, quick=False, full_size=False)
    if not (cases := [case for case in chosen if isinstance(case.subject, Layer)]):
        raise UsageError("no layer matches; `gradkernels bench --list` shows them")
    try:
        folder = cache.check_writable()
    except OSError as error:  # The library would go on without a cache, and waste this run.
        raise UsageError(cache.trouble(error)) from error
    first_count = count = len(cache.entries())
    with Progress(len(cases) * len(given.layouts)) as progress:
        for label, group in itertools.groupby(cases, "{0.suite}, {0.direction}, {0.name}".format):
            start = time.perf_counter()
            for case, layout in itertools.product(group, given.layouts):
                progress.begin(f"{label}, {case.dtype}, channels {layout}")
                for layer in case.subject, *case.subject.variants():
                    _call(replace(case, subject=layer), layout == "last")
            before, count = count, len(cache.entries())
            progress.say(f"{label:45}{count - before:4} new{time.perf_counter() - start:7.1f} s")
    print(f"{folder} holds {count} kernels, {count - first_count} of them new")
    return 0


def _call(case: Case[Layer], last: bool) -> None:
    """Run a layer on fractions, and on ones, which Winograd's plan leaves to a direct kernel."""
    fractions = np.random.default_rng(0).standard_normal(_PATTERN) / 16
    for pattern in fractions, np.ones(_PATTERN):
        arrays = case.subject.arrays(partial(np.resize, pattern.astype(case.stored.numpy)))
        case.ours(arranged(arrays, last), last)()
