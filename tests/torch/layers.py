"""The table of operators that every way into the library is tested on."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from tests.torch.helpers import last

ACTIVATIONS = {
    None: lambda z, slope: z,
    "relu": lambda z, slope: z.relu(),
    "leaky_relu": functional.leaky_relu,
    "prelu": functional.prelu,
    "gelu": lambda z, slope: functional.gelu(z),
    "swish": lambda z, slope: z * torch.sigmoid(slope * z),
    "relu6": lambda z, slope: functional.relu6(z),
    "hardswish": lambda z, slope: functional.hardswish(z),
    "sigmoid": lambda z, slope: z.sigmoid(),
    "gelu_tanh": lambda z, slope: functional.gelu(z, approximate="tanh"),
}


def _column(vector, x):
    return vector.view(-1, *[1] * (x.ndim - 2))


_WRITTEN_OUT = {}


def _written_out(function):
    _WRITTEN_OUT[function.__name__] = function


@_written_out
def interpolate_bicubic(input, **options):
    return functional.interpolate(input, mode="bicubic", **options)


@_written_out
def group_norm_swish(input, groups, weight=None, bias=None, eps=1e-5, swish_scale=1.0):
    return ACTIVATIONS["swish"](
        functional.group_norm(input, groups, weight, bias, eps), swish_scale
    )


@_written_out
def channel_rms_norm(x, weight, bias):
    return functional.normalize(x, dim=1) * x.shape[1] ** 0.5 * _column(weight, x) + _column(
        bias, x
    )


@_written_out
def channel_layer_norm(x, weight, bias, eps=1e-6):
    weight, bias = _column(weight, x), _column(bias, x)
    u = x.mean(1, keepdim=True)
    return weight * ((x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + eps)) + bias


class Stock:
    """PyTorch's counterparts of the functions in `gradkernels.torch`."""

    def __getattr__(self, name):
        function = _WRITTEN_OUT.get(name) or getattr(functional, name)

        def activated(*arguments, activation=None, slope=None, **options):
            return ACTIVATIONS[activation](function(*arguments, **options), slope)

        return activated


STOCK = Stock()


class WanNorm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.scale = shape[0] ** 0.5
        self.gamma, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self, features):
        return functional.normalize(features, dim=1) * self.scale * self.gamma + self.bias


class ConvNeXtNorm(nn.Module):
    def __init__(self, channels, data_format="channels_first"):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.ones(channels)),
            nn.Parameter(torch.zeros(channels)),
        )
        self.eps, self.data_format, self.shape = 1e-6, data_format, (channels,)

    def forward(self, x):
        if self.data_format == "channels_last":
            return functional.layer_norm(x, self.shape, self.weight, self.bias, self.eps)
        elif self.data_format == "channels_first":  # noqa: RET505
            u = x.mean(1, keepdim=True)
            s = (x - u).pow(2).mean(1, keepdim=True)
            x = (x - u) / torch.sqrt(s + self.eps)
            x = self.weight[:, None, None] * x + self.bias[:, None, None]
        return x


class Layer(NamedTuple):
    apply: Callable
    """From `gradkernels.torch` or `STOCK`, and the tensors."""
    shapes: tuple
    modules: Callable | None = None
    """Gives the layers that compute the same with the tensors as parameters, for `fuse`."""
    is_written_out: bool = False
    """Whether PyTorch makes it of elementwise steps, which `enable` leaves alone."""

    def tensors(self, dtype=torch.float32, channels_last=False):
        tensors = [torch.randn(shape).to(dtype) for shape in self.shapes]
        return [(last(t) if channels_last else t).requires_grad_() for t in tensors]

    def ours(self, *tensors):
        return self.apply(gkt, *tensors)

    def stock(self, *tensors):
        return self.apply(STOCK, *tensors)


def _norm(apply, modules, **details):
    return Layer(apply, ((2, 6, 5, 6), (6,), (6,)), modules, **details)


def _plain(apply, shape, **details):
    return Layer(apply, (shape,), **details)


LAYERS = {
    "conv1d": Layer(
        lambda f, x, w, b: f.conv1d(x, w, b, 2, 3, 2, 2), ((2, 4, 13), (6, 2, 3), (6,))
    ),
    "conv_transpose1d": Layer(
        lambda f, x, w, b: f.conv_transpose1d(x, w, b, 2, 1, 1), ((2, 4, 9), (4, 6, 3), (6,))
    ),
    "conv2d": Layer(
        lambda f, x, w, b: f.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
        ((2, 4, 6, 7), (6, 2, 2, 3), (6,)),
    ),
    "conv_transpose2d": Layer(
        lambda f, x, w, b: f.conv_transpose2d(x, w, b, 2, (0, 1), (1, 0)),
        ((2, 4, 4, 5), (4, 6, 2, 3), (6,)),
    ),
    "conv3d": Layer(
        lambda f, x, w, b: f.conv3d(x, w, b, (1, 2, 1), (1, 1, 2), (1, 1, 2), 2),
        ((2, 4, 5, 6, 7), (6, 2, 3, 2, 3), (6,)),
    ),
    "conv_transpose3d": Layer(
        lambda f, x, w, b: f.conv_transpose3d(x, w, b, 2, (1, 0, 1), (1, 0, 0)),
        ((2, 4, 3, 4, 5), (4, 6, 3, 2, 3), (6,)),
    ),
    "avg_pool2d": _plain(lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False), (2, 3, 8, 9)),
    "avg_pool3d": _plain(lambda f, x: f.avg_pool3d(x, (2, 3, 2)), (2, 3, 4, 7, 6)),
    "adaptive_avg_pool2d": _plain(lambda f, x: f.adaptive_avg_pool2d(x, (3, 4)), (2, 3, 8, 9)),
    "adaptive_avg_pool3d": _plain(
        lambda f, x: f.adaptive_avg_pool3d(x, (3, 2, 4)), (2, 3, 4, 7, 6)
    ),
    "max_pool2d": _plain(lambda f, x: f.max_pool2d(x, 3, 2, 1), (2, 3, 8, 9)),
    "max_pool3d": _plain(lambda f, x: f.max_pool3d(x, (2, 3, 2)), (2, 3, 4, 7, 6)),
    "nearest": _plain(lambda f, x: f.interpolate(x, scale_factor=2.0), (2, 3, 5, 7)),
    "trilinear": _plain(
        lambda f, x: f.interpolate(x, (5, 6, 3), mode="trilinear"), (2, 3, 4, 3, 6)
    ),
    "bicubic": _plain(lambda f, x: f.interpolate_bicubic(x, scale_factor=1.7), (2, 3, 5, 7)),
    "antialiased": _plain(
        lambda f, x: f.interpolate_bicubic(x, size=(4, 5), antialias=True), (2, 3, 9, 11)
    ),
    "group_norm": _norm(lambda f, x, w, b: f.group_norm(x, 3, w, b), None),
    "group_norm_swish": Layer(
        lambda f, x, w, b: f.group_norm_swish(x, 3, w, b, 1e-3),
        ((2, 6, 3, 4, 5), (6,), (6,)),
        lambda: [nn.GroupNorm(3, 6, 1e-3), nn.SiLU()],
    ),
    "instance_norm": _norm(
        lambda f, x, w, b: f.instance_norm(x, None, None, w, b, activation="hardswish"),
        lambda: [nn.InstanceNorm2d(6, affine=True), nn.Hardswish()],
    ),
    "batch_norm": _norm(
        lambda f, x, w, b: f.batch_norm(x, None, None, w, b, True, activation="relu6"),
        lambda: [nn.BatchNorm2d(6, track_running_stats=False), nn.ReLU6()],
    ),
    "rms_norm": Layer(
        lambda f, x, w: f.rms_norm(x, [6], w, 1e-4, activation="sigmoid"),
        ((2, 6, 5, 6), (6,)),
        lambda: [nn.RMSNorm(6, 1e-4), nn.Sigmoid()],
    ),
    "layer_norm": Layer(
        lambda f, x, w, b: f.layer_norm(x, [5, 7], w, b, activation="gelu_tanh"),
        ((2, 6, 5, 7), (5, 7), (5, 7)),
        lambda: [nn.LayerNorm([5, 7]), nn.GELU("tanh")],
    ),
    "layer_norm of a permuted input": _norm(
        lambda f, x, w, b: f.layer_norm(x.permute(0, 2, 3, 1), [6], w, b), None
    ),
    "channel_rms_norm": _norm(
        lambda f, x, w, b: f.channel_rms_norm(x, w, b, activation="gelu"),
        lambda: [WanNorm(6, 1, 1), nn.GELU()],
        is_written_out=True,
    ),
    "channel_layer_norm": _norm(
        lambda f, x, w, b: f.channel_layer_norm(x, w, b),
        lambda: [ConvNeXtNorm(6)],
        is_written_out=True,
    ),
}

every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
