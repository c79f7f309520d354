"""Answering a case with PyTorch's own operators, on any of its devices.

A gradient is what autograd makes of the forward, since that is what training runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._conformance.case import Case, form_of, widened
from gradkernels._core.dtypes import DType
from gradkernels._core.problem import Port
from gradkernels._ops.activations import Function
from gradkernels._ops.convolution.problem import Convolution, data_formats
from gradkernels._ops.normalisation.problem import Normalisation, NormForward, Statistics
from gradkernels._ops.resampling.maxima.problem import Maxima, Windows
from gradkernels._ops.resampling.problem import (
    AdaptiveAxis,
    Mode,
    PoolingAxis,
    Resampling,
    SamplingAxis,
)

Tensors = dict[str, Tensor]
"""By name. Activations are channels-first with a batch axis, and keep their layout in memory."""

_MODES: dict[Mode, Sequence[str | None]] = {
    Mode.NEAREST: ["nearest"] * 3,
    Mode.NEAREST_EXACT: ["nearest-exact"] * 3,
    Mode.LINEAR: ["linear", "bilinear", "trilinear"],
    Mode.CUBIC: [None, "bicubic", None],
}
"""PyTorch's name for each, with one, two and three axes."""


class LackingError(Exception):
    """PyTorch has no operator for the case."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _differentiated(y: Tensor, dy: Tensor, *leaves: Tensor) -> list[Tensor]:
    return list(torch.autograd.grad(y, leaves, dy))


def _blank(port: Port, like: Tensor) -> Tensor:
    """A leaf for a forward whose gradient does not depend on its values."""
    return _canonical(port, like.new_zeros(port.shape)).requires_grad_()


def _convolution(problem: Convolution, case: Case, given: Tensors) -> list[Tensor]:
    first, result = data_formats(problem.rank)[1], problem.results[0]
    assert result is not None
    dy, order = given.get("out_backprop"), [problem.filter_format.index(it) for it in first]
    missing = {"dx": "x", "dw": "filter"}.get(result.name)
    if missing and dy is not None:
        given[missing] = _blank(result, dy)
    _, _, _, strides, dilations, before, after, _ = zip(*problem.own_axes, strict=True)
    even = list(map(min, before, after))
    further = [pads[i] - even[i] for i in reversed(range(problem.rank)) for pads in (before, after)]
    x = functional.pad(given["x"], further) if any(further) else given["x"]
    bias = given["bias"].to(x.dtype) if "bias" in given else None
    convolve = getattr(functional, f"conv{problem.rank}d")
    y = convolve(x, given["filter"].permute(order), bias, strides, even, dilations, problem.groups)
    return [y] if dy is None else _differentiated(y, dy, given[str(missing)])


def _resized(axes: Sequence[SamplingAxis], x: Tensor) -> Tensor:
    first, rank = axes[0], len(axes)
    mode = _MODES[first.mode][rank - 1]
    if mode is None or (first.antialias and rank != 2):
        raise LackingError(f"PyTorch has no such resizing in {rank}D")
    size, scales = [axis.output for axis in axes], None
    if any(axis.scale for axis in axes) and not first.align_corners:
        scales = [axis.scale or 0.0 for axis in axes]
        if [int(axis.input * scale) for axis, scale in zip(axes, scales, strict=True)] != size:
            raise LackingError("PyTorch derives the size from the scales")
    aligned = first.align_corners if first.mode.interpolates else None
    y: Tensor = functional.interpolate(
        x, None if scales else size, scales, mode, aligned, antialias=first.antialias
    )
    return y


def _resampled(problem: Any, case: Case, x: Tensor) -> Any:
    axes, rank, given = problem.axes, len(problem.axes), case._defaults | case.attributes
    if isinstance(axes[0], AdaptiveAxis):
        return getattr(functional, f"adaptive_avg_pool{rank}d")(x, [axis.output for axis in axes])
    if isinstance(axes[0], PoolingAxis):
        window = ([getattr(axis, it) for axis in axes] for it in ("kernel", "stride", "padding"))
        counting = given["ceil_mode"], axes[0].count_include_pad, given["divisor_override"] or None
        return getattr(functional, f"avg_pool{rank}d")(x, *window, *counting)
    return _resized(axes, x)


def _resampling(problem: Resampling, case: Case, given: Tensors) -> list[Tensor]:
    source = given[problem.inputs[0].name]
    if not problem.backward:
        return [_resampled(problem, case, source)]
    x = _blank(problem.results[0], source)
    return _differentiated(_resampled(problem, case, x), source, x)


def _max_pooling(problem: Windows, case: Case, given: Tensors) -> list[Tensor]:
    rank, rounds_up = len(problem.axes), case.attributes.get("ceil_mode", False)
    window = [
        [getattr(it, key) for it in problem.axes]
        for key in ("kernel", "stride", "padding", "dilation")
    ]
    if isinstance(problem, Maxima):
        pool = getattr(functional, f"max_pool{rank}d")
        results = pool(given["x"], *window, rounds_up, problem.return_indices)
        return list(results) if problem.return_indices else [results]
    result, dy, indices = problem.results[0], given["grad_output"], given["indices"]
    assert result is not None
    cells = torch.arange(problem.cells, device=dy.device)
    if not torch.isin(indices, cells).all():
        raise LackingError("PyTorch would follow an index of -1")
    tensors = [dy, _blank(result, dy).detach(), indices]
    if rank == 1:
        tensors = [it.unsqueeze(2) for it in tensors]
        window = [[int(n != 2), *it] for n, it in enumerate(window)]
    backward = getattr(torch.ops.aten, f"max_pool{max(rank, 2)}d_with_indices_backward")
    dx = backward(*tensors[:2], *window, rounds_up, tensors[2])
    return [dx.squeeze(2) if rank == 1 else dx]


def _normalised(problem: Normalisation, given: Tensors, eps: float) -> tuple[Tensor, Tensors]:
    """z, and the statistics."""
    x, gamma, beta = given["x"], given.get("gamma"), given.get("beta")
    if problem.statistics is Statistics.GROUP:
        sizes = problem.batch, problem.channels, problem.positions, problem.groups
        weight = x.new_ones(problem.channels) if gamma is None else gamma
        is_dense = x.ndim in (4, 5) or x.is_contiguous()
        z, mean, rstd = torch.native_group_norm(
            x if is_dense else x.contiguous(), weight, beta, *sizes, eps
        )
        return z, {"mean": mean, "rstd": rstd, "variance": x.reshape(*mean.shape, -1).var(2, False)}
    if not problem.statistics.is_rms:
        running = given.get("running_mean"), given.get("running_variance")
        trains = running[0] is None
        z, mean, rstd = torch.native_batch_norm(x, gamma, beta, *running, trains, 0.0, eps)
        variance = x.transpose(0, 1).flatten(1).var(1, False)
        return z, {"mean": mean, "rstd": rstd, "variance": variance}
    last, square = x.movedim(1, -1), x.square().mean(1)
    if problem.statistics is Statistics.RMS:
        z, rstd = functional.rms_norm(last, [problem.channels], None, eps), (square + eps).rsqrt()
    else:
        z = (
            functional.normalize(last, dim=-1, eps=(eps * problem.channels) ** 0.5)
            * problem.channels**0.5
        )
        rstd = square.clamp(min=eps).rsqrt()
    z = (z if gamma is None else z * gamma) + (0 if beta is None else beta)
    return z.movedim(-1, 1), {"rstd": rstd}


def _activated(problem: Normalisation, z: Tensor, slopes: Tensor | None) -> Tensor:
    function, slope = problem.activation
    if function is Function.SWISH:
        return functional.silu(z) if slope == 1 else z * torch.sigmoid(slope * z)
    if function is Function.LEAKY_RELU:
        return functional.leaky_relu(z, slope) if slopes is None else functional.prelu(z, slopes)
    if function is Function.GELU:
        return functional.gelu(z)
    return z.relu() if function is Function.RELU else z


def _eps_behind(problem: Normalisation, given: Tensors) -> float:
    """GroupNorm's gradient is not told its forward's eps, but rstd shows it."""
    if "rstd" not in given or problem.eps:
        return problem.eps
    x, rstd = given["x"].detach().cpu().double(), given["rstd"].cpu().double().flatten()
    if problem.statistics is not Statistics.GROUP:
        return 0.0
    variance = x.reshape(len(rstd), -1).var(1, False)
    return max(float((rstd**-2 - variance)[variance.argmin()]), 0.0)


def _normalisation(problem: Normalisation, case: Case, given: Tensors) -> list[Tensor]:
    """In float32: PyTorch has no such fused operator, and would round between its two."""
    wide = {name: it.float() for name, it in given.items()}
    names = [port.name for port in problem.results if port]
    if isinstance(problem, NormForward):
        z, results = _normalised(problem, wide, problem.eps)
        results["y"] = _activated(problem, z, wide.get("slopes"))
        return [results[name] for name in names]
    leaves = [wide[name.removeprefix("d")].requires_grad_() for name in names]
    z, _ = _normalised(problem, wide, _eps_behind(problem, wide))
    return _differentiated(_activated(problem, z, wide.get("slopes")), wide["dy"], *leaves)


_FAMILIES: dict[type, Callable[[Any, Case, Tensors], list[Tensor]]] = {
    Convolution: _convolution,
    Resampling: _resampling,
    Windows: _max_pooling,
    Normalisation: _normalisation,
}


def _canonical(port: Port, tensor: Tensor) -> Tensor:
    view = tensor.permute(port.order(channels_last=False))
    return view if port.batch_axes else view.unsqueeze(0)


def _placed(array: Any, device: str) -> Tensor:
    """HiFloat8 as float32, the type of the result that it gives."""
    dtype = form_of(array).dtype
    kind = torch.float32 if dtype is DType.HIFLOAT8 else dtype.torch
    return torch.from_numpy(widened(array).copy()).to(kind).to(device)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """It is on by default for cuDNN, and is no fault of an installation."""
    switch = cast("Any", torch.backends.cudnn).conv
    before, switch.fp32_precision = switch.fp32_precision, "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


def answer(case: Case, device: str) -> dict[str, Tensor]:
    """The outputs on the CPU, in the types that PyTorch gives.

    Raises:
        LackingError: PyTorch has no such operator, or refuses the arguments.
        RuntimeError: The device fails.
    """
    problem = case._problem
    family = next((it for kind, it in _FAMILIES.items() if isinstance(problem, kind)), None)
    if family is None:
        raise LackingError("PyTorch has no such operator")
    ports = [port for port in problem.inputs if port.read and port.name in case.inputs]
    given = {it.name: _canonical(it, _placed(case.inputs[it.name], device)) for it in ports}
    try:
        with _without_tf32(), torch.enable_grad():
            results = family(problem, case, given)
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
