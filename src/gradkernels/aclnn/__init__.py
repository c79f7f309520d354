"""The operators as two-phase calls, with the names and argument order of Ascend's aclnn interface.

`aclnnXGetWorkspaceSize(*inputs, *outputs)` checks and plans a call, and returns the size of its
workspace and an executor. `aclnnX(workspace, size, executor)` fills the outputs, each in the type
it was given in. Arrays are NumPy arrays or torch tensors with channels-first axes.

Example:
    >>> import numpy as np
    >>> from gradkernels import aclnn
    >>> dy, x = np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 1, 2, 2), np.float32)
    >>> dx = np.empty_like(x)
    >>> size, executor = aclnn.aclnnAvgPool2dBackwardGetWorkspaceSize(
    ...     dy, x, [2, 2], [2, 2], [0, 0], False, True, 0, 0, dx
    ... )
    >>> aclnn.aclnnAvgPool2dBackward(np.empty(size, np.uint8), size, executor)
    >>> dx.item(0)
    0.25
"""

from gradkernels.aclnn._convolution import (
    aclnnConvolutionBackward,
    aclnnConvolutionBackwardGetWorkspaceSize,
)
from gradkernels.aclnn._group_norm import (
    aclnnGroupNormSwish,
    aclnnGroupNormSwishGetWorkspaceSize,
    aclnnGroupNormSwishGrad,
    aclnnGroupNormSwishGradGetWorkspaceSize,
)
from gradkernels.aclnn._resampling import (
    aclnnAvgPool2dBackward,
    aclnnAvgPool2dBackwardGetWorkspaceSize,
    aclnnAvgPool3dBackward,
    aclnnAvgPool3dBackwardGetWorkspaceSize,
    aclnnUpsampleBicubic2dBackward,
    aclnnUpsampleBicubic2dBackwardGetWorkspaceSize,
)

__all__ = [
    "aclnnAvgPool2dBackward",
    "aclnnAvgPool2dBackwardGetWorkspaceSize",
    "aclnnAvgPool3dBackward",
    "aclnnAvgPool3dBackwardGetWorkspaceSize",
    "aclnnConvolutionBackward",
    "aclnnConvolutionBackwardGetWorkspaceSize",
    "aclnnGroupNormSwish",
    "aclnnGroupNormSwishGetWorkspaceSize",
    "aclnnGroupNormSwishGrad",
    "aclnnGroupNormSwishGradGetWorkspaceSize",
    "aclnnUpsampleBicubic2dBackward",
    "aclnnUpsampleBicubic2dBackwardGetWorkspaceSize",
]
