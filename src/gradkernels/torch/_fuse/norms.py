"""What each of PyTorch's normalisation modules computes, in the library's functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkernels.torch import _functional, _internals, _rules
from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._functional.normalisation import MOST_AXES
from gradkernels.torch._turning import KERNEL_TYPES


class Norm(NamedTuple):
    """How the kernels stand in for one class of modules."""

    apply: Callable[[Any, Tensor, Activation], Tensor | None]
    """Gives None, and changes nothing, for a call that the module itself should take: one that the
    kernels do not have, or at which the module raises or warns."""
    family: str
    """Its entry in `_rules.FEWEST_ELEMENTS`."""
    also_alone: bool = False
    """Whether it gains more without an activation than `enable` gives it."""


def gains(layer: object, input: object, activation: str | None = None) -> bool:
    """Whether this is a norm on a dense CPU tensor worth the kernels, and nothing records it."""
    if type(layer) not in NORMS or not isinstance(input, Tensor) or _internals.in_jit_trace():
        return False
    if not input.is_cpu or input.layout != torch.strided or input.is_nested:
        return False
    if not torch.compiler.is_compiling():
        is_small = _rules.memory_bound(NORMS[type(layer)].family, input, input.numel())
        if is_small and activation in ("swish", "gelu"):
            is_small = _rules.memory_bound("fused Swish or GELU", input, input.numel())
        if is_small or _internals.has_own_dispatch(input):
            return False
    is_taken = input.dtype in KERNEL_TYPES and 2 <= input.ndim <= MOST_AXES and input.numel() > 0
    return is_taken and not _internals.has_global_hooks()


def types_agree(input: Tensor, *tensors: Tensor | None) -> bool:
    """Whether the tensors are on the input's device, and all have its type or all float32."""
    types = [it.dtype if it.device == input.device else None for it in tensors if it is not None]
    return all(it == input.dtype for it in types) or all(it == torch.float32 for it in types)


def suits(activation: Activation, like: Tensor, channels: int) -> bool:
    """Whether PReLU's weight, if any, fits `channels` on axis 1 and the type of `like`."""
    if (weight := activation.weight) is None:
        return True
    has_type = weight.dtype == like.dtype or torch.is_autocast_enabled("cpu")
    return (
        has_type
        and weight.device == like.device
        and weight.ndim == 1
        and weight.shape[0] in (1, channels)
    )


def keywords(activation: Activation) -> dict[str, Any]:
    """The activation as the library's functions take it."""
    slope = activation.slope if activation.weight is None else activation.weight
    return {"activation": activation.name, "slope": slope}


def _has_vectors(input: Tensor, activation: Activation, eps: object, *tensors: Any) -> bool:
    """Whether a norm's settings are the plain ones: a number, and a value for each channel."""
    channels = input.shape[1]
    if not all(it is None or it.shape == (channels,) for it in tensors):
        return False
    is_number = isinstance(eps, (int, float))
    return is_number and types_agree(input, *tensors) and suits(activation, input, channels)


def _group(norm: nn.GroupNorm, input: Tensor, activation: Activation) -> Tensor | None:
    channels, parameters = norm.num_channels, (norm.weight, norm.bias)
    if input.shape[1] != channels or input.numel() <= norm.num_groups:
        return None
    if channels % norm.num_groups or not _has_vectors(input, activation, norm.eps, *parameters):
        return None
    options = keywords(activation)
    return _functional.group_norm(input, norm.num_groups, *parameters, norm.eps, **options)


def _fits(norm: Any, input: Tensor, activation: Activation) -> bool:
    """Whether a batch suits an instance or batch norm."""
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    if (tensors[0] is None) != (tensors[1] is None) or input.shape[1] != norm.num_features:
        return False
    has_momentum = norm.momentum is None or isinstance(norm.momentum, (int, float))
    return has_momentum and _has_vectors(input, activation, norm.eps, *tensors)


def _instance(rank: int, norm: Any, input: Tensor, activation: Activation) -> Tensor | None:
    if input.ndim != rank or not _fits(norm, input, activation):
        return None
    if input.numel() == input.shape[0] * input.shape[1]:
        return None
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    measures, momentum = norm.training or not norm.track_running_stats, norm.momentum or 0.0
    if not measures and norm.running_mean is None:
        return None
    options = keywords(activation)
    return _functional.instance_norm(input, *tensors, measures, momentum, norm.eps, **options)


def _batch(ranks: list[int], norm: Any, input: Tensor, activation: Activation) -> Tensor | None:
    if input.ndim not in ranks or not _fits(norm, input, activation) or norm.eps <= 0:
        return None
    mean, variance, momentum = norm.running_mean, norm.running_var, norm.momentum or 0.0
    measures = norm.training or (mean is None and variance is None)
    if measures and input.numel() == input.shape[1]:
        return None
    if norm.training and not norm.track_running_stats:
        mean = variance = None
    elif norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    tensors, options = (mean, variance, norm.weight, norm.bias), keywords(activation)
    return _functional.batch_norm(input, *tensors, measures, momentum, norm.eps, **options)


def _rms(norm: nn.RMSNorm, input: Tensor, activation: Activation) -> Tensor | None:
    shape = norm.normalized_shape
    if tuple(input.shape[-len(shape) :]) != tuple(shape) or isinstance(norm.eps, Tensor):
        return None
    if norm.weight is not None and tuple(norm.weight.shape) != tuple(shape):
        return None
    if not types_agree(input, norm.weight) or not suits(activation, input, input.shape[1]):
        return None
    return _functional.rms_norm(input, shape, norm.weight, norm.eps, **keywords(activation))


NORMS: dict[type, Norm] = {
    nn.GroupNorm: Norm(_group, "fused group norm"),
    nn.InstanceNorm1d: Norm(partial(_instance, 3), "fused instance norm", also_alone=True),
    nn.InstanceNorm2d: Norm(partial(_instance, 4), "fused instance norm", also_alone=True),
    nn.InstanceNorm3d: Norm(partial(_instance, 5), "fused instance norm", also_alone=True),
    nn.BatchNorm1d: Norm(partial(_batch, [2, 3]), "fused batch norm"),
    nn.BatchNorm2d: Norm(partial(_batch, [4]), "fused batch norm"),
    nn.BatchNorm3d: Norm(partial(_batch, [5]), "fused batch norm"),
    nn.RMSNorm: Norm(_rms, "fused RMS norm"),
}
"""By exact class. The fused class of each RMS norm over channels joins when it is made."""
