"""What the functions and the ATen overrides share about a convolution's weight."""

from torch import Tensor

from gradkernels._ops.convolution.problem import data_formats


def as_filter(weight: Tensor) -> tuple[Tensor, str]:
    """A view of `weight` that the kernels read in place if any is, and its `filter_format`."""
    last, first = data_formats(weight.ndim - 2)
    if not weight.is_contiguous() and (moved := weight.movedim(1, -1)).is_contiguous():
        return moved, last
    return weight, first
