"""The benchmark on a GPU."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradkernels._bench import peers, tensors, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Device
from gradkernels._bench.layers import GRAD, Arrays, Conv
from gradkernels._bench.usage import UsageError, require
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dtypes import DType

_MATRIX_SIDE = 8192
"""A product of this size fills the matrix units of the largest cards."""


class Cuda(Device):
    """Tensors on the current GPU, timed by device events and checked against PyTorch's float64.

    cuDNN may search for its best algorithm, but may not use TF32, which is less accurate than our
    float32 results must be.
    """

    full_size = True
    peers = default_peers = "eager", "compile", "deterministic"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UsageError(f"--device cuda needs a GPU, but torch {torch.__version__} finds none")
        require("--device cuda", "gpu", "triton")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._device = torch.device("cuda")
        self._peaks: dict[DType, float] = {}

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def runs(self, case: Case) -> bool:
        """Of a convolution, only the filter gradient is the library's own on a GPU."""
        is_pytorchs = isinstance(case.layer, Conv) and case.direction != GRAD
        return case.layer.has_gpu_kernel and not is_pytorchs

    def place(self, array: NumpyArray) -> Array:
        return tensors.tensor(array).to(self._device)

    def fetch(self, array: Array) -> NumpyArray:
        fetched: NumpyArray = array.double().cpu().numpy()
        return fetched

    def expected(self, case: Case, arrays: Arrays) -> NumpyArray:
        placed = {name: self.place(array) for name, array in arrays.items()}
        (in_float64,) = peers.eager(case, placed, False, DType.FLOAT64)
        return self.fetch(in_float64())

    def timer(self, call: Callable[[], object]) -> timing.Timer:
        """The calls are queued back to back, as in training, with an event between each two."""

        def time(count: int) -> list[float]:
            events: list[Any] = [torch.Event("cuda", enable_timing=True) for _ in range(count + 1)]
            torch.cuda.synchronize()
            events[0].record()
            for event in events[1:]:
                call()
                event.record()
            torch.cuda.synchronize()
            return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]

        return time

    def copy_timer(self, traffic: int) -> timing.Timer:
        source, sink = (torch.ones(-(-traffic // 8), device=self._device) for _ in range(2))
        return self.timer(partial(sink.copy_, source))

    def peak(self, dtype: DType) -> float:
        """That of the vendor's matrix product."""
        if dtype not in self._peaks:
            matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, device=self._device)
            matrix = matrix.to(dtype.torch)
            seconds = min(self.timer(partial(torch.mm, matrix, matrix))(10))
            self._peaks[dtype] = 2 * _MATRIX_SIDE**3 / seconds
        return self._peaks[dtype]
