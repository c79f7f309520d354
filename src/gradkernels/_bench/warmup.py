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
    zeros = case.layer.arrays(partial(np.zeros, dtype=case.stored.numpy))
    case.ours(arranged(zeros, last), last)()


def _writable_cache() -> Path:
    """The library itself ignores a cache that it cannot write, which would waste this run."""
    folder, advice = cache.folder(), "set GRADKERNELS_CACHE_DIR to a folder that you can write"
    if folder is None:
        raise UsageError(f"there is no home folder for the kernel cache: {advice}")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to {folder} ({error.strerror}): {advice}") from error
    return folder
