"""A convolution and its gradients in PyTorch's own operators, whose padding is even and zeros."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape
from gradkernels._ops.convolution.problem import (
    BiasGradient,
    Convolution,
    FilterGradient,
    Forward,
    InputGradient,
    data_formats,
)
from gradkernels.torch._ops.spellings import EQUIVALENTS, STAND_INS, Tensors

aten = torch.ops.aten


def as_filter(weight: Tensor) -> tuple[Tensor, str]:
    """A view of `weight` that the kernels read in place if any is, and its `filter_format`."""
    last, first = data_formats(weight.ndim - 2)
    if not weight.is_contiguous() and (moved := weight.movedim(1, -1)).is_contiguous():
        return moved, last
    return weight, first


@dataclass(frozen=True)
class Sliding:
    """How a filter moves over a channels-first x, in the terms of the declared operators."""

    strides: Shape
    pads: Shape
    dilations: Shape
    groups: int
    modes: tuple[str, ...]
    """What the padding of each spatial axis holds."""

    @staticmethod
    def of(problem: Convolution) -> "Sliding":
        _, _, _, strides, dilations, before, after, modes = zip(*problem.own_axes, strict=True)
        pads, names = sum(zip(before, after, strict=True), ()), tuple(it.value for it in modes)
        return Sliding((1, 1, *strides), pads, (1, 1, *dilations), problem.groups, names)

    def _geometry(self) -> tuple[Any, ...]:
        """The arguments of ATen's convolution from `stride` on. It adds what padding it can."""
        ends = zip(self.pads[::2], self.pads[1::2], self.modes, strict=True)
        even = [min(before, after) * (mode == "zeros") for before, after, mode in ends]
        return self.strides[2:], even, self.dilations[2:], False, [0] * len(even), self.groups

    def _further_pads(self) -> Iterator[tuple[int, list[int], str]]:
        """Each axis that needs more padding than that, with the arguments of `functional.pad`."""
        for axis, (mode, even) in enumerate(zip(self.modes, self._geometry()[1], strict=True)):
            own = [pad - even for pad in self.pads[2 * axis : 2 * axis + 2]]
            if any(own):
                pads = [0, 0] * (len(self.modes) - axis - 1) + own + [0, 0] * axis
                yield 2 + axis, pads, "constant" if mode == "zeros" else mode

    def _padded(self, x: Tensor) -> Tensor:
        for _, pads, mode in self._further_pads():
            x = functional.pad(x, pads, mode)
        return x

    def stock_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        bias = None if bias is None else bias.to(x.dtype)
        return aten.convolution(self._padded(x), weight, bias, *self._geometry())

    def stock_filter_gradient(self, x: Tensor, weight: Tensor, dy: Tensor) -> Any:
        arguments = dy, self._padded(x), weight, None, *self._geometry()
        return aten.convolution_backward(*arguments, [False, True, False])[1]

    def stock_input_gradient(self, size: Shape, weight: Tensor, dy: Tensor) -> Any:
        padded = list(size)
        for axis, pads, _ in self._further_pads():
            padded[axis] += sum(pads)
        arguments = dy, dy.new_empty(()).expand(padded), weight, None, *self._geometry()
        dx = aten.convolution_backward(*arguments, [True, False, False])[0]
        for axis, pads, mode in self._further_pads():
            if mode == "constant":
                dx = functional.pad(dx, [-pad for pad in pads])
                continue
            cells, shape = torch.arange(size[axis], device=dx.device), list(dx.shape)
            shape[axis] = size[axis]
            own = self.pads[2 * axis - 4 : 2 * axis - 2]
            copied = functional.pad(cells.double().view(1, -1), own, mode).flatten().long()
            dx = dx.new_zeros(shape).index_add(axis, copied, dx)
        return dx


def _channels_first(tensor: Tensor, axes: str) -> Tensor:
    return tensor.permute([axes.index(axis) for axis in data_formats(len(axes) - 2)[1]])


def _equivalent(problem: Convolution) -> Callable[[Tensors], Any]:
    forward, order = Sliding.of(problem).stock_forward, problem.filter_format
    return lambda it: forward(it["x"], _channels_first(it["filter"], order), it.get("bias"))


def _forward(problem: Forward, x: Tensor, filter: Tensor, bias: Any) -> Any:
    given = {"x": _channels_first(x, problem.data_format), "filter": filter, "bias": bias}
    return _equivalent(problem)(given).movedim(1, problem.data_format.index("C"))


def _input_gradient(problem: InputGradient, dy: Tensor, filter: Tensor, bias: Tensor | None) -> Any:
    size = problem.batch, problem.in_channels, *(axis.input for axis in problem.own_axes)
    weight = _channels_first(filter, problem.filter_format)
    dy = _channels_first(dy, problem.data_format)
    dx = Sliding.of(problem).stock_input_gradient(size, weight, dy)
    dx = dx if bias is None else dx.add_(bias.reshape(-1, *[1] * problem.rank))
    return dx.movedim(1, problem.data_format.index("C"))


def _filter_gradient(problem: FilterGradient, x: Tensor, dy: Tensor) -> Any:
    first, order = data_formats(problem.rank)[1], problem.filter_format
    weight = _channels_first(x.new_empty(()).expand(problem.results[0].shape), order)
    x, dy = (_channels_first(it, problem.data_format) for it in (x, dy))
    return (
        Sliding.of(problem)
        .stock_filter_gradient(x, weight, dy)
        .permute(list(map(first.index, order)))
    )


def _bias_gradient(problem: BiasGradient, dy: Tensor) -> Tensor:
    axes = [axis for axis in range(dy.ndim) if axis != problem.channel_axis]
    return torch.sum(dy, axes, dtype=torch.float32)


EQUIVALENTS[Convolution] = _equivalent
STAND_INS.update(
    {
        Forward: _forward,
        InputGradient: _input_gradient,
        FilterGradient: _filter_gradient,
        BiasGradient: _bias_gradient,
    }
)
