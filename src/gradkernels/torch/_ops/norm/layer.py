"""Layer norm, over the last axes or over the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradkernels._core.errors import DeclinedError
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.contiguous import _contiguous
from gradkernels._ops.normalisation.operators import norm, norm_grad
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.activation import of_arguments
from gradkernels.torch._ops.norm.call import parameter_type
from gradkernels.torch._ops.norm.positions import AlongAxis, OverLastAxes, over_root
from gradkernels.torch._ops.spellings import override_both
from gradkernels.torch._route import REFUSED


@dataclass
class LayerNorm(OverLastAxes):
    """A layer norm over the last axes. As in PyTorch, its result is always contiguous."""

    name, family = "layer_norm", "norm of rows"

    input: Tensor
    normalized_shape: Any
    weight: Any
    bias: Any
    eps: Any

    def run(self, activation: Activation) -> Tensor:
        x = _tensors.contiguous(_tensors.autocast(self.name, self.input))
        return self._on_rows(x, self.eps, activation)


class ChannelLayerNorm(AlongAxis):
    """A layer norm over one axis, in the input's own layout."""

    name, kind = "channel_layer_norm", "layer"

    def standardised(self) -> Tensor:
        centred = self.input - self.input.mean(self.axis, keepdim=True)
        return centred / torch.sqrt(centred.square().mean(self.axis, keepdim=True) + self.eps)


class WrittenLayerNorm(ChannelLayerNorm):
    """That layer norm as ConvNeXt and Segment Anything write it out."""

    saves_input = False


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`, and then activated as `group_norm` describes.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> layer_norm(torch.tensor([[1.0, 7.0]]), [2], eps=0, activation="relu")
        tensor([[0., 1.]])
    """
    call = LayerNorm(input, normalized_shape, weight, bias, eps)
    return call.applied(of_arguments(activation, slope))


def channel_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """Layer norm over the channels of (N, C, ...), as in ConvNeXt; then activated.

    The parameters are (C,). The result has the input's memory format, and the type that PyTorch's
    arithmetic promotes them all to. `group_norm` describes `activation` and `slope`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> channel_layer_norm(torch.tensor([[[1.0], [7.0]]]), eps=0).flatten()
        tensor([-1.,  1.])
    """
    return ChannelLayerNorm(input, 1, eps, weight, bias).applied(of_arguments(activation, slope))


def _rows(recorder: Recorder, tensor: Tensor, channels: int) -> Tensor:
    """The tensor as a matrix. One that is a permuted channels-first batch is transposed first."""
    is_permuted = not tensor.is_contiguous() and tensor.ndim > 2 and not device_of(tensor).is_gpu
    if is_permuted and tensor.movedim(-1, 1).is_contiguous():
        tensor = recorder.run_as_it_is(describer(_contiguous)(tensor.flatten(1, -2)))
    return tensor.reshape(-1, channels)


def _checked(input: Tensor, shape: Sequence[int], weight: Any, bias: Any) -> list[Any]:
    """The weight and the bias, flat, for a call of ATen's that the kernels can take."""
    if LayerNorm(input, shape, weight, bias, 0.0).fault():
        raise DeclinedError(REFUSED)
    return [it if it is None else it.flatten() for it in (weight, bias)]


def _forward(recorder: Recorder, input: Tensor, shape: Sequence[int], *arguments: Any) -> Any:
    *vectors, eps = arguments
    weight, bias = _checked(input, shape, *vectors)
    dtype, x = parameter_type(input, *vectors), _rows(recorder, input, math.prod(shape))
    statistics = device_of(input).statistics_type or dtype
    call = describer(norm)(x, weight, bias, "layer", eps=eps)
    y, mean, rstd, _ = recorder.run(call, False, input.dtype, *[statistics] * 3)
    each = [*input.shape[: -len(shape)], *[1] * len(shape)]
    return tuple(map(_internals.reshaped, (y, mean, rstd), (input.shape, each, each)))


def _backward(recorder: Recorder, dy: Tensor, input: Tensor, shape: Any, *arguments: Any) -> Any:
    mean, rstd, *vectors, needs = arguments
    (weight, bias), dtype = _checked(input, shape, *vectors), parameter_type(input, *vectors)
    if dy.shape != input.shape or any(
        is_needed and it is None for is_needed, it in zip(needs[1:], vectors, strict=True)
    ):
        raise DeclinedError(REFUSED)
    dy, x = (_rows(recorder, it, math.prod(shape)) for it in (dy, input))
    call = describer(norm_grad)(dy, mean.flatten(), rstd.flatten(), x, weight, bias, "layer")
    gradients = recorder.run(call, False, input.dtype, *[dtype] * 3)
    found = zip(gradients, (input.shape, shape, shape), needs, strict=False)
    return tuple(_internals.reshaped(it, size) if wanted else None for it, size, wanted in found)


LayerNorm.spell(nn.LayerNorm)
WrittenLayerNorm.write(*over_root("(x - mean(x, axis, True))"))
override_both("native_layer_norm", (_forward, _backward), on_gpu="norm")
