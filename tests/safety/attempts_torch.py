"""Attempts at the functions of `gradkernels.torch`."""

import numpy as np
import torch
from torch.nn import functional

import gradkernels as gk
import gradkernels.torch as gkt
from tests.safety import tiny
from tests.safety.attempts import MOST_ELEMENTS, PLANNED, REFUSED, RIGHT, outcome, spoiled
from tests.support.checks import assert_accurate
from tests.support.data import to_torch


def _convolution(rng, transposed):
    layer = tiny.conv(rng, even_pads=True)
    x, w, bias = layer.forward(all=tiny.positive).arrays.values()
    window = {"stride": layer.strides, "padding": layer.pads[::2], "dilation": layer.dilations}
    if transposed:
        x, bias = np.ones(layer.y, np.float32), np.ones(layer.x[1], np.float32)
        window["output_padding"] = (0, 0, 0)
    return {"input": x, "weight": w, "bias": bias, "groups": layer.groups} | window


def _pooling(rng, axes):
    arguments = dict(tiny.pool(rng, axes).forward(all=tiny.positive).arguments)
    del arguments["data_format"]
    return {"input": arguments.pop("x")} | arguments


def _resizing(rng):
    case = tiny.resize(rng).forward(all=tiny.positive)
    size = rng.choice([{"size": case["size"]}, {"scale_factor": 1.5}])
    return {"input": case["image"], "antialias": case["antialias"], "align_corners": False} | size


def _norm(rng, **more):
    layer = tiny.norm(rng)
    x, weight, bias = layer.forward().arrays.values()
    return {
        "input": x,
        "num_groups": layer.groups,
        "weight": weight,
        "bias": bias,
        "eps": 1e-5,
    } | more


def _interpolated(input, size=None, scale_factor=None, align_corners=False, antialias=False):
    """PyTorch copies an axis whose size does not change, so it is no oracle for this."""
    scales = None if scale_factor is None else np.broadcast_to(scale_factor, 2).tolist()
    size = [int(n * scales[0]) for n in input.shape[2:]] if scales else np.broadcast_to(size, 2)
    return gk.reference.resize_bicubic(
        input, size, bool(align_corners), scales, antialias=antialias
    )


def _normalised(input, num_groups, weight, bias, eps, swish_scale=None):
    z = functional.group_norm(input.contiguous(), num_groups, weight, bias, eps)
    return z if swish_scale is None else z * torch.sigmoid(float(swish_scale) * z)


def _convolved(input, weight, bias, groups, stride, padding, dilation):
    stride, padding, dilation = (
        np.broadcast_to(v, 3).tolist() for v in (stride, padding, dilation)
    )
    window = (1, 1, *stride), np.repeat(padding, 2), (1, 1, *dilation), groups, "NCDHW"
    y = gk.reference.conv3d(
        input.reshape(-1, *input.shape[-4:]) if input.ndim == 4 else input,
        weight,
        *window,
        bias=bias,
    )
    return y if input.ndim == 5 else y[0]


_FUNCTIONS = {
    "conv3d": (lambda rng: _convolution(rng, False), _convolved),
    "conv_transpose3d": (lambda rng: _convolution(rng, True), functional.conv_transpose3d),
    "avg_pool2d": (
        lambda rng: _pooling(rng, 2),
        lambda input, **a: gk.reference.avg_pool2d(input, **a),
    ),
    "avg_pool3d": (
        lambda rng: _pooling(rng, 3),
        lambda input, **a: gk.reference.avg_pool3d(input, **a),
    ),
    "interpolate_bicubic": (_resizing, _interpolated),
    "group_norm": (_norm, _normalised),
    "group_norm_swish": (lambda rng: _norm(rng, swish_scale=1.0), _normalised),
}


def _plain(value):
    """As PyTorch's own functions take it, and in float64."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def torch_function(rng, name, log):
    """float64 inputs and a negative eps are left to PyTorch, whose errors are its own."""
    make, oracle = _FUNCTIONS[name]
    valid = {n: to_torch(v) if isinstance(v, np.ndarray) else v for n, v in make(rng).items()}
    log["valid"] = valid
    arguments, is_invalid = spoiled(rng, valid, log)
    eps, dtype = arguments.get("eps"), getattr(arguments["input"], "dtype", None)
    if dtype is torch.float64 or (isinstance(eps, (int, float)) and eps < 0):
        arguments, is_invalid = valid, False
    result = outcome(getattr(gkt, name), arguments, is_invalid, ["size"])
    if isinstance(result, Exception):
        return REFUSED
    if result.is_meta or max(result.numel(), *result.shape) > MOST_ELEMENTS:
        return PLANNED
    assert_accurate(result, oracle(**{key: _plain(value) for key, value in arguments.items()}))
    return RIGHT


ATTEMPTS = {f"torch.{name}": (torch_function, name) for name in _FUNCTIONS}
