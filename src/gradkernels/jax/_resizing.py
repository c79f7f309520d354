"""`jax.image.resize` in terms of `gradkernels.resize`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.image import ResizeMethod

import gradkernels
from gradkernels._core.arrays import Array
from gradkernels._core.errors import DeclinedError
from gradkernels.jax._choice import check_worth, either
from gradkernels.jax._primitives import apply

_LEAST_ELEMENTS, _LEAST_IF_NEAREST = 300_000, 1_000_000
"""The fewest elements, of the input and the result together, that are worth the kernels."""

_EXACT_PRODUCT = 1 << 21
"""The product of an axis's two sizes below which float32 finds the nearest input, but for ties."""


def _rounds_alike(size: int, count: int) -> bool:
    """Whether XLA picks the same nearest inputs: no sample lies midway, where rounding decides."""
    has_tie = not ((2 * np.arange(count) + 1) * size % (2 * count)).all()
    return size * count < _EXACT_PRODUCT and not has_tie


def _mode(method: Any, antialias: bool, axes: list[tuple[int, int]]) -> tuple[str, bool]:
    """`gradkernels.resize`'s `mode` and `antialias`. Its antialiased cubic is JAX's cubic."""
    name = (ResizeMethod.from_string(method) if isinstance(method, str) else method).name
    shrinks = any(count < size for size, count in axes)
    if name == "NEAREST" and all(_rounds_alike(*axis) for axis in axes):
        return "nearest-exact", False
    if name == "LINEAR":
        return "linear", antialias and shrinks
    if name == "CUBIC_PYTORCH":
        return "cubic", antialias
    if name == "CUBIC" and (antialias or not shrinks):
        return "cubic", True
    raise DeclinedError("the kernels have no such method")


def _by_kernels(wanted: Any, image: Array, _: Any, method: Any, antialias: bool, __: Any) -> Array:
    """Resize, with the axes before those that change as batch, and those after as channels."""
    changed = np.flatnonzero(np.not_equal(image.shape, wanted.shape))
    if not (changed.size and np.ptp(changed) < 3):
        raise DeclinedError("the kernels resize one to three neighbouring axes")
    start, stop = changed[0], changed[-1] + 1
    before, size = image.shape[start:stop], wanted.shape[start:stop]
    outer, inner = math.prod(image.shape[:start]), math.prod(image.shape[stop:])
    letters = {1: "L", 2: "HW", 3: "DHW"}[len(size)]
    data_format = f"N{letters}C" if inner > 1 else f"NC{letters}"
    x = image.reshape((outer, *before, inner) if inner > 1 else (1, outer, *before))
    mode, smooths = _mode(method, bool(antialias), list(zip(before, size, strict=True)))
    least = _LEAST_IF_NEAREST if "nearest" in mode else _LEAST_ELEMENTS
    check_worth(image.size + wanted.size, least)
    options = {"mode": mode, "antialias": smooths, "data_format": data_format}
    y = apply(gradkernels.resize, x=x, size=size, **options)
    return y.reshape(wanted.shape).astype(wanted.dtype)


def resize(
    image: jax.Array,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = lax.Precision.HIGHEST,
) -> jax.Array:
    """Resize as `jax.image.resize` does, with its arguments and its values.

    Raises:
        ValueError: JAX's own, for arguments that it refuses.

    Example:
        >>> import jax.numpy as jnp
        >>> resize(jnp.ones((2, 32, 32, 64)), (2, 64, 64, 64), "cubic").shape
        (2, 64, 64, 64)
    """
    options = shape, method, antialias, precision
    return either(_by_kernels, jax.image.resize, (image,), *options)
