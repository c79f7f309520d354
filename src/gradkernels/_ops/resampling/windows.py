"""The window of average pooling and of max pooling, by PyTorch's rules."""

from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape, flag, per_axis
from gradkernels._core.errors import invalid, named


class Window(NamedTuple):
    """A pooling window, with one integer for each spatial axis."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def along(self, spatial: Shape, names_dilation: bool) -> list[Shape]:
        """For each axis of an input: size, windows, kernel, stride, padding and dilation."""
        kernel, _, padding, dilation, _ = self
        if any(pad > size // 2 for pad, size in zip(padding, kernel, strict=True)):
            raise invalid("padding", padding, f"be at most half of {named('kernel_size')} {kernel}")
        counts = list(map(self._count, spatial, *self[:4]))
        if any(count < 1 for count in counts):
            among = f"{named('x')}'s {spatial} with padding {padding}"
            among += f" and dilation {dilation}" if names_dilation else ""
            raise invalid("kernel_size", kernel, f"leave at least one window in {among}")
        return list(zip(spatial, counts, *self[:4], strict=True))

    def _count(self, size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
        """The number of windows along an axis. No window starts in the padding at its end."""
        room = size + 2 * padding - (kernel - 1) * dilation - 1
        count = (room + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        return count - 1 if self.ceil_mode and (count - 1) * stride >= size + padding else count


def window_of(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> Window:
    """Check the arguments that describe a window. A stride of None or [] is the kernel's size."""
    kernel = per_axis("kernel_size", kernel_size, rank, 1)
    is_list = isinstance(stride, (tuple, list)) or getattr(stride, "ndim", 0) == 1
    is_unset = stride is None or (is_list and len(stride) == 0)
    return Window(
        kernel,
        kernel if is_unset else per_axis("stride", stride, rank, 1),
        per_axis("padding", padding, rank, 0),
        per_axis("dilation", dilation, rank, 1),
        flag("ceil_mode", ceil_mode),
    )
