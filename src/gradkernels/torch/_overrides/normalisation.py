"""ATen's normalisations."""

from typing import Any

from torch import Tensor

from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._ops.normalisation.group_norm_swish import group_norm_swish, group_norm_swish_grad
from gradkernels.torch import _internals, _rules
from gradkernels.torch._overrides.common import Override, decline_for
from gradkernels.torch._replay import Recorder


def _check_dimensions(input: Tensor, batch: int, channels: int, positions: int) -> None:
    if input.shape[:2] != (batch, channels) or input.numel() != batch * channels * positions:
        raise DeclinedError("sizes that are not the input's")


def _group_norm(
    recorder: Recorder, input: Tensor, weight: Tensor | None, bias: Tensor | None, *attributes: Any
) -> tuple[Tensor, ...]:
    *dimensions, groups, eps = attributes
    decline_for(_rules.memory_bound("normalisation", input, input.numel()))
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
        decline_for(_rules.memory_bound("normalisation", input, input.numel()))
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


OVERRIDES: dict[str, Override] = {
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
}
