"""The GPU implementations of bicubic resizing."""

from gradkernels._ops.resize_bicubic.bands import mapping
from gradkernels._ops.separable.gpu import back_end

BACK_END = back_end(mapping, "matrix", "direct")
