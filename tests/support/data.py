"""Types, layouts and seeded test data."""

import zlib

import ml_dtypes
import numpy as np
import torch

from gradkernels import hifloat8

FLOAT64 = np.dtype(np.float64)
FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HIFLOAT8 = "hifloat8"
TYPES = (FLOAT32, FLOAT16, BFLOAT16)
HALF_TYPES = (FLOAT16, BFLOAT16)

LAYOUTS = ("first", "last")

EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65)
"""Sizes at and around each vector width, and the multiples of it that tiles use."""


def normal(mean=0.0, deviation=1.0):
    """A fill: a function from a generator and a shape to values."""
    return lambda rng, shape: mean + deviation * rng.standard_normal(shape, np.float32)


def constant(value):
    return lambda rng, shape: np.full(shape, value, np.float64)


def small_integers(rng, shape):
    """Exact in every type, HiFloat8 too, with sums that float32 holds exactly."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def rectified(rng, shape):
    """Non-negative, as after a ReLU."""
    return np.maximum(rng.standard_normal(shape, np.float32), 0)


def with_value(index, value, fill=None):
    """`fill`, by default the standard normal, but for `value` at a channels-first `index`."""

    def filled(rng, shape):
        values = (fill or normal())(rng, shape)
        values[index] = value
        return values

    return filled


def make(name, shape, dtype, fills, axes=None):
    """The array for argument `name`: the same values on every call, in any type and layout.

    `fills` maps names to fills, with "all" for the rest. The axes of `shape` are transposed to
    `axes`, and the result is C-contiguous.
    """
    fill = fills.get(name) or fills.get("all") or normal()
    values = fill(np.random.default_rng([zlib.crc32(name.encode()), *shape]), shape)
    values = np.ascontiguousarray(values if axes is None else values.transpose(axes))
    return hifloat8.encode(values) if dtype is HIFLOAT8 else values.astype(dtype)


def activation_axes(rank, layout, batch_axes=1):
    """The transposition from channels-first to `layout`."""
    axes = list(range(rank))
    if layout == "last":
        axes.append(axes.pop(batch_axes))
    return axes


def to_torch(array):
    """A tensor on the same memory."""
    if isinstance(array, hifloat8.Array):
        return hifloat8.from_bits(torch.from_numpy(hifloat8.to_bits(array)))
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(array):
    """A NumPy array on the same memory."""
    if not isinstance(array, torch.Tensor):
        return array
    if array.dtype == torch.bfloat16:
        return array.detach().view(torch.int16).numpy().view(BFLOAT16)
    return array.detach().numpy()


def widened(array):
    """The values in float64."""
    with np.errstate(invalid="ignore"):
        return np.asarray(to_numpy(array), np.float64)
