"""The overrides as kernels for PyTorch's dispatcher, with its own behind them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core import dispatch
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, UnavailableError
from gradkernels._core.settings import default_caution, get_num_threads
from gradkernels.torch import _internals, _report
from gradkernels.torch._overrides import OUT_OVERLOADS, OVERRIDES
from gradkernels.torch._replay import Recorder, Replay

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_report.operators.update(OVERRIDES)


def _remember(key: Hashable, route: Replay | str | None) -> None:
    if len(dispatch.prepared) >= KEPT_CALLS:
        dispatch.prepared.clear()
    dispatch.prepared[key] = route


def _record(name: str, key: Hashable, arguments: tuple[Any, ...], addresses: list[int]) -> Any:
    """An override's results, or the reason to leave the call to PyTorch."""
    first, recorder = arguments[0], Recorder()
    try:
        if first.dtype not in _KERNEL_TYPES:
            raise DeclinedError(str(first.dtype).removeprefix("torch."))
        if first.numel() == 0:
            raise DeclinedError("empty")
        results = OVERRIDES[name](recorder, *arguments)
    except DeclinedError as declined:
        _remember(key, str(declined))
        return str(declined)
    _remember(key, recorder.replay(addresses, results))
    return results


def _attempt(name: str, key: Hashable, arguments: tuple[Any, ...], addresses: list[int]) -> Any:
    """As `_record`, by the route of the last call with this key if there is one."""
    route = dispatch.prepared.get(key)
    try:
        if type(route) is Replay and all(addresses):
            return route(addresses)
        return route if type(route) is str else _record(name, key, arguments, addresses)
    except InvalidArgumentError:  # PyTorch takes them, or refuses them in its own words.
        return "arguments that the kernels refuse"
    except UnavailableError as error:
        return error.args[0]
    except MemoryError:
        return "too little memory for the workspace"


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
        outcome = _attempt(name, tuple(described), arguments, addresses)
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


def kernels() -> dict[str, Callable[..., Any]]:
    """By ATen's name and overload. Call it while PyTorch's own are in place."""
    made = {name: _kernel(name) for name in OVERRIDES}
    for overload in OUT_OVERLOADS:
        made[overload] = _out_kernel(overload, made[overload.partition(".")[0]])
    return made
