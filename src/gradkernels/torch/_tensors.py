"""What the operators share about tensors: their types, memory formats and copies."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

from gradkernels._core import workspace
from gradkernels._core.errors import invalid
from gradkernels.torch import _internals
from gradkernels.torch._devices import device_of

KERNEL_TYPES = torch.float32, torch.bfloat16, torch.float16

_FEWEST_ELEMENTS = 1 << 17
"""The smallest transposition for the kernel. PyTorch is through a smaller one sooner."""


def check_copy(tensor: Tensor) -> None:
    """Refuse an expanded tensor whose copy would not fit in memory. A tracer's takes none."""
    if not _internals.is_tracing() and tensor.is_cpu and type(tensor) in (Tensor, Parameter):
        workspace.check_fits(f"a copy of shape {tuple(tensor.shape)}", tensor.nbytes)


def copied(tensor: Tensor) -> Tensor:
    """As `tensor.clone()`, unless the copy would not fit in memory."""
    check_copy(tensor)
    return tensor.clone()


def contiguous(tensor: Tensor) -> Tensor:
    """As `tensor.contiguous()`, and faster if it is only its second or last axis that has moved.

    PyTorch transposes one element at a time, and the kernel 16 × 16.
    """
    if tensor.is_contiguous() or not tensor.is_cpu or _internals.is_tracing():
        return tensor.contiguous()
    check_copy(tensor)
    is_plain = not (_internals.in_function_transform() or _internals.in_forward_mode())
    if (
        is_plain
        and tensor.ndim > 2
        and tensor.dtype in KERNEL_TYPES
        and tensor.numel() >= _FEWEST_ELEMENTS
    ):
        turn: Callable[[Tensor], Tensor] = torch.ops.gradkernels._contiguous.default
        if tensor.movedim(1, -1).is_contiguous():
            return turn(tensor)
        if tensor.movedim(-1, 1).is_contiguous():
            return turn(tensor.flatten(1, -2)).view(tensor.shape)
    return tensor.contiguous()


def in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """A batch without gaps: channels-last, or else contiguous."""
    return contiguous(tensor.movedim(1, -1)).movedim(-1, 1) if channels_last else contiguous(tensor)


def in_its_format(input: Tensor) -> Tensor:
    """A batch whose channels lie last is made contiguous unless PyTorch calls it channels-last.

    PyTorch's result would be contiguous, and the layers that follow may count on that.
    """
    if input.ndim < 3 or input.layout != torch.strided or input.stride(1) >= input.stride(-1):
        return input
    return input if _internals.suggests_channels_last(input) else contiguous(input)


def records(*tensors: Tensor | None) -> bool:
    """Whether autograd records an operator on these tensors, and so saves some of them."""
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)


def autocast_type(input: Tensor) -> torch.dtype | None:
    """The half type of the autocast that is on for the input's device, if one is."""
    device = input.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else None


def autocast_widens(name: str, input: Tensor) -> bool:
    """Whether autocast is on, and would run PyTorch's function `name` on the input in float32."""
    return name in device_of(input).autocast_widens and autocast_type(input) is not None


def autocast(name: str, input: Tensor) -> Tensor:
    """The input in float32 if `autocast_widens` it, and else as it is."""
    return input.float() if autocast_widens(name, input) and input.dtype in KERNEL_TYPES else input


def check_parameter(name: str, value: Tensor | None) -> None:
    """Refuse an argument that is neither None nor a strided tensor of floats."""
    if value is None:
        return
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "be None or a torch tensor")
    if not value.is_floating_point() or value.layout != torch.strided:
        raise invalid(name, (value.dtype, value.layout), "be a strided tensor of floats")
