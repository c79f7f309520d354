"""The benchmark on a GPU or an NPU."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradkernels._bench import peers, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Device
from gradkernels._bench.layers import GRAD, Arrays, Conv, Layer
from gradkernels._bench.usage import UsageError, installed
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dispatch import TRITON_ADVICE
from gradkernels._core.dtypes import DType

_MATRIX_SIDE = 8192
"""Rows and columns of the product that measures the peak: enough to fill the largest cards."""


class Accelerator(Device):
    """Tensors on the current card, timed by device events and checked against float64.

    cuDNN may search for its best algorithm. With `tf32`, both sides' float32 convolutions use TF32.
    An NPU has no float64, so its layers keep the sizes that the CPU's reference is quick on.
    """

    def __init__(self, kind: str, module: Any, tf32: bool) -> None:
        """`kind` is "cuda" or "npu", and `module` is `torch.cuda` or `torch.npu`."""
        if not installed("triton"):
            raise UsageError(f"--device {kind} needs Triton. {TRITON_ADVICE}")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.tf32 = tf32
        self.kind, self.full_size = kind, kind == "cuda"
        self.peers = ("eager", "compile", "deterministic") if kind == "cuda" else ("eager",)
        self.default_peers, self._device = self.peers, torch.device(kind)
        self._module = module
        self._peaks: dict[DType, float] = {}

    def describe(self) -> str:
        return f"{self._module.get_device_name()}{', with TF32' if self.tf32 else ''}"

    def runs(self, case: Case[Any]) -> bool:
        """Whether the case has a kernel here. Of a convolution, only the filter gradient has."""
        return not isinstance(case.subject, Conv) or case.direction == GRAD

    def place(self, array: NumpyArray) -> Array:
        return peers.tensor(array).to(self._device)

    def fetch(self, array: Array) -> NumpyArray:
        return super().fetch(array.cpu().double().numpy())

    def expected(self, case: Case[Layer], arrays: Arrays) -> NumpyArray:
        if not self.full_size:
            return super().expected(case, arrays)
        placed = {name: self.place(array) for name, array in arrays.items()}
        (in_float64,) = peers.eager(case, placed, False, DType.FLOAT64)
        return self.fetch(in_float64())

    def timer(self, call: Callable[[], object]) -> timing.Timer:
        """A timer that queues the calls back to back, as in training, with events between them."""

        def time(count: int) -> list[float]:
            events: list[Any] = [self._module.Event(enable_timing=True) for _ in range(count + 1)]
            self._module.synchronize()
            events[0].record()
            for event in events[1:]:
                call()
                event.record()
            self._module.synchronize()
            return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]

        return time

    def peak_bytes(self, call: Callable[[], object]) -> int:
        """The most that `call` adds at once to what PyTorch's allocator holds."""
        self._module.reset_peak_memory_stats()
        before = self._module.memory_allocated()
        call()
        return int(self._module.max_memory_allocated() - before)

    def copy_timer(self, traffic: int) -> timing.Timer:
        source, sink = (torch.ones(-(-traffic // 8), device=self._device) for _ in range(2))
        return self.timer(partial(sink.copy_, source))

    def peak(self, dtype: DType) -> float:
        """The rate of the vendor's matrix product."""
        if dtype not in self._peaks:
            matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, device=self._device)
            matrix = matrix.to(dtype.torch)
            seconds = min(self.timer(partial(torch.mm, matrix, matrix))(10))
            self._peaks[dtype] = 2 * _MATRIX_SIDE**3 / seconds
        return self._peaks[dtype]
