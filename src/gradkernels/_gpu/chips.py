"""What each kind of accelerator can do, as far as a plan asks."""

import functools
from typing import NamedTuple

from gradkernels._core.errors import UnavailableError
from gradkernels._core.optional import device_module, loaded_torch

_PLAIN_BYTES, _STRIDED_BYTES = 192, 768
"""The bytes of an NPU's buffer that each element of a tile takes: values, offsets and masks. Sized
so that every kernel passes Ascend's compiler."""


class Chip(NamedTuple):
    """A kind of accelerator."""

    vendor: str
    """Triton's name for its back end: "cuda", "hip" or "npu"."""
    is_hopper: bool = False
    """Hopper's matrix units read shared memory themselves. Other chips' operands take registers."""
    warp_threads: int = 32
    most_programs: int = 2**31 - 1
    """The most programs in one launch."""
    buffer_bytes: int | None = None
    """The size of an NPU's buffer, which holds a program's tiles. A GPU has them in registers."""

    def warps(self, of_32_threads: int) -> int:
        """The warps that have as many threads as so many of NVIDIA's."""
        return of_32_threads * 32 // self.warp_threads

    def tile(self, elements: int, is_strided: bool = False) -> int:
        """A tile's size: `elements` on a GPU, and on an NPU at most what its buffer holds.

        A tile `is_strided` if memory does not run along its last axis: a value then takes 32 bytes.
        """
        if self.buffer_bytes is None:
            return elements
        return min(elements, self.buffer_bytes // (_STRIDED_BYTES if is_strided else _PLAIN_BYTES))


AMPERE = Chip("cuda")
H100 = Chip("cuda", is_hopper=True)
MI300 = Chip("hip", warp_threads=64, most_programs=2**22 - 1)
"""HIP counts a launch's threads in 32 bits, and a program has up to 2¹⁰."""
ASCEND_910B = Chip("npu", most_programs=65_535, buffer_bytes=192 << 10)

_CDNA = "gfx90a", "gfx94", "gfx95"


@functools.cache
def of(device: str) -> Chip:
    """The chip behind torch's `device`.

    Raises:
        UnavailableError: The kernels were not made for this chip.
    """
    if device.startswith("npu"):
        return ASCEND_910B
    properties = device_module(device).get_device_properties(device)
    if loaded_torch().version.hip:
        kind, needed = properties.gcnArchName.partition(":")[0], "an MI200 or a later Instinct card"
        if kind.startswith(_CDNA):
            return MI300
    else:
        kind, needed = f"sm_{properties.major}{properties.minor}", "sm_80 or later"
        if properties.major >= 8:
            return H100 if properties.major == 9 else AMPERE
    raise UnavailableError(
        f"the GPU kernels need {needed}, but {device} is {kind}",
        "their tiles would not fit its registers, so use PyTorch's operators there",
    )
