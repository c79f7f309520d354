"""Layers in the library's and in PyTorch's functions, and how to compare their gradients."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate


class Stock:
    """PyTorch's counterparts of the functions in `gradkernels.torch`."""

    def __getattr__(self, name):
        return getattr(functional, name)

    def interpolate_bicubic(self, input, **options):
        return functional.interpolate(input, mode="bicubic", **options)

    def group_norm_swish(self, input, groups, weight=None, bias=None, eps=1e-5, swish_scale=1.0):
        z = functional.group_norm(input, groups, weight, bias, eps)
        return z * torch.sigmoid(swish_scale * z)


STOCK = Stock()


class Layer(NamedTuple):
    apply: Callable
    """From `gradkernels.torch` or `STOCK`, and the tensors."""
    shapes: tuple

    def tensors(self, dtype=torch.float32, channels_last=False):
        tensors = [torch.randn(shape).to(dtype) for shape in self.shapes]
        return [(last(t) if channels_last else t).requires_grad_() for t in tensors]

    def ours(self, *tensors):
        return self.apply(gkt, *tensors)

    def stock(self, *tensors):
        return self.apply(STOCK, *tensors)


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
    "avg_pool2d": Layer(lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False), ((2, 3, 8, 9),)),
    "avg_pool3d": Layer(lambda f, x: f.avg_pool3d(x, (2, 3, 2)), ((2, 3, 4, 7, 6),)),
    "bicubic": Layer(lambda f, x: f.interpolate_bicubic(x, scale_factor=1.7), ((2, 3, 5, 7),)),
    "antialiased": Layer(
        lambda f, x: f.interpolate_bicubic(x, size=(4, 5), antialias=True), ((2, 3, 9, 11),)
    ),
    "group_norm": Layer(lambda f, x, w, b: f.group_norm(x, 3, w, b), ((2, 6, 5, 7), (6,), (6,))),
    "group_norm_swish": Layer(
        lambda f, x, w, b: f.group_norm_swish(x, 3, w, b, 1e-3, 1.5), ((2, 6, 3, 4, 5), (6,), (6,))
    ),
}

every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
both_formats = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


def last(tensor):
    """Channels-last, where PyTorch has such a format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.ndim, torch.contiguous_format))


def in_float64(tensors):
    return [t.detach().double().contiguous().requires_grad_(t.requires_grad) for t in tensors]


def cotangent(y):
    """The same values in every type and layout."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(-64, 65, y.shape, generator=generator) / 32).to(y.dtype)


def step(function, tensors):
    """The result, and the gradient of each tensor that requires one."""
    y = function(*tensors)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return y, *torch.autograd.grad(y, leaves, cotangent(y))


def penalty_step(function, tensors):
    """The gradients of a gradient penalty."""
    y = function(*tensors)
    gradients = torch.autograd.grad((y * y * cotangent(y)).sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)


def assert_matches_float64(results, layer, tensors, run=step, **options):
    assert_all_accurate(results, run(layer.stock, in_float64(tensors)), **options)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
