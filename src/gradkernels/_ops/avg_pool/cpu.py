"""The CPU implementations of average pooling."""

from gradkernels._ops.avg_pool.bands import exact_mapping
from gradkernels._ops.separable.cpu import implementations

IMPLEMENTATIONS = implementations(exact_mapping, "spread", "direct")
