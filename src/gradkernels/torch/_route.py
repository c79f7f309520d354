"""The one decision: whether the kernels run a call or PyTorch does, and the reason for `report`.

It is asked in two places. Above autograd, the library's functions and fused modules ask
`left_to_pytorch`. Below it, ATen's overrides and compiled graphs go through `attempting`. On a GPU,
most calls must also pass a trial (`_trials`).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkernels._core import ledger, replay
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, UnavailableError, invalid
from gradkernels._core.recording import Recorder
from gradkernels.torch import _internals, _report, _trials
from gradkernels.torch._devices import device_of
from gradkernels.torch._tensors import KERNEL_TYPES

REFUSED = "arguments that the kernels refuse"
"""The reason for a call that PyTorch may take, or refuse in its own words."""


class Passing(str):
    """A passing reason may not hold for the next call with the same arguments."""


def unreadable(input: Tensor) -> str | None:
    """The reason against an input that is not a strided tensor of a kernel's type with elements."""
    if input.dtype not in KERNEL_TYPES:
        return str(input.dtype).removeprefix("torch.")
    if input.layout != torch.strided or input.is_nested:
        return REFUSED
    return "empty" if input.numel() == 0 else None


def _beyond_the_operators(input: Tensor, parameters: tuple[Any, ...]) -> str | None:
    """The reason against a call that needs what PyTorch's operators have and the library's lack."""
    if input.dtype == torch.float64 or input.is_quantized:
        return "quantised" if input.is_quantized else "float64"
    if _internals.in_function_transform() or _internals.in_forward_mode():
        return "torch.func or forward-mode differentiation"
    if _internals.in_jit_trace():
        return "torch.jit.trace"
    if _internals.is_tracing() and _internals.in_onnx_export():
        return "ONNX export"
    return "per-sample gradients" if any(map(_internals.is_expanded_weight, parameters)) else None


def handed_over(name: str, reason: str | None) -> bool:
    """Whether there is a reason to leave a call to PyTorch. `report` counts it under `name`."""
    if reason and not _internals.is_tracing():
        _report.record(name, reason)
    return bool(reason)


def left_to_pytorch(
    name: str,
    input: Tensor,
    *parameters: Any,
    operator: str = "",
    is_implicit: bool = False,
    names_faults: bool = False,
    otherwise: str | None = None,
) -> bool:
    """Whether PyTorch runs a call of the function `name`. If so, `report` says why.

    Args:
        operator: The declared operator whose kernel the call is for, if that is not `name`.
        is_implicit: A module or a compiler makes the call, and not the program itself.
        names_faults: The kernels get an `unreadable` input too, so that their error names it.
        otherwise: The operator's own reason against the call, if it has one.
    """
    if not isinstance(input, Tensor):
        raise invalid("input", type(input).__name__, "be a torch tensor")
    device, is_traced = device_of(input), _internals.is_tracing()
    is_implicit = is_implicit or device.needs_trial(operator or name)
    has_card = device.is_gpu and not (is_traced or _internals.has_own_dispatch(input))
    if device.is_gpu and is_implicit and not has_card:  # A compiler's back end holds its own.
        return handed_over(name, "a tensor without values can have no trial")
    reason = (
        _beyond_the_operators(input, parameters)
        or device.refusal(operator or name, is_implicit or is_traced)
        or (device.obstacle(input.device) if has_card else None)
        or (None if names_faults else unreadable(input))
        or otherwise
    )
    return handed_over(name, reason)


def by_winner(
    operator: str, ours: Callable[..., Any], stock: Callable[..., Any], *arguments: Any
) -> Any:
    """A pooling's or resizing's result by `ours`, unless that is on a GPU and loses to `stock`.

    In deterministic mode, where `stock` may have no gradient, `ours` only has to agree with it.
    """
    if not device_of(arguments[0]).needs_trial(operator):
        return ours(*arguments)
    is_needed = torch.are_deterministic_algorithms_enabled()
    judge = functools.partial(_trials.by_host, stock) if is_needed else stock
    contest = _trials.Contest(operator, ours, judge, arguments, torch.is_grad_enabled())
    is_left = handed_over(operator, _trials.objection(contest, is_needed))
    return (stock if is_left else ours)(*arguments)


def decline_for(reason: str | None) -> None:
    """Within `attempting`: leave the call to PyTorch, if there is a reason to."""
    if reason:
        raise DeclinedError(reason)


def or_reason(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` returns; or, as a string, why it could not run the kernels."""
    try:
        return function(*arguments)
    except DeclinedError as declined:
        return declined.args[0]
    except IndexError:  # PyTorch would write outside its result.
        raise
    except InvalidArgumentError:
        return REFUSED
    except UnavailableError as error:
        return Passing(error.args[0])
    except MemoryError:
        return Passing("too little memory for the workspace")


def handed_back(
    recorder: Recorder, name: str, reason: str | None, stock: Callable[..., Any], *arguments: Any
) -> Any:
    """`stock(*arguments)`, now and in a replay. It is counted, given a `name` and a `reason`."""
    counts = name and reason and not _report.this_thread.is_in_trial
    account = ledger.Account(name, ledger.PYTORCHS, str(reason)) if counts else None
    recorder.give_up()
    # `torch.jit.trace` names values after the frames that it finds, and compares two runs.
    is_passing = isinstance(reason, Passing) or _internals.in_jit_trace()
    recorder.fall_back(None if is_passing else stock, account)
    start = ledger.now()
    try:
        return stock(*arguments)
    finally:
        ledger.add(account, ledger.now() - start)


def attempting(name: str, ours: Any, stock: Callable[..., Any]) -> replay.Function:
    """The function that runs `ours`, or `stock` if that declines, and counts the call as `name`.

    `ours` and the function take a `Recorder` before the arguments that `stock` takes.
    """

    def attempt(recorder: Recorder, /, *arguments: Any) -> Any:
        start = ledger.now()
        recorder.count_as(ledger.Account(name, ledger.OURS))
        outcome = unreadable(arguments[0]) or or_reason(ours, recorder, *arguments)
        if isinstance(outcome, str):
            return handed_back(recorder, name, outcome, stock, *arguments)
        _report.record(name, None, start)
        return outcome

    return attempt


def replayer(
    function: replay.Function, *probes: Callable[[], Any], waits: bool = False
) -> Callable[..., Any]:
    """`replay.replayer` for a function that also depends on PyTorch's settings."""
    return replay.replayer(function, *_internals.SETTINGS, *probes, waits=waits)


for _function in replay.CALLED_FROM_NATIVE:
    _internals.untraced(_function)
replay.KINDS.update(_internals.KEY_SETS)
