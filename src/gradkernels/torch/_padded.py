"""The classes that `fuse` gives to convolutions whose padding is not zeros."""

import torch
from torch import Tensor, fx, nn

from gradkernels.torch import _internals
from gradkernels.torch._functional.padding import padded_convolution

fx.wrap("padded_convolution")  # One node of a symbolic trace, which cannot follow its checks.


def _forward(self: nn.Conv1d | nn.Conv2d | nn.Conv3d, input: Tensor) -> Tensor:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        stock: Tensor = self._conv_forward(input, self.weight, self.bias)
        return stock
    padding = _internals.pads_of(self), self.padding_mode
    y: Tensor = padded_convolution(
        input, self.weight, self.bias, self.stride, *padding, self.dilation, self.groups
    )
    return y


class PaddedConv1d(nn.Conv1d):
    """`nn.Conv1d`, which pads as it reads."""

    forward = _forward


class PaddedConv2d(nn.Conv2d):
    """`nn.Conv2d`, which pads as it reads."""

    forward = _forward


class PaddedConv3d(nn.Conv3d):
    """`nn.Conv3d`, which pads as it reads."""

    forward = _forward


PADDED: dict[type, type[nn.Module]] = {
    nn.Conv1d: PaddedConv1d,
    nn.Conv2d: PaddedConv2d,
    nn.Conv3d: PaddedConv3d,
}
