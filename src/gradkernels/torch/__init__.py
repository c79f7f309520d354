"""The kernels in PyTorch: differentiable functions, and ways under an unmodified model.

Those are `enable`, `fuse`, and `torch.compile(model, backend="gradkernels")`.
Importing this module also registers each top-level operator as `torch.ops.gradkernels.<name>`.

Example:
    >>> import torch, gradkernels.torch as gkt
    >>> from torch import nn
    >>> model = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool3d(2)))
    >>> with gkt.enable():
    ...     model(torch.randn(2, 8, 16, 16, 16)).sum().backward()
    >>> gkt.report().count("avg_pool3d_backward")
    1
"""

from gradkernels.torch import _available, _registered  # noqa: F401
from gradkernels.torch._enable import disable, enable
from gradkernels.torch._fuse import fuse
from gradkernels.torch._modules import GroupNormSwish
from gradkernels.torch._ops import elementwise as _elementwise  # noqa: F401
from gradkernels.torch._ops.avg_pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool2d,
    avg_pool3d,
)
from gradkernels.torch._ops.convolution.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from gradkernels.torch._ops.max_pool import max_pool1d, max_pool2d, max_pool3d
from gradkernels.torch._ops.norm.batch import batch_norm, instance_norm
from gradkernels.torch._ops.norm.group import group_norm, group_norm_swish
from gradkernels.torch._ops.norm.layer import channel_layer_norm, layer_norm
from gradkernels.torch._ops.norm.rms import channel_rms_norm, rms_norm
from gradkernels.torch._ops.resize import interpolate, interpolate_bicubic
from gradkernels.torch._report import report

import gradkernels.torch._stored  # isort: skip  # noqa: F401

__all__ = [
    "GroupNormSwish",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "channel_layer_norm",
    "channel_rms_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "enable",
    "fuse",
    "group_norm",
    "group_norm_swish",
    "instance_norm",
    "interpolate",
    "interpolate_bicubic",
    "layer_norm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "report",
    "rms_norm",
]
