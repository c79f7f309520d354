"""The activation that a normalisation function ends with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import choice
from gradkernels._core.errors import invalid
from gradkernels._ops.activations import nonlinearity
from gradkernels._ops.normalisation.operators import ACTIVATIONS
from gradkernels.torch._functional.common import autocast_type, check_parameter

RECTIFIERS = "relu", "leaky_relu", "prelu"
"""The activations that commute with any factor of 0 or more, and so with a dropout."""


class Activation(NamedTuple):
    """None or one of `ACTIVATIONS`, with a LeakyReLU's or Swish's slope, or a PReLU's weight."""

    name: str | None = None
    slope: float | None = None
    weight: Tensor | None = None

    def stock(self, z: Tensor) -> Tensor:
        """Apply it with PyTorch's operators."""
        if self.weight is not None:
            return functional.prelu(z, self.weight)
        if self.name == "leaky_relu":
            return functional.leaky_relu(z, self.slope or 0.0)
        if self.name == "swish":
            return (
                functional.silu(z) if self.slope == 1 else z * torch.sigmoid(z * (self.slope or 0))
            )
        if self.name == "gelu":
            return functional.gelu(z)
        return functional.relu(z) if self.name == "relu" else z

    def arguments(self, channels: int) -> dict[str, Any]:
        """The activation as the operator `norm` takes it."""
        if self.weight is None:
            slope = self.slope if self.name in ("leaky_relu", "swish") else None
            return {"activation": self.name, "slope": slope}
        slopes = self.weight.float()  # One weight's gradient is then added up in float32.
        if slopes.numel() == 1:
            slopes = slopes.reshape(1).repeat(channels)
        return {"activation": self.name, "slopes": slopes}

    def typed(self, y: Tensor) -> Tensor:
        """The kernels' result in the type of `stock`'s: autocast narrows a PReLU's."""
        narrow = None if self.weight is None else autocast_type(y)
        return y if narrow is None else y.to(narrow)


def activation_of(name: Any, slope: Any) -> Activation:
    """Check a function's `activation` and `slope`."""
    name = None if name is None else choice("activation", name, ACTIVATIONS)
    if name != "prelu":
        return Activation(name, nonlinearity(name or "identity", slope).slope)
    if slope is None:
        raise invalid("slope", slope, "be a tensor, the weight of the PReLU")
    check_parameter("slope", slope)
    return Activation(name, None, slope)
