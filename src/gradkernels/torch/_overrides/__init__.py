"""ATen operators on the kernels. Each gives PyTorch's types and memory formats, or declines.

A forward may run here and its backward in PyTorch, or the other way round, and compiled graphs
assume PyTorch's strides; so nothing but rounding may tell the two apart.
"""

from gradkernels.torch._overrides import convolution, max_pooling, normalisation, resampling

OVERRIDES = convolution.OVERRIDES | normalisation.OVERRIDES | resampling.OVERRIDES
OVERRIDES |= max_pooling.OVERRIDES
"""By ATen's name."""

OUT_OVERLOADS = resampling.OUT_OVERLOADS + max_pooling.OUT_OVERLOADS
"""The overloads that fill a given tensor, where they do not go through the plain one."""

WITH_HISTORY = normalisation.WITH_HISTORY | resampling.WITH_HISTORY
"""For eager calls whose backward is not to be ATen's. These take no recorder, and give a result
that has its own history, or None where ATen's will do."""

COMPOSITES = [*max_pooling.WITHOUT_INDICES, *normalisation.WITH_HISTORY]
"""Overrides of what PyTorch makes of other operators. Autograd has to see those parts."""
