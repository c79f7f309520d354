"""The targets of a graph's convolutions. Each holds what has been folded into it.

x comes as one or two *parts*, which are joined along `axis` and then padded.

A target's `run` computes it with the kernels. Calling the target computes the same with PyTorch's
operators, which is what a later tracer sees, such as compiled autograd's.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape
from gradkernels._core.operator import describer
from gradkernels._ops.activations import Function, Nonlinearity
from gradkernels._ops.convolution import any_rank, graphed, windows
from gradkernels._ops.convolution.bias import _channel_sum
from gradkernels._ops.convolution.problem import Attributes, Padding, data_formats
from gradkernels.torch._filters import as_filter
from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._replay import Recorder

aten = torch.ops.aten

IDENTITY = Nonlinearity(Function.IDENTITY, 1.0)

_input_gradient = describer(any_rank._convolution_backprop_input)


@dataclass(frozen=True)
class Sliding:
    """How a filter moves over x, and the layout of the result."""

    strides: Shape
    pads: Shape
    dilations: Shape
    groups: int
    modes: tuple[str, ...]
    channels_last: bool
    name: str
    """ATen's, for `report`."""
    axis: int = 1

    @property
    def __name__(self) -> str:
        """A graph asks its targets for this."""
        return self.name

    def run(self, recorder: Recorder, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def _pads_along(self, axis: int) -> list[int]:
        """The pads of one axis, as PyTorch's operators take them: for all axes, the last first."""
        pads = [0] * len(self.pads)
        pads[len(pads) - 2 * axis - 2 : len(pads) - 2 * axis] = self.pads[2 * axis : 2 * axis + 2]
        return pads

    def _padded_input(self, x: Tensor, appendix: Tensor | None) -> Tensor:
        x = x if appendix is None else torch.cat([x, appendix], self.axis)
        for axis, mode in enumerate(self.modes):
            x = functional.pad(x, self._pads_along(axis), "constant" if mode == "zeros" else mode)
        return x

    def _unpadded_window(self) -> tuple[Any, ...]:
        zeros = [0] * len(self.modes)
        return self.strides[2:], zeros, self.dilations[2:], False, zeros, self.groups

    def _laid_out(self, y: Tensor) -> Tensor:
        return (
            y.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else y.contiguous()
        )

    def padded(self, pads: Shape, mode: str) -> Any:
        """The same after padding x by `pads`, two for each axis; None if the modes would mix."""
        modes = list(self.modes)
        for axis, own in enumerate(self.modes):
            has_own, has_new = (any(it[2 * axis : 2 * axis + 2]) for it in (self.pads, pads))
            if has_own and has_new and {own, mode} != {"zeros"}:
                return None
            modes[axis] = mode if has_new else own
        return replace(self, pads=_added(self.pads, pads), modes=tuple(modes))

    def attributes(self, filter_format: str) -> Attributes:
        window, first = (self.strides, self.pads, self.dilations), data_formats(len(self.modes))[1]
        return Attributes(
            *window, self.groups, first, filter_format, tuple(map(Padding, self.modes))
        )

    def input_gradient(self, size: Shape, weight: Tensor, dy: Tensor, bias: Tensor | None) -> Any:
        filter, order = as_filter(weight)
        window: Any = self.attributes(order)[:5]
        options: dict[str, Any] = {
            "bias": bias,
            "filter_format": order,
            "padding_modes": self.modes,
        }
        return _input_gradient(size, filter, dy, *window, **options)


def _added(a: Shape, b: Shape) -> Shape:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _parts(axis: int, x: Tensor, appendix: Tensor | None) -> list[Tensor]:
    return [it for it in (x, appendix) if it is not None and it.shape[axis]] or [x]


@dataclass(frozen=True)
class Forward(Sliding):
    """A convolution of (x, appendix, weight, bias, residual), and perhaps a scale and a shift."""

    activation: Nonlinearity = IDENTITY

    def __call__(self, x: Tensor, appendix: Any, weight: Tensor, *terms: Any) -> Tensor:
        (bias, residual, *affine), column = terms, (-1, *[1] * len(self.modes))
        y = aten.convolution(
            self._padded_input(x, appendix), weight, bias, *self._unpadded_window()
        )
        y = y * affine[0].view(column) + affine[1].view(column) if affine else y
        activation = Activation(self.activation.function.name.lower(), self.activation.slope)
        return self._laid_out(activation.stock(y if residual is None else y + residual).to(x.dtype))

    def run(self, recorder: Recorder, *arguments: Any) -> Tensor:
        x, appendix, weight, *terms = arguments
        parts, (filter, order) = _parts(self.axis, x, appendix), as_filter(weight)
        given = self.attributes(order), self.activation
        call = graphed.forward(parts, self.axis, filter, *given, *terms)
        y: Tensor = recorder.run(call, self.channels_last, x.dtype)
        return y


@dataclass(frozen=True)
class Transposed(Sliding):
    """A transposed convolution of (input, weight, bias)."""

    output_padding: Shape = ()

    def __call__(self, *arguments: Any) -> Tensor:
        window = self.strides[2:], self.pads[::2], self.dilations[2:]
        y = aten.convolution(*arguments, *window, True, self.output_padding, self.groups)
        return self._laid_out(y)

    def run(self, recorder: Recorder, *arguments: Any) -> Tensor:
        input, weight, bias = arguments
        plain = windows.Window(self.strides, self.pads, self.dilations)
        window, size, _ = windows.transposition(
            input.shape[2:], weight.shape[2:], plain, self.output_padding
        )
        shape = input.shape[0], weight.shape[1] * self.groups, *size
        call = replace(self, pads=window.pads).input_gradient(shape, weight, input, bias)
        y: Tensor = recorder.run(call, self.channels_last, input.dtype)
        return y


@dataclass(frozen=True)
class FilterGradient(Sliding):
    """The filter's gradient, from (x, appendix, weight, dy). Only the weight's shape is read."""

    def __call__(self, x: Tensor, appendix: Any, weight: Tensor, dy: Tensor) -> Tensor:
        arguments = dy, self._padded_input(x, appendix), weight, None, *self._unpadded_window()
        return self._laid_out(aten.convolution_backward(*arguments, [False, True, False])[1])

    def run(self, recorder: Recorder, *arguments: Any) -> Tensor:
        x, appendix, weight, dy = arguments
        last, first = data_formats(x.ndim - 2)
        order = last if self.channels_last else first
        size = tuple([weight.shape[first.index(axis)] for axis in order])
        parts = _parts(self.axis, x, appendix)
        call = graphed.filter_gradient(parts, self.axis, size, dy, self.attributes(order))
        dw: Tensor = recorder.run(call, False, weight.dtype)
        return dw.movedim(-1, 1) if self.channels_last else dw


@dataclass(frozen=True)
class InputGradient(Sliding):
    """The input's gradient, from (x, appendix, weight, dy). Only the parts' shapes are read."""

    growth: Shape = ()
    """The pads that the graph gives x before this convolution, and so has in dx."""
    growth_mode: str = "zeros"

    def _size(self, x: Tensor, appendix: Tensor | None) -> list[int]:
        size = list(x.shape)
        size[self.axis] += 0 if appendix is None else appendix.shape[self.axis]
        for end, pad in enumerate(self.growth):
            size[2 + end // 2] += pad
        return size

    def __call__(self, x: Tensor, appendix: Any, weight: Tensor, dy: Tensor) -> Tensor:
        size = self._size(x, appendix)
        for end, pad in enumerate(self.pads):
            size[2 + end // 2] += pad
        arguments = dy, x.new_empty(size), weight, None, *self._unpadded_window()
        dx = aten.convolution_backward(*arguments, [True, False, False])[0]
        for axis, mode in enumerate(self.modes):
            pads = self._pads_along(axis)
            size[2 + axis] -= sum(pads)
            if mode == "zeros":
                dx = functional.pad(dx, [-pad for pad in pads])
            else:
                name = (
                    f"{'reflection' if mode == 'reflect' else 'replication'}_pad{len(self.modes)}d"
                )
                dx = getattr(aten, f"{name}_backward")(dx, x.new_empty(size), pads)
        return self._laid_out(dx)

    def run(self, recorder: Recorder, *arguments: Any) -> Tensor:
        x, appendix, weight, dy = arguments
        call = self.input_gradient(tuple(self._size(x, appendix)), weight, dy, None)
        dx: Tensor = recorder.run(call, self.channels_last, dy.dtype)
        return dx


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.ndim)])


def run_bias_gradient(recorder: Recorder, dy: Tensor) -> Tensor:
    db: Tensor = recorder.run(describer(_channel_sum)(dy), False, dy.dtype)
    return db
