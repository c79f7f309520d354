"""Group norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradkernels._core.arguments import integer, real
from gradkernels._core.errors import DeclinedError, renaming
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.normalisation import group_norm_swish as declared
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.activation import of_arguments
from gradkernels.torch._ops.norm.call import Norm, as_saved, normalised
from gradkernels.torch._ops.spellings import NAMES, ops, override_both


@dataclass
class GroupNorm(Norm):
    """A group norm. Alone or with Swish it is the declared operator `group_norm_swish`."""

    name, family, axis = "group_norm", "group norm", 1
    kind, given, counter, takes_residual = "group", (None, None), None, True
    settings = "eps", "num_groups"

    input: Tensor
    num_groups: int
    weight: Any
    bias: Any
    eps: Any

    def operator(self, activation: Activation) -> str:
        is_declared = activation.is_identity or activation.name == "swish"
        return "group_norm_swish" if is_declared and self.residual is None else "norm"

    def stock(self) -> Any:
        # PyTorch's channels-last gradient crashes the process if the input needs none.
        if not self.input.requires_grad or _internals.in_jit_trace():  # A trace meets other inputs.
            self.input = self.input.contiguous()
        return super().stock()

    def is_regular(self) -> bool:
        groups = self.num_groups
        is_whole = (
            type(groups) is int and super().is_regular() and self.input.shape[1] % groups == 0
        )
        return is_whole and self.input.numel() > groups

    def is_too_small(self, activation: Activation) -> bool:
        """No call with Swish is too small: channels-last, PyTorch's is inexact and can crash."""
        return activation.name != "swish" and super().is_too_small(activation)

    def is_direct(self) -> bool:
        x = self.input
        return (x.movedim(1, -1) if self._is_last() else x).is_contiguous()

    def _is_last(self) -> bool:
        """Whether the result is channels-last."""
        keeps_layout = self.is_asked_for or device_of(self.input).group_norm_keeps_layout
        return keeps_layout and _internals.suggests_channels_last(self.input)

    def run(self, activation: Activation) -> Tensor:
        x = self.input
        if x.layout == torch.strided:  # PyTorch saves it without gaps, and so perhaps a copy.
            x = _tensors.in_layout(x, self._is_last())
        x = _tensors.autocast(self.name, x)
        groups, parameters = integer("num_groups", self.num_groups, 1), (self.weight, self.bias)
        if self.operator(activation) == "norm":
            further = self.given, groups, self.residual
            return normalised(x, parameters, "group", self.eps, activation, *further)[0]
        attributes = groups, "NCHW", real("eps", self.eps, 0), activation.slope
        with renaming(NAMES):
            y: Tensor = ops.group_norm_swish.default(
                x, *as_saved(x, *parameters), *attributes, activate=not activation.is_identity
            )[0]
        return y


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, on (N, C, ...) with up to 8 axes, and then activated.

    `weight` and `bias` are (C,), in `input`'s type or float32. `activation` is one of those of
    `gradkernels.norm`. `slope` is LeakyReLU's, 0.01 by default; s in Swish's z * sigmoid(s * z), 1
    by default; or PReLU's weight. For its gradient the function saves the input, the parameters
    and the statistics.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import torch
        >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, eps=0).tolist()
        [[-1.0, 1.0]]
    """
    return GroupNorm(input, num_groups, weight, bias, eps).applied(of_arguments(activation, slope))


def group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    """z * sigmoid(swish_scale * z), where z is `group_norm` of the other arguments.

    For its gradient it saves the input, the parameters and two numbers for each group.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import torch
        >>> group_norm_swish(torch.tensor([[1.0, 3.0]]), 1).round(decimals=3)
        tensor([[-0.2690,  0.7310]])
    """
    swish = Activation("swish", real("swish_scale", swish_scale))
    return GroupNorm(input, num_groups, weight, bias, eps).applied(swish, "group_norm_swish")


def _check_sizes(input: Tensor, batch: int, channels: int, positions: int) -> None:
    if input.shape[:2] != (batch, channels) or input.numel() != batch * channels * positions:
        raise DeclinedError("sizes that are not the input's")


def _forward(recorder: Recorder, input: Tensor, weight: Any, bias: Any, *attributes: Any) -> Any:
    *sizes, groups, eps = attributes
    _check_sizes(input, *sizes)
    call = describer(declared.group_norm_swish)(
        input, weight, bias, groups, eps=eps, activate=False
    )
    statistics = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    last = _internals.suggests_channels_last(input)
    return recorder.run(call, last, input.dtype, statistics, statistics)


def _backward(recorder: Recorder, dy: Tensor, input: Tensor, *arguments: Any) -> Any:
    mean, rstd, weight, *sizes, groups, (needs_dx, needs_dgamma, needs_dbeta) = arguments
    last = _internals.suggests_channels_last(input)
    _check_sizes(input, *sizes)
    if (needs_dgamma or needs_dbeta) and weight is None:
        weight = mean.new_ones(input.shape[1])
    bias = weight if needs_dbeta else None  # Without an activation, its values are not read.
    call = describer(declared.group_norm_swish_grad)(
        dy, mean, rstd, input, weight, bias, groups, dgamma_is_require=needs_dgamma, activate=False
    )
    parameters = mean.dtype if weight is None else weight.dtype
    dx, dgamma, dbeta = recorder.run(call, last, input.dtype, parameters, parameters)
    return dx if needs_dx else None, dgamma, dbeta


GroupNorm.spell(nn.GroupNorm)
override_both("native_group_norm", (_forward, _backward), on_gpu="group_norm_swish")
