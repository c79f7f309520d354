"""ATen operators on the kernels. Each gives PyTorch's types and memory formats, or declines.

A forward may run here and its backward in PyTorch, or the other way round, and compiled graphs
assume PyTorch's strides; so nothing but rounding may tell the two apart.
"""

from gradkernels.torch._overrides import convolution, normalisation, resampling

OVERRIDES = convolution.OVERRIDES | normalisation.OVERRIDES | resampling.OVERRIDES
"""By ATen's name."""

COMPOSITES = normalisation.COMPOSITES
"""Operators that PyTorch makes of others. These take no recorder, and record their own history."""

OUT_OVERLOADS = resampling.OUT_OVERLOADS
"""The overloads that fill a given tensor, where they do not go through the plain one."""
