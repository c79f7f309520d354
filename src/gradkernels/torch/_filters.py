"""What the functions and the ATen overrides share about a convolution's weight."""

import torch
from torch import Tensor


def as_filter(weight: Tensor) -> tuple[Tensor, str]:
    """A view of `weight` that the kernels read in place if any is, and its `filter_format`."""
    if not weight.is_contiguous() and weight.is_contiguous(memory_format=torch.channels_last_3d):
        return weight.permute(0, 2, 3, 4, 1), "NDHWC"
    return weight, "NCDHW"
