"""NVIDIA's and AMD's GPUs, both of which PyTorch calls "cuda"."""

import contextlib
import functools
import importlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradkernels import __version__
from gradkernels._core import settings
from gradkernels._core.errors import UnavailableError
from gradkernels._core.operator import OPERATORS
from gradkernels._gpu import chips
from gradkernels.torch import _internals
from gradkernels.torch._devices.base import Device

FEWEST_ELEMENTS = 1 << 17
"""The smallest call that gets a trial. A card is through a smaller one before our Python is."""

_WITHOUT_TRIAL = (
    "_convolution_backprop_filter",
    "avg_pool2d",
    "avg_pool3d",
    "group_norm_swish",
    "resize_bicubic",
)
"""The operators whose functions promise to run the kernels. The others' must earn their calls."""


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    try:
        chips.of(str(device))
        importlib.import_module("triton")
    except ImportError:
        return "Triton cannot be imported"
    except UnavailableError as error:
        return str(error.args[0])
    return None


class Cuda(Device):
    """A GPU. Unless an implicit call is small, a kernel can earn it in a trial (`_trials`)."""

    is_gpu = True
    statistics_type = torch.float32
    group_norm_keeps_layout = False

    def __init__(self) -> None:
        self._planned = {it.name for it in OPERATORS.values() if it.back_ends.gpu}
        norms = filter(_internals.has_cuda_autocast, ["group_norm", "layer_norm", "rms_norm"])
        self.autocast_widens = *norms, "interpolate", "norm written out"

    def key_to_override(self) -> str | None:
        is_built = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        return "CUDA" if settings.uses_gpus() and is_built else None

    def needs_trial(self, operator: str) -> bool:
        return operator not in _WITHOUT_TRIAL

    def refusal(self, operator: str, is_implicit: bool) -> str | None:
        if operator not in self._planned:
            return "no GPU kernel"
        is_wanted = not is_implicit or settings.uses_gpus()
        return None if is_wanted else "on a GPU, without GRADKERNELS_GPU=1"

    def obstacle(self, device: torch.device) -> str | None:
        return _obstacle(device)

    def few_elements(self, family: str, input: Tensor) -> str | None:
        return "too small to gain" if input.numel() < FEWEST_ELEMENTS else None

    def has_inductor(self) -> bool:
        return settings.uses_gpus() and _internals.has_triton()

    def identity(self, device: torch.device) -> str:
        """The card, and the versions of all that sets a kernel's results or either side's speed."""
        card = torch.cuda.get_device_properties(device)
        libraries = torch.version.cuda, torch.version.hip
        triton = importlib.import_module("triton")
        versions = __version__, torch.__version__, triton.__version__, *libraries
        return f"{card.name} with {card.multi_processor_count} multiprocessors, {versions}"

    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a CUDA graph."""
        return torch.cuda.is_current_stream_capturing()

    def stream(self, device: torch.device) -> Any:
        """Where this thread queues its work for a card."""
        return torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        """A context in which a stream and its card are the current ones.

        `torch.cuda.stream` would in the end go back to a new thread's first card, and take memory
        there. The stream stays its card's current one.
        """
        with torch.cuda.device(stream.device):
            torch.cuda.set_stream(stream)
            yield

    def wait(self) -> None:
        """Let the current stream finish. Another may be waiting for a process that waits for us."""
        torch.cuda.current_stream().synchronize()

    def now(self) -> float:
        """The time in seconds, once the current stream has finished."""
        self.wait()
        return time.perf_counter()
