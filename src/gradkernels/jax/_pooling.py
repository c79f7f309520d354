"""Flax's average and max pooling in terms of the library's operators."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.interpreters import ad

import gradkernels
from gradkernels._core.arrays import Array
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid
from gradkernels._ops.resampling.maxima.operators import _max_pool_lookup
from gradkernels.jax._choice import check_worth, either
from gradkernels.jax._primitives import FORWARD_RULES, apply

Padding = str | Sequence[tuple[int, int]]

_LEAST_FOR_AVERAGES, _LEAST_FOR_MAXIMA = 1_000_000, 250_000
"""The fewest elements, in all windows together, that are worth the kernels."""


def _reduced(
    x: Array, start: float, combine: Any, window: Any, strides: Any, padding: Any
) -> Array:
    """Each window of x, combined by JAX's own `reduce_window`."""
    if (outer := x.ndim - len(window) - 1) < 0:
        raise invalid("window_shape", window, f"leave an axis of {x.shape} for the features")

    def everywhere(spatial: Any, other: Any) -> tuple[Any, ...]:
        return (*[other] * outer, *spatial, other)

    pads = padding if isinstance(padding, str) else everywhere(padding, (0, 0))
    steps = everywhere(strides or [1] * len(window), 1)
    return lax.reduce_window(x, start, combine, everywhere(window, 1), steps, pads)


def _own_average(x: Array, window: Any, strides: Any, padding: Any, counts_padding: bool) -> Array:
    sums = _reduced(x, 0.0, lax.add, window, strides, padding)
    if counts_padding:
        return sums / math.prod(window)
    cells = jnp.ones((*[1] * (x.ndim - len(window) - 1), *x.shape[-len(window) - 1 : -1], 1))
    return sums / _reduced(cells, 0.0, lax.add, window, strides, padding)


def _own_maximum(x: Array, *window: Any) -> Array:
    return _reduced(x, -math.inf, lax.max, *window)


def _pooled(
    pool: Callable[..., Array], fill: float | None, wanted: Any, x: Array, *options: Any
) -> Array:
    """x, pooled by one of the library's 3D operators to the shape and type of `wanted`.

    Their padding is the same at both ends, but `ceil_mode` can add a last window. Where that is not
    enough, x is first padded with `fill`, if there is a value that would do.
    """
    (window, strides, padding), rank = options, len(options[0])
    if not 1 <= rank <= 3:
        raise DeclinedError("the kernels pool one to three axes")
    sizes, strides, ones = x.shape[-rank - 1 : -1], strides or (1,) * rank, (1,) * (3 - rank)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(sizes, window, strides, padding)
    pads = [(0, 0)] * len(ones) + [(int(before), int(after)) for before, after in padding]
    x = x.reshape(-1, *ones, *sizes, x.shape[-1]).astype(wanted.dtype)
    pool = functools.partial(
        pool, kernel_size=(*ones, *window), stride=(*ones, *strides), data_format="NDHWC"
    )
    for rounds_up in (False, True) if np.min(pads) >= 0 else ():
        attempt = functools.partial(pool, padding=tuple(it[0] for it in pads), ceil_mode=rounds_up)
        with contextlib.suppress(InvalidArgumentError):
            if jax.eval_shape(attempt, x=x).shape[-rank - 1 :] == wanted.shape[-rank - 1 :]:
                return attempt(x=x).reshape(wanted.shape)
    if fill is None:
        raise DeclinedError("the kernels have no such padding")
    config = [(*pair, 0) for pair in [(0, 0), *pads, (0, 0)]]
    return pool(x=lax.pad(x, np.array(fill, x.dtype), config)).reshape(wanted.shape)


def _average(wanted: Any, x: Array, window: Any, strides: Any, padding: Any, counts: bool) -> Array:
    counting = {"count_include_pad": False, "divisor_override": math.prod(window) * bool(counts)}
    pool = functools.partial(apply, gradkernels.avg_pool3d, **counting)
    is_whole = x.shape[-len(window) - 1 : -1] == window  # XLA makes that a plain sum.
    check_worth(0 if is_whole else wanted.size * math.prod(window), _LEAST_FOR_AVERAGES)
    return _pooled(pool, 0 if counts else None, wanted, x, window, strides, padding)


def _maximum(wanted: Any, x: Array, *window: Any) -> Array:
    check_worth(wanted.size * math.prod(window[0]), _LEAST_FOR_MAXIMA)
    return _pooled(functools.partial(apply, gradkernels.max_pool), -math.inf, wanted, x, *window)


def _max_pool_jvp(x: Array, tangent: Array, return_indices: bool = False, **window: Any) -> Any:
    """Max pooling's forward derivative, which reads the tangent at the maxima's indices."""
    y, indices = apply(gradkernels.max_pool, x=x, return_indices=True, **window)
    dy = apply(_max_pool_lookup, x=tangent, indices=indices, **window)
    none = ad.Zero(jax.typeof(indices).to_tangent_aval())
    return ([y, indices], [dy, none]) if return_indices else ([y], [dy])


FORWARD_RULES[gradkernels.max_pool] = _max_pool_jvp


def avg_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """Average over windows as Flax's `avg_pool` does: any batch axes, the window's, then features.

    Raises:
        TypeError, ValueError: The window, strides or padding do not fit `inputs`.

    Example:
        >>> import jax.numpy as jnp
        >>> avg_pool(jnp.ones((2, 16, 16, 16, 32)), (2, 2, 2), (2, 2, 2)).shape
        (2, 8, 8, 8, 32)
    """
    options = window_shape, strides, padding, count_include_pad
    return either(_average, _own_average, (inputs,), *options)


def max_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
) -> jax.Array:
    """Take each window's maximum as Flax's `max_pool` does. The first of equal ones wins.

    Raises:
        TypeError, ValueError: The window, strides or padding do not fit `inputs`.

    Example:
        >>> import jax.numpy as jnp
        >>> max_pool(jnp.ones((2, 64, 64, 32)), (3, 3), (2, 2), "SAME").shape
        (2, 32, 32, 32)
    """
    return either(_maximum, _own_maximum, (inputs,), window_shape, strides, padding)
