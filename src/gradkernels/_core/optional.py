"""PyTorch is optional, and slow to import: the core uses it only if the program has loaded it."""

import sys
from typing import Any


def loaded_torch() -> Any:
    """The module `torch`; None if it is not loaded, in which case there are no tensors either."""
    return sys.modules.get("torch")


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor."""
    return isinstance(value, getattr(loaded_torch(), "Tensor", ()))


def device_module(device: str) -> Any:
    """`torch.cuda` for "cuda:0", and `torch.npu` for "npu:1". They have the same functions."""
    return getattr(loaded_torch(), device.partition(":")[0])
