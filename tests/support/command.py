"""Fixtures that run the command in this process, with its timing loops cut short."""

import os
import sys
from typing import NamedTuple

import pytest

from gradkernels._bench import device, timing
from gradkernels._cli.command import main as run_command
from gradkernels._core import settings


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command line, and leaves the allocator and the thread counts as they were."""
    import torch

    monkeypatch.setattr(timing, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(device, "_BEYOND_CACHE_BYTES", 1 << 20)
    monkeypatch.setitem(settings.chosen, "threads", settings.chosen["threads"])
    monkeypatch.setenv("PJRT_NPROC", os.environ.get("PJRT_NPROC", "1"))

    def run(line, *paths):
        try:
            status = run_command([*line.split(), *map(str, paths)])
        except SystemExit as refusal:
            status = refusal.code
        return Outcome(status, *capsys.readouterr())

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def uninstall(monkeypatch):
    """Makes packages look absent."""
    return lambda *names: [monkeypatch.setitem(sys.modules, name, None) for name in names]
