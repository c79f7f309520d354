"""Random valid layers that take about a millisecond, with data whose sums do not cancel."""

import numpy as np

from tests.support.data import LAYOUTS, TYPES
from tests.support.layers import Conv, Norm, Pool, Resize


def positive(rng, shape):
    return rng.uniform(0.5, 1.5, shape)


def _some(rng, count, low, high):
    return tuple(rng.randint(low, high) for _ in range(count))


def conv(rng, even_pads=False):
    kernel, pads = _some(rng, 3, 1, 3), _some(rng, 6, 0, 2)
    strides, dilations = (_some(rng, 3, 1, rng.choice([1, 1, 3])) for _ in range(2))
    sizes = [(k - 1) * d + rng.randint(1, 4) for k, d in zip(kernel, dilations, strict=True)]
    groups = rng.choice([1, 1, 2])
    inputs, outputs = (groups * rng.choice([1, 2, 3, 17]) for _ in range(2))
    pads = tuple(pads[i // 2] for i in range(6)) if even_pads else pads
    return Conv(
        (rng.randint(1, 2), inputs, *sizes), outputs, kernel, strides, pads, dilations, groups
    )


def pool(rng, axes):
    kernel = _some(rng, axes, 1, 3)
    x = (*_some(rng, rng.choice([0, 1, 1]), 1, 2), rng.choice([1, 3, 17]), *_some(rng, axes, 3, 6))
    stride = rng.choice([kernel, _some(rng, axes, 1, 3)])
    padding = tuple(rng.randint(0, size // 2) for size in kernel)
    flags = rng.random() < 0.5, rng.random() < 0.5
    return Pool(x, kernel, stride, padding, *flags, rng.choice([None, None, 3]))


def resize(rng):
    x = (rng.randint(1, 2), rng.choice([1, 3, 17]), *_some(rng, 2, 1, 7))
    return Resize(x, _some(rng, 2, 1, 7), rng.random() < 0.3, None, rng.random() < 0.4)


def norm(rng):
    groups = rng.randint(1, 3)
    x = (rng.randint(1, 2), groups * rng.randint(6, 9), *_some(rng, rng.randint(0, 3), 2, 3))
    return Norm(x, groups, rng.choice([1.0, 1.702]), rng.random() < 0.8)


OPERATORS = {
    "conv3d": lambda rng: conv(rng).forward,
    "conv3d_backprop_filter": lambda rng: conv(rng).filter_gradient,
    "conv3d_backprop_input": lambda rng: conv(rng).input_gradient,
    "avg_pool2d": lambda rng: pool(rng, 2).forward,
    "avg_pool2d_grad": lambda rng: pool(rng, 2).gradient,
    "avg_pool3d": lambda rng: pool(rng, 3).forward,
    "avg_pool3d_grad": lambda rng: pool(rng, 3).gradient,
    "resize_bicubic": lambda rng: resize(rng).forward,
    "resize_bicubic_grad": lambda rng: resize(rng).gradient,
    "group_norm_swish": lambda rng: norm(rng).forward,
    "group_norm_swish_grad": lambda rng: norm(rng).gradient,
}


def case(rng, operator):
    """Mostly in float32, since each other type compiles anew."""
    dtype = rng.choice(TYPES) if rng.random() < 0.2 else np.dtype(np.float32)
    fills = {"dy": positive} if "norm" in operator else {"all": positive}
    return OPERATORS[operator](rng)(dtype, rng.choice(LAYOUTS), **fills)
