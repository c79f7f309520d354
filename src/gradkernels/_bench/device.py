"""Where the benchmark runs: how to time a call there, check it, and find the hardware's limits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkernels import get_num_threads
from gradkernels._bench import limits, machine, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.layers import Arrays, Layer
from gradkernels._bench.progress import Progress
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.reference import in_float64

_BEYOND_CACHE_BYTES = 1 << 30
"""Bytes that the measurement of bandwidth reads and writes: more than any cache holds."""


class Device:
    """The CPU, with NumPy arrays. `Accelerator` overrides what differs on a GPU or an NPU."""

    kind = "cpu"
    """PyTorch's name for it."""
    full_size = False
    """Whether the named layers run at their models' sizes."""
    peers: tuple[str, ...] = "eager", "compile", "jax", "inductor", "openvino", "onnxruntime"
    """The names of the peers that can run here."""
    default_peers: tuple[str, ...] = ("eager",)
    tf32 = False
    """Whether float32 convolutions may cut their operands to 11 bits."""

    def describe(self) -> str:
        """The hardware, in a few words."""
        count = get_num_threads()
        return f"{machine.cpu_name()}, {count} thread{'s' * (count > 1)}"

    def runs(self, case: Case[Any]) -> bool:
        """Whether the library has kernels for `case` here."""
        return True

    def place(self, array: NumpyArray) -> Array:
        """`array` as the library takes it on this device."""
        return array

    def fetch(self, array: Array) -> NumpyArray:
        """A result as NumPy float64."""
        return np.asarray(array, np.float64)

    def expected(self, case: Case[Layer], arrays: Arrays) -> NumpyArray:
        """A layer's first result in float64, from channels-first NumPy arrays."""
        call = case.subject.ours(case.direction, arrays, last=False)
        return np.asarray(main_result(in_float64(call.func)(*call.args, **call.keywords)))

    def timer(self, call: Callable[[], object]) -> timing.Timer:
        """A timer of `call` that waits until its work is done."""
        return timing.wall_clock(call)

    def copy_timer(self, traffic: int) -> timing.Timer:
        """A timer of the fastest plain copy that reads and writes `traffic` bytes in all."""
        return timing.fastest(map(self.timer, limits.copies(traffic)))

    def peak(self, dtype: DType) -> float:
        """Floating-point operations a second. The CPU's kernels compute every type in float32."""
        return self._float32_peak

    @functools.cached_property
    def _float32_peak(self) -> float:
        call, flops = limits.multiply_adds()
        return flops / min(self.timer(call)(20))

    def bandwidth(self) -> float:
        """Bytes read and written a second by a copy too large for the caches."""
        return _BEYOND_CACHE_BYTES / timing.best(self.copy_timer(_BEYOND_CACHE_BYTES))


class Conditions(NamedTuple):
    """What all the races of one run share."""

    device: Device
    peers: Sequence[str]
    layouts: Sequence[str]
    route: str
    """How a whole model gets the kernels: "eager" by `enable` and `fuse`, or "compile"."""
    progress: Progress


def main_result(results: Array | tuple[Array, ...]) -> Array:
    """The first of several results, or the only one."""
    return results[0] if isinstance(results, tuple) else results
