"""Group, instance and batch norm as `torch.nn.functional` has them, each with an activation."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import flag, integer, real
from gradkernels._core.errors import invalid, renaming
from gradkernels.torch import _internals, _report, _running, _turning
from gradkernels.torch._functional.activation import Activation, activation_of
from gradkernels.torch._functional.common import (
    NAMES,
    as_cuda_autocast_would,
    autocast_type,
    check_parameter,
    dequantised,
    in_its_format,
    left_to_pytorch,
    ops,
    quantised_like,
    records,
)

_report.operators.update(["group_norm", "instance_norm", "batch_norm"])

MOST_AXES = 8
"""Of an input that the kernels normalise."""

_RUNNING = "running_mean", "running_var"


def _parameters(input: Tensor, **given: Tensor | None) -> list[Tensor | None]:
    """The vectors as the kernels take them.

    The gradient needs them all, so autograd gets copies: PyTorch saves no bias, and a program may
    change one before the backward pass.
    """
    for name, parameter in given.items():
        check_parameter(name, parameter)
    vectors = list(given.values())
    if autocast_type(input) is not None:  # A half-precision model then meets other types too.
        vectors = [it if it is None or it.dtype == input.dtype else it.float() for it in vectors]
    if not records(input, *vectors):
        return vectors
    return [None if it is None else _turning.copied(it) for it in vectors]


def normalised(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    eps: float,
    activation: Activation,
    running: tuple[Tensor | None, Tensor | None] = (None, None),
    groups: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The operator `norm` of (N, C, ...): y, the mean and the variance."""
    if input.ndim < 2:
        raise invalid("input", tuple(input.shape), f"have 2 to {MOST_AXES} axes")
    further = activation.arguments(input.shape[1])
    if records(activation.weight) and not records(input, weight, bias):
        input = _turning.copied(input)  # PyTorch would record the PReLU alone, and not save this.
    vectors = {"weight": weight, "bias": bias, "slope": further.get("slopes")}
    weight, bias, slopes, mean, variance = _parameters(
        input, **vectors, running_mean=running[0], running_var=running[1]
    )
    further.update(slopes=slopes, running_mean=mean, running_variance=variance, num_groups=groups)
    with renaming(NAMES):
        results = ops.norm.default(
            input, weight, bias, kind, "NCHW", real("eps", eps, 0), **further
        )
    return activation.typed(results[0]), results[1], results[3]


def _stock_group_norm(input: Tensor, *arguments: Any) -> Tensor:
    input = dequantised(input)
    # PyTorch's channels-last gradient crashes the process if the input needs none.
    is_safe = input.requires_grad and not _internals.in_jit_trace()  # A trace meets other inputs.
    return functional.group_norm(input if is_safe else input.contiguous(), *arguments)


def _group_norm(
    name: str,
    input: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
    is_implicit: bool = False,
) -> Tensor:
    has_gpu_kernel = activation.name in (None, "swish")
    if left_to_pytorch(
        name,
        input,
        weight,
        bias,
        activation.weight,
        eps=eps,
        cpu_only=not has_gpu_kernel,
        is_implicit=is_implicit,
    ):
        z = _stock_group_norm(input, groups, weight, bias, eps)
        return quantised_like(input, activation.stock(z))
    input = as_cuda_autocast_would(input)
    x, groups = in_its_format(input), integer("num_groups", groups, 1)
    if x.layout == torch.strided and not _internals.suggests_channels_last(x):
        x = _turning.contiguous(x)  # PyTorch saves a copy of a slice, so its source may change.
    elif x.layout == torch.strided and not x.movedim(1, -1).is_contiguous():
        x = _turning.copied(x)
    if not has_gpu_kernel:
        return normalised(x, weight, bias, "group", eps, activation, groups=groups)[0]
    attributes = groups, "NCHW", real("eps", eps, 0), activation.slope
    weight, bias = _parameters(input, weight=weight, bias=bias)
    with renaming(NAMES):
        results = ops.group_norm_swish(x, weight, bias, *attributes, activate=bool(activation.name))
    y: Tensor = results[0]
    return y


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, on (N, C, ...) with up to 8 axes, and then activated.

    `weight` and `bias` are (C,), in `input`'s type or float32. `activation` is None, "relu",
    "leaky_relu", "prelu", "gelu" or "swish". `slope` is LeakyReLU's, 0.01 by default; s in Swish's
    z * sigmoid(s * z), 1 by default; or PReLU's weight. For its gradient the function saves the
    input, the parameters and the statistics.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, eps=0).tolist()
        [[-1.0, 1.0]]
    """
    chosen = activation_of(activation, slope)
    return _group_norm("group_norm", input, num_groups, weight, bias, eps, chosen)


def group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    """z * sigmoid(swish_scale * z), where z is `group_norm` of the other arguments.

    For its gradient it saves the input, the parameters and two numbers for each group.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm_swish(torch.tensor([[1.0, 3.0]]), 1).round(decimals=3)
        tensor([[-0.2690,  0.7310]])
    """
    swish = Activation("swish", real("swish_scale", swish_scale))
    return _group_norm("group_norm_swish", input, num_groups, weight, bias, eps, swish)


def in_a_module(
    input: Tensor, groups: int, weight: Any, bias: Any, eps: float, scale: float
) -> Tensor:
    """`group_norm_swish` for a model, which must keep working when it is moved to a GPU."""
    swish = Activation("swish", real("swish_scale", scale))
    return _group_norm(
        "group_norm_swish", input, groups, weight, bias, eps, swish, is_implicit=True
    )


def _tracking(
    kind: str,
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    parameters: tuple[Tensor | None, Tensor | None],
    uses_input: bool,
    momentum: float,
    eps: float,
    activation: Activation,
) -> Tensor:
    """Batch or instance norm: by the input's statistics, which `running` follow, or by those."""
    name, tensors = f"{kind}_norm", (*running, *parameters, activation.weight)
    if left_to_pytorch(name, input, *tensors, eps=eps, cpu_only=True):
        stock = functional.batch_norm if kind == "batch" else functional.instance_norm
        z = stock(dequantised(input), *running, *parameters, uses_input, momentum, eps)
        return quantised_like(input, activation.stock(z))
    for key, kept in zip(_RUNNING, running, strict=True):
        check_parameter(key, kept)
        if kept is None or input.ndim < 2:
            continue
        if kept.shape != input.shape[1:2]:
            raise invalid(key, tuple(kept.shape), f"have shape ({input.shape[1]},)")
        if kept.device != input.device:
            raise invalid(key, str(kept.device), f"be on {input.device}, like input")
    keeps_layout = kind == "batch" and _internals.batch_norm_is_channels_last(input)
    x = input if keeps_layout else _turning.contiguous(input)
    if not uses_input:
        if running[0] is None or running[1] is None:
            raise invalid("running_mean and running_var", None, "be given in evaluation")
        return normalised(x, *parameters, "batch", eps, activation, running)[0]
    terms = math.prod(input.shape[2:]) * (input.shape[0] if kind == "batch" and input.ndim else 1)
    if terms == 1 and input.ndim > 1:
        raise invalid("input", tuple(input.shape), "have more than 1 value for each statistic")
    y, mean, variance = normalised(x, *parameters, kind, eps, activation)
    if running[0] is not None or running[1] is not None:
        if kind == "instance":
            mean, variance = mean.detach().mean(0), variance.detach().mean(0)
        _running.track(running, mean, variance, terms, real("momentum", momentum))
        if _internals.in_checkpoint():  # Its second run stops at the last tensor that is saved.
            torch.empty(0, requires_grad=True).exp()
    return y


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`, and then activated as `group_norm` describes.

    Like PyTorch's, the result is contiguous even for a channels-last input.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=0, activation="leaky_relu", slope=0.5)
        tensor([[[-0.5000,  1.0000]]])
    """
    tensors = input, (running_mean, running_var), (weight, bias)
    uses_input, chosen = flag("use_input_stats", use_input_stats), activation_of(activation, slope)
    return _tracking("instance", *tensors, uses_input, momentum, eps, chosen)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`, and then activated as `group_norm` describes.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> x, mean, variance = torch.tensor([[1.0], [3.0]]), torch.zeros(1), torch.ones(1)
        >>> batch_norm(x, mean, variance, training=True, activation="relu").round(), mean
        (tensor([[0.],
                [1.]]), tensor([0.2000]))
    """
    tensors = input, (running_mean, running_var), (weight, bias)
    uses_input, chosen = flag("training", training), activation_of(activation, slope)
    return _tracking("batch", *tensors, uses_input, momentum, eps, chosen)
