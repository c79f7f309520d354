"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core.recording import Recorder
from gradkernels.torch import _internals, _route, _tensors
from gradkernels.torch._devices import DEVICES
from gradkernels.torch._ops.spellings import OVERRIDES

Kernel = Callable[..., Any]


class Registered(NamedTuple):
    """A kernel, and whether the dispatcher is to pass it a call's keys before the arguments."""

    kernel: Kernel
    takes_keys: bool = False


_replaced: dict[tuple[str, str], Kernel] = {}
"""The kernel that each override found in its place, when it was last put there."""


@_internals.untraced
def _call_replaced(name: str, key: str, *arguments: Any) -> Any:
    return _replaced[name, key](*arguments)


def _attempting(name: str, key: str) -> Kernel:
    stock = functools.partial(_call_replaced, name, key)
    return _route.attempting(name, OVERRIDES[name].kernel, stock)


@functools.cache
def _kernel(name: str, key: str) -> Kernel:
    """An override, which is native for a call that it has seen, even before a `disable`."""
    return _route.replayer(_attempting(name, key))


def _out_kernel(name: str, key: str, functional: Kernel) -> Kernel:
    """The overload that fills a given tensor. PyTorch's own can write outside a strided one."""
    stock = _internals.replaced_kernel(name, key)

    def kernel(*arguments: Any, **given: Tensor) -> Any:
        (out,) = given.values()
        if out.dtype == arguments[0].dtype and out.device == arguments[0].device:
            result = functional(*arguments)
            if out.numel() == 0:
                out.resize_as_(result, memory_format=torch.preserve_format)
            if out.shape == result.shape:
                return out.copy_(result)
        return stock(*arguments, **given)  # It refuses, or warns and resizes.

    return _internals.untraced(kernel)


@functools.cache
def _autograd_kernel(name: str, key: str) -> Kernel:
    """The kernel above autograd, for eager calls alone. It takes the dispatch keys first.

    Modes, transforms, traces and tensor subclasses see PyTorch's own.
    """
    stock = functools.partial(_call_replaced, name, f"Autograd{key}")
    below, with_history = (
        OVERRIDES[name].kernel and _attempting(name, key),
        OVERRIDES[name].with_history,
    )

    def kernel(recorder: Recorder, keys: Any, input: Tensor, *arguments: Any) -> Any:
        is_eager, reason = _internals.is_eager(keys), None
        if is_eager and below and not _tensors.records(input):
            result = below(recorder, input, *arguments)
            recorder.fall_back(None)  # What it would fall back on takes no keys.
            return result
        if is_eager and with_history:
            outcome = _route.unreadable(input) or _route.or_reason(with_history, input, *arguments)
            if isinstance(outcome, Tensor):
                return outcome
            reason = outcome
        return _route.handed_back(
            recorder, "" if below else name, reason, stock, keys, input, *arguments
        )

    return _route.replayer(kernel, *_internals.AUTOGRAD_SETTINGS)


def kernels() -> dict[tuple[str, str], Registered]:
    """All kernels, by ATen's overload and dispatch key. Call it while PyTorch's are in place."""
    made = {}
    for key in filter(None, (device.dispatch_key for device in DEVICES.values())):
        for name, override in OVERRIDES.items():
            below = _kernel(name, key) if override.kernel else None
            if override.with_history or override.is_composite:  # Inference mode skips autograd.
                stock = torch.library.get_kernel(f"aten::{name}", f"Autograd{key}")
                _replaced[name, f"Autograd{key}"] = stock.call_boxed
                above = Registered(_autograd_kernel(name, key), takes_keys=True)
                made[name, key] = made[name, f"Autograd{key}"] = above
            if below:
                _replaced[name, key] = _internals.replaced_kernel(name, key)
                made[name, key] = Registered(below)
            if below and (out := override.out_overload):
                made[out, key] = Registered(_out_kernel(out, key, below))
    return made
