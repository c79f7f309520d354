"""Translations of a convolution's window from "SAME" and PyTorch's terms to the operators' own."""

from typing import Any, NamedTuple

from gradkernels._core.arguments import Integers, Shape, integers, per_axis
from gradkernels._core.errors import invalid


def same_pads(
    input_dhw: Integers, filter_dhw: Integers, strides_dhw: Integers, dilations_dhw: Integers
) -> Shape:
    """Find the pads of "SAME": ceil(in / stride) outputs, with an odd pad's extra one at the end.

    Each argument has D, H and W, which gives six pads; or for `conv2d`, H and W, which gives four.

    Raises:
        InvalidArgumentError: The arguments are not all three, or all two, positive integers.

    Example:
        >>> import gradkernels as gk
        >>> gk.same_pads((8, 8, 8), (1, 3, 4), (1, 1, 1), (1, 1, 1))
        (0, 0, 1, 1, 1, 2)
        >>> gk.same_pads((8, 9), (3, 3), (2, 2), (1, 1))
        (0, 1, 1, 1)
    """
    names = "input_dhw", "filter_dhw", "strides_dhw", "dilations_dhw"
    given = dict(zip(names, (input_dhw, filter_dhw, strides_dhw, dilations_dhw), strict=True))
    rank = max(len(integers(name, values, (2, 3), 1)) for name, values in given.items())
    return _same_pads(*(integers(name, values, (rank,), 1) for name, values in given.items()))


same_pads.__module__ = "gradkernels"  # For pickles, as with the operators.


def _same_pads(sizes: Shape, taps: Shape, strides: Shape, dilations: Shape) -> Shape:
    pads: list[int] = []
    for size, count, stride, dilation in zip(sizes, taps, strides, dilations, strict=True):
        last_start = (size - 1) // stride * stride
        total = max(last_start + dilation * (count - 1) + 1 - size, 0)
        pads += total // 2, total - total // 2
    return tuple(pads)


class Window(NamedTuple):
    """The `strides`, `pads` and `dilations` of a channels-first call, from PyTorch's attributes."""

    strides: Shape
    pads: Shape
    dilations: Shape


def window(rank: int, stride: Any, padding: Any, dilation: Any) -> Window:
    """Find the window of PyTorch's convolution over `rank` axes."""
    pads = tuple([pad for pad in per_axis("padding", padding, rank, 0) for _ in range(2)])
    strides = 1, 1, *per_axis("stride", stride, rank, 1)
    return Window(strides, pads, (1, 1, *per_axis("dilation", dilation, rank, 1)))


def named_window(taps: Shape, stride: Any, padding: str, dilation: Any) -> Window:
    """Find the window of PyTorch's convolution whose padding is "valid" or "same"."""
    unpadded, ones = window(len(taps), stride, 0, dilation), (1,) * len(taps)
    if padding == "valid":
        return unpadded
    if padding != "same":
        raise invalid("padding", padding, 'be "valid", "same" or integers')
    if max(unpadded.strides) != 1:
        raise invalid("stride", stride, 'be 1 when padding is "same"')
    pads = _same_pads(ones, taps, ones, unpadded.dilations[2:])
    return Window(unpadded.strides, pads, unpadded.dilations)


class Transposition(NamedTuple):
    """PyTorch's transposed convolution, as the input gradient of a plain one."""

    window: Window
    size: Shape
    """The spatial sizes of the transposed convolution's result."""
    covered: Shape
    """The sizes of the plain convolution's input. Output padding beyond it holds only the bias."""


def transposition(inputs: Shape, taps: Shape, plain: Window, output_padding: Any) -> Transposition:
    """Transpose the convolution with window `plain`, for an input of the spatial sizes `inputs`."""
    rank = len(taps)
    pads, sizes, covered = [], [], []
    for axis, extra in enumerate(per_axis("output_padding", output_padding, rank, 0)):
        stride, dilation = plain.strides[axis + 2], plain.dilations[axis + 2]
        pad = plain.pads[2 * axis]
        if extra >= max(stride, dilation):
            raise invalid("output_padding", output_padding, "be less than stride or dilation")
        reach = dilation * (taps[axis] - 1) + 1
        size = (inputs[axis] - 1) * stride + reach - 2 * pad + extra
        if size < 1:
            where = f"along {'DHW'[axis - rank]}, where the input has {inputs[axis]}"
            raise invalid("padding", pad, f"leave a result {where}")
        pads += [pad, max(pad - extra, 0)]
        sizes.append(size)
        covered.append(size - max(extra - pad - stride + 1, 0))
    return Transposition(
        Window(plain.strides, tuple(pads), plain.dilations), tuple(sizes), tuple(covered)
    )
