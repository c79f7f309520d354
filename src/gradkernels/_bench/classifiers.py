"""Four well-known image classifiers, whose time goes to pointwise and depthwise layers.

They have their papers' layers, and no dropout, so that two runs give the same result. The last
scale of each residual branch starts at zero, as is usual: that keeps rounding errors small.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

_Activation: TypeAlias = Callable[[], nn.Module]

_CLASSES = 1000


class _Residual(nn.Module):
    """activation(branch(x) + shortcut(x)), for a branch that ends in a weight for each channel."""

    def __init__(
        self, branch: list[Any], shortcut: list[nn.Module], activation: _Activation = nn.Identity
    ) -> None:
        super().__init__()
        nn.init.zeros_(branch[-1].weight)
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)
        self.activation = activation()

    def forward(self, x: Tensor) -> Any:
        return self.activation(self.branch(x) + self.shortcut(x))


class _Excitation(nn.Module):
    """Squeeze-and-excitation: scales each channel by a function of all channels' means."""

    def __init__(
        self, channels: int, hidden: int, activation: _Activation, gate: _Activation
    ) -> None:
        super().__init__()
        layers = nn.Conv2d(channels, hidden, 1), activation(), nn.Conv2d(hidden, channels, 1)
        self.scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers, gate())

    def forward(self, x: Tensor) -> Any:
        return x * self.scale(x)


class _Scale(nn.Module):
    """A weight for each element of the last axis."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class _OverChannels(nn.Sequential):
    """Layers that take the channels as the last axis."""

    def forward(self, input: Tensor) -> Any:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)  # type: ignore[no-untyped-call]

    @property
    def weight(self) -> Any:
        return self[-1].weight


def _normed(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    """A convolution and its batch norm."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _means() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def resnet_50() -> nn.Module:
    """ResNet-50, with the stride in the 3×3 convolutions."""
    layers, inputs = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, first_stride, blocks in (64, 1, 3), (128, 2, 4), (256, 2, 6), (512, 2, 3):
        for stride in first_stride, *[1] * (blocks - 1):
            branch = [*_normed(inputs, width), nn.ReLU(True), *_normed(width, width, 3, stride)]
            branch += nn.ReLU(True), *_normed(width, 4 * width)
            shortcut = [] if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)
            layers.append(_Residual(branch, shortcut, nn.ReLU))
            inputs = 4 * width
    return nn.Sequential(*layers, *_means(), nn.Linear(inputs, _CLASSES))


def _inverted(
    widths: tuple[int, int, int], kernel: int, stride: int, act: _Activation, *more: nn.Module
) -> nn.Module:
    """An inverted bottleneck: widen, filter each channel, apply `more` layers, and narrow."""
    inputs, wide, outputs = widths
    branch = [*_normed(inputs, wide), act()] if wide != inputs else []
    branch += *_normed(wide, wide, kernel, stride, wide), act(), *more, *_normed(wide, outputs)
    return _Residual(branch, []) if (inputs, stride) == (outputs, 1) else nn.Sequential(*branch)


def efficientnet_b0() -> nn.Module:
    """EfficientNet-B0."""
    layers, inputs = [*_normed(3, 32, 3, 2), nn.SiLU()], 32
    stages = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3)
    for outputs, kernel, first_stride, blocks in *stages, (192, 5, 2, 4), (320, 3, 1, 1):
        for stride in first_stride, *[1] * (blocks - 1):
            wide = inputs if outputs == 16 else 6 * inputs
            excitation = _Excitation(wide, inputs // 4, nn.SiLU, nn.Sigmoid)
            layers.append(_inverted((inputs, wide, outputs), kernel, stride, nn.SiLU, excitation))
            inputs = outputs
    layers += *_normed(inputs, 1280), nn.SiLU(), *_means()
    return nn.Sequential(*layers, nn.Linear(1280, _CLASSES))


_MOBILENET_BLOCKS = (
    *((16, 16, 3, 1, 0), (64, 24, 3, 2, 0), (72, 24, 3, 1, 0), (72, 40, 5, 2, 24)),
    *((120, 40, 5, 1, 32), (120, 40, 5, 1, 32), (240, 80, 3, 2, 0), (200, 80, 3, 1, 0)),
    *((184, 80, 3, 1, 0), (184, 80, 3, 1, 0), (480, 112, 3, 1, 120), (672, 112, 3, 1, 168)),
    *((672, 160, 5, 2, 168), (960, 160, 5, 1, 240), (960, 160, 5, 1, 240)),
)
"""Each block's wide and output channels, kernel, stride, and channels of any excitation."""


def mobilenet_v3() -> nn.Module:
    """MobileNetV3-Large."""
    layers, inputs = [*_normed(3, 16, 3, 2), nn.Hardswish()], 16
    for wide, outputs, kernel, stride, hidden in _MOBILENET_BLOCKS:
        more = [_Excitation(wide, hidden, nn.ReLU, nn.Hardsigmoid)] if hidden else []
        activation = nn.Hardswish if outputs > 40 else nn.ReLU
        layers.append(_inverted((inputs, wide, outputs), kernel, stride, activation, *more))
        inputs = outputs
    layers += *_normed(inputs, 960), nn.Hardswish(), *_means(), nn.Linear(960, 1280)
    return nn.Sequential(*layers, nn.Hardswish(), nn.Linear(1280, _CLASSES))


def convnext_nano() -> nn.Module:
    """ConvNeXt, with 80 to 640 channels in 14 blocks."""
    layers: list[nn.Module] = [nn.Conv2d(3, 80, 4, 4), _OverChannels(nn.LayerNorm(80))]
    for width, blocks in (80, 2), (160, 2), (320, 8), (640, 2):
        if width > 80:
            layers += _OverChannels(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)
        for _ in range(blocks):
            mixing = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            channels = _OverChannels(nn.LayerNorm(width), *mixing, _Scale(width))
            layers.append(_Residual([nn.Conv2d(width, width, 7, 1, 3, groups=width), channels], []))
    return nn.Sequential(*layers, *_means(), nn.LayerNorm(640), nn.Linear(640, _CLASSES))
