"""PyTorch's stand-ins for the problems that have no GPU kernel here. Each takes valid inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from gradkernels._ops.convolution.problem import (
    BiasGradient,
    Convolution,
    Forward,
    InputGradient,
    data_formats,
)


def _channels_first(tensor: Tensor, axes: str) -> Tensor:
    return tensor.permute([axes.index(axis) for axis in data_formats(len(axes) - 2)[1]])


def _in_data_format(problem: Convolution, tensor: Tensor) -> Tensor:
    return tensor.movedim(1, problem.data_format.index("C"))


def _attributes(problem: Convolution) -> tuple[list[int], tuple[Any, ...]]:
    """The padding that `functional.pad` has to add, since PyTorch's is even; and its arguments."""
    _, _, _, strides, dilations, before, after, _ = zip(*problem.own_axes, strict=True)
    even = list(map(min, before, after))
    further = [pads[i] - even[i] for i in reversed(range(problem.rank)) for pads in (before, after)]
    return further, (strides, even, dilations, problem.groups)


def _forward(problem: Forward, x: Tensor, filter: Tensor, bias: Tensor | None) -> Tensor:
    further, attributes = _attributes(problem)
    x = _channels_first(x, problem.data_format)
    x = functional.pad(x, further) if any(further) else x
    filter = _channels_first(filter, problem.filter_format)
    convolve = getattr(functional, f"conv{problem.rank}d")
    y = convolve(x, filter, None if bias is None else bias.to(x.dtype), *attributes)
    return _in_data_format(problem, y)


def _input_gradient(
    problem: InputGradient, dy: Tensor, filter: Tensor, bias: Tensor | None
) -> Tensor:
    further, attributes = _attributes(problem)
    dy = _channels_first(dy, problem.data_format)
    filter = _channels_first(filter, problem.filter_format)
    sizes = [axis.input + abs(axis.before - axis.after) for axis in problem.own_axes]
    differentiate = getattr(grad, f"conv{problem.rank}d_input")
    dx = differentiate((problem.batch, problem.in_channels, *sizes), filter, dy, *attributes)
    dx = functional.pad(dx, [-pad for pad in further]) if any(further) else dx
    dx = dx if bias is None else dx.add_(bias.reshape(-1, *[1] * problem.rank))
    return _in_data_format(problem, dx)


def _bias_gradient(problem: BiasGradient, dy: Tensor) -> Tensor:
    axes = [axis for axis in range(dy.ndim) if axis != problem.channel_axis]
    return torch.sum(dy, axes, dtype=torch.float32)


STAND_INS: dict[type, Callable[..., Tensor]] = {
    Forward: _forward,
    InputGradient: _input_gradient,
    BiasGradient: _bias_gradient,
}
