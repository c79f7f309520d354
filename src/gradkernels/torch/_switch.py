"""Putting the overrides in front of PyTorch's CPU kernels, and taking them away again."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.errors import DeclinedError, InvalidArgumentError
from gradkernels.torch import _internals, _report
from gradkernels.torch._overrides import OVERRIDES

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_lock = threading.Lock()
_library: Any = None


def _kernel(name: str, override: Callable[..., Any]) -> Callable[..., Any]:
    """`override`, with the kernel that is registered now for whatever it declines."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, first: Tensor, *rest: Any) -> Any:
        if first.dtype not in _KERNEL_TYPES:
            reason = str(first.dtype).removeprefix("torch.")
        elif first.numel() == 0:
            reason = "empty"
        else:
            try:
                results = override(first, *rest)
            except DeclinedError as declined:
                reason = str(declined)
            except InvalidArgumentError:  # PyTorch takes them, or refuses them in its own words.
                reason = "arguments that the kernels refuse"
            else:
                _report.record(name)
                return results
        _report.record(name, reason)
        return stock.call_boxed(keys, first, *rest)

    return _internals.untraced(kernel)


class Enabled:
    """What `enable` returns. Leaving a `with` block undoes that call, and only that one."""

    def __init__(self, switched_on: bool) -> None:
        self._switched_on = switched_on

    def __enter__(self) -> None:
        self._switched_on |= _switch_on()

    def __exit__(self, *exception: object) -> None:
        if self._switched_on:
            self._switched_on = False
            disable()

    def __repr__(self) -> str:
        return "<gradkernels under PyTorch's CPU operators>"


def _switch_on() -> bool:
    """False if the overrides are in place already."""
    global _library
    with _lock, warnings.catch_warnings():
        if _library is not None:
            return False
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        kernels = {name: _kernel(name, override) for name, override in OVERRIDES.items()}
        _library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CPU", with_keyset=True)
        _report.clear()
        return True


def enable() -> Enabled:
    """Put the kernels under PyTorch's 3D convolution, average pooling, bicubic and GroupNorm.

    This holds for CPU tensors in every thread, forward and backward, until `disable`; or, as a
    context manager, to the end of the block. A call that the kernels do not take, or would run
    more slowly, goes to PyTorch: `report` says which and why. Calling it again changes nothing.
    2D convolutions are taken only in a half type for which oneDNN has no kernel on this CPU.

    PyTorch's dispatcher must not change under a running operator, so call `enable` and `disable`
    while no other thread computes.

    Example:
        >>> import torch, gradkernels.torch as gkt
        >>> with gkt.enable():
        ...     y = torch.nn.AvgPool3d(2)(torch.ones(2, 8, 16, 16, 16))
        >>> gkt.report().count("avg_pool3d")
        1
    """
    return Enabled(_switch_on())


def disable() -> None:
    """Give every operator back to PyTorch, however often `enable` was called.

    It does not undo `fuse`, and `report` keeps its counts until the next `enable`.

    Example:
        >>> import torch, gradkernels.torch as gkt
        >>> _ = gkt.enable()
        >>> gkt.disable()
        >>> y = torch.nn.AvgPool3d(2)(torch.ones(2, 8, 16, 16, 16))
        >>> gkt.report()
        no calls yet
    """
    global _library
    with _lock:
        if _library is not None:
            _internals.unregister(_library)
            _library = None
