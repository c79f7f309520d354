"""What `enable` does otherwise on a GPU: trials before the overrides, and deterministic mode."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.recording import Recorder
from gradkernels.torch import _internals, _route, _trials
from gradkernels.torch._devices import device_of
from gradkernels.torch._devices.base import Device
from gradkernels.torch._ops.spellings import DECOMPOSITIONS, OVERRIDES, Override

Function = Callable[..., Any]


def overrides(device: Device) -> dict[str, Override]:
    """The overrides whose operators have kernels for a GPU.

    A kernel's `with_history` and `out_overload` are left out. They mend faults of the CPU's.
    """
    return {
        name: it._replace(with_history=None, out_overload="") if it.kernel else it
        for name, it in OVERRIDES.items()
        if not device.refusal(it.on_gpu, is_implicit=False)
    }


def unrecorded(function: Function) -> Function:
    """A function of a `Recorder` as one that runs in Python on each call."""

    @_internals.untraced
    def kernel(*arguments: Any) -> Any:
        return function(Recorder(), *arguments)

    return kernel


def after_trial(name: str, stock: Function, on_cpu: Function) -> Function:
    """An override's kernel that declines a call unless that has passed its trial against `stock`.

    Where deterministic mode refuses `stock`, the results are compared with those of `on_cpu`.
    """
    override: Any = OVERRIDES[name]
    ours, by_host = unrecorded(override.kernel), functools.partial(_trials.by_host, on_cpu)

    def kernel(recorder: Recorder, *arguments: Any) -> Any:
        is_needed = override.adds_atomically and torch.are_deterministic_algorithms_enabled()
        contest = _trials.Contest(name, ours, by_host if is_needed else stock, arguments)
        _route.decline_for(_trials.objection(contest, is_needed))
        return override.kernel(recorder, *arguments)

    return kernel


def _is_eager(input: Any) -> bool:
    """Whether it is a tensor on a GPU, whose steps no tracer, mode or checkpoint follows."""
    if _internals.is_tracing() or not (isinstance(input, Tensor) and device_of(input).is_gpu):
        return False
    is_watched = _internals.has_own_dispatch(input) or _internals.modes()
    return not (is_watched or _internals.in_checkpoint())


def _before(name: str, stock: Function) -> Function:
    """The function that runs the kernels in the place of the decomposition `stock`."""
    operator, arranged, ours, on_cpu = DECOMPOSITIONS[name]
    by_host = functools.partial(_trials.by_host, on_cpu)

    @functools.wraps(stock)
    def function(*arguments: Any, **options: Any) -> Any:
        is_open = not options and _is_eager(arguments[0])
        if not is_open or _route.left_to_pytorch(operator, arguments[0]):
            return stock(*arguments, **options)
        given = arranged(arguments[0]), *arguments[1:]
        contest = _trials.Contest(name, ours, by_host, given, torch.is_grad_enabled())
        is_left = _route.handed_over(operator, _trials.objection(contest, is_needed=True))
        return stock(*arguments) if is_left else ours(*given)

    return function


def wrap_decompositions() -> list[Callable[[], None]]:
    """Put the kernels before PyTorch's `DECOMPOSITIONS`. Returns the functions that undo it."""
    wrap = _internals.wrap_decomposition
    return [wrap(name, functools.partial(_before, name)) for name in DECOMPOSITIONS]
