"""A normalisation problem's forward in PyTorch's own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._ops.normalisation.problem import Normalisation
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.spellings import EQUIVALENTS, Tensors


def _standardised(problem: Normalisation, x: Tensor, gamma: Any, beta: Any, given: Tensors) -> Any:
    over, is_centred, is_clamped, is_given = problem.statistics
    channels, eps = problem.channels, problem.eps
    if over == "group":
        weight = x.new_ones(channels) if gamma is None and beta is not None else gamma
        return torch.group_norm(x, problem.groups, weight, beta, eps)
    if over == "batch":
        running = given.get("running_mean"), given.get("running_variance")
        return torch.native_batch_norm(x, gamma, beta, *running, not is_given, 0.0, eps)[0]
    if is_centred:
        return functional.layer_norm(x.movedim(1, -1), [channels], gamma, beta, eps).movedim(-1, 1)
    if is_clamped:
        z = functional.normalize(x, eps=(eps * channels) ** 0.5).movedim(1, -1) * channels**0.5
    else:
        z = functional.rms_norm(x.movedim(1, -1), [channels], None, eps)
    z = z if gamma is None else z * gamma
    return (z if beta is None else z + beta).movedim(-1, 1)


def _equivalent(problem: Normalisation) -> Callable[[Tensors], Any]:
    def forward(given: Tensors) -> Any:
        z = _standardised(problem, given["x"], given.get("gamma"), given.get("beta"), given)
        slope = given.get("slopes", problem.activation.slope)
        return activations.stock(problem.activation._replace(slope=slope), z)

    return forward


EQUIVALENTS[Normalisation] = _equivalent
