"""Batch norm and instance norm, the two that keep running statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradkernels._core.arguments import flag, real
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.normalisation.operators import norm, norm_grad
from gradkernels._ops.normalisation.running import blend
from gradkernels.torch import _internals, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops.activation import of_arguments
from gradkernels.torch._ops.norm.call import Norm, Terms, normalised, parameter_type
from gradkernels.torch._ops.spellings import override
from gradkernels.torch._route import REFUSED, decline_for

_RANKS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
}
_RANKS |= {nn.InstanceNorm1d: (3,), nn.InstanceNorm2d: (4,), nn.InstanceNorm3d: (5,)}
"""The ranks of the batches that each module takes."""


def _is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch's batch norm gives a channels-last result for this input."""
    is_dense = tensor.ndim in (4, 5) and tensor.movedim(1, -1).is_contiguous()
    return not tensor.is_contiguous() and (is_dense or _internals.suggests_channels_last(tensor))


def _shares(momentum: float, terms: int) -> tuple[float, float]:
    """The weights of a mean and a variance of `terms` values in the running ones.

    The variance found is biased, and the running one is not.
    """
    return float(momentum), momentum * terms / (terms - 1)


def _track(running: Sequence[Any], found: Sequence[Tensor], terms: int, momentum: float) -> None:
    """Move the running mean and variance towards those `found` in `terms` values.

    These are PyTorch's steps, which a tracer can follow. As there, autograd is not told.
    """
    for kept, new, share in zip(running, found, _shares(momentum, terms), strict=True):
        if kept is not None:
            unseen = kept.detach() if _internals.is_tracing() else kept.data
            wide = unseen.float().mul_(1 - momentum).add_(new.detach(), alpha=share)
            if kept.dtype != torch.float32:
                unseen.copy_(wide)


@dataclass
class BatchNorm(Norm):
    """A batch norm. In `training` it takes the input's statistics, and the running ones follow."""

    name, family, axis = "batch_norm", "batch norm", 1
    kind, num_groups, takes_residual = "batch", None, True
    settings = "training", "eps", "momentum", "track_running_stats", "num_features"

    input: Tensor
    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: bool
    momentum: Any
    eps: Any
    counter: Any = None
    """A module's `num_batches_tracked`. With it, a `momentum` of None averages all batches."""

    @classmethod
    def of_module(cls, module: Any, input: Tensor) -> Norm | None:
        if input.ndim not in _RANKS[_internals.class_of(module)]:
            return None
        running = module.running_mean, module.running_var
        if input.shape[1] != module.num_features or (running[0] is None) != (running[1] is None):
            return None
        measures, counter = module.training or not module.track_running_stats, None
        if cls is BatchNorm:
            measures = module.training or running[0] is None
            if module.training and module.track_running_stats:
                counter = module.num_batches_tracked
            elif module.training:
                running = None, None
        momentum = 0.0 if module.momentum is None and counter is None else module.momentum
        return cls(
            input, *running, module.weight, module.bias, measures, momentum, module.eps, counter
        )

    def has_plain_types(self) -> bool:
        are_alike = (self.running_mean is None) == (self.running_var is None)
        return are_alike and type(self.training) is bool and super().has_plain_types()

    @property
    def vectors(self) -> list[Any]:
        return [self.weight, self.bias, self.running_mean, self.running_var]

    @property
    def moves_statistics(self) -> bool:
        return self.training and any(it is not None for it in self.vectors[2:])

    @property
    def is_affine(self) -> bool:
        return not self.training

    @property
    def _terms(self) -> int:
        """The elements that share a mean."""
        return math.prod(self.input.shape[2:]) * self.input.shape[0]

    def fault(self) -> InvalidArgumentError | None:
        if (error := super().fault()) is not None:
            return error
        for key, kept in ("running_mean", self.running_mean), ("running_var", self.running_var):
            if kept is None and not self.training:
                return invalid("running_mean and running_var", None, "be given in evaluation")
            if kept is not None and kept.shape != self.vector_shape:
                return invalid(key, tuple(kept.shape), f"have shape {self.vector_shape}")
            if kept is not None and kept.device != self.input.device:
                return invalid(key, str(kept.device), f"be on {self.input.device}, like input")
        if self.training and self._terms == 1:
            allowed = "have more than 1 value for each statistic"
            return invalid("input", tuple(self.input.shape), allowed)
        return None

    def is_regular(self) -> bool:
        has_momentum = self.counter is not None and self.momentum is None
        has_momentum = has_momentum or isinstance(self.momentum, (int, float))
        is_learnt = any(it is not None and it.requires_grad for it in self.vectors[2:])
        return has_momentum and not is_learnt and super().is_regular() and self.eps not in (0, None)

    def absorb(self, terms: Terms, dtype: torch.dtype) -> None:
        super().absorb(terms, dtype)
        if not self.training and self.running_mean.dtype != self.input.dtype:
            self.running_mean, self.running_var = (
                self.running_mean.float(),
                self.running_var.float(),
            )

    @property
    def given(self) -> tuple[Any, Any]:
        return (None, None) if self.training else (self.running_mean, self.running_var)

    def for_trial(self) -> Norm:
        """A momentum that changes with each batch would make each call a new one."""
        return replace(self, momentum=0.5, counter=None)

    def is_direct(self) -> bool:
        x, running = self.input, [it for it in self.vectors[2:] if it is not None]
        if self.moves_statistics and (self.kind != "batch" or self.momentum is None):
            return False
        is_last = self.kind == "batch" and _is_channels_last(x)
        is_dense = (x.movedim(1, -1) if is_last else x).is_contiguous()
        return is_dense and all(it.is_contiguous() for it in running)

    def track(self, recorder: Recorder, mean: Tensor, variance: Tensor) -> None:
        """Move the running statistics towards the batch's, by the kernels."""
        shares = _shares(self.momentum, self._terms)
        for kept, found, share in zip(self.vectors[2:], (mean, variance), shares, strict=True):
            if kept is not None:
                call = blend(found, share, kept, 1.0 - self.momentum)
                recorder.run_as_it_is(call, is_in_place=True)

    def run(self, activation: Activation) -> Tensor:
        kind, running = self.kind, (self.running_mean, self.running_var)
        keeps_layout = kind == "batch" and _is_channels_last(self.input)
        x = self.input if keeps_layout else _tensors.contiguous(self.input)
        parameters, momentum, residual = (self.weight, self.bias), self.momentum, self.residual
        if not self.training:
            return normalised(
                x, parameters, "batch", self.eps, activation, running, None, residual
            )[0]
        if self.counter is not None:
            self.counter.add_(1)
            momentum = 1 / float(self.counter) if momentum is None else momentum
        y, *found = normalised(x, parameters, kind, self.eps, activation, residual=residual)
        if self.moves_statistics:
            found = found if kind == "batch" else [it.detach().mean(0) for it in found]
            _track(running, found, self._terms, real("momentum", momentum))
            if _internals.in_checkpoint():  # Its second run stops at the last tensor that is saved.
                torch.empty(0, requires_grad=True).exp()
        return y


class InstanceNorm(BatchNorm):
    """An instance norm. The running statistics follow the average of the samples' own."""

    name, family = "instance_norm", "instance norm"
    kind = "instance"

    @property
    def use_input_stats(self) -> bool:
        return self.training

    @property
    def _terms(self) -> int:
        return math.prod(self.input.shape[2:])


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
    tensors = input, running_mean, running_var, weight, bias
    call = InstanceNorm(*tensors, flag("use_input_stats", use_input_stats), momentum, eps)
    return call.applied(of_arguments(activation, slope))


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
    tensors = input, running_mean, running_var, weight, bias
    call = BatchNorm(*tensors, flag("training", training), momentum, eps)
    return call.applied(of_arguments(activation, slope))


def _forward(recorder: Recorder, input: Tensor, *arguments: Any) -> Any:
    """ATen's batch norm. Its instance norm comes here too, as one sample with many channels."""
    weight, bias, *running, training, momentum, eps = arguments
    mean, variance = running or (None, None)  # One overload has none.
    checked = BatchNorm(input, mean, variance, weight, bias, training, momentum, eps)
    if checked.fault() or not all(it is None or it.is_contiguous() for it in running):
        raise DeclinedError(REFUSED)
    if eps == 0:
        raise DeclinedError("an eps of 0")  # PyTorch then normalises a constant channel to zeros.
    last, statistics = _is_channels_last(input), parameter_type(input, *checked.vectors)
    given = {} if training else {"running_mean": mean, "running_variance": variance}
    call = describer(norm)(input, weight, bias, "batch", eps=eps, **given)
    if not training:
        y = recorder.run(call, last, input.dtype, *[statistics] * 3)[0]
        return y, y.new_empty(0, dtype=statistics), y.new_empty(0, dtype=statistics)
    y, mean, rstd, variance = recorder.run(call, last, input.dtype, *[torch.float32] * 3)
    saved = [
        it if it.dtype == statistics else recorder.run(blend(it, 1.0), False, statistics)
        for it in (mean, rstd)
    ]
    checked.track(recorder, mean, variance)
    return y, *saved


def _backward(recorder: Recorder, dy: Tensor, input: Tensor, *arguments: Any) -> Any:
    weight, running_mean, running_var, mean, rstd, training, eps, needs = arguments
    mean, rstd = (mean, rstd) if training else (None, None)
    running = {} if training else {"running_mean": running_mean, "running_variance": running_var}
    parameters = parameter_type(input, weight, mean, rstd, *running.values())
    if (needs[1] or needs[2]) and weight is None:
        weight = input.new_ones(input.shape[1:2], dtype=parameters)
    bias = weight if needs[2] else None  # Without an activation, its values are not read.
    call = describer(norm_grad)(dy, mean, rstd, input, weight, bias, "batch", eps=eps, **running)
    gradients = recorder.run(call, _is_channels_last(input), input.dtype, *[parameters] * 3)
    return tuple(it if is_needed else None for it, is_needed in zip(gradients, needs, strict=False))


def _with_history(input: Tensor, weight: Any, bias: Any, *arguments: Any) -> Tensor:
    """ATen's batch norm on a GPU, before it chooses among PyTorch's kernels, cuDNN's and MIOpen's.

    cuDNN's gradient reads memory that only its own forward can fill, so ours brings its own.
    """
    decline_for(device_of(input).few_elements(BatchNorm.family, input))
    mean, variance, training, momentum, eps, _ = arguments
    call = BatchNorm(input, mean, variance, weight, bias, training, momentum, eps)
    if not (call.has_plain_types() and call.has_kernel_types() and call.is_regular()):
        raise DeclinedError(REFUSED)
    return call.overriding()


_CHECK = "_check_input_dim"
BatchNorm.spell(*list(_RANKS)[:3], also_skipped=[_CHECK], gains_last=True)
InstanceNorm.spell(
    *list(_RANKS)[3:], also_skipped=[_CHECK, "_apply_instance_norm"], is_worth_alone=True
)
for _name in "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit.no_stats":
    override(_name, _forward)
override("native_batch_norm_backward", _backward)
override(
    "batch_norm",
    None,
    with_history=_with_history,
    is_composite=True,
    on_gpu="norm",
    is_for_cpu=False,
)
