"""Convolutions of ranks 1 to 3, their transposes, and linear layers."""

from gradkernels.torch._ops.convolution import aten, folding, linear, lowering, module  # noqa: F401
from gradkernels.torch._ops.spellings import AFTER_AUTOGRAD

AFTER_AUTOGRAD += [lowering.lower, folding.fold, linear.lower]
