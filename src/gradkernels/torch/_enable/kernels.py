"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels.torch import _internals, _report, _route
from gradkernels.torch._devices import DEVICES
from gradkernels.torch._ops.spellings import OVERRIDES

Kernel = Callable[..., Any]


def _kernel(name: str, key: str, ours: Kernel) -> Kernel:
    """An override, with the kernel that is registered now for whatever it declines."""
    stock = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: Any, *arguments: Any) -> Any:
        return _route.attempt(name, ours, functools.partial(stock.call_boxed, keys), *arguments)

    return _internals.untraced(kernel)


def _out_kernel(name: str, key: str, functional: Kernel) -> Kernel:
    """The overload that fills a given tensor. PyTorch's own can write outside a strided one."""
    stock = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: Any, *arguments: Any, **given: Tensor) -> Any:
        (out,) = given.values()
        if out.dtype == arguments[0].dtype and out.device == arguments[0].device:
            result = functional(keys, *arguments)
            if out.numel() == 0:
                out.resize_as_(result, memory_format=torch.preserve_format)
            if out.shape == result.shape:
                return out.copy_(result)
        return stock.call_boxed(keys, *arguments, **given)  # It refuses, or warns and resizes.

    return _internals.untraced(kernel)


def _autograd_kernel(name: str, key: str, below: Kernel | None) -> Kernel:
    """The kernel above autograd, for eager calls alone.

    Modes, transforms, traces and tensor subclasses see PyTorch's own.
    """
    stock = torch.library.get_kernel(f"aten::{name}", f"Autograd{key}")
    with_history = OVERRIDES[name].with_history

    def kernel(keys: Any, input: Tensor, *arguments: Any) -> Any:
        is_eager = _internals.is_eager(keys)
        if is_eager and below and not (input.requires_grad and torch.is_grad_enabled()):
            return below(keys, input, *arguments)
        if is_eager and with_history:
            outcome = _route.unreadable(input) or _route.or_reason(with_history, input, *arguments)
            if isinstance(outcome, Tensor):
                return outcome
            if not below:  # Which would report it further down.
                _report.record(name, outcome)
        return stock.call_boxed(keys, input, *arguments)

    return _internals.untraced(kernel)


def kernels() -> dict[tuple[str, str], Kernel]:
    """All kernels, by ATen's overload and dispatch key. Call it while PyTorch's are in place."""
    made = {}
    for key in filter(None, (device.dispatch_key for device in DEVICES.values())):
        for name, override in OVERRIDES.items():
            below = _kernel(name, key, override.kernel) if override.kernel else None
            if override.with_history or override.is_composite:  # Inference mode skips autograd.
                made[name, key] = made[name, f"Autograd{key}"] = _autograd_kernel(name, key, below)
            if below:
                made[name, key] = below
            if below and override.out_overload:
                made[override.out_overload, key] = _out_kernel(override.out_overload, key, below)
    return made
