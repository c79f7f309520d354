"""PyTorch is optional, and slow to import: the core uses it only if the program has loaded it."""

import sys
from collections.abc import Callable
from typing import Any


def loaded_torch() -> Any:
    """The module `torch`; None if it is not loaded, in which case there are no tensors either."""
    return sys.modules.get("torch")


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor."""
    return isinstance(value, getattr(loaded_torch(), "Tensor", ()))


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function that calls `function`, and at which `torch.compile` breaks its graph.

    `torch.compiler.disable` does that. It imports the tracer, so it is used only once that is
    loaded.
    """
    disabled = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            disabled = loaded_torch().compiler.disable(function)
        return disabled(*args, **kwargs)

    return call


def device_module(device: str) -> Any:
    """`torch.cuda` for "cuda:0", and `torch.npu` for "npu:1". They have the same functions."""
    return getattr(loaded_torch(), device.partition(":")[0])
