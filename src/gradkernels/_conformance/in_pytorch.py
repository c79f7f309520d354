"""Answering a case with PyTorch's own operators, on any of its devices.

A gradient is what autograd makes of the forward, since that is what training runs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gradkernels._conformance.case import Case, spec_of, widened
from gradkernels._core.dtypes import DType
from gradkernels._core.problem import Port
from gradkernels._ops.normalisation.problem import Normalisation, NormGradient
from gradkernels._ops.resampling.maxima.problem import Gradient
from gradkernels.torch._ops.spellings import LackingError, Tensors, equivalent

_GRADIENTS = "dy", "out_backprop", "grad_output", "grads"
"""The operators' names for the gradient of their forward's result."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _statistics(problem: Normalisation, x: Tensor) -> Tensors:
    """The results of a norm's forward besides y."""
    over, is_centred, is_clamped, _ = problem.statistics
    sets = {
        "group": lambda: x.reshape(problem.batch, problem.groups, -1),
        "batch": lambda: x.transpose(0, 1).flatten(1),
        "position": lambda: x.movedim(1, -1),
    }[over]()
    variance = sets.var(-1, False) if is_centred else sets.square().mean(-1)
    rstd = (variance.clamp(min=problem.eps) if is_clamped else variance + problem.eps).rsqrt()
    return {"mean": sets.mean(-1), "rstd": rstd, "variance": variance}


def _with_eps(problem: Normalisation, given: Tensors) -> Normalisation:
    """The problem with its forward's eps, which GroupNorm's gradient knows only through rstd."""
    if "rstd" not in given or problem.eps or problem.statistics.over != "group":
        return problem
    variance = _statistics(problem, given["x"].cpu().double())["variance"].flatten()
    rstd = given["rstd"].cpu().double().flatten()
    return replace(problem, eps=max(float((rstd**-2 - variance)[variance.argmin()]), 0.0))


def _results(problem: Any, given: Tensors) -> Sequence[Tensor]:
    """The problem's results, given its inputs channels-first and with a batch axis."""
    ports = [port for port in problem.results if port]
    if isinstance(problem, Normalisation):  # In float32, or PyTorch would round between two steps.
        given = {name: it.float() for name, it in given.items()}
        problem = _with_eps(problem, given)
    dy = next((given[name] for name in _GRADIENTS if name in given), None)
    if dy is None:
        y = equivalent(problem)({"x": next(iter(given.values()))} | given)
        if isinstance(problem, Normalisation):
            return [y, *(_statistics(problem, given["x"])[port.name] for port in ports[1:])]
        return y if isinstance(y, tuple) else [y]
    if isinstance(problem, NormGradient):
        names = [port.name.removeprefix("d") for port in ports]
    else:  # The forward is linear, so any input will do.
        names = ["filter" if ports[0].name == "dw" else "x"]
        given[names[0]] = _canonical(ports[0], dy.new_zeros(ports[0].shape))
    if isinstance(problem, Gradient):
        return [equivalent(problem)(given)]
    leaves = [given[name].requires_grad_() for name in names]
    return torch.autograd.grad(equivalent(problem)(given), leaves, dy)


def _canonical(port: Port, tensor: Tensor) -> Tensor:
    """A view of `tensor` that is channels-first and has a batch axis."""
    view = tensor.permute(port.order(channels_last=False))
    return view if port.batch_axes else view.unsqueeze(0)


def _placed(array: Any, device: str) -> Tensor:
    """An input as a tensor on `device`. HiFloat8 becomes float32, which is its result's type."""
    dtype = spec_of(array).dtype
    kind = torch.float32 if dtype is DType.HIFLOAT8 else dtype.torch
    return torch.from_numpy(widened(array).copy()).to(kind).to(device)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn off TF32, which cuDNN uses by default. Its errors are no fault of an installation."""
    switch = cast("Any", torch.backends.cudnn).conv
    before, switch.fp32_precision = switch.fp32_precision, "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


def answer(case: Case, device: str) -> dict[str, Tensor]:
    """PyTorch's outputs for a case on `device`, copied to the CPU in the types that it gives.

    Raises:
        LackingError: PyTorch has no such operator, or refuses the arguments.
        RuntimeError: The device fails.
    """
    problem = case._problem
    ports = [port for port in problem.inputs if port.read and port.name in case.inputs]
    given = {it.name: _canonical(it, _placed(case.inputs[it.name], device)) for it in ports}
    try:
        with _without_tf32(), torch.enable_grad():
            results = _results(problem, given)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        if device == "cpu" or isinstance(error, NotImplementedError):
            raise LackingError(f"PyTorch refuses it: {first_line(error)}") from None
        answer(case, "cpu")  # What the CPU refuses too is no fault of the device.
        raise
    answers = {}
    for (name, port), result in zip(case._ports.items(), results, strict=True):
        if port.channel_axis is not None:
            back = np.argsort(port.order(False)).tolist()
            result = (result if port.batch_axes else result[0]).permute(back)
        answers[name] = result.detach().cpu().reshape(port.shape)
    return answers
