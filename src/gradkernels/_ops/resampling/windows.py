"""The rules for windows that average pooling and max pooling share. They are PyTorch's."""

from typing import Any

from gradkernels._core.arguments import Shape, per_axis
from gradkernels._core.errors import invalid, named


def checked_stride(stride: Any, kernel: Shape) -> Shape:
    """One integer for each axis. None or an empty list means `kernel`."""
    is_list = isinstance(stride, (tuple, list)) or getattr(stride, "ndim", 0) == 1
    is_unset = stride is None or (is_list and len(stride) == 0)
    return kernel if is_unset else per_axis("stride", stride, len(kernel), 1)


def check_padding(padding: Shape, kernel: Shape) -> None:
    """Refuse more than half a kernel of padding."""
    if any(pad > size // 2 for pad, size in zip(padding, kernel, strict=True)):
        raise invalid("padding", padding, f"be at most half of {named('kernel_size')} {kernel}")


def count_windows(size: int, span: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """The windows of `span` elements along an axis. None starts in the padding at its end."""
    count = (size + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count
