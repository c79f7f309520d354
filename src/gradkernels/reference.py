"""Every operator in float64, under the same name and arguments: the oracle for the kernels.

These are the defining formulas in plain NumPy. They share the operators' validation, but none of
the kernels' index arithmetic or tables, and no kernel ever falls back on them. Inputs may mix any
float types, and `conv3d_backprop_filter` has no upper limits here.

Example:
    >>> import numpy as np, gradkernels as gk
    >>> gk.reference.avg_pool2d_grad(np.ones((1, 1, 1, 1)), (1, 1, 1, 3), (1, 3)).item(0)
    0.3333333333333333
"""

from gradkernels._core.reference import in_float64
from gradkernels._ops.convolution import operators as _convolution
from gradkernels._ops.convolution.windows import same_pads as same_pads
from gradkernels._ops.normalisation import group_norm_swish as _group_norm
from gradkernels._ops.normalisation import operators as _normalisation
from gradkernels._ops.resampling import adaptive as _adaptive
from gradkernels._ops.resampling import bicubic as _bicubic
from gradkernels._ops.resampling import pooling as _pooling
from gradkernels._ops.resampling import resizing as _resizing
from gradkernels._ops.resampling.maxima import operators as _maxima

adaptive_avg_pool = in_float64(_adaptive.adaptive_avg_pool)
adaptive_avg_pool_grad = in_float64(_adaptive.adaptive_avg_pool_grad)
avg_pool2d = in_float64(_pooling.avg_pool2d)
avg_pool2d_grad = in_float64(_pooling.avg_pool2d_grad)
avg_pool3d = in_float64(_pooling.avg_pool3d)
avg_pool3d_grad = in_float64(_pooling.avg_pool3d_grad)
conv2d = in_float64(_convolution.conv2d)
conv2d_backprop_filter = in_float64(_convolution.conv2d_backprop_filter)
conv2d_backprop_input = in_float64(_convolution.conv2d_backprop_input)
conv3d = in_float64(_convolution.conv3d)
conv3d_backprop_filter = in_float64(_convolution.conv3d_backprop_filter)
conv3d_backprop_input = in_float64(_convolution.conv3d_backprop_input)
group_norm_swish = in_float64(_group_norm.group_norm_swish)
group_norm_swish_grad = in_float64(_group_norm.group_norm_swish_grad)
norm = in_float64(_normalisation.norm)
norm_grad = in_float64(_normalisation.norm_grad)
resize = in_float64(_resizing.resize)
resize_bicubic = in_float64(_bicubic.resize_bicubic)
resize_bicubic_grad = in_float64(_bicubic.resize_bicubic_grad)
resize_grad = in_float64(_resizing.resize_grad)
max_pool = in_float64(_maxima.max_pool)
max_pool_grad = in_float64(_maxima.max_pool_grad)

__all__ = [name for name in dir() if not name.startswith("_") and name != "in_float64"]
