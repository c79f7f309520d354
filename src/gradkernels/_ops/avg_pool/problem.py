"""The average pooling problem, forward or backward, on two or three axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkernels._core.arguments import Shape
from gradkernels._core.caching import cached_property, remembered
from gradkernels._core.errors import invalid, named
from gradkernels._core.plan import BackEnd, Implementation
from gradkernels._core.problem import Port, Problem


@dataclass(frozen=True)
class Pooling(Problem):
    """Sizes are the forward's in both directions: `input` is x's, `output` is y's."""

    backward: bool
    batch: Shape
    """Empty where the batch axis is absent."""
    channels: int
    channel_axis_last: bool
    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    count_include_pad: bool
    divisor: int | None

    def _port(self, name: str, spatial: Shape, **details: Any) -> Port:
        inner = (*spatial, self.channels) if self.channel_axis_last else (self.channels, *spatial)
        axis = len(self.batch) + (len(spatial) if self.channel_axis_last else 0)
        return Port(name, (*self.batch, *inner), axis, len(self.batch), **details)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        if not self.backward:
            return (self._port("x", self.input),)
        x, kernel, ceil_mode = map(named, ("x", "kernel_size", "ceil_mode"))
        why = f"that of pooling {x} with this {kernel}, stride, padding and {ceil_mode}"
        return self._port("grad_output", self.output, why=why), self._port(
            "x", self.input, read=False
        )

    @cached_property
    def results(self) -> Sequence[Port]:
        return (self._port("dx", self.input) if self.backward else self._port("y", self.output),)

    def implementations(self) -> Sequence[Implementation[Any]]:
        from gradkernels._ops.avg_pool.cpu import IMPLEMENTATIONS

        return IMPLEMENTATIONS

    def gpu(self) -> BackEnd:
        from gradkernels._ops.avg_pool.gpu import BACK_END

        return BACK_END


def _windows(size: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    count = (size + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count


@remembered
def pooling(
    backward: bool,
    shape: Shape,
    data_format: str,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Pooling:
    """Validate the pooling of an x of `shape`."""
    axes = len(kernel)
    if len(shape) not in (axes + 1, axes + 2):
        raise invalid("x", shape, f"have the axes {data_format}, or all but N")
    batch, rest = shape[: -axes - 1], shape[-axes - 1 :]
    last = data_format.endswith("C")
    channels, spatial = (rest[-1], rest[:-1]) if last else (rest[0], rest[1:])
    if any(size == 0 for size in spatial):
        raise invalid("x", shape, "have no empty spatial axis")
    if any(pad > size // 2 for pad, size in zip(padding, kernel, strict=True)):
        raise invalid("padding", padding, f"be at most half of {named('kernel_size')} {kernel}")
    geometry = zip(spatial, kernel, stride, padding, strict=True)
    output = tuple(_windows(*axis, ceil_mode) for axis in geometry)
    if any(count < 1 for count in output):
        allowed = f"leave at least one window in {named('x')}'s {spatial} with padding {padding}"
        raise invalid("kernel_size", kernel, allowed)
    return Pooling(
        backward, batch, channels, last, spatial, output, kernel, stride, padding,
        count_include_pad, divisor,
    )  # fmt: skip
