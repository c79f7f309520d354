"""The CPU implementations of bicubic resizing."""

from gradkernels._ops.resize_bicubic.bands import mapping
from gradkernels._ops.separable.cpu import implementations

IMPLEMENTATIONS = implementations(mapping, "direct")
