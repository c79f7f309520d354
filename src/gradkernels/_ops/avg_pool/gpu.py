"""The GPU implementations of average pooling."""

from gradkernels._ops.avg_pool.bands import mapping
from gradkernels._ops.separable.gpu import back_end

BACK_END = back_end(mapping, "spread", "whole", "matrix", "direct")
