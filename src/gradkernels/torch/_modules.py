"""The fused module, and what `fuse` leaves where the activation was."""

from typing import Any

from torch import Tensor, fx, nn

from gradkernels._core.arguments import integer, real
from gradkernels._core.errors import invalid
from gradkernels.torch._functional.normalisation import in_a_module

fx.wrap("in_a_module")  # One node of a symbolic trace, which cannot follow its checks.


class GroupNormSwish(nn.GroupNorm):
    """`nn.GroupNorm`, then z * sigmoid(swish_scale * z), in one kernel.

    It has `nn.GroupNorm`'s parameters and state_dict, and maps (N, num_channels, ...) to the same
    shape. For its gradient it saves its input and two numbers for each group.

    Raises:
        InvalidArgumentError: `num_groups` does not divide `num_channels`, or an input does not fit.

    Example:
        >>> import torch
        >>> layer = GroupNormSwish(2, 8)
        >>> layer.load_state_dict(nn.GroupNorm(2, 8).state_dict())
        <All keys matched successfully>
        >>> layer(torch.randn(3, 8, 5, 5)).shape
        torch.Size([3, 8, 5, 5])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        swish_scale: float = 1.0,
    ) -> None:
        if integer("num_channels", num_channels, 0) % integer("num_groups", num_groups, 1):
            raise invalid("num_groups", num_groups, f"divide the {num_channels} channels")
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.swish_scale = real("swish_scale", swish_scale)

    def forward(self, input: Tensor) -> Tensor:
        parameters = self.weight, self.bias
        return in_a_module(input, self.num_groups, *parameters, self.eps, self.swish_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, swish_scale={self.swish_scale}"


class EmbeddingActivation(nn.Module):
    """A residual block's one activation, after all of the block's norms have taken it over.

    Feature maps come from those norms and pass through. The time embedding has fewer axes, `rank`,
    comes from no norm, and is still activated.
    """

    def __init__(self, activation: nn.Module, rank: int) -> None:
        super().__init__()
        self.activation = activation
        self.rank = rank

    def forward(self, input: Tensor) -> Tensor:
        activated: Tensor = self.activation(input) if input.ndim <= self.rank else input
        return activated


class AutoencoderBlock(nn.Module):
    """The class that MONAI's AEKLResBlock takes once its norms apply the SiLU."""

    norm1: GroupNormSwish
    norm2: GroupNormSwish
    conv1: nn.Module
    conv2: nn.Module
    nin_shortcut: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv2(self.norm2(self.conv1(self.norm1(x))))
        y: Tensor = self.nin_shortcut(x) + residual
        return y
