"""Calls of any size whose answers are known, because they are small calls stretched.

A layer's *twin* is the same layer on a short volume, whose activations are zero but for a block in
each corner. Stretching puts more zeros, as untouched pages, in the middle of each axis. So the
corners of a result are the twin's, which the reference computes, and all between them is alike.
"""

import math
from functools import cached_property

import numpy as np

import gradkernels as gk
from gradkernels._core import signature
from gradkernels._core.arrays import prefer_huge_pages
from tests.safety.layers import Maxima, Normalised, Padded, Plain, Transposed, directions, takes
from tests.support import storage
from tests.support.checks import assert_accurate, summary
from tests.support.data import activation_axes, widened
from tests.support.layers import Conv, Norm, Pool, Resize
from tests.support.resampling import Resampled

_SIDE = 24
"""A twin's, along each spatial axis. A layer's are multiples of 12, so windows end alike."""

_CHUNK = 1 << 23
"""Elements that are compared at a time."""


def _same(x, kernel, **more):
    pads = tuple(size // 2 for size in kernel for _ in range(2))
    ones = (1,) * len(kernel)
    return Conv(x, x[1], kernel, **{"strides": ones, "pads": pads, "dilations": ones} | more)


def _both_ways(x):
    """The first axis is halved and the last doubled, so both arrays are as large."""
    return x[2] // 2, *x[3:-1], 2 * x[-1]


LAYERS = {
    "conv3d": (3, lambda x: _same(x, (1, 1, 3))),
    "conv1d": (1, lambda x: Padded(_same(x, (3,)), ("reflect",), "relu")),
    "padded conv3d": (
        3,
        lambda x: Padded(
            _same(x, (3, 3, 3), groups=x[1]), ("replicate", "reflect", "circular"), "swish"
        ),
    ),
    "transposed conv2d": (2, lambda x: Transposed(_same(x, (3, 3), strides=(2, 2)))),
    "transposed conv3d": (
        3,
        lambda x: Transposed(_same(x, (2, 2, 2), strides=(2, 2, 2), pads=(0,) * 6)),
    ),
    "plain": (3, Plain),
    "avg_pool 1": (3, lambda x: Pool(x, (1, 1, 1))),
    "avg_pool 3/1": (3, lambda x: Pool(x, (3, 3, 3), (1, 1, 1), 1)),
    "adaptive 3 to 2": (3, lambda x: Resampled(x, tuple(2 * n // 3 for n in x[2:]))),
    "bicubic": (2, lambda x: Resize(x, _both_ways(x))),
    "nearest": (2, lambda x: Resampled(x, _both_ways(x), "nearest")),
    "linear": (3, lambda x: Resampled(x, _both_ways(x), "linear")),
    "max_pool 2/2": (3, lambda x: Maxima(x, (2, 2, 2))),
    "max_pool 3/2": (3, lambda x: Maxima(x, (3, 3, 3), 2, 1)),
    "group_norm_swish": (3, lambda x: Norm(x, 1)),
    "group norm": (3, lambda x: Normalised(x, "group", "gelu", math.gcd(x[1], 2))),
    "instance norm": (3, lambda x: Normalised(x, "instance", "prelu")),
    "batch norm": (2, lambda x: Normalised(x, "batch", "relu")),
    "running norm": (2, lambda x: Normalised(x, "running", "leaky_relu")),
    "rms norm": (3, lambda x: Normalised(x, "rms", "swish")),
    "clamped_rms norm": (1, lambda x: Normalised(x, "clamped_rms")),
}
"""The number of spatial axes, and the layer for an x of any such shape."""

CALLS = [
    (name, direction)
    for name, (rank, layer_of) in LAYERS.items()
    for direction in directions(layer_of((1, 2, *[_SIDE] * rank)))
]


def _zeros(shape, dtype, layout):
    """With channels-first axes, and dense in `layout`."""
    order = activation_axes(len(shape), layout)
    array = storage.untouched([shape[axis] for axis in order], dtype)
    prefer_huge_pages(array.ctypes.data, array.nbytes)
    return array.transpose(np.argsort(order))


def _places(small, large):
    """For each axis, where the small shape's positions lie in the large one."""
    return [np.r_[: n - n // 2, m - n // 2 : m] for n, m in zip(small, large, strict=True)]


def _but_corners_zero(array, rank):
    array = array.copy()
    for axis in range(-rank, 0):
        edge = array.shape[axis] // 6
        np.moveaxis(array, axis, 0)[edge:-edge] = 0
    return array


def _first_cells(layer, windows):
    """The first cell of some windows of max pooling, which are given for each axis."""
    strides = np.broadcast_to(layer.stride or layer.kernel, len(layer.kernel))
    along = zip(np.ix_(*windows), strides, strict=True)
    starts = [np.maximum(window * stride - layer.padding, 0) for window, stride in along]
    return np.ravel_multi_index(starts, layer.x[2:])


def _is_constant_along(array, axis):
    array = np.moveaxis(array, axis, 0)
    step = max(1, _CHUNK // array[0].size)
    for start in range(1, len(array), step):
        these = array[start : start + step]
        pair = these, array[start - 1 :][: len(these)]
        bits = (it.view(f"u{array.itemsize}") for it in pair)
        if not (np.array_equal(*bits) or np.array_equal(*pair)):  # Zeros may differ in sign.
            return False
    return True


class Stretched:
    """One of `CALLS` on an x of the given shape. `layout` is that of the memory alone."""

    def __init__(self, name, direction, x, dtype, layout):
        self._rank, layer_of = LAYERS[name]
        self._layout = layout
        self._small, self._large = layer_of((*x[:2], *[_SIDE] * self._rank)), layer_of(x)
        self._shapes = {}
        for side in "x", "y":
            small, large = (getattr(it, side, it.x) for it in (self._small, self._large))
            self._shapes |= {small: large, small[2:]: large[2:]}
        if "rms" in name:
            self._shapes[self._small.x[:1] + self._small.x[2:]] = x[:1] + x[2:]

        twin = getattr(self._small, direction)(dtype)
        ports = [port.name for port in twin.activations]
        twin = twin.map(lambda array: _but_corners_zero(array, self._rank), ports)
        self._pools = "norm" in name and not ("rms" in name or "running" in name)
        if self._pools and direction == "gradient":
            twin = twin.but(mean=np.zeros_like(twin["mean"]), rstd=np.ones_like(twin["rstd"]))
        if "indices" in twin.arguments:  # A window that is torn apart must keep its winner.
            firsts = _first_cells(self._small, map(range, self._small.y[2:]))
            twin = twin.but(
                indices=firsts + _but_corners_zero(twin["indices"] - firsts, self._rank)
            )
        self._twin = twin
        self.case = twin.but(
            **{key: self._stretched(key, it) for key, it in twin.arguments.items()}
        )

    def _stretched(self, name, value):
        if isinstance(value, tuple):
            return self._shapes.get(value, value)
        if not isinstance(value, np.ndarray) or value.shape not in self._shapes:
            return value
        shape = self._shapes[value.shape]
        array = _zeros(shape, value.dtype, "first" if name == "rstd" else self._layout)
        if name == "indices":
            for depth, cells in self._among_zeros():
                array[:, :, depth] = cells
            value = self._cells(value)
        array[np.ix_(*_places(value.shape, shape))] = value
        return array

    def _cells(self, indices):
        """The twin's indices of max pooling, as the layer counts them."""
        small, large = self._small, self._large
        cells = np.unravel_index(indices, small.x[2:])
        along = zip(_places(small.x[2:], large.x[2:]), cells, strict=True)
        moved = np.ravel_multi_index([places[cell] for places, cell in along], large.x[2:])
        is_first = indices == _first_cells(small, map(range, small.y[2:]))
        return np.where(is_first, _first_cells(large, _places(small.y[2:], large.y[2:])), moved)

    def _among_zeros(self):
        """Each depth of max pooling's indices, and its winners if x were zero."""
        depths, *others = map(range, self._large.y[2:])
        return ((depth, _first_cells(self._large, [[depth], *others])[0]) for depth in depths)

    @cached_property
    def _expected(self):
        """The twin's results. Statistics are taken over more zeros than the twin has."""
        twin, results = self._twin, list(self._twin.reference())
        if not self._pools:
            return results
        given, channels = twin.arguments, self._small.x[1]
        share = math.prod(self._small.x) / math.prod(self._large.x)
        names = "activation", "slope", "slopes"
        common = {"activation": "swish"} | {key: given[key] for key in names if key in given}
        common |= {"gamma": given["gamma"], "beta": given["beta"], "kind": "batch"}
        common |= {"running_mean": np.zeros(channels), "running_variance": np.ones(channels)}
        if "dy" in given:
            arrays = given["dy"], None, None, given["x"]
            direct = gk.reference.norm_grad(*arrays, **common, eps=0)[0]
            return [direct + share * (results[0] - direct), *results[1:]]
        mean, square = results[1], results[2] ** -2 - 1e-5 + results[1] ** 2
        mean, variance = share * mean, share * square - (share * mean) ** 2
        x = widened(given["x"]).reshape(len(given["x"]), mean.shape[-1], -1)
        normalised = (x - mean[..., None]) / np.sqrt(variance[..., None] + 1e-5)
        y = gk.reference.norm(normalised.reshape(given["x"].shape), **common, eps=0)[0]
        return [y, mean, (variance + 1e-5) ** -0.5, variance][: len(results)]

    def with_outs(self, case):
        """`case`, writing into NaN, so that a missing write shows."""
        if not takes(case, "out"):
            return case
        call, outs = case.describe(), []
        for form in signature.result_forms(call.problem, call.forms()[0]):
            memory = form and storage.nans((math.prod(form.shape),), np.dtype(form.dtype.numpy))
            outs.append(form and np.ndarray(form.shape, form.dtype.numpy, memory, 0, form.strides))
        return case.writing_to(outs)

    def check(self, case, results):
        """`results` are those of `case`, one of this call's plans. They are overwritten."""
        for index, (result, wanted) in enumerate(zip(results, self._expected, strict=True)):
            context = f"result {index} of {summary(case)}"
            if wanted is None:
                assert result is None, context
                continue
            corners = np.ix_(*_places(wanted.shape, result.shape))
            if result.dtype == np.int64:
                assert_accurate(result[corners], self._cells(wanted), context=context)
                result[corners] = _first_cells(self._large, map(np.ravel, corners[2:]))
                for depth, cells in self._among_zeros():
                    assert (result[:, :, depth] == cells).all(), context
                continue
            assert_accurate(result[corners], wanted, context=context)
            if result.shape != wanted.shape:
                usual, wanted = (it[self._middle(it)].copy() for it in (result, wanted))
                assert_accurate(usual, wanted, context=context)
                result[corners] = usual
                for axis in range(-self._rank, 0):
                    assert _is_constant_along(result, axis), context
                    result = np.split(result, [1], axis)[0]

    def _middle(self, array):
        return ..., *(slice(n // 2, n // 2 + 1) for n in array.shape[-self._rank :])
