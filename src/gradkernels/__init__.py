"""Fast, reproducible training kernels with the interfaces of Ascend CANN's gradient operators."""

import typing as _typing

from gradkernels import hifloat8, reference
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._core.explain import explain
from gradkernels._core.settings import get_num_threads, set_num_threads
from gradkernels._ops import pickles as _pickles  # noqa: F401
from gradkernels._ops.convolution.operators import (
    conv2d,
    conv2d_backprop_filter,
    conv2d_backprop_input,
    conv3d,
    conv3d_backprop_filter,
    conv3d_backprop_input,
)
from gradkernels._ops.convolution.windows import same_pads
from gradkernels._ops.normalisation.group_norm_swish import group_norm_swish, group_norm_swish_grad
from gradkernels._ops.normalisation.operators import norm, norm_grad
from gradkernels._ops.resampling.adaptive import adaptive_avg_pool, adaptive_avg_pool_grad
from gradkernels._ops.resampling.bicubic import resize_bicubic, resize_bicubic_grad
from gradkernels._ops.resampling.maxima.operators import max_pool, max_pool_grad
from gradkernels._ops.resampling.pooling import (
    avg_pool2d,
    avg_pool2d_grad,
    avg_pool3d,
    avg_pool3d_grad,
)
from gradkernels._ops.resampling.resizing import resize, resize_grad

__version__ = "0.1.0"

__all__ = [
    "InvalidArgumentError",
    "adaptive_avg_pool",
    "adaptive_avg_pool_grad",
    "avg_pool2d",
    "avg_pool2d_grad",
    "avg_pool3d",
    "avg_pool3d_grad",
    "conv2d",
    "conv2d_backprop_filter",
    "conv2d_backprop_input",
    "conv3d",
    "conv3d_backprop_filter",
    "conv3d_backprop_input",
    "explain",
    "get_num_threads",
    "group_norm_swish",
    "group_norm_swish_grad",
    "hifloat8",
    "max_pool",
    "max_pool_grad",
    "norm",
    "norm_grad",
    "reference",
    "resize",
    "resize_bicubic",
    "resize_bicubic_grad",
    "resize_grad",
    "same_pads",
    "set_num_threads",
]

if not _typing.TYPE_CHECKING:  # A type checker would take every misspelt name for valid.
    from gradkernels._core.errors import missing_attribute as __getattr__  # noqa: F401
