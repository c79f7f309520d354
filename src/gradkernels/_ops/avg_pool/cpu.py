"""The CPU implementations of average pooling."""

from gradkernels._ops.avg_pool.bands import mapping
from gradkernels._ops.separable.cpu import implementations

IMPLEMENTATIONS = implementations(mapping, "spread", "direct")
