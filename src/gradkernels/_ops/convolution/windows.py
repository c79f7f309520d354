"""From other ways to state a convolution's window, "SAME" and PyTorch's, to the operators' own."""

from typing import Any, NamedTuple

from gradkernels._core.arguments import Integers, Shape, integers, per_axis
from gradkernels._core.errors import invalid


def same_pads(
    input_dhw: Integers, filter_dhw: Integers, strides_dhw: Integers, dilations_dhw: Integers
) -> Shape:
    """The six pads of "SAME": ceil(in / stride) outputs, with an odd pad's extra one at the end.

    Raises:
        InvalidArgumentError: An argument is not three positive integers.

    Example:
        >>> import gradkernels as gk
        >>> gk.same_pads((8, 8, 8), (1, 3, 4), (1, 1, 1), (1, 1, 1))
        (0, 0, 1, 1, 1, 2)
    """
    pads: list[int] = []
    for size, taps, stride, dilation in zip(
        integers("input_dhw", input_dhw, (3,), 1),
        integers("filter_dhw", filter_dhw, (3,), 1),
        integers("strides_dhw", strides_dhw, (3,), 1),
        integers("dilations_dhw", dilations_dhw, (3,), 1),
        strict=True,
    ):
        last_start = (size - 1) // stride * stride
        total = max(last_start + dilation * (taps - 1) + 1 - size, 0)
        pads += total // 2, total - total // 2
    return tuple(pads)


same_pads.__module__ = "gradkernels"  # For pickles, as with the operators.


class Window(NamedTuple):
    """The `strides`, `pads` and `dilations` of a call in NCDHW, from PyTorch's attributes."""

    strides: Shape
    pads: Shape
    dilations: Shape


def window(axes: int, stride: Any, padding: Any, dilation: Any) -> Window:
    """The window of PyTorch's convolution over the last `axes` of D, H and W."""
    padding = (0,) * (3 - axes) + per_axis("padding", padding, axes, 0)
    return Window(
        (1,) * (5 - axes) + per_axis("stride", stride, axes, 1),
        (padding[0], padding[0], padding[1], padding[1], padding[2], padding[2]),
        (1,) * (5 - axes) + per_axis("dilation", dilation, axes, 1),
    )


class Transposition(NamedTuple):
    """PyTorch's transposed convolution, as the input gradient of a plain one."""

    window: Window
    size: Shape
    """The D, H and W of the transposed convolution's result."""
    covered: Shape
    """Those of the plain convolution's input. Output padding beyond it holds only the bias."""


def transposition(
    axes: int, input_dhw: Shape, filter_dhw: Shape, plain: Window, output_padding: Any
) -> Transposition:
    """The transpose of the convolution with window `plain`, over the last `axes` of D, H and W."""
    extras = (0,) * (3 - axes) + per_axis("output_padding", output_padding, axes, 0)
    pads, sizes, covered = [], [], []
    for axis, extra in enumerate(extras):
        stride, dilation = plain.strides[axis + 2], plain.dilations[axis + 2]
        pad = plain.pads[2 * axis]
        if extra >= max(stride, dilation):
            raise invalid("output_padding", output_padding, "be less than stride or dilation")
        reach = dilation * (filter_dhw[axis] - 1) + 1
        size = (input_dhw[axis] - 1) * stride + reach - 2 * pad + extra
        if size < 1:
            allowed = f"leave a result along {'DHW'[axis]}, where the input has {input_dhw[axis]}"
            raise invalid("padding", pad, allowed)
        pads += [pad, max(pad - extra, 0)]
        sizes.append(size)
        covered.append(size - max(extra - pad - stride + 1, 0))
    return Transposition(
        Window(plain.strides, tuple(pads), plain.dilations), tuple(sizes), tuple(covered)
    )
