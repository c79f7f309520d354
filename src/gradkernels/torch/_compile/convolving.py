"""The targets of a graph's convolutions. Each holds what has been folded into it.

x comes as one or two *parts*, which are joined along `axis` and then padded.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradkernels._core.arguments import Shape
from gradkernels._core.operator import describer
from gradkernels._ops.activations import Function, Nonlinearity
from gradkernels._ops.convolution import any_rank, graphed, windows
from gradkernels._ops.convolution.bias import _channel_sum
from gradkernels._ops.convolution.problem import Attributes, Padding, data_formats
from gradkernels.torch._filters import as_filter
from gradkernels.torch._replay import Recorder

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

    def __call__(self, recorder: Recorder, *arguments: Any) -> Tensor:
        raise NotImplementedError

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

    def __call__(self, recorder: Recorder, *arguments: Any) -> Tensor:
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

    def __call__(self, recorder: Recorder, *arguments: Any) -> Tensor:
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

    def __call__(self, recorder: Recorder, *arguments: Any) -> Tensor:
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

    def __call__(self, recorder: Recorder, *arguments: Any) -> Tensor:
        x, appendix, weight, dy = arguments
        size = list(x.shape)
        size[self.axis] += 0 if appendix is None else appendix.shape[self.axis]
        for end, pad in enumerate(self.growth):
            size[2 + end // 2] += pad
        call = self.input_gradient(tuple(size), weight, dy, None)
        dx: Tensor = recorder.run(call, self.channels_last, dy.dtype)
        return dx


def bias_gradient(recorder: Recorder, dy: Tensor) -> Tensor:
    db: Tensor = recorder.run(describer(_channel_sum)(dy), False, dy.dtype)
    return db
