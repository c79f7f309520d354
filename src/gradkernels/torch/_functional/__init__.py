"""Differentiable functions like `torch.nn.functional`'s, on the registered operators.

Pickles of format version 1 look for them in this module.
"""

from gradkernels.torch._functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from gradkernels.torch._functional.max_pooling import max_pool1d, max_pool2d, max_pool3d
from gradkernels.torch._functional.normalisation import (
    batch_norm,
    group_norm,
    group_norm_swish,
    instance_norm,
)
from gradkernels.torch._functional.resampling import avg_pool2d, avg_pool3d, interpolate_bicubic
from gradkernels.torch._functional.resizing import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    interpolate,
)
from gradkernels.torch._functional.rms import channel_rms_norm, rms_norm

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "channel_rms_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "group_norm",
    "group_norm_swish",
    "instance_norm",
    "interpolate",
    "interpolate_bicubic",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "rms_norm",
]
