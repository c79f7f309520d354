"""Convolutions of ranks 1 to 3, and their transposes."""

from gradkernels.torch._ops.convolution import aten, folding, lowering, module  # noqa: F401
from gradkernels.torch._ops.spellings import AFTER_AUTOGRAD

AFTER_AUTOGRAD += [lowering.lower, folding.fold]
