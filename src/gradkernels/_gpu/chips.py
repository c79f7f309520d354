"""The little that a plan asks about its GPU."""

import functools
from typing import NamedTuple

from gradkernels._core.optional import loaded_torch


class Chip(NamedTuple):
    """A kind of GPU."""

    vendor: str
    """Triton's name for its back end: "cuda" or "hip"."""
    is_hopper: bool
    """Hopper's matrix units read shared memory themselves. Other chips' operands take registers."""


H100 = Chip("cuda", is_hopper=True)


def of(device: str) -> Chip:
    """The chip behind torch's `device`. The interpreter runs an H100's plans."""
    return H100 if device == "cpu" else _of_gpu(device)


@functools.cache
def _of_gpu(device: str) -> Chip:
    torch = loaded_torch()
    if torch.version.hip:
        return Chip("hip", is_hopper=False)
    return Chip("cuda", is_hopper=torch.cuda.get_device_capability(device)[0] == 9)
