"""A GPU whose trials end as a test wants them to: a script takes the clock's place.

Without a card the CPU plays it. Its tensors then meet a GPU's drivers and Triton's interpreter, and
PyTorch's side of each trial is the CPU kernel.
"""

import contextlib

import pytest
import torch

from gradkernels._gpu import queue
from gradkernels.torch import _internals, _trials
from gradkernels.torch._devices import DEVICES, cuda
from gradkernels.torch._devices.cpu import Cpu
from gradkernels.torch._devices.cuda import Cuda
from gradkernels.torch._trials import race
from tests.gpu.interpreter import interpreting

KIND = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the tensors of a scripted GPU are."""


class Scripted(Cuda):
    """A GPU on which any work takes a second, or `seconds` if one of our kernels was launched."""

    seconds, name, capturing = 0.5, "a scripted card", False
    launches = readings = 0
    _time, _seen = 0.0, 0

    def identity(self, device):
        return self.name

    def is_capturing(self):
        return self.capturing or super().is_capturing()

    def now(self):
        self.readings += 1
        self._time += self.seconds if self.launches > self._seen else 1
        self._seen = self.launches
        return self._time


class OnTheHost(Scripted):
    """Such a GPU with no card behind it."""

    def key_to_override(self):
        return "CPU"

    def obstacle(self, device):
        return None

    def is_capturing(self):
        return self.capturing

    def stream(self, *arguments):
        return contextlib.nullcontext()

    using = wait = stream


class Host(OnTheHost):
    """The CPU as that GPU. It has the CPU's types and layouts, as PyTorch's side has."""

    statistics_type, group_norm_keeps_layout = Cpu.statistics_type, Cpu.group_norm_keeps_layout

    def __init__(self):
        super().__init__()
        self.autocast_widens = Cpu.autocast_widens


@contextlib.contextmanager
def scripted(folder, kind=KIND, gpu=None):
    """Give tensors on the card, or else on the CPU, a scripted GPU that tries calls of any size."""
    gpu = gpu or (Scripted() if kind == "cuda" else Host())
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if kind != "cuda":
            stack.enter_context(interpreting())
            patch.setattr(_internals, "has_triton", lambda: True)

        def counting(*arguments, run=queue.Queue.run):
            gpu.launches += 1
            return run(*arguments)

        patch.setattr(queue.Queue, "run", counting)
        patch.setitem(DEVICES, kind, gpu)
        patch.setattr(cuda, "FEWEST_ELEMENTS", 0)
        patch.setattr(race, "_ROUNDS", 1)
        patch.setattr(race, "_LONGEST_BURST", 1)
        patch.setenv("GRADKERNELS_GPU", "1")
        patch.setenv("GRADKERNELS_CACHE_DIR", str(folder))
        stack.callback(_trials.forget)
        yield gpu


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
