"""`gradkernels warmup`: compile kernels ahead of time, by calling the public functions."""

import itertools
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gradkernels._bench import info
from gradkernels._bench.cases import Case, Selection, arranged
from gradkernels._bench.progress import Progress
from gradkernels._bench.usage import UsageError
from gradkernels._cpu.jit import cache

_PATTERN = 4099
"""Values that repeat throughout each array. A prime, so that no channel gets a single one."""


def run(selection: Selection) -> None:
    """Call each chosen layer, and its relatives, once in every type and layout."""
    cases = list(selection.cases())
    if not cases:
        raise UsageError("no layer matches; `gradkernels bench --list` shows them")
    folder = _writable_cache()
    progress = Progress(len(cases) * len(selection.layouts))
    first_count = count = len(info.cached_kernels())
    for label, group in itertools.groupby(cases, lambda c: f"{c.suite}, {c.direction}, {c.name}"):
        start = time.perf_counter()
        for case, layout in itertools.product(group, selection.layouts):
            progress.start(f"{label}, {case.dtype}, channels {layout}")
            for layer in case.layer, *case.layer.relatives():
                _call(replace(case, layer=layer), layout == "last")
        before, count = count, len(info.cached_kernels())
        progress.say(f"{label:45}{count - before:4} new{time.perf_counter() - start:7.1f} s")
    progress.say(f"{folder} holds {count} kernels, {count - first_count} of them new")


def _call(case: Case, last: bool) -> None:
    """With fractions of both signs, and with ones, which Winograd leaves to a direct kernel."""
    fractions = np.random.default_rng(0).standard_normal(_PATTERN) / 16
    for pattern in fractions, np.ones(_PATTERN):
        arrays = case.layer.arrays(partial(np.resize, pattern.astype(case.stored.numpy)))
        case.ours(arranged(arrays, last), last)()


def _writable_cache() -> Path:
    """The library itself ignores a cache that it cannot write, which would waste this run."""
    try:
        folder = cache.prepare(cache.folder())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(cache.trouble(error)) from error
    return folder
