"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core import ledger
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, UnavailableError
from gradkernels.torch import _internals, _replay, _report, _turning
from gradkernels.torch._overrides import COMPOSITES, OUT_OVERLOADS, OVERRIDES, WITH_HISTORY

_report.operators.update(OVERRIDES)


def _checked(first: Tensor) -> Tensor:
    if first.dtype not in _turning.KERNEL_TYPES:
        raise DeclinedError(str(first.dtype).removeprefix("torch."))
    if first.numel() == 0:
        raise DeclinedError("empty")
    return first


def _or_reason(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` returns, or the reason to leave the call to PyTorch."""
    try:
        return function(*arguments)
    except DeclinedError as declined:
        return str(declined)
    except IndexError:  # PyTorch would write outside its result.
        raise
    except InvalidArgumentError:  # PyTorch takes them, or refuses them in its own words.
        return _report.REFUSED
    except UnavailableError as error:
        return error.args[0]
    except MemoryError:
        return "too little memory for the workspace"


def attempt(name: str, stock: Callable[..., Any], *arguments: Any) -> Any:
    """Run an override, or else `stock` if it declines, and count the call."""

    def first_time(recorder: _replay.Recorder) -> Any:
        return OVERRIDES[name](recorder, _checked(arguments[0]), *arguments[1:])

    state, start = (name, _internals.convolution_state()), ledger.now()
    outcome = _or_reason(_replay.repeated, state, arguments, first_time)
    reason = outcome if type(outcome) is str else None
    try:
        return stock(*arguments) if reason else outcome
    finally:
        _report.record(name, reason, start)


def _kernel(name: str) -> Callable[..., Any]:
    """An override, with the kernel that is registered now for whatever it declines."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *arguments: Any) -> Any:
        return attempt(name, functools.partial(stock.call_boxed, keys), *arguments)

    return _internals.untraced(kernel)


def _out_kernel(name: str, functional: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The overload that fills a given tensor. PyTorch's own can write outside a strided one."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *arguments: Any, **given: Tensor) -> Any:
        (out,) = given.values()
        if out.dtype == arguments[0].dtype and out.is_cpu:
            result = functional(keys, *arguments)
            if out.numel() == 0:
                out.resize_as_(result, memory_format=torch.preserve_format)
            if out.shape == result.shape:
                return out.copy_(result)
        return stock.call_boxed(keys, *arguments, **given)  # It refuses, or warns and resizes.

    return _internals.untraced(kernel)


def _autograd_kernel(name: str, on_cpu: Callable[..., Any] | None) -> Callable[..., Any]:
    """The kernel above autograd, for eager calls alone.

    Modes, transforms, traces and tensor subclasses see PyTorch's own.
    """
    stock = torch.library.get_kernel(f"aten::{name}", "AutogradCPU")

    def kernel(keys: Any, input: Tensor, *arguments: Any) -> Any:
        is_eager = _internals.is_eager(keys)
        if is_eager and on_cpu and not (input.requires_grad and torch.is_grad_enabled()):
            return on_cpu(keys, input, *arguments)
        if is_eager and name in WITH_HISTORY:
            outcome = _or_reason(lambda: WITH_HISTORY[name](_checked(input), *arguments))
            if isinstance(outcome, Tensor):
                return outcome
            if not on_cpu:  # Which would report it further down.
                _report.record(name, outcome)
        return stock.call_boxed(keys, input, *arguments)

    return _internals.untraced(kernel)


def kernels() -> dict[tuple[str, str], Callable[..., Any]]:
    """All kernels, by ATen's overload and dispatch key. Call it while PyTorch's are in place."""
    made = {name: _kernel(name) for name in OVERRIDES}
    for overload in OUT_OVERLOADS:
        name = overload.partition(".")[0]
        made[overload] = _out_kernel(overload, made.get(name) or made[f"_{name}"])
    above = {name: _autograd_kernel(name, made.get(name)) for name in [*WITH_HISTORY, *COMPOSITES]}
    by_key = {"CPU": above | made, "AutogradCPU": above}  # Inference mode skips the second.
    return {(name, key): it for key, named in by_key.items() for name, it in named.items()}
