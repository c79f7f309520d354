"""What users' stored data names, and nothing else needs: private classes, modules and operators.

Format versions 1 and 2 replaced layers when they fused a model, and had more private operators.
Importing this module lets their pickles and exported graphs find all that they name.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradkernels._ops.activations import Activation, activation_of
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels.torch import _enable, _modules
from gradkernels.torch._fuse import dataflow, marks
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.spellings import ops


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


def _activation(name: str, slope: float | None) -> Activation:
    return activation_of(None if name == "identity" else name, slope)


def _broadcast(bias: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    return bias.reshape(-1, *[1] * (len(size) - 2)).expand(size).to(dtype)


def _conv_transpose3d(
    size: Any, filter: Tensor, dy: Tensor, *attributes: Any, **options: Any
) -> Any:
    defaults = [1] * 5, 1, "NDHWC"
    window = *attributes, *defaults[len(attributes) - 2 :]
    return ops._convolution_backprop_input(size, filter, dy, *window, **options)


def _fused_convolution(
    *arguments: Any,
    residual: Any = None,
    activation: str = "identity",
    slope: Any = None,
    **options: Any,
) -> Any:
    y = ops._convolution(*arguments, **options)
    return activations.stock(
        _activation(activation, slope), y if residual is None else y + residual
    )


def _activation_gradient(dy: Tensor, z: Tensor, name: str, slope: Any = None, *layout: str) -> Any:
    activation = _activation(name, slope)
    return activation.function.gradient(ON_ARRAYS, dy, z, activation.slope)


_SCHEMAS: dict[Callable[..., Any], str] = {
    _broadcast: "Tensor bias, SymInt[] size, ScalarType dtype",
    _conv_transpose3d: """SymInt[] input_size, Tensor filter, Tensor out_backprop, int[] strides,
        int[] pads, int[] dilations=[1,1,1,1,1], int groups=1, str data_format="NDHWC", *,
        Tensor? bias=None, str? filter_format=None""",
    _fused_convolution: """Tensor x, Tensor filter, int[] strides, int[] pads, int[] dilations,
        int groups=1, str data_format="NCW", *, Tensor? bias=None, Tensor? residual=None,
        str? filter_format=None, str[]? padding_modes=None, str activation="identity",
        float? slope=None""",
    _activation_gradient: """Tensor dy, Tensor z, str activation, float? slope=None,
        str data_format="NCHW" """,
}

_library: Any = torch.library.Library("gradkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
for _function, _schema in _SCHEMAS.items():
    _library.define(f"{_function.__name__}({_schema}) -> Tensor")
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")


def _provide(path: str, **names: object) -> None:
    name = f"gradkernels.torch.{path}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d

_provide("_modules", EmbeddingActivation=EmbeddingActivation, AutoencoderBlock=AutoencoderBlock)
_provide("_padded", **{f"Padded{kind.__name__}": _padded_class(kind) for kind in _CONVOLUTIONS})
_provide("_fuse.classes", blank=_blank)
_provide("_functional.padding", padded_convolution=_padded_convolution)

_package = vars(sys.modules["gradkernels.torch"])
_functions = {name: it for name, it in _package.items() if not name.startswith("_")}
_PARTS = "", ".convolution", ".normalisation", ".rms", ".resizing", ".resampling", ".max_pooling"
for _part in _PARTS:
    _provide(f"_functional{_part}", in_a_module=_modules.in_a_module, **_functions)
_provide("_switch", **{name: getattr(_enable, name) for name in ("enable", "disable", "Enabled")})
