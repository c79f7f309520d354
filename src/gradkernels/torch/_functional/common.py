"""What the functions share: the calls left to PyTorch, memory formats, autocast and names."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradkernels._core.errors import UnavailableError, invalid
from gradkernels._core.settings import is_on
from gradkernels._cpu import target
from gradkernels.torch import _internals, _report, _turning

ops = torch.ops.gradkernels

Sizes: TypeAlias = int | Sequence[int]

NAMES = {
    **dict.fromkeys(["x", "image", "out_backprop", "input_size"], "input"),
    **dict.fromkeys(["filter", "gamma"], "weight"),
    "beta": "bias",
    "slopes": "slope",
    "running_variance": "running_var",
    "strides": "stride",
    "pads": "padding",
    "dilations": "dilation",
    "scales": "scale_factor",
    "y": "the result",
    "dx": "the result",
}
"""torch's names for the operators' arguments."""


def left_to_pytorch(
    name: str,
    input: Tensor,
    *parameters: Any,
    eps: float = 0,
    cpu_only: bool = False,
    is_implicit: bool = False,
) -> bool:
    """Whether this is a call that PyTorch takes and the kernels do not. `report` says why.

    A `cpu_only` function also leaves it whatever is not a strided tensor of floats with elements.
    A call `is_implicit` if a module makes it. On a GPU that needs the user's wish, like compiling.
    """
    if not isinstance(input, Tensor):
        raise invalid("input", type(input).__name__, "be a torch tensor")
    is_compiling = torch.compiler.is_compiling()
    if input.dtype == torch.float64:
        reason = "float64"
    elif input.is_quantized:
        reason = "quantised"
    elif not (input.is_cpu or input.is_cuda or input.is_meta):
        reason = "no kernel for the device"
    elif _internals.in_function_transform() or _internals.in_forward_mode():
        reason = "torch.func or forward-mode differentiation"
    elif _internals.in_jit_trace():
        reason = "torch.jit.trace"
    elif is_compiling and _internals.in_onnx_export():
        reason = "ONNX export"
    elif any(map(_internals.is_expanded_weight, parameters)):
        reason = "per-sample gradients"
    elif isinstance(eps, (int, float)) and eps < 0:
        reason = "a negative eps"
    elif cpu_only and input.is_cuda:
        reason = "no GPU kernel"
    elif input.is_cuda and (is_implicit or is_compiling) and not is_on("GRADKERNELS_GPU", False):
        reason = "on a GPU, without GRADKERNELS_GPU=1"
    elif cpu_only and input.dtype not in _turning.KERNEL_TYPES:
        reason = str(input.dtype).removeprefix("torch.")
    elif cpu_only and (input.layout != torch.strided or input.is_nested):
        reason = _report.REFUSED
    elif cpu_only and input.numel() == 0:
        reason = "empty"
    elif is_compiling or not input.is_cpu or not (reason := obstacle()):
        return False
    if not is_compiling:
        _report.record(name, reason)
    return True


def obstacle() -> str:
    """Why this process has never been able to load a kernel; empty if it has."""
    try:
        target.current()
    except UnavailableError as error:
        return str(error.args[0])
    return ""


def in_its_format(input: Tensor) -> Tensor:
    """A batch whose channels lie last is made contiguous unless PyTorch calls it channels-last.

    PyTorch's result would be contiguous, and the layers that follow may count on that.
    """
    if input.ndim < 3 or input.layout != torch.strided or input.stride(1) >= input.stride(-1):
        return input
    return input if _internals.suggests_channels_last(input) else _turning.contiguous(input)


def in_format_of(input: Tensor, y: Tensor) -> Tensor:
    """A resized y in its input's memory format, even if that input had only one position.

    The strides of such an input tell PyTorch its layout, and the kernels nothing.
    """
    is_lost = input.is_contiguous() and _internals.suggests_channels_last(input)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if is_lost else y


def records(*tensors: Tensor | None) -> bool:
    """Whether autograd records an operator on these tensors, and so saves some of them."""
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)


def autocast_type(input: Tensor) -> torch.dtype | None:
    device = input.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else None


def as_cuda_autocast_would(input: Tensor) -> Tensor:
    """The input in float32 under a GPU's autocast, as for group norm and bicubic resizing there."""
    return input.float() if input.is_cuda and autocast_type(input) is not None else input


def dequantised(input: Tensor) -> Tensor:
    """The input in floats if it is quantised, and else as it is."""
    return input.dequantize() if input.is_quantized else input


def quantised_like(input: Tensor, y: Tensor) -> Tensor:
    """y, quantised if the input is. It takes its own range, in the 7 bits that x86 needs."""
    if not input.is_quantized:
        return y
    return torch.quantize_per_tensor_dynamic(y.detach(), input.dtype, reduce_range=True)


def check_parameter(name: str, value: Tensor | None) -> None:
    if value is None:
        return
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "be None or a torch tensor")
    if not value.is_floating_point() or value.layout != torch.strided:
        raise invalid(name, (value.dtype, value.layout), "be a strided tensor of floats")
