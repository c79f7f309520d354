"""Calls of every declared operator, for the rules that bind them all."""

import functools
import inspect

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core.arrays import Array
from gradkernels._core.operator import OPERATORS
from tests.support.case import Case
from tests.support.data import FLOAT32, activation_axes, make
from tests.support.layers import Conv, Norm, Pool, Resize
from tests.support.max_pooling import MaxPool

DECLARED = {operator.name: function for function, operator in OPERATORS.items()}
"""The private ones too."""


def example(name, batch, dtype=FLOAT32, layout="first", **fills):
    """The call in an operator's declaration. Without a `data_format`, only memory has a layout."""
    function = DECLARED[name]
    arguments, parameters = (
        OPERATORS[function].example(batch),
        inspect.signature(function).parameters,
    )
    arrays = [key for key in arguments if parameters[key].annotation in (Array, Array | None)]
    rank = max(len(arguments[key]) for key in arrays)
    axes = activation_axes(rank, layout if "data_format" in arguments else "first")
    if "indices" in arguments:
        fills |= {"indices": _winners(arguments)}
    for key, value in arguments.items():
        has_every_axis = isinstance(value, tuple) and len(value) == rank
        if key in arrays:
            kind = np.int64 if key == "indices" else dtype
            arguments[key] = make(key, value, kind, fills, axes if has_every_axis else None)
        elif has_every_axis or key == "data_format":
            arranged = [value[axis] for axis in axes]
            arguments[key] = tuple(arranged) if has_every_axis else "".join(arranged)
    case = Case(function, arguments)
    return case if "data_format" in arguments else case.stored(layout)


def _winners(arguments):
    """A fill with the indices that pooling random values would give."""
    x = make("pooled", arguments["x"], FLOAT32, {})
    window = {key: it for key, it in arguments.items() if key not in ("grad_output", "indices")}
    return lambda *_: gk.reference.max_pool(**window | {"x": x}, return_indices=True)[1]


def small(batch=2):
    """A function that makes a case, for each public operator's name."""
    return {
        name: functools.partial(example, name, batch) for name in DECLARED if name in gk.__all__
    }


SMALL = small()

_CONV = Conv((1, 24, 12, 22, 26), 40, pads=(1,) * 6)
_CONV_2D = Conv((1, 24, 1, 80, 86), 40, pads=(1,) * 6).of_rank(2)
_POOL_2D = Pool((1, 20, 150, 170), (3, 3), (1, 1), 1)
_POOL_3D = Pool((1, 20, 24, 40, 50), (3, 3, 3), (2, 2, 2), 1)
_MAX_POOL = MaxPool((1, 20, 12, 40, 50), (3, 3, 3), 2, 1)
_RESIZE = Resize((1, 20, 90, 110), (170, 190))
_NORM = Norm((1, 20, 150, 170), 2)

THREADED = small(batch=2000) | {
    "conv2d": _CONV_2D.forward,
    "conv2d_backprop_filter": _CONV_2D.filter_gradient,
    "conv2d_backprop_input": _CONV_2D.input_gradient,
    "conv3d": _CONV.forward,
    "conv3d_backprop_filter": _CONV.filter_gradient,
    "conv3d_backprop_input": _CONV.input_gradient,
    "avg_pool2d": _POOL_2D.forward,
    "avg_pool2d_grad": _POOL_2D.gradient,
    "avg_pool3d": _POOL_3D.forward,
    "avg_pool3d_grad": _POOL_3D.gradient,
    "max_pool": functools.partial(_MAX_POOL.forward, return_indices=False),
    "max_pool_grad": _MAX_POOL.gradient,
    "resize_bicubic": _RESIZE.forward,
    "resize_bicubic_grad": _RESIZE.gradient,
    "group_norm_swish": _NORM.forward,
    "group_norm_swish_grad": _NORM.gradient,
}
"""Large enough to be split over threads: many samples, or better still a single one."""

every_operator = pytest.mark.parametrize("operator", SMALL)
with_a_format = pytest.mark.parametrize(
    "operator", [name for name in SMALL if "data_format" in SMALL[name]().arguments]
)
