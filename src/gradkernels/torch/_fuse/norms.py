"""What each of PyTorch's normalisation modules computes, in the library's functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkernels.torch import _functional, _internals, _rules
from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._functional.common import left_to_pytorch
from gradkernels.torch._functional.normalisation import MOST_AXES
from gradkernels.torch._fuse import channels, watchers
from gradkernels.torch._turning import KERNEL_TYPES

_LAYERS = (
    "GroupNorm InstanceNorm1d InstanceNorm2d InstanceNorm3d BatchNorm1d BatchNorm2d BatchNorm3d"
)
_LAYERS += " RMSNorm ReLU LeakyReLU PReLU GELU SiLU Identity Dropout Dropout1d Dropout2d Dropout3d"
_SHARED = "group_norm instance_norm batch_norm rms_norm relu relu_ prelu dropout"
_SKIPPED = watchers.Originals(
    *(f"nn.{name}.forward" for name in _LAYERS.split()),
    *(f"nn.functional.{name}" for name in f"{_SHARED} leaky_relu gelu silu normalize".split()),
    *f"{_SHARED} sigmoid".split(),
    *(f"nn.InstanceNorm{rank}d._apply_instance_norm" for rank in (1, 2, 3)),
    *(
        f"nn.{kind}Norm{rank}d._check_input_dim"
        for kind in ("Batch", "Instance")
        for rank in (1, 2, 3)
    ),
)


class Norm(NamedTuple):
    """How the kernels stand in for one class of modules."""

    forward: object
    """The method that they stand in for."""
    apply: Callable[[Any, Tensor, Activation], Tensor | None]
    """Gives None, and changes nothing, for a call that the module itself should take: one that the
    kernels do not have, or at which the module raises or warns."""
    family: str
    """Its entry in `_rules.FEWEST_ELEMENTS`."""
    also_alone: bool = False
    """Whether it gains more without an activation than `enable` gives it."""


def norm_of(layer: object) -> Norm | None:
    """How the kernels stand in for a layer; None unless it is one of the known norms."""
    kind: Any = _internals.class_of(layer)
    return NORMS[kind] if kind in NORMS and kind.forward is NORMS[kind].forward else None


def _is_too_small(norm: Norm, input: Tensor, activation: Activation) -> bool:
    if norm.apply is _group and activation.name == "swish":
        return False  # Channels-last, PyTorch's is inexact, and can crash in the backward pass.
    families = [norm.family, *["fused Swish or GELU"] * (activation.name in ("swish", "gelu"))]
    return all(_rules.memory_bound(family, input, input.numel()) for family in families)


def normalised(layer: Any, input: Any, activation: Activation) -> Tensor | None:
    """The activated result of a norm, by a kernel; None if the layers should run themselves."""
    norm = norm_of(layer)
    if norm is None or not isinstance(input, Tensor):
        return None
    if input.layout != torch.strided or input.is_nested or not 2 <= input.ndim <= MOST_AXES:
        return None
    if (
        input.is_cpu
        and not torch.compiler.is_compiling()
        and _is_too_small(norm, input, activation)
    ):
        return None
    tensors = *layer._parameters.values(), *layer._buffers.values(), activation.weight
    if watchers.would_notice(_SKIPPED, input, *tensors):
        return None
    has_gpu_kernel = norm.apply is _group and activation.name == "swish"
    name = "group_norm_swish" if has_gpu_kernel else "norm"
    if left_to_pytorch(name, input, cpu_only=not has_gpu_kernel, is_implicit=True):
        return None
    is_taken = input.dtype in KERNEL_TYPES and input.numel() > 0 and not input.is_meta
    return norm.apply(layer, input, activation) if is_taken else None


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
    is_number = isinstance(eps, (int, float)) and 0 <= eps < 1e30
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


def _over_channels(
    spelling: channels.Spelling, norm: Any, input: Tensor, activation: Activation
) -> Tensor | None:
    if spelling.flag and not getattr(norm, spelling.flag):
        return None
    count, scale, gamma = input.shape[1], norm.scale, norm.gamma
    if not isinstance(scale, float) or abs(scale - count**0.5) > 1e-9 * scale:
        return None
    bias = norm.bias if spelling.has_bias else 0
    is_zero = isinstance(bias, (int, float)) and bias == 0
    parameters: list[Any] = [gamma] if is_zero else [gamma, bias]
    shape = (count, *[1] * (input.ndim - 2))
    if not all(isinstance(it, Tensor) and it.shape == shape for it in parameters):
        return None
    if not types_agree(input, *parameters) or not suits(activation, gamma, count):
        return None
    flat = [it.flatten() for it in parameters]
    return _functional.channel_rms_norm(input, *flat, **keywords(activation))


def learn(kind: Any) -> None:
    """Enter a class in `NORMS`, if its source spells out an RMS norm over the channels."""
    if spelling := channels.spelling_of(kind):
        apply = partial(_over_channels, spelling)
        NORMS[kind] = Norm(kind.forward, apply, "fused channel norm", also_alone=True)


_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_BATCH_NORMS = {nn.BatchNorm1d: [2, 3], nn.BatchNorm2d: [4], nn.BatchNorm3d: [5]}

NORMS: dict[type, Norm] = {
    nn.GroupNorm: Norm(nn.GroupNorm.forward, _group, "fused group norm"),
    nn.RMSNorm: Norm(nn.RMSNorm.forward, _rms, "fused RMS norm"),
    **{
        kind: Norm(kind.forward, partial(_instance, rank), "fused instance norm", also_alone=True)
        for rank, kind in enumerate(_INSTANCE_NORMS, 3)
    },
    **{
        kind: Norm(kind.forward, partial(_batch, ranks), "fused batch norm")
        for kind, ranks in _BATCH_NORMS.items()
    },
}
"""By exact class."""
