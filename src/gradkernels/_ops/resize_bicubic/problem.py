"""The bicubic resizing problem, forward or backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.errors import invalid, named
from gradkernels._core.plan import BackEnd, Implementation
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Resizing(Problem):
    """Sizes are the forward's in both directions: `input` is the original image's."""

    backward: bool
    batch: int
    channels: int
    channel_axis_last: bool
    input: Shape
    output: Shape
    align_corners: bool
    scales: tuple[float | None, ...]
    """For each axis, None where the sizes set the scale."""
    antialias: bool

    def _port(self, name: str, spatial: Shape, **details: Any) -> Port:
        if self.channel_axis_last:
            return Port(name, (self.batch, *spatial, self.channels), 3, **details)
        return Port(name, (self.batch, self.channels, *spatial), 1, **details)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        if not self.backward:
            return (self._port("image", self.input),)
        why = f"with {named('original_image')}'s batch and channels"
        return (
            self._port("grads", self.output, why=why),
            self._port("original_image", self.input, read=False),
        )

    @cached_property
    def results(self) -> Sequence[Port]:
        if self.backward:
            return (self._port("the gradient", self.input),)
        return (self._port("the resized image", self.output),)

    def implementations(self) -> Sequence[Implementation[Any]]:
        from gradkernels._ops.resize_bicubic.cpu import IMPLEMENTATIONS

        return IMPLEMENTATIONS

    def gpu(self) -> BackEnd:
        from gradkernels._ops.resize_bicubic.gpu import BACK_END

        return BACK_END


def image_size(name: str, shape: Shape, data_format: str) -> Shape:
    """The height and width of argument `name`."""
    if len(shape) != 4:
        raise invalid(name, shape, f"have the 4 axes {data_format}")
    size = shape[1:3] if data_format == "NHWC" else shape[2:]
    if size[0] == 0 or size[1] == 0:
        raise invalid(name, shape, "have a height and width of at least 1")
    return size


@remembered
def resizing(
    backward: bool,
    shape: Shape,
    size: Shape,
    data_format: str,
    align_corners: bool,
    scales: tuple[float | None, ...],
    antialias: bool,
) -> Resizing:
    """Validate the resizing of an image of `shape` to `size`."""
    original = image_size("original_image" if backward else "image", shape, data_format)
    last = data_format == "NHWC"
    channels = shape[3 if last else 1]
    scales = (None, None) if align_corners else scales
    return Resizing(
        backward, shape[0], channels, last, original, size, align_corners, scales, antialias
    )
