"""Every operator in float64, under the same name and arguments: the oracle for the kernels.

These are the defining formulas in plain NumPy. They share the operators' validation, but none of
the kernels' index arithmetic or tables, and no operator ever falls back on them. Inputs may mix any
float types, and `conv3d_backprop_filter` has no upper limits here.

Example:
    >>> import numpy as np, gradkernels as gk
    >>> gk.reference.avg_pool2d_grad(np.ones((1, 1, 1, 1)), (1, 1, 1, 3), (1, 3)).item(0)
    0.3333333333333333
"""

from gradkernels._core.reference import in_float64
from gradkernels._ops.avg_pool import api as _pool
from gradkernels._ops.avg_pool import reference as _pool_formulas
from gradkernels._ops.conv3d import api as _conv
from gradkernels._ops.conv3d import reference as _conv_formulas
from gradkernels._ops.conv3d.api import same_pads
from gradkernels._ops.group_norm_swish import api as _norm
from gradkernels._ops.group_norm_swish import reference as _norm_formulas
from gradkernels._ops.resize_bicubic import api as _resize
from gradkernels._ops.resize_bicubic import reference as _resize_formulas

__all__ = [
    "avg_pool2d",
    "avg_pool2d_grad",
    "avg_pool3d",
    "avg_pool3d_grad",
    "conv3d",
    "conv3d_backprop_filter",
    "conv3d_backprop_input",
    "group_norm_swish",
    "group_norm_swish_grad",
    "resize_bicubic",
    "resize_bicubic_grad",
    "same_pads",
]

avg_pool2d = in_float64(_pool.avg_pool2d, _pool_formulas.forward)
avg_pool2d_grad = in_float64(_pool.avg_pool2d_grad, _pool_formulas.gradient)
avg_pool3d = in_float64(_pool.avg_pool3d, _pool_formulas.forward)
avg_pool3d_grad = in_float64(_pool.avg_pool3d_grad, _pool_formulas.gradient)

conv3d = in_float64(_conv.conv3d, _conv_formulas.forward)
conv3d_backprop_filter = in_float64(
    _conv.conv3d_backprop_filter, _conv_formulas.filter_gradient, _conv.unlimited_filter_gradient
)
conv3d_backprop_input = in_float64(_conv.conv3d_backprop_input, _conv_formulas.input_gradient)

group_norm_swish = in_float64(_norm.group_norm_swish, _norm_formulas.forward)
group_norm_swish_grad = in_float64(_norm.group_norm_swish_grad, _norm_formulas.gradient)

resize_bicubic = in_float64(_resize.resize_bicubic, _resize_formulas.forward)
resize_bicubic_grad = in_float64(_resize.resize_bicubic_grad, _resize_formulas.gradient)
