"""A fused module's *direct* call of a norm: one on plain tensors that the kernels take as they are.

Checks and the dispatcher would cost a small layer more than its kernel. So one replayer stands for
all of a forward: the checks, the kernel, the running statistics, and the copies for the gradient.
Another stands for the backward pass, unless that is itself watched or differentiated.

A `Norm` that can be direct has `is_direct`, `counter`, and what the operator `norm` calls `kind`
and `num_groups`. `given` are the statistics that it normalises by, and `track` moves those.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core import ledger, replay
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels._ops.normalisation.operators import norm, norm_grad
from gradkernels._ops.normalisation.residual import _residual_norm, _residual_norm_grad
from gradkernels._ops.normalisation.running import blend
from gradkernels.torch import _autograd, _internals, _report, _route, _tensors
from gradkernels.torch._devices import device_of
from gradkernels.torch._devices.cpu import obstacle

_DESCRIBED = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str}
"""The types of a direct call's arguments. A tensor's subclass would notice a key being made."""

_VECTORS = "gamma", "beta", "running_mean", "running_variance"


class _Attributes(NamedTuple):
    """The arguments of `norm` that are no tensors, and the name under which the call counts."""

    operator: str
    kind: str
    eps: float
    num_groups: int | None
    activation: Activation

    def with_tensors(self, x: Tensor, vectors: Any) -> dict[str, Any]:
        """All the arguments of `norm`."""
        name, slope = self.activation
        return {
            "x": x,
            **dict(zip(_VECTORS, vectors, strict=True)),
            "kind": self.kind if vectors[2] is None else "batch",
            "eps": self.eps,
            "num_groups": self.num_groups,
            "activation": None if self.activation.is_identity else name,
            "slope": self.activation.function.default_slope and slope,
        }


def _attributes(call: Any, activation: Activation) -> _Attributes:
    return _Attributes(call.operator(activation), call.kind, call.eps, call.num_groups, activation)


def _is_transformed() -> bool:
    return _internals.in_function_transform() or _internals.in_forward_mode()


def _is_direct(call: Any) -> bool:
    x, residual = call.input, call.residual
    tensors = [it for it in (x, residual, *call.vectors) if it is not None]
    if not all(it.device == x.device for it in tensors) or _is_transformed():
        return False
    if not (call.has_kernel_types() and call.is_regular() and call.is_direct()):
        return False
    if residual is None:
        return True
    if _route.unreadable(residual) or (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return False
    is_own_history = torch.is_grad_enabled() and residual.requires_grad
    if is_own_history and not _tensors.records(x, *call.vectors):  # PyTorch would not save x.
        return False
    strides = zip(x.shape, x.stride(), residual.stride(), strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in strides)


def _with_residual(call: Any, activation: Activation) -> Tensor | None:
    """The result on a GPU, by the registered operators. A call without a residual gives None.

    Nothing is replayed there, so a residual is all that a direct call adds to any other.
    """
    if call.residual is None or call.is_too_small(activation) or not _is_direct(call):
        return None
    is_cast = call.input.dtype != torch.float32 and _tensors.autocast_widens(call.name, call.input)
    return None if is_cast else call.fused(activation)


def _counted(recorder: Recorder, name: str, function: Any, arguments: dict[str, Any]) -> Any:
    start, call = ledger.now(), describer(function)(**arguments)
    recorder.count_as(ledger.Account(name, ledger.OURS))
    results = recorder.run_as_it_is(call)
    _report.record(name, None, start)
    return results


def _on_kernels(recorder: Recorder, call: Any, activation: Activation) -> Any:
    """y, which is in a tuple if a counter or autograd has yet to hear of the call.

    For autograd, the mean, rstd, any z, and copies of the `_VECTORS` follow. The gradient reads
    those, and a program may change a bias before it, since PyTorch saves none.
    """
    vectors, attributes = (call.weight, call.bias, *call.given), _attributes(call, activation)
    arguments, trains = (
        attributes.with_tensors(call.input, vectors),
        _tensors.records(call.input, *vectors),
    )
    function: Any = norm if call.residual is None else _residual_norm
    arguments |= {} if call.residual is None else {"residual": call.residual, "trains": trains}
    y, mean, rstd, variance, *z = _counted(recorder, attributes.operator, function, arguments)
    if trains:
        copies = [
            it if it is None else recorder.run_as_it_is(blend(it.detach(), 1.0)) for it in vectors
        ]
    if call.moves_statistics:
        call.track(recorder, mean, variance)
    if trains:
        return y, mean, rstd, z[0] if z else None, *copies
    return y if call.counter is None else (y,)


def _or_none(recorder: Recorder, outcome: Any) -> Any:
    """The outcome, if it is results. If not, None, which replays then give too."""
    if isinstance(outcome, (Tensor, tuple)):
        return outcome
    recorder.give_up()
    recorder.fall_back(None if isinstance(outcome, _route.Passing) else lambda *_: None)
    return None


def _backward(recorder: Recorder, attributes: _Attributes, dy: Tensor, *saved: Any) -> Any:
    """dx, dgamma, dbeta, None and, if z is given, its gradient; None if autograd has to follow."""
    if torch.is_grad_enabled() or _is_transformed():
        return _or_none(recorder, None)
    x, mean, rstd, z, *vectors = saved
    arguments = {"dy": dy, "mean": mean, "rstd": rstd} | attributes.with_tensors(x, vectors)
    function: Any = norm_grad if z is None else _residual_norm_grad
    arguments |= {} if z is None else {"z": z}
    name = f"{attributes.operator}_grad"
    return _or_none(recorder, _route.or_reason(_counted, recorder, name, function, arguments))


_replayed_backward = _route.replayer(_backward, *_internals.AUTOGRAD_SETTINGS)


def _sum(*parts: Tensor | None) -> Tensor | None:
    given = [it for it in parts if it is not None]
    return sum(given[1:], given[0]) if given else None


def _by_dispatcher(
    ctx: Any, saved: Any, dy: Any, dmean: Any, drstd: Any, dz: Any, *dcopies: Any
) -> Any:
    """The gradients of x, gamma, beta and z in steps that modes and transforms can follow."""
    (x, mean, rstd, z, *vectors), attributes = saved, ctx.attributes
    if z is not None:
        activation, attributes = attributes.activation, attributes._replace(activation=Activation())
        if dy is not None:
            dy = activation.function.gradient(ON_ARRAYS, dy.float(), z.float(), activation.slope)
        dy = dy if (dy := _sum(dy, dz)) is None else dy.to(x.dtype)
    arguments = attributes.with_tensors(x, vectors)
    found = _autograd.gradients_of(norm, arguments, (mean, rstd, None), dy, dmean, drstd, None)
    return found.get("x"), *map(_sum, map(found.get, _VECTORS), dcopies), dy


class FusedNorm(torch.autograd.Function):
    """A direct call's node in autograd. What it saves are its results, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, attributes: _Attributes, results: Any, x: Tensor, *inputs: Any) -> Any:
        y, mean, rstd, z, *vectors = results
        ctx.attributes, ctx.has_residual = attributes, inputs[2] is not None
        reads_y = ctx.has_residual and attributes.activation.name == "relu"
        ctx.save_for_backward(x, mean, rstd, y if reads_y else z, *vectors)
        ctx.set_materialize_grads(False)
        return results[:6]

    @staticmethod
    @_internals.untraced
    def backward(ctx: Any, dy: Any, *further: Any) -> Any:
        saved, found = ctx.saved_tensors, None
        if _internals.is_quiet(dy) and further.count(None) == len(further):
            x = saved[0]
            if dy.stride() != x.stride():
                dy = _tensors.in_layout(dy, not x.is_contiguous())
            with _internals.profiled(f"gradkernels::{ctx.attributes.operator}_grad"):
                found = _replayed_backward(ctx.attributes, dy, *saved)
        if found is None:
            found = _by_dispatcher(ctx, saved, dy, *further)
        elif len(found) == 4:
            found = *found[:3], dy
        return None, None, *found[:3], found[-1] if ctx.has_residual else None


class Direct:
    """The direct calls of one of PyTorch's functions, or of one class of modules.

    Args:
        call_of: From a layer and its input to the `Norm`; None if the layer would raise or warn.
        settings: The attributes that this reads of a module. None stands for a bound function.
        gains_last: Whether it is worth calling for a chain's last layer, with nothing to take over.
    """

    tensors = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    """The names that a module must have among its parameters and buffers, if at all."""

    def __init__(
        self, call_of: Callable[[Any, Tensor], Any], settings: Any, gains_last: bool
    ) -> None:
        self.gains_last = gains_last
        self._call_of, self._settings = call_of, settings and operator.itemgetter(*settings)
        self._replayed = _route.replayer(self._forward, *_internals.AUTOGRAD_SETTINGS)

    def _call(self, layer: Any, x: Tensor, residual: Any) -> Any:
        """The layer's `Norm`, with the residual; None if it is PyTorch's to run."""
        if call := None if _route.unreadable(x) else self._call_of(layer, x):
            call.residual = residual
        return call

    def _forward(
        self, recorder: Recorder, layer: Any, activation: Activation, x: Tensor, *own: Any
    ) -> Any:
        """The results of `_on_kernels`, or None. `own` is the residual, and all the layer has."""
        replay.KINDS[type(layer)] = bool  # So the key needs no more of it.
        call = self._call(layer, x, own[0])
        if call and device_of(x).is_gpu:
            recorder.give_up()
            return _with_residual(call, activation)
        is_direct = call and x.is_cpu and not obstacle() and _is_direct(call)
        outcome = is_direct and _route.or_reason(_on_kernels, recorder, call, activation)
        return _or_none(recorder, outcome)

    def run(self, layer: Any, activation: Activation, x: Tensor, residual: Any) -> Any:
        """The activated result of a layer in a call that `is_quiet`; None if it is not direct."""
        if self._settings:
            own = [residual, *self._settings(layer.__dict__), *_internals.named_tensors_of(layer)]
        else:
            own = [residual, *layer.arguments, *layer.options, *layer.options.values()]
        if not _DESCRIBED.issuperset(map(type, own)):
            return None
        if _internals.is_profiling() and (call := self._call(layer, x, residual)):
            with _internals.profiled(f"gradkernels::{call.operator(activation)}"):
                results = self._replayed(layer, activation, x, *own)
        else:
            results = self._replayed(layer, activation, x, *own)
        if type(results) is not tuple:
            return results
        call = self._call_of(layer, x)
        if call.counter is not None:
            call.counter.add_(1)
        if len(results) == 1:
            return results[0]
        call.residual = residual
        inputs = x, call.weight, call.bias, residual
        return FusedNorm.apply(_attributes(call, activation), results, *inputs)[0]  # type: ignore[no-untyped-call]
