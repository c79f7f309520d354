"""The benchmark on a GPU or an NPU."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradkernels._bench import peers, tensors, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Cpu, Device
from gradkernels._bench.layers import GRAD, Arrays, Conv
from gradkernels._bench.usage import UsageError, installed
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dispatch import TRITON_ADVICE
from gradkernels._core.dtypes import DType

_MATRIX_SIDE = 8192
"""A product of this size fills the matrix units of the largest cards."""


class Accelerator(Device):
    """Tensors on the current card, timed by device events and checked against float64.

    cuDNN may search for its best algorithm. With `tf32`, both sides' float32 convolutions use TF32.
    An NPU has no float64, so its layers keep the sizes that the CPU's reference is quick on.
    """

    def __init__(self, kind: str, tf32: bool) -> None:
        if kind == "npu" and installed("torch_npu"):
            importlib.import_module("torch_npu")
        self._module: Any = getattr(torch, kind, None)
        if not (self._module and self._module.is_available()):
            card = "a GPU" if kind == "cuda" else "an NPU"
            raise UsageError(
                f"--device {kind} needs {card}, but torch {torch.__version__} finds none"
            )
        if not installed("triton"):
            raise UsageError(f"--device {kind} needs Triton. {TRITON_ADVICE}")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.tf32 = tf32
        self.full_size = kind == "cuda"
        self.peers = ("eager", "compile", "deterministic") if kind == "cuda" else ("eager",)
        self.default_peers, self._device = self.peers, torch.device(kind)
        self._peaks: dict[DType, float] = {}

    def describe(self) -> str:
        return f"{self._module.get_device_name()}{', with TF32' if self.tf32 else ''}"

    def runs(self, case: Case) -> bool:
        """Whether the case has a kernel here. Of a convolution, only the filter gradient has."""
        is_pytorchs = isinstance(case.layer, Conv) and case.direction != GRAD
        return case.layer.has_gpu_kernel and not is_pytorchs

    def place(self, array: NumpyArray) -> Array:
        return tensors.tensor(array).to(self._device)

    def fetch(self, array: Array) -> NumpyArray:
        fetched: NumpyArray = array.cpu().double().numpy()
        return fetched

    def expected(self, case: Case, arrays: Arrays) -> NumpyArray:
        if not self.full_size:
            return Cpu().expected(case, arrays)
        placed = {name: self.place(array) for name, array in arrays.items()}
        (in_float64,) = peers.eager(case, placed, False, DType.FLOAT64)
        return self.fetch(in_float64())

    def timer(self, call: Callable[[], object]) -> timing.Timer:
        """The calls are queued back to back, as in training, with an event between each two."""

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
