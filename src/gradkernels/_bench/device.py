"""Where the benchmark runs: how to time a call there, check it, and find the hardware's limits."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gradkernels._bench import limits, machine, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.layers import Arrays
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.reference import in_float64

_BEYOND_CACHE_BYTES = 1 << 30


class Device(ABC):
    """A CPU or an accelerator."""

    full_size: bool
    """Whether the named layers run at their models' sizes."""
    peers: tuple[str, ...]
    """Those that can run here."""
    default_peers: tuple[str, ...]
    tf32 = False
    """Whether float32 convolutions may cut their operands to 11 bits."""

    @abstractmethod
    def describe(self) -> str:
        """The hardware, in a few words."""

    def runs(self, case: Case) -> bool:
        """Whether the library has kernels for `case` here."""
        return True

    @abstractmethod
    def place(self, array: NumpyArray) -> Array:
        """`array` as the library takes it on this device."""

    @abstractmethod
    def fetch(self, array: Array) -> NumpyArray:
        """A result as NumPy float64."""

    @abstractmethod
    def expected(self, case: Case, arrays: Arrays) -> NumpyArray:
        """The main result in float64, from channels-first NumPy arrays."""

    @abstractmethod
    def timer(self, call: Callable[[], object]) -> timing.Timer:
        """Times `call` until its work is done."""

    @abstractmethod
    def copy_timer(self, traffic: int) -> timing.Timer:
        """Times the fastest plain copy that reads and writes `traffic` bytes in all."""

    @abstractmethod
    def peak(self, dtype: DType) -> float:
        """Floating-point operations a second, for inputs of `dtype`."""

    def bandwidth(self) -> float:
        """Bytes read and written a second by a copy too large for the caches."""
        return _BEYOND_CACHE_BYTES / timing.best(self.copy_timer(_BEYOND_CACHE_BYTES))


def main_result(results: Array | tuple[Array, ...]) -> Array:
    """The first of several results, or the only one."""
    return results[0] if isinstance(results, tuple) else results


class Cpu(Device):
    """NumPy arrays, checked against `gradkernels.reference`."""

    full_size = False
    peers = "eager", "compile", "jax", "openvino", "onnxruntime"
    default_peers = ("eager",)

    def describe(self) -> str:
        return f"{machine.cpu_name()}, {machine.threads()}"

    def place(self, array: NumpyArray) -> Array:
        return array

    def fetch(self, array: Array) -> NumpyArray:
        return np.asarray(array, np.float64)

    def expected(self, case: Case, arrays: Arrays) -> NumpyArray:
        call = case.layer.ours(case.direction, arrays, last=False)
        return self.fetch(main_result(in_float64(call.func)(*call.args, **call.keywords)))

    def timer(self, call: Callable[[], object]) -> timing.Timer:
        return timing.wall_clock(call)

    def copy_timer(self, traffic: int) -> timing.Timer:
        return timing.fastest(map(self.timer, limits.copies(traffic)))

    def peak(self, dtype: DType) -> float:
        """The same for every type, since the kernels compute in float32."""
        return self._peak

    @functools.cached_property
    def _peak(self) -> float:
        call, flops = limits.multiply_adds()
        return flops / min(self.timer(call)(20))
