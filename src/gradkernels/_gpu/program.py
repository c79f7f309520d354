"""A GPU plan: kernels that are queued one after another, and the memory they work in."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton.language as tl

from gradkernels._core.dtypes import DType
from gradkernels._core.optional import loaded_torch
from gradkernels._core.plan import Setting
from gradkernels._core.problem import Problem
from gradkernels._core.workspace import whole_lines
from gradkernels._gpu import chips
from gradkernels._gpu.tables import Table

_INT32_ELEMENTS = 2**31 - 2**20
"""The most elements that int32 offsets serve: a masked tile may hang over an array's end."""


class Extent(NamedTuple):
    """A pointer argument: one of the call's arrays, or a part of the workspace."""

    dtype: DType
    size: int
    """In bytes."""
    slot: int | None
    """None for the workspace."""
    offset: int = 0


def index_type(*extents: int) -> Any:
    """The type of offsets up to the largest of `extents`. int64 costs registers."""
    return tl.int32 if max(extents) <= _INT32_ELEMENTS else tl.int64


class TritonMemory:
    """Hands out the pointers of a plan, and adds up the workspace they need."""

    def __init__(self, problem: Problem, setting: Setting) -> None:
        assert setting.device is not None
        self.device = setting.device
        self.chip = chips.of(setting.device)
        self.workspace_bytes = 0
        self._buffers = setting.buffers
        ports = (*problem.inputs, *problem.results)
        self._elements = {port.name: math.prod(port.shape) for port in ports if port}
        self.most_elements = max(self._elements.values())

    def array(self, name: str) -> Extent:
        """One of the call's arrays."""
        buffer = self._buffers[name]
        return Extent(buffer.dtype, self._elements[name] * buffer.dtype.size, buffer.slot)

    def optional_array(self, name: str) -> Extent | None:
        """One of the call's arrays, or None if the call has no such."""
        return self.array(name) if name in self._buffers else None

    def scratch(self, count: int, dtype: DType = DType.FLOAT32) -> Extent:
        """Uninitialised elements of the workspace."""
        region = Extent(dtype, count * dtype.size, None, self.workspace_bytes)
        self.workspace_bytes += whole_lines(region.size)
        self.most_elements = max(self.most_elements, count)
        return region


@dataclass(frozen=True)
class TritonLaunch:
    """A kernel, its number of programs, and its arguments by name."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    warps: int = 4
    stages: int = 1
    """The depth of the software pipeline that feeds `tl.dot`."""
    registers: int | None = None
    """For each thread. Left to itself, ptxas may spill a few to fit in one more program."""

    def keywords(self, vendor: str, pointer: Callable[[Extent | Table], Any]) -> dict[str, Any]:
        """The arguments and compiler options for Triton's back end `vendor`."""
        keywords = {
            name: pointer(value) if isinstance(value, (Extent, Table)) else value
            for name, value in self.arguments.items()
        }
        if "TF32" in self.kernel.arg_names:
            keywords["TF32"] = vendor == "cuda"
        if self.registers and vendor == "cuda":
            keywords["maxnreg"] = self.registers
        return keywords | {
            "num_warps": self.warps,
            # AMD's chips have 64 KiB of shared memory, and their pipeliner is made for two stages.
            "num_stages": min(self.stages, 2) if vendor == "hip" else self.stages,
            # Kernels say `tl.fma` where they mean it; some rely on a product being rounded.
            "enable_fp_fusion": False,
        }


class RawPointer:
    """An address in the guise of a tensor: all that Triton's launcher asks of one."""

    __slots__ = ("_address", "_size", "dtype")

    def __init__(self, address: int, size: int, dtype: DType) -> None:
        self._address, self._size, self.dtype = address, size, dtype.torch

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        """Bytes within reach: below 2 GiB, AMD's back end uses the cheaper buffer instructions."""
        return self._size


def _host_tensor(address: int, size: int, dtype: DType) -> Any:
    """The interpreter takes real tensors only."""
    memory = (ctypes.c_char * size).from_address(address)
    return loaded_torch().frombuffer(memory, dtype=dtype.torch)


@dataclass(frozen=True)
class TritonProgram:
    """The plan of every GPU implementation. Triton compiles each kernel when it first runs."""

    tiling: str
    device: str
    launches: Sequence[TritonLaunch] = field(repr=False)
    workspace_bytes: int = 0
    fallback: None = None

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Queue the launches on the device's current stream. The host does not wait."""
        if self.device == "cpu":
            self._launch(addresses, workspace, _host_tensor)
        else:
            with loaded_torch().cuda.device(self.device):
                self._launch(addresses, workspace, RawPointer)

    def _launch(
        self, addresses: Sequence[int], workspace: int, wrap: Callable[[int, int, DType], Any]
    ) -> None:
        def pointer(place: Extent | Table) -> Any:
            if isinstance(place, Table):
                return wrap(place.address(self.device), len(place.bytes), place.dtype)
            base = workspace if place.slot is None else addresses[place.slot]
            return wrap(base + place.offset, place.size, place.dtype)

        vendor = chips.of(self.device).vendor
        for launch in self.launches:
            launch.kernel[(launch.programs,)](**launch.keywords(vendor, pointer))
