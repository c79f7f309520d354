"""The two-phase gradients of average pooling and bicubic resizing."""

from gradkernels._core.arguments import Integers, integers
from gradkernels._core.arrays import Array
from gradkernels._core.errors import invalid
from gradkernels._ops.resampling.bicubic import resize_bicubic_grad
from gradkernels._ops.resampling.pooling import avg_pool2d_grad, avg_pool3d_grad
from gradkernels.aclnn._convolution import caution_of
from gradkernels.aclnn._executor import Executor, first_phase, parts_of, second_phase

_POOLING_NAMES = {
    "grad_output": "gradOutput",
    "x": "self",
    "kernel_size": "kernelSize",
    "ceil_mode": "ceilMode",
    "count_include_pad": "countIncludePad",
    "divisor_override": "divisorOverride",
    "out": "gradInput",
    "dx": "gradInput",
}
_RESIZING_NAMES = {
    "grads": "gradOutput",
    "original_image": "inputSize",
    "align_corners": "alignCorners",
    "scales[0]": "scalesH",
    "scales[1]": "scalesW",
    "out": "gradInput",
}


def aclnnAvgPool3dBackwardGetWorkspaceSize(
    gradOutput: Array,
    self: Array,
    kernelSize: Integers,
    stride: Integers | None,
    padding: Integers,
    ceilMode: bool,
    countIncludePad: bool,
    divisorOverride: int | None,
    gradInput: Array,
) -> tuple[int, Executor]:
    """Check and plan `gradkernels.avg_pool3d_grad`; return the workspace size and an executor.

    `self` is the forward input, (N, C, D, H, W) or (C, D, H, W), and `gradInput` has its shape.
    An empty `stride` means `kernelSize`, and a `divisorOverride` of 0 means none.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> dy, x = np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 2, 2, 2), np.float32)
        >>> dx = np.empty_like(x)
        >>> size, executor = aclnnAvgPool3dBackwardGetWorkspaceSize(
        ...     dy, x, [2], [], [0], False, True, 0, dx
        ... )
        >>> aclnnAvgPool3dBackward(np.empty(size, np.uint8), size, executor)
        >>> dx.item(0)
        0.125
    """
    window = kernelSize, stride, padding, ceilMode, countIncludePad, divisorOverride
    call = parts_of, _POOLING_NAMES, avg_pool3d_grad, gradOutput, self, *window
    return first_phase("AvgPool3dBackward", *call, out=gradInput)


def aclnnAvgPool2dBackwardGetWorkspaceSize(
    gradOutput: Array,
    self: Array,
    kernelSize: Integers,
    stride: Integers | None,
    padding: Integers,
    ceilMode: bool,
    countIncludePad: bool,
    divisorOverride: int | None,
    cubeMathType: int,
    gradInput: Array,
) -> tuple[int, Executor]:
    """Check and plan `gradkernels.avg_pool2d_grad`; return the workspace size and an executor.

    As the 3D call, with `self` of shape (N, C, H, W) or (C, H, W). `cubeMathType` is 0 to 4 and
    does not change the result.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> dy, x = np.ones((1, 1, 1), np.float32), np.zeros((1, 2, 2), np.float32)
        >>> dx = np.empty_like(x)
        >>> size, executor = aclnnAvgPool2dBackwardGetWorkspaceSize(
        ...     dy, x, [2], [], [0], False, True, 0, 0, dx
        ... )
        >>> aclnnAvgPool2dBackward(np.empty(size, np.uint8), size, executor)
        >>> dx.item(0)
        0.25
    """
    caution_of(cubeMathType)  # Only checked.
    window = kernelSize, stride, padding, ceilMode, countIncludePad, divisorOverride
    call = parts_of, _POOLING_NAMES, avg_pool2d_grad, gradOutput, self, *window
    return first_phase("AvgPool2dBackward", *call, out=gradInput)


def aclnnUpsampleBicubic2dBackwardGetWorkspaceSize(
    gradOutput: Array,
    outputSize: Integers,
    inputSize: Integers,
    alignCorners: bool,
    scalesH: float | None,
    scalesW: float | None,
    gradInput: Array,
) -> tuple[int, Executor]:
    """Check and plan `gradkernels.resize_bicubic_grad`; return the workspace size and an executor.

    `gradOutput` is (N, C, H', W') and `outputSize` is (H', W'). `inputSize` is (N, C, H, W), the
    shape of `gradInput`. A scale of 0 means the ratio of the sizes.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> dy, dx = np.ones((1, 1, 2, 2), np.float32), np.empty((1, 1, 1, 1), np.float32)
        >>> size, executor = aclnnUpsampleBicubic2dBackwardGetWorkspaceSize(
        ...     dy, [2, 2], [1, 1, 1, 1], False, 0, 0, dx
        ... )
        >>> aclnnUpsampleBicubic2dBackward(np.empty(size, np.uint8), size, executor)
        >>> dx.item()
        4.0
    """
    inputs = gradOutput, inputSize, alignCorners, (scalesH, scalesW)
    call = parts_of, _RESIZING_NAMES, resize_bicubic_grad, *inputs
    planned = first_phase("UpsampleBicubic2dBackward", *call, out=gradInput)
    if integers("outputSize", outputSize, (2,), 1) != (size := tuple(gradOutput.shape[-2:])):
        raise invalid("outputSize", outputSize, f"be gradOutput's height and width, {size}")
    return planned


aclnnAvgPool3dBackward = second_phase("AvgPool3dBackward")
aclnnAvgPool2dBackward = second_phase("AvgPool2dBackward")
aclnnUpsampleBicubic2dBackward = second_phase("UpsampleBicubic2dBackward")
