"""The suites for `gradkernels.jax`, with channels last. Listing them does not import JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gradkernels._bench.cases import Suite
from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType


class Job(NamedTuple):
    """A function whose jitted value and gradient are timed."""

    function: Callable[..., Any] | None
    """Takes `gradkernels.jax` or its stock counterpart, then the arrays. None for the U-Net."""
    shapes: tuple[Shape, ...]
    """The shapes of the arrays, the input's first."""


def _conv(x: Shape, outputs: int, taps: Shape, stride: int = 1, groups: int = 1) -> Job:
    letters = "DHW"[-len(taps) :]
    options = {
        "window_strides": (stride,) * len(taps),
        "padding": "SAME",
        "dimension_numbers": (f"N{letters}C", f"{letters}IO", f"N{letters}C"),
        "feature_group_count": groups,
    }
    shapes = x, (*taps, x[-1] // groups, outputs)
    return Job(lambda library, *arrays: library.conv_general_dilated(*arrays, **options), shapes)


def _call(name: str, x: Shape, *options: Any) -> Job:
    return Job(lambda library, x: getattr(library, name)(x, *options), (x,))


def _norm(name: str, x: Shape, groups: int) -> Job:
    shapes = x, x[-1:], x[-1:]
    return Job(lambda library, x, *rest: getattr(library, name)(x, groups, *rest), shapes)


_CUBE, _HALVING = (3, 3, 3), [(2, 2, 2)] * 2

_CONV_3D = {
    "nnU-Net 64": _conv((1, 24, 24, 24, 64), 64, _CUBE),
    "nnU-Net 32": _conv((1, 32, 32, 32, 32), 32, _CUBE),
    "SegResNet 16": _conv((1, 32, 48, 48, 16), 16, _CUBE),
    "video VAE 128": _conv((1, 5, 32, 32, 128), 128, _CUBE),
    "diffusion 256": _conv((1, 10, 14, 10, 256), 256, _CUBE),
    "stride 2": _conv((2, 32, 32, 32, 32), 64, _CUBE, 2),
    "1 input channel": _conv((2, 48, 48, 48, 1), 32, _CUBE),
}

_OTHERS = {
    "pointwise 3D": _conv((2, 24, 24, 24, 128), 64, (1, 1, 1)),
    "ResNet 64": _conv((4, 56, 56, 64), 64, (3, 3)),
    "ResNet pointwise": _conv((4, 56, 56, 256), 64, (1, 1)),
    "depthwise": _conv((2, 28, 28, 96), 96, (7, 7), groups=96),
    "depthwise 1D": _conv((4, 400, 256), 256, (31,), groups=256),
    "cubic x2": _call("resize", (4, 64, 64, 64), (4, 128, 128, 64), "cubic"),
    "cubic RGB": _call("resize", (8, 512, 512, 3), (8, 224, 224, 3), "cubic"),
    "trilinear x2": _call("resize", (1, 24, 24, 24, 32), (1, 48, 48, 48, 32), "linear"),
    "nearest x2": _call("resize", (1, 64, 64, 256), (1, 128, 128, 256), "nearest"),
    "average 2/2": _call("avg_pool", (2, 24, 24, 24, 128), *_HALVING),
    "max 2/2": _call("max_pool", (1, 48, 48, 48, 32), *_HALVING),
    "max 3/2": _call("max_pool", (4, 112, 112, 64), (3, 3), (2, 2), "SAME"),
    "GroupNorm": _norm("group_norm", (1, 48, 48, 48, 32), 8),
    "GroupNorm+Swish": _norm("group_norm_swish", (2, 64, 64, 320), 32),
}

_UNET = {"U-Net 3D": Job(None, ((2, 32, 32, 32, 1),))}

_suite = partial(Suite, by_default=False, direction="step", dtypes=(DType.FLOAT32,))

JAX_SUITES = {
    "jax-conv3d": _suite("JAX: 3D convolutions", _CONV_3D),
    "jax-others": _suite("JAX: the other functions", _OTHERS),
    "jax-unet": _suite("JAX: a step of a Flax 3D U-Net", _UNET),
}
