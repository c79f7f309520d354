"""The targets of a graph's convolutions. Each holds what has been folded into it.

x comes in one or two *parts*, itself and an appendix. They are joined along `axis`, then padded.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradkernels._core.arguments import Shape
from gradkernels._core.operator import describer
from gradkernels._core.recording import Recorder
from gradkernels._ops.activations import Activation
from gradkernels._ops.convolution import any_rank, graphed, windows
from gradkernels._ops.convolution.bias import _channel_sum
from gradkernels._ops.convolution.problem import Attributes, Padding, data_formats
from gradkernels._ops.normalisation.running import freeze
from gradkernels.torch._graph.nodes import Kernel
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.convolution.stock import Sliding, as_filter
from gradkernels.torch._tensors import in_layout

_input_gradient = describer(any_rank._convolution_backprop_input)


@dataclass(frozen=True)
class Target(Sliding, Kernel):
    """What the forward and the two large gradients share."""

    axis: int = 1

    def _joined(self, x: Tensor, appendix: Tensor | None) -> Tensor:
        return x if appendix is None else torch.cat([x, appendix], self.axis)

    def _parts(self, x: Tensor, appendix: Tensor | None) -> list[Tensor]:
        return [it for it in (x, appendix) if it is not None and it.shape[self.axis]] or [x]

    def after_padding(self, pads: Shape, mode: str) -> Any:
        """The target that first pads x by `pads`, two for each axis; None if modes would mix."""
        modes = list(self.modes)
        for axis, own in enumerate(self.modes):
            has_own, has_new = (any(it[2 * axis : 2 * axis + 2]) for it in (self.pads, pads))
            if has_own and has_new and {own, mode} != {"zeros"}:
                return None
            modes[axis] = mode if has_new else own
        added = tuple(a + b for a, b in zip(self.pads, pads, strict=True))
        return replace(self, pads=added, modes=tuple(modes))

    def attributes(self, filter_format: str) -> Attributes:
        window, first = (self.strides, self.pads, self.dilations), data_formats(len(self.modes))[1]
        return Attributes(
            *window, self.groups, first, filter_format, tuple(map(Padding, self.modes))
        )

    def _run_input_gradient(self, recorder: Recorder, size: Shape, *tensors: Any) -> Any:
        weight, dy, bias = tensors
        filter, order = as_filter(weight)
        window: Any = self.attributes(order)[:5]
        call = _input_gradient(
            size, filter, dy, *window, bias=bias, filter_format=order, padding_modes=self.modes
        )
        return recorder.run(call, self.channels_last, dy.dtype)


@dataclass(frozen=True)
class Forward(Target):
    """A convolution of (x, appendix, weight, bias, residual), and perhaps of an affine map.

    That is a scale and a shift; or, with an `eps`, a batch norm's mean, variance, gamma and beta.
    Those are read on every call, so the result follows any change of the model.
    """

    activation: Activation = Activation()  # noqa: RUF009
    eps: float | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        x, appendix, weight, bias, residual, *affine = arguments
        y = self.stock_forward(self._joined(x, appendix), weight, bias)
        column = -1, *[1] * len(self.modes)
        if self.eps is not None:
            mean, variance, gamma, beta = (it if it is None else it.float() for it in affine)
            y = torch.batch_norm(y.float(), gamma, beta, mean, variance, False, 0, self.eps, False)
        elif affine:
            y = y * affine[0].view(column) + affine[1].view(column)
        y = activations.stock(self.activation, y if residual is None else y + residual)
        return in_layout(y.to(x.dtype), self.channels_last)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        x, appendix, weight, *terms = arguments
        if self.eps is not None:
            terms[2:] = recorder.run_as_it_is(freeze(terms[2:], self.eps))
        filter, order = as_filter(weight)
        given = self.attributes(order), self.activation
        call = graphed.forward(self._parts(x, appendix), self.axis, filter, *given, *terms)
        return recorder.run(call, self.channels_last, x.dtype)


@dataclass(frozen=True)
class Transposed(Target):
    """A transposed convolution of (input, weight, bias)."""

    output_padding: Shape = ()

    def __call__(self, *arguments: Any) -> Tensor:
        window = self.strides[2:], self.pads[::2], self.dilations[2:]
        y = torch.ops.aten.convolution(*arguments, *window, True, self.output_padding, self.groups)
        return in_layout(y, self.channels_last)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        input, weight, bias = arguments
        sizes, plain = (
            (input.shape[2:], weight.shape[2:]),
            (self.strides, self.pads, self.dilations),
        )
        window, size, _ = windows.transposition(*sizes, windows.Window(*plain), self.output_padding)
        shape = input.shape[0], weight.shape[1] * self.groups, *size
        return replace(self, pads=window.pads)._run_input_gradient(
            recorder, shape, weight, input, bias
        )


class FilterGradient(Target):
    """The filter's gradient, from (x, appendix, weight, dy). Only the weight's shape is read."""

    gives_activation = False

    def __call__(self, *arguments: Any) -> Tensor:
        x, appendix, weight, dy = arguments
        dw = self.stock_filter_gradient(self._joined(x, appendix), weight, dy)
        return in_layout(dw, self.channels_last)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        x, appendix, weight, dy = arguments
        order = data_formats(x.ndim - 2)[not self.channels_last]
        size = (weight.movedim(1, -1) if self.channels_last else weight).shape
        parts, given = self._parts(x, appendix), self.attributes(order)
        call = graphed.filter_gradient(parts, self.axis, tuple(size), dy, given)
        dw = recorder.run(call, False, weight.dtype)
        return dw.movedim(-1, 1) if self.channels_last else dw


@dataclass(frozen=True)
class InputGradient(Target):
    """The input's gradient, from (x, appendix, weight, dy). Only the parts' shapes are read."""

    growth: Shape = ()
    """The pads that the graph gives x before this convolution, and so has in dx."""
    growth_mode: str = "zeros"

    def _size(self, x: Tensor, appendix: Tensor | None) -> Shape:
        size = list(x.shape)
        size[self.axis] += 0 if appendix is None else appendix.shape[self.axis]
        for end, pad in enumerate(self.growth):
            size[2 + end // 2] += pad
        return tuple(size)

    def __call__(self, *arguments: Any) -> Tensor:
        x, appendix, weight, dy = arguments
        dx = self.stock_input_gradient(self._size(x, appendix), weight, dy)
        return in_layout(dx, self.channels_last)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        x, appendix, weight, dy = arguments
        return self._run_input_gradient(recorder, self._size(x, appendix), weight, dy, None)


class BiasGradient(Kernel):
    """The bias's gradient, from dy."""

    gives_activation = False

    def __call__(self, *arguments: Tensor) -> Tensor:
        (dy,) = arguments
        return dy.sum([0, *range(2, dy.ndim)])

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        return recorder.run(describer(_channel_sum)(*arguments), False, arguments[0].dtype)
