"""A GPU plan: kernels that are queued one after another, and the memory they work in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import triton.language as tl

from gradkernels._core.caching import cached_property
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._core.problem import Problem
from gradkernels._core.workspace import whole_lines
from gradkernels._gpu import chips
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.queue import Queue

_INT32_ELEMENTS = 2**31 - 2**20
"""The most elements that int32 offsets serve: a masked tile may hang over an array's end."""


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
class TritonProgram:
    """The plan of every GPU implementation. Triton compiles each kernel when it first runs."""

    tiling: str
    device: str
    launches: Sequence[TritonLaunch] = field(repr=False)
    workspace_bytes: int = 0
    fallback: None = None

    def on_copies(self, copies: Mapping[int, Extent], offset: int) -> "TritonProgram":
        """This plan on `copies` of some slots' arrays, with its own scratch moved to `offset`."""

        def moved(argument: Any) -> Any:
            if not isinstance(argument, Extent):
                return argument
            if argument.slot is None:
                return argument._replace(offset=offset + argument.offset)
            return copies.get(argument.slot, argument)

        launches = [
            replace(launch, arguments={name: moved(a) for name, a in launch.arguments.items()})
            for launch in self.launches
        ]
        return replace(self, launches=launches, workspace_bytes=offset + self.workspace_bytes)

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self.device, self.launches)

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Queue the launches on the device's current stream. The host does not wait."""
        self._queue.run([*addresses, workspace])
