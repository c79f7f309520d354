"""Telling calls apart: exactly, and by *kind*, which is as far as one timing is taken to hold."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

ALIGNMENT = 8
"""The elements of a half type in the 16 bytes for whose multiples Triton compiles a variant."""


def exact(given: Any) -> Hashable:
    """All about a call's arguments but their tensors' values and addresses."""
    if isinstance(given, Tensor):
        place = given.device, given.storage_offset() % ALIGNMENT
        return given.shape, given.stride(), given.dtype, given.requires_grad, place
    return tuple(map(exact, given)) if isinstance(given, (list, tuple)) else given


def kind(given: Any) -> str:
    """The arguments' types and layouts, with sizes and integers only as powers of two.

    A tensor's sizes are its elements, and its second and last axes. Floats are left out.
    """
    if isinstance(given, Tensor):
        axes = [axis for axis, size in enumerate(given.shape) if size > 1]
        order = sorted(axes, key=given.stride, reverse=True)
        is_dense = 1 + sum((given.shape[it] - 1) * given.stride(it) for it in axes) == given.numel()
        sizes = kind([given.numel(), *given.shape[1:2], *given.shape[-1:]])
        return f"{given.dtype} {given.ndim} {order} {is_dense} {given.requires_grad} {sizes}"
    if isinstance(given, (list, tuple)):
        return f"({', '.join(map(kind, given))})"
    if type(given) is int:
        return f"2^{given.bit_length()}"
    return "float" if isinstance(given, float) else repr(given)
