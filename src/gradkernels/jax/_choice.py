"""Choosing between the kernels and JAX's own function, as a call is traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradkernels._core.arrays import Array
from gradkernels._core.dtypes import KERNEL_TYPES
from gradkernels._core.errors import DeclinedError
from gradkernels.jax._pair import paired

_TYPES = [dtype.numpy for dtype in KERNEL_TYPES]


def check_worth(work: float, least: float) -> None:
    """Decline a call that is too small to repay the cost of XLA's callback into Python."""
    if work < least:
        raise DeclinedError("it is too small")


def _frozen(value: Any) -> Any:
    """Lists and arrays as tuples, which can be a key of `jit`'s cache."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _chosen(ours: Any, own: Any, options: tuple[Any, ...], *arrays: Array | None) -> Array:
    """The call as a pair of programs. The `jit` caches it and its derivatives for eager calls."""
    leaves, structure = jax.tree.flatten(arrays)

    def by_jax(*given: Array) -> list[Array]:
        return [own(*jax.tree.unflatten(structure, given), *options)]

    def by_kernels(*given: Array) -> list[Array]:
        (wanted,) = jax.eval_shape(by_jax, *given)
        if any(it.dtype not in _TYPES for it in (wanted, *given)):
            raise DeclinedError("the kernels have no such type")
        return [ours(wanted, *jax.tree.unflatten(structure, given), *options)]

    return paired(by_kernels, by_jax, *leaves)[0]


def either(
    ours: Callable[..., Array],
    own: Callable[..., jax.Array],
    arrays: tuple[Any, ...],
    *options: Any,
) -> jax.Array:
    """`own(*arrays, *options)`, by the kernels where that is possible and faster.

    `ours` gets the result's shape and type before the same arguments, and may decline.
    """
    try:
        hash(frozen := _frozen(options))
    except TypeError:  # An option is one of JAX's arrays.
        return own(*arrays, *options)
    result: jax.Array = _chosen(ours, own, frozen, *arrays)
    return result
