"""Choosing between the kernels and JAX's own function, as a call is traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import KERNEL_TYPES
from gradkernels._core.errors import DeclinedError, InvalidArgumentError

_TYPES = [dtype.numpy for dtype in KERNEL_TYPES]


def check_worth(work: float, least: float) -> None:
    """Decline a call that would not repay the way from XLA through Python."""
    if work < least:
        raise DeclinedError("it is too small")


def _frozen(value: Any) -> Any:
    """Lists and arrays as tuples, which can be a key of `jit`'s cache."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _is_plain(array: Any) -> bool:
    """Of a type that the kernels take and a known size, and not cut up by an explicit sharding."""
    kind = jax.typeof(array)
    is_sized = all(isinstance(size, int) and size > 0 for size in kind.shape)
    return is_sized and kind.dtype in _TYPES and not any(kind.sharding.spec)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _chosen(ours: Any, own: Any, options: tuple[Any, ...], *arrays: Array) -> Array:
    def by_jax(*given: Array) -> Array:
        return own(*given, *options)

    def by_kernels(*given: Array) -> Array:
        return ours(wanted, *given, *options)

    wanted = jax.eval_shape(by_jax, *arrays)  # That refuses what JAX refuses, in its words.
    if wanted.weak_type or not all(map(_is_plain, jax.tree.leaves([wanted, arrays]))):
        return by_jax(*arrays)
    try:
        jax.eval_shape(by_kernels, *arrays)
    except (DeclinedError, InvalidArgumentError):
        return by_jax(*arrays)
    return lax.platform_dependent(*arrays, cpu=by_kernels, default=by_jax)


def either(
    ours: Callable[..., Array], own: Callable[..., Array], arrays: tuple[Any, ...], *options: Any
) -> Any:
    """`own(*arrays, *options)`, by the kernels where that is possible and faster.

    `ours` gets the result's shape and type before the same arguments, and may decline.
    """
    try:
        hash(frozen := _frozen(options))
    except TypeError:  # An option is one of JAX's arrays.
        return own(*arrays, *options)
    return _chosen(ours, own, frozen, *arrays)
