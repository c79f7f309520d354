"""`GroupNormSwish`, the module for a model that is written with this library in mind."""

from typing import Any

from torch import Tensor, fx, nn

from gradkernels._core.arguments import integer, real
from gradkernels._core.errors import invalid
from gradkernels._ops.activations import Activation
from gradkernels.torch._ops.norm.group import GroupNorm


@fx.wrap  # One node of a symbolic trace, which cannot follow its checks.
def in_a_module(
    input: Tensor, groups: int, weight: Any, bias: Any, eps: float, scale: float
) -> Tensor:
    """`group_norm_swish` for a model, which must keep working when it is moved to a GPU."""
    call, swish = (
        GroupNorm(input, groups, weight, bias, eps),
        Activation("swish", real("swish_scale", scale)),
    )
    return call.applied(swish, "group_norm_swish", is_implicit=True)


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
