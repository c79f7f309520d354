"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core import dispatch
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, UnavailableError
from gradkernels._core.settings import default_caution, get_num_threads
from gradkernels.torch import _internals, _report, _turning
from gradkernels.torch._overrides import COMPOSITES, OUT_OVERLOADS, OVERRIDES
from gradkernels.torch._replay import Recorder, Replay

_report.operators.update(OVERRIDES)


def _remember(key: Hashable, route: Replay | str | None) -> None:
    if len(dispatch.prepared) >= KEPT_CALLS:
        dispatch.prepared.clear()
    dispatch.prepared[key] = route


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
    except InvalidArgumentError:  # PyTorch takes them, or refuses them in its own words.
        return "arguments that the kernels refuse"
    except UnavailableError as error:
        return error.args[0]
    except MemoryError:
        return "too little memory for the workspace"


def _attempt(name: str, key: Hashable, arguments: tuple[Any, ...], addresses: list[int]) -> Any:
    """Run an override, by the route of the last call with this key if there is one."""
    route = dispatch.prepared.get(key)
    if type(route) is Replay and all(addresses):
        return route(addresses)
    if type(route) is str:
        return route
    recorder = Recorder()
    try:
        results = OVERRIDES[name](recorder, _checked(arguments[0]), *arguments[1:])
    except DeclinedError as declined:
        _remember(key, str(declined))
        raise
    _remember(key, recorder.replay(addresses, results))
    return results


def _kernel(name: str) -> Callable[..., Any]:
    """An override, with the kernel that is registered now for whatever it declines."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *arguments: Any) -> Any:
        described = [name, get_num_threads(), default_caution(), _internals.convolution_state()]
        addresses = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                described += argument.shape, argument.stride(), argument.dtype, argument.is_cpu
                is_freed = argument.storage_offset() and not argument.untyped_storage().nbytes()
                addresses.append(0 if is_freed else argument.data_ptr())
            else:
                described.append(tuple(argument) if type(argument) is list else argument)
        outcome = _or_reason(_attempt, name, tuple(described), arguments, addresses)
        if type(outcome) is str:
            _report.record(name, outcome)
            return stock.call_boxed(keys, *arguments)
        _report.record(name)
        return outcome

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


def _composite_kernel(name: str) -> Callable[..., Any]:
    """Modes, transforms, traces and tensor subclasses still see the parts that PyTorch has."""
    stock = torch.library.get_kernel(f"aten::{name}", "AutogradCPU")

    def kernel(keys: Any, input: Tensor, *arguments: Any) -> Any:
        if _internals.is_eager(keys):
            outcome = _or_reason(lambda: COMPOSITES[name](_checked(input), *arguments))
            if type(outcome) is not str:
                return outcome
            _report.record(name, outcome)
        return stock.call_boxed(keys, input, *arguments)

    return _internals.untraced(kernel)


def kernels() -> dict[tuple[str, str], Callable[..., Any]]:
    """By ATen's name and overload, and dispatch key. Call it while PyTorch's own are in place."""
    made = {name: _kernel(name) for name in OVERRIDES}
    for overload in OUT_OVERLOADS:
        made[overload] = _out_kernel(overload, made[overload.partition(".")[0]])
    above = {name: _composite_kernel(name) for name in COMPOSITES}
    by_key = {"CPU": made | above, "AutogradCPU": above}
    return {(name, key): it for key, named in by_key.items() for name, it in named.items()}
