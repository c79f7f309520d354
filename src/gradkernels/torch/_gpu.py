"""PyTorch's stand-ins for the operators that have no GPU kernel here. Each takes a valid call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv3d_input

from gradkernels._core.call import Call
from gradkernels._ops.conv3d.problem import Axis


def _arranged(tensor: Tensor, axes: str, wanted: str = "NCDHW") -> Tensor:
    return tensor.permute([axes.index(axis) for axis in wanted])


def _reach(axis: Axis) -> int:
    return axis.dilation * (axis.taps - 1) + 1


def _padding(axes: tuple[Axis, ...]) -> tuple[list[int], list[int]]:
    """The even padding that PyTorch's convolution takes, and what `functional.pad` has to add."""
    even: list[int] = []
    further: list[int] = []
    for axis in axes:
        windows = (axis.input + 2 * axis.before - _reach(axis)) // axis.stride + 1
        after = (axis.output - 1) * axis.stride + _reach(axis) - axis.input - axis.before
        even.append(axis.before if windows == axis.output else 0)
        further[:0] = (0, 0) if windows == axis.output else (axis.before, max(after, 0))
    return even, further


def _attributes(problem: Any, even: list[int]) -> tuple[Any, ...]:
    strides = [axis.stride for axis in problem.axes]
    return strides, even, [axis.dilation for axis in problem.axes], problem.groups


def convolution(call: Call[Any]) -> Tensor:
    """`conv3d`."""
    problem: Any = call.problem
    tensors: list[Any] = [given and given.array for given in call.inputs]
    x, filter, bias = tensors
    even, further = _padding(problem.axes)
    x = _arranged(x, problem.data_format)
    y = functional.conv3d(
        functional.pad(x, further) if any(further) else x,
        _arranged(filter, problem.filter_format),
        None if bias is None else bias.to(x.dtype),
        *_attributes(problem, even),
    )
    return _arranged(y, "NCDHW", problem.data_format)


def input_gradient(call: Call[Any]) -> Tensor:
    """`conv3d_backprop_input`, with a transposed convolution's bias."""
    problem: Any = call.problem
    tensors: list[Any] = [given and given.array for given in call.inputs]
    dy, filter, bias = tensors
    even, further = _padding(problem.axes)
    added = [further[4 - 2 * i] + further[5 - 2 * i] for i in range(3)]
    sizes = [axis.input + more for axis, more in zip(problem.axes, added, strict=True)]
    dx = conv3d_input(  # type: ignore[no-untyped-call]
        (problem.batch, problem.in_channels, *sizes),
        _arranged(filter, problem.filter_format),
        _arranged(dy, problem.data_format),
        *_attributes(problem, even),
    )
    if any(further):
        dx = functional.pad(dx, [-pad for pad in further])
    if bias is not None:
        dx = dx.add_(bias.reshape(-1, 1, 1, 1))
    return _arranged(dx, "NCDHW", problem.data_format)


def channel_sum(call: Call[Any]) -> Tensor:
    """A bias gradient."""
    (dy,), (port,) = [given.array for given in call.inputs if given], call.problem.inputs
    axes = [axis for axis in range(dy.ndim) if axis != port.channel_axis]
    return torch.sum(dy, axes, dtype=torch.float32)
