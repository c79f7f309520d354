"""The two-phase GroupNorm+Swish and its gradient."""

from gradkernels._core.arguments import flag
from gradkernels._core.arrays import Array
from gradkernels._ops.normalisation.group_norm_swish import group_norm_swish, group_norm_swish_grad
from gradkernels.aclnn._executor import Executor, first_phase, parts_of, second_phase

_NAMES = {
    "num_groups": "numGroups",
    "data_format": "dataFormat",
    "swish_scale": "swishScale",
    "activate": "activateSwish",
}
_FORWARD_NAMES = _NAMES | {"out[0]": "y", "out[1]": "mean", "out[2]": "rstd"}
_GRADIENT_NAMES = _NAMES | {"out[0]": "dx", "out[1]": "dgamma", "out[2]": "dbeta"}


def aclnnGroupNormSwishGetWorkspaceSize(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    numGroups: int,
    dataFormat: str | None,
    eps: float,
    activateSwish: bool,
    swishScale: float,
    y: Array,
    mean: Array,
    rstd: Array,
) -> tuple[int, Executor]:
    """Check and plan `gradkernels.group_norm_swish`; return the workspace size and an executor.

    `x` and `y` are (N, C, ...), or (N, ..., C) if `dataFormat` says so. `gamma` and `beta` are (C,)
    or None; `mean` and `rstd` are (N, numGroups).

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> x = np.array([[1, 3, 10, 30]], np.float32)
        >>> y, (mean, rstd) = np.empty_like(x), np.empty((2, 1, 2), np.float32)
        >>> size, executor = aclnnGroupNormSwishGetWorkspaceSize(
        ...     x, None, None, 2, "ND", 1e-5, True, 1.0, y, mean, rstd
        ... )
        >>> aclnnGroupNormSwish(np.empty(size, np.uint8), size, executor)
        >>> mean.tolist()
        [[2.0, 20.0]]
    """
    inputs = x, gamma, beta, numGroups, dataFormat, eps, swishScale
    call = parts_of, _FORWARD_NAMES, group_norm_swish, *inputs
    return first_phase("GroupNormSwish", *call, activate=activateSwish, out=(y, mean, rstd))


def aclnnGroupNormSwishGradGetWorkspaceSize(
    dy: Array,
    mean: Array,
    rstd: Array,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    numGroups: int,
    dataFormat: str | None,
    swishScale: float,
    dgammaIsRequire: bool,
    dbetaIsRequire: bool,
    dx: Array,
    dgamma: Array | None,
    dbeta: Array | None,
) -> tuple[int, Executor]:
    """Check and plan `gradkernels.group_norm_swish_grad`; return workspace size and executor.

    `dy` and `dx` have the shape of `x`; `mean` and `rstd` are (N, numGroups) or flat; `dgamma` and
    `dbeta` are (C,). One that is not required may be None, and is left as it is otherwise.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> import numpy as np
        >>> x, (mean, rstd) = np.ones((1, 2, 3), np.float32), np.ones((2, 1, 1), np.float32)
        >>> dx, beta, dbeta = np.empty_like(x), np.zeros(2, np.float32), np.empty(2, np.float32)
        >>> size, executor = aclnnGroupNormSwishGradGetWorkspaceSize(
        ...     x, mean, rstd, x, None, beta, 1, "NCL", 1.0, False, True, dx, None, dbeta
        ... )
        >>> aclnnGroupNormSwishGrad(np.empty(size, np.uint8), size, executor)
        >>> dbeta.round(3).tolist()
        [1.5, 1.5]
    """
    required = flag("dgammaIsRequire", dgammaIsRequire), flag("dbetaIsRequire", dbetaIsRequire)
    outputs = dx, dgamma if required[0] else None, dbeta if required[1] else None
    inputs = dy, mean, rstd, x, gamma, beta, numGroups, dataFormat, swishScale, *required
    call = parts_of, _GRADIENT_NAMES, group_norm_swish_grad, *inputs
    return first_phase("GroupNormSwishGrad", *call, out=outputs)


aclnnGroupNormSwish = second_phase("GroupNormSwish")
aclnnGroupNormSwishGrad = second_phase("GroupNormSwishGrad")
