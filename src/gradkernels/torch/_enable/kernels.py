"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core.recording import Recorder
from gradkernels.torch import _internals, _route, _tensors
from gradkernels.torch._devices.base import Device
from gradkernels.torch._enable import gpus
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


def _attempting(name: str, key: str, is_gpu: bool) -> Kernel:
    stock, on_cpu = (functools.partial(_call_replaced, name, it) for it in (key, "CPU"))
    ours = gpus.after_trial(name, stock, on_cpu) if is_gpu else OVERRIDES[name].kernel
    return _route.attempting(name, ours, stock)


@functools.cache
def _kernel(name: str, key: str, is_gpu: bool) -> Kernel:
    """An override. The CPU's is native for a call that it has seen, even before a `disable`."""
    return (gpus.unrecorded if is_gpu else _route.replayer)(_attempting(name, key, is_gpu))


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
def _autograd_kernel(name: str, key: str, is_gpu: bool) -> Kernel:
    """The kernel above autograd, for eager calls alone. It takes the dispatch keys first.

    Modes, transforms, traces and tensor subclasses see PyTorch's own.
    """
    stock = functools.partial(_call_replaced, name, f"Autograd{key}")
    below, with_history = (
        OVERRIDES[name].kernel and _attempting(name, key, is_gpu),
        OVERRIDES[name].with_history,
    )

    def kernel(recorder: Recorder, keys: Any, input: Tensor, *arguments: Any) -> Any:
        is_eager, reason = _internals.is_eager(keys, is_gpu), None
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

    if is_gpu:
        return gpus.unrecorded(kernel)
    return _route.replayer(kernel, *_internals.AUTOGRAD_SETTINGS)


def kernels(devices: dict[str, Device]) -> dict[tuple[str, str], Registered]:
    """All kernels, by ATen's overload and dispatch key. Call it while PyTorch's are in place."""
    made = {}
    on_cpu = {name: it for name, it in OVERRIDES.items() if it.is_for_cpu}
    for key, device in devices.items():
        for name, override in (gpus.overrides(device) if device.is_gpu else on_cpu).items():
            below = _kernel(name, key, device.is_gpu) if override.kernel else None
            if override.with_history or override.is_composite:  # Inference mode skips autograd.
                stock = torch.library.get_kernel(f"aten::{name}", f"Autograd{key}")
                _replaced[name, f"Autograd{key}"] = stock.call_boxed
                above = Registered(_autograd_kernel(name, key, device.is_gpu), takes_keys=True)
                made[name, key] = made[name, f"Autograd{key}"] = above
            if below:
                _replaced[name, key] = _internals.replaced_kernel(name, key)
                made[name, key] = Registered(below)
            if below and (out := override.out_overload):
                made[out, key] = Registered(_out_kernel(out, key, below))
    return made
