"""ATen's normalisations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._ops.normalisation.group_norm_swish import group_norm_swish, group_norm_swish_grad
from gradkernels._ops.normalisation.operators import norm, norm_grad
from gradkernels.torch import _internals, _report, _rules, _running
from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._functional.rms import over_last_axes
from gradkernels.torch._overrides.common import Override, Sizes, decline_for
from gradkernels.torch._replay import Recorder


def _check_dimensions(input: Tensor, batch: int, channels: int, positions: int) -> None:
    if input.shape[:2] != (batch, channels) or input.numel() != batch * channels * positions:
        raise DeclinedError("sizes that are not the input's")


def _group_norm(
    recorder: Recorder, input: Tensor, weight: Tensor | None, bias: Tensor | None, *attributes: Any
) -> tuple[Tensor, ...]:
    *dimensions, groups, eps = attributes
    decline_for(_rules.memory_bound("group norm", input, input.numel()))
    _check_dimensions(input, *dimensions)
    call = describer(group_norm_swish)(input, weight, bias, groups, eps=eps, activate=False)
    statistics = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    last = _internals.suggests_channels_last(input)
    results: tuple[Tensor, ...] = recorder.run(call, last, input.dtype, statistics, statistics)
    return results


def _group_norm_backward(
    recorder: Recorder,
    dy: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *attributes: Any,
) -> tuple[Tensor | None, ...]:
    *dimensions, groups, (needs_dx, needs_dgamma, needs_dbeta) = attributes
    last = _internals.suggests_channels_last(input)
    if needs_dx or not last:  # PyTorch's kernel crashes the process on the remaining case.
        decline_for(_rules.memory_bound("group norm", input, input.numel()))
    _check_dimensions(input, *dimensions)
    if (needs_dgamma or needs_dbeta) and weight is None:
        weight = mean.new_ones(input.shape[1])
    bias = weight if needs_dbeta else None  # Without an activation, its values are not read.
    call = describer(group_norm_swish_grad)(
        dy, mean, rstd, input, weight, bias, groups, dgamma_is_require=needs_dgamma, activate=False
    )
    parameters = mean.dtype if weight is None else weight.dtype
    dx, dgamma, dbeta = recorder.run(call, last, input.dtype, parameters, parameters)
    return dx if needs_dx else None, dgamma, dbeta


def _parameter_type(input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """ATen's type for the statistics and the parameters' gradients of a batch norm."""
    types = {parameter.dtype for parameter in parameters if parameter is not None} or {input.dtype}
    if len(types) > 1 or not types <= {input.dtype, torch.float32}:
        raise DeclinedError("parameters of different types")
    return types.pop()


def _decline_small_batch(input: Tensor, training: bool) -> None:
    family = "batch norm" if training else "batch norm in evaluation"
    decline_for(_rules.memory_bound(family, input, input.numel()))


def _batch_norm(recorder: Recorder, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Batch norm. PyTorch's instance norm comes here too, as one sample with many channels."""
    weight, bias, running_mean, running_var, training, momentum, eps = arguments
    last = _internals.batch_norm_is_channels_last(input)
    statistics = _parameter_type(input, weight, bias, running_mean, running_var)
    running = {} if training else {"running_mean": running_mean, "running_variance": running_var}
    call = describer(norm)(input, weight, bias, "batch", eps=eps, **running)
    terms = input.numel() // input.shape[1]
    if not (training and last and terms > _rules.MOST_NAIVE_TERMS):
        _decline_small_batch(input, training)
    if not training:
        if running_mean is None:
            raise DeclinedError("no running statistics")
        y = recorder.run(call, last, input.dtype, *[statistics] * 3)[0]
        return y, y.new_empty(0, dtype=statistics), y.new_empty(0, dtype=statistics)
    kept = running_mean, running_var
    forms = {(it.shape, it.is_contiguous(), it.is_cpu) for it in kept if it is not None}
    if terms == 1 or forms - {(input.shape[1:2], True, True)}:
        raise DeclinedError(_report.REFUSED)

    def finish(given: Sequence[Any], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        y, mean, rstd, variance = results
        if is_tracked:
            _running.track((given[3], given[4]), mean, variance, terms, momentum)
        return y, mean.to(statistics), rstd.to(statistics)

    recorder.finish, is_tracked = finish, any(it is not None for it in kept)
    results: tuple[Tensor, ...] = recorder.run(call, last, input.dtype, *[torch.float32] * 3)
    return results


def _batch_norm_without_running(recorder: Recorder, *arguments: Any) -> tuple[Tensor, ...]:
    input, weight, bias, *attributes = arguments
    return _batch_norm(recorder, input, weight, bias, None, None, *attributes)


def _batch_norm_backward(
    recorder: Recorder, dy: Tensor, input: Tensor, *arguments: Any
) -> tuple[Tensor | None, ...]:
    weight, running_mean, running_var, mean, rstd, training, eps, needs = arguments
    last, dy_is_last = map(_internals.batch_norm_is_channels_last, (input, dy))
    if last == dy_is_last or len(input) > 1:  # PyTorch can misread one sample's dy otherwise.
        _decline_small_batch(input, training)
    mean, rstd = (mean, rstd) if training else (None, None)
    running = {} if training else {"running_mean": running_mean, "running_variance": running_var}
    parameters = _parameter_type(input, weight, mean, rstd, *running.values())
    if (needs[1] or needs[2]) and weight is None:
        weight = input.new_ones(input.shape[1:2], dtype=parameters)
    bias = weight if needs[2] else None  # Without an activation, its values are not read.
    call = describer(norm_grad)(dy, mean, rstd, input, weight, bias, "batch", eps=eps, **running)
    gradients = recorder.run(call, last, input.dtype, *[parameters] * 3)
    return tuple(it if is_needed else None for it, is_needed in zip(gradients, needs, strict=False))


def _rms_norm(input: Tensor, shape: Sizes, weight: Any = None, eps: Any = None) -> Tensor:
    decline_for(_rules.memory_bound("RMS norm", input, input.numel()))
    if _internals.in_checkpoint():  # Its second run may come after `disable`, and save otherwise.
        raise DeclinedError("checkpointing")
    return over_last_axes(input, shape, weight, eps, Activation())


WITH_HISTORY = {"rms_norm": _rms_norm}

OVERRIDES: dict[str, Override] = {
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_without_running,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
}
