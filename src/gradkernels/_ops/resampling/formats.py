"""The axes of an activation that has one to three spatial ones, and may lack the batch."""

from collections.abc import Iterable
from typing import NamedTuple

from gradkernels._core.arguments import Shape, choice
from gradkernels._core.errors import invalid, named
from gradkernels._ops.resampling.problem import Axis, CpuResampling, Names, Resampling

AXES = (2, 3, 4, 5)
"""How many such an activation may have."""

FORMATS = ("NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")

FORWARD = Names("x", "y")
GRADIENT = Names("grad_output", "dx", "x", f"with {named('x')}'s batch and channels")


class Activation(NamedTuple):
    """A shape, taken apart."""

    batch: Shape
    channels: int
    channel_axis_last: bool
    spatial: Shape

    @staticmethod
    def of(name: str, shape: Shape, data_format: str | None) -> "Activation":
        """With no format, the shape is (N, C, ...). A format tells the rank, so N may be absent."""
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
        return Activation(batch, channels, last, spatial)

    def size_in(self, gradient: Shape, data_format: str | None) -> Shape:
        """The spatial size of a result, from the shape of its gradient."""
        if len(gradient) != (axes := len(self.batch) + 1 + len(self.spatial)):
            raise invalid("grad_output", gradient, f"have {axes} axes, like {named('x')}")
        return Activation.of("grad_output", gradient, data_format).spatial

    def resampled(self, names: Names, axes: Iterable[Axis]) -> Resampling:
        """The problem, for the CPU alone, that has this as the forward's input."""
        return CpuResampling(names, self.batch, self.channels, self.channel_axis_last, tuple(axes))
