"""What pickles of earlier releases name, and nothing else needs.

Those releases replaced layers when they fused a model, and gave modules classes of their own.
Importing this module makes the private modules that such pickles name importable again.
"""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from gradkernels.torch._fuse import dataflow, marks


class EmbeddingActivation(nn.Module):
    """A residual block's one activation, after all of the block's norms have taken it over.

    Feature maps come from those norms and pass through. The time embedding has fewer axes, `rank`,
    comes from no norm, and is still activated.
    """

    activation: nn.Module
    rank: int

    def forward(self, input: Tensor) -> Any:
        return self.activation(input) if input.ndim <= self.rank else input


class AutoencoderBlock(nn.Module):
    """MONAI's AEKLResBlock, once its norms apply the SiLU."""

    def forward(self: Any, x: Tensor) -> Any:
        return self.conv2(self.norm2(self.conv1(self.norm1(x)))) + self.nin_shortcut(x)


def _blank(kind: type[nn.Module], roles: Any = ()) -> nn.Module:
    """An empty fused module for a pickle to fill."""
    module = kind.__new__(kind)
    vars(module)[dataflow.MARK] = marks.Mark(
        kind, [(it, role.replace("loner", "norm")) for it, role in roles]
    )
    return module


def _padded_class(kind: type[nn.Module]) -> type:
    """A class whose instances come out as fused modules of class `kind`."""
    return type(f"Padded{kind.__name__}", (), {"__new__": lambda _: _blank(kind)})


def _padded_convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, pads: Any, mode: str, *rest: Any
) -> Any:
    """The node that `torch.fx` made of such a module."""
    padded = functional.pad(x, pads, "constant" if mode == "zeros" else mode)
    return getattr(functional, f"conv{len(stride)}d")(padded, weight, bias, stride, 0, *rest)


def _provide(path: str, **names: object) -> None:
    name = f"gradkernels.torch.{path}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d

_provide("_modules", EmbeddingActivation=EmbeddingActivation, AutoencoderBlock=AutoencoderBlock)
_provide("_padded", **{f"Padded{kind.__name__}": _padded_class(kind) for kind in _CONVOLUTIONS})
_provide("_fuse.classes", blank=_blank)
_provide("_functional.padding", padded_convolution=_padded_convolution)
