"""PyTorch's stand-ins for the problems that have no GPU kernel here. Each takes valid inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv3d_input

from gradkernels._ops.convolution.problem import BiasGradient, Convolution, Forward, InputGradient


def _arranged(tensor: Tensor, axes: str, wanted: str = "NCDHW") -> Tensor:
    return tensor.permute([axes.index(axis) for axis in wanted])


def _attributes(problem: Convolution) -> tuple[list[int], tuple[Any, ...]]:
    """The padding that `functional.pad` has to add, since PyTorch's is even; and its arguments."""
    _, _, _, strides, dilations, before, after = zip(*problem.axes, strict=True)
    even = list(map(min, before, after))
    further = [pads[axis] - even[axis] for axis in (2, 1, 0) for pads in (before, after)]
    return further, (strides, even, dilations, problem.groups)


def _forward(problem: Forward, x: Tensor, filter: Tensor, bias: Tensor | None) -> Tensor:
    further, attributes = _attributes(problem)
    x, filter = _arranged(x, problem.data_format), _arranged(filter, problem.filter_format)
    x = functional.pad(x, further) if any(further) else x
    y = functional.conv3d(x, filter, None if bias is None else bias.to(x.dtype), *attributes)
    return _arranged(y, "NCDHW", problem.data_format)


def _input_gradient(
    problem: InputGradient, dy: Tensor, filter: Tensor, bias: Tensor | None
) -> Tensor:
    further, attributes = _attributes(problem)
    dy, filter = _arranged(dy, problem.data_format), _arranged(filter, problem.filter_format)
    sizes = [axis.input + abs(axis.before - axis.after) for axis in problem.axes]
    dx = conv3d_input((problem.batch, problem.in_channels, *sizes), filter, dy, *attributes)  # type: ignore[no-untyped-call]
    dx = functional.pad(dx, [-pad for pad in further]) if any(further) else dx
    dx = dx if bias is None else dx.add_(bias.reshape(-1, 1, 1, 1))
    return _arranged(dx, "NCDHW", problem.data_format)


def _bias_gradient(problem: BiasGradient, dy: Tensor) -> Tensor:
    axes = [axis for axis in range(dy.ndim) if axis != problem.channel_axis]
    return torch.sum(dy, axes, dtype=torch.float32)


STAND_INS: dict[type, Callable[..., Tensor]] = {
    Forward: _forward,
    InputGradient: _input_gradient,
    BiasGradient: _bias_gradient,
}
