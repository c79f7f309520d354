"""Putting a plan's launches on a device's stream, in as little of the host's time as can be.

On each launch, Triton works out anew which compiled variant some fifty arguments select. Within a
plan only the addresses change, so that is done once for each pattern of their alignments.
"""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import UnavailableError
from gradkernels._core.optional import device_module, loaded_torch
from gradkernels._gpu import chips
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.tables import Table, is_capturing

_ALIGNMENT = 16
"""The alignment in bytes for which Triton compiles a separate variant of a kernel."""

_WORKSPACE = -1
"""The workspace's index among the addresses."""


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


def _slot(place: Extent) -> int:
    return _WORKSPACE if place.slot is None else place.slot


def allows_tf32() -> bool:
    """Whether cuDNN would round float32 to TF32: PyTorch's switch, unless NVIDIA's overrides it."""
    is_allowed = loaded_torch().backends.cudnn.conv.fp32_precision == "tf32"
    return is_allowed and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


class _Repeat(NamedTuple):
    """A compiled launch, to be made again on new addresses without Triton's look-up."""

    launcher: Callable[..., None]
    arguments: list[Any]
    arrays: list[tuple[int, int, int]]
    """For each pointer that changes: its index in `arguments`, in the addresses, and its offset."""

    @staticmethod
    def of(
        launch: TritonLaunch, compiled: Any, programs: int, keywords: dict[str, Any]
    ) -> "_Repeat":
        given = [keywords[name] for name in launch.kernel.arg_names]
        places = enumerate(map(launch.arguments.get, launch.kernel.arg_names))
        return _Repeat(
            compiled[programs, 1, 1],
            [it.data_ptr() if isinstance(it, RawPointer) else it for it in given],
            [(index, _slot(it), it.offset) for index, it in places if isinstance(it, Extent)],
        )

    def __call__(self, addresses: Sequence[int]) -> None:
        arguments = self.arguments.copy()
        for place, slot, offset in self.arrays:
            arguments[place] = addresses[slot] + offset
        self.launcher(*arguments)


class Queue:
    """One plan's launches, which are replayed after their first run."""

    def __init__(self, device: str, launches: Sequence[TritonLaunch]) -> None:
        self._device, self._launches, self._chip = device, launches, chips.of(device)
        self._takes_tf32 = any(launch.takes_tf32 for launch in launches)
        arguments = [it for launch in launches for it in launch.arguments.values()]
        self._has_tables = any(isinstance(it, Table) for it in arguments)
        self._index = int(device.partition(":")[2] or 0)
        self._repeats: dict[Hashable, list[_Repeat]] = {}

    def run(self, addresses: Sequence[int]) -> None:
        """Queue the launches. `addresses` are the call's arrays', then the workspace's."""
        tf32 = self._takes_tf32 and allows_tf32()
        module = device_module(self._device)
        is_current = module.current_device() == self._index
        with contextlib.nullcontext() if is_current else module.device(self._device):
            # A new stream or graph takes the slow way, on which each table is kept alive for it.
            reader = self._has_tables and (is_capturing(self._device) or module.current_stream())
            key = reader, tf32, *[address % _ALIGNMENT == 0 for address in addresses]
            if repeats := self._repeats.get(key):
                for repeat in repeats:
                    repeat(addresses)
                return
            made = self._by_triton(addresses, tf32)
        # Ascend's Triton calls compiled kernels in an older way, and TRITON_INTERPRET makes none.
        if self._chip.vendor != "npu" and all(compiled for _, compiled, *_ in made):
            self._repeats[key] = [_Repeat.of(*it) for it in made]

    def _by_triton(self, addresses: Sequence[int], tf32: bool) -> list[tuple[Any, ...]]:
        """Launch through Triton, and give `_Repeat.of`'s arguments for each part of each launch."""

        def pointer(place: Extent | Table) -> RawPointer:
            if isinstance(place, Table):
                return RawPointer(place.address(self._device), len(place.bytes), place.dtype)
            return RawPointer(addresses[_slot(place)] + place.offset, place.size, place.dtype)

        made, most = [], self._chip.most_programs
        for launch in self._launches:
            keywords = launch.keywords(self._chip, pointer, tf32)
            for first in range(0, launch.programs, most):
                part = keywords | ({"first_program": first} if first else {})
                programs = min(launch.programs - first, most)
                made.append((launch, _launched(launch.kernel, programs, part), programs, part))
        return made


def _launched(kernel: Any, programs: int, keywords: dict[str, Any]) -> Any:
    try:
        return kernel[(programs,)](**keywords)
    except RuntimeError as error:
        if "C compiler" not in str(error):
            raise
        reason = "Triton needs a C compiler to launch the GPU kernels"
        advice = "install gcc or clang, or name one in the variable CC"
        raise UnavailableError(reason, advice) from error
