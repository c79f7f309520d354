"""The batch, channel and spatial axes of a pooled or resized array, by its `data_format`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape, choice
from gradkernels._core.caching import remembered
from gradkernels._core.errors import invalid, named
from gradkernels._core.problem import Port

RANKS = (2, 3, 4, 5)
"""The numbers of axes that such an array may have: one to three spatial ones, C, and perhaps N."""

FORMATS = ("NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")


class Dimensions(NamedTuple):
    """An array's shape, taken apart into batch, channels and spatial axes."""

    batch: Shape
    """Empty where the batch axis is absent."""
    channels: int
    channel_axis_last: bool
    spatial: Shape

    def result_size(self, gradient: Shape, data_format: str | None) -> Shape:
        """The spatial size of this input's result, from the shape of that result's gradient."""
        if len(gradient) != (axes := len(self.batch) + 1 + len(self.spatial)):
            raise invalid("grad_output", gradient, f"have {axes} axes, like {named('x')}")
        return dimensions("grad_output", gradient, data_format).spatial

    def port(self, name: str, spatial: Iterable[int], **details: Any) -> Port:
        """The port of an array with this batch and these channels, and its own spatial sizes."""
        shape, axis = [*self.batch, *spatial], len(self.batch)
        shape.insert(axis := len(shape) if self.channel_axis_last else axis, self.channels)
        return Port(name, tuple(shape), axis, len(self.batch), **details)


@remembered
def dimensions(name: str, shape: Shape, data_format: str | None) -> Dimensions:
    """Check the shape of argument `name`: (N, C, ...), or with a format, that with or without N."""
    if data_format is None:
        rank, last = len(shape) - 2, False
        if not 1 <= rank <= 3:
            raise invalid(name, shape, "have the axes NCL, NCHW or NCDHW")
    else:
        data_format = choice("data_format", data_format, FORMATS)
        rank, last = len(data_format) - 2, data_format.endswith("C")
        if len(shape) not in (rank + 1, rank + 2):
            raise invalid(name, shape, f"have the axes {data_format}, or all but N")
    batch, rest = shape[: -rank - 1], shape[-rank - 1 :]
    channels, spatial = (rest[-1], rest[:-1]) if last else (rest[0], rest[1:])
    if any(size == 0 for size in spatial):
        raise invalid(name, shape, "have no empty spatial axis")
    return Dimensions(batch, channels, last, spatial)
