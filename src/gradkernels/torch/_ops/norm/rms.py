"""RMS norm, over the last axes or over the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradkernels._core.arguments import real
from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.activation import of_arguments
from gradkernels.torch._ops.norm.call import Terms
from gradkernels.torch._ops.norm.positions import (
    AlongAxis,
    OverLastAxes,
    as_saved_by_steps,
    over_root,
)
from gradkernels.torch._ops.spellings import override
from gradkernels.torch._route import decline_for


@dataclass
class RmsNorm(OverLastAxes):
    """An RMS norm over the last axes. As in PyTorch, a channels-last input gives such a result."""

    name, family = "rms_norm", "norm of rows"
    bias = None

    input: Tensor
    normalized_shape: Any
    weight: Any
    eps: Any

    def run(self, activation: Activation) -> Tensor:
        is_last = _internals.suggests_channels_last(self.input)
        x = self.input if is_last else _tensors.contiguous(self.input)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        x = as_saved_by_steps(_tensors.autocast(self.name, x), self.vectors)
        y = self._on_rows(x, eps, activation)
        return _internals.reshaped(_tensors.in_layout(y, True), y.shape) if is_last else y


class WrittenRmsNorm(AlongAxis):
    """x over the root of its mean square, as language models write it."""

    name = "channel_rms_norm"
    kind = "rms"

    def standardised(self) -> Tensor:
        return self.input * torch.rsqrt(self.input.square().mean(self.axis, True) + self.eps)


class UnitLength(AlongAxis):
    """x over its length times the root of the channels, as video autoencoders write an RMS norm."""

    name, kind = "channel_rms_norm", "clamped_rms"

    def is_regular(self) -> bool:
        """A size that varies would be fixed in a graph, which only the channels are worth."""
        return (self.axis == 1 or isinstance(self.vector_shape[0], int)) and super().is_regular()

    def as_written(self) -> Tensor:
        return functional.normalize(self.input, dim=self.axis, eps=self.eps)

    def standardised(self) -> Tensor:
        return self.as_written().mul(self.vector_shape[0] ** 0.5)

    def absorb(self, terms: Terms, dtype: torch.dtype) -> None:
        """The formula is `normalize` alone, which lacks the root."""
        super().absorb([("mul", int(self.vector_shape[0]) ** -0.5), *terms], dtype)

    def _kernel_eps(self) -> float:
        return real("eps", self.eps, 0) ** 2 / int(self.vector_shape[0])


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, and then activated as `group_norm` describes.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> rms_norm(torch.tensor([[1.0, -7.0]]), [2], eps=0, activation="relu")
        tensor([[0.2000, 0.0000]])
    """
    return RmsNorm(input, normalized_shape, weight, eps).applied(of_arguments(activation, slope))


def channel_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-12,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """normalize(input, dim=1, eps=eps) * sqrt(C) * weight + bias, as in Wan's VAE; then activated.

    `input` is (N, C, ...), and the parameters are (C,). The result has the type that PyTorch's
    arithmetic promotes them to. `group_norm` describes `activation` and `slope`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> channel_rms_norm(torch.tensor([[[1.0], [-7.0]]])).flatten()
        tensor([ 0.2000, -1.4000])
    """
    return UnitLength(input, 1, eps, weight, bias).applied(of_arguments(activation, slope))


def _with_history(
    input: Tensor, shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    decline_for(device_of(input).few_elements(RmsNorm.family, input))
    return RmsNorm(input, shape, weight, eps).overriding()


RmsNorm.spell(nn.RMSNorm)
WrittenRmsNorm.write(*over_root("x"))
UnitLength.write("normalize(x, 2, axis, eps)")
override("rms_norm", None, with_history=_with_history, is_composite=True, on_gpu="norm")
