"""GroupNorm with or without Swish, on channels-last arrays."""

from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

import gradkernels
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.operator import describer
from gradkernels._core.signature import check_shapes
from gradkernels.jax._choice import check_worth, either
from gradkernels.jax._primitives import apply

_LEAST_ELEMENTS = 250_000


def _arguments(x: Array, gamma: Any, beta: Any, *options: Any) -> dict[str, Any]:
    """The arguments for the operator `group_norm_swish`."""
    names = "num_groups", "eps", "swish_scale", "activate"
    arrays = {"x": x, "gamma": gamma, "beta": beta}
    return arrays | dict(zip(names, options, strict=True)) | {"data_format": "NHWC"}


def _blank(array: Any) -> NumpyArray:
    """Zeros of an array's shape that take no memory. A symbolic size counts as 1."""
    return np.broadcast_to(np.float32(0), [n if isinstance(n, int) else 1 for n in np.shape(array)])


def _own(x: Array, scale: Any, bias: Any, *options: Any) -> Array:
    """GroupNorm in JAX's own operations, once the operator has checked the arguments."""
    groups, epsilon, swish_scale, activate = options
    known = [0.0 if isinstance(it, jax.Array) else it for it in (epsilon, swish_scale)]
    given = _arguments(*jax.tree.map(_blank, (x, scale, bias)), groups, *known, activate)
    call = describer(gradkernels.group_norm_swish)(**given)
    check_shapes(call.problem, *call.forms())
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        dtype, axes = jnp.result_type(x, float), (*range(1, x.ndim - 1), x.ndim)
        wide = jnp.asarray(x, jnp.promote_types(dtype, np.float32))
        grouped = wide.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
        centred = grouped - grouped.mean(axes, keepdims=True)
        z = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)
        z = z.reshape(x.shape) * (1 if scale is None else scale) + (0 if bias is None else bias)
        return (z * jax.nn.sigmoid(swish_scale * z) if activate else z).astype(dtype)


def _by_kernels(_: Any, x: Array, scale: Any, bias: Any, *options: Any) -> Array:
    check_worth(x.size, _LEAST_ELEMENTS)
    parameters = jax.tree.map(lambda it: it.astype(np.float32), (scale, bias))
    return apply(gradkernels.group_norm_swish, **_arguments(x, *parameters, *options))[0]


def group_norm(
    x: jax.Array,
    num_groups: int,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    epsilon: float = 1e-6,
) -> jax.Array:
    """Normalise each sample's groups of channels, as Flax's `GroupNorm` does.

    `x` is (batch, ..., channels), and the result has its type. `scale` and `bias` are (channels,).

    Raises:
        InvalidArgumentError: The groups do not divide the channels, or the shapes disagree.

    Example:
        >>> import jax.numpy as jnp
        >>> group_norm(jnp.array([[1.0, 3.0, 9.0, 5.0]]), 2, epsilon=0).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    result: jax.Array = either(_by_kernels, _own, (x, scale, bias), num_groups, epsilon, 1.0, False)
    return result


def group_norm_swish(
    x: jax.Array,
    num_groups: int,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    epsilon: float = 1e-6,
    swish_scale: float = 1.0,
) -> jax.Array:
    """Compute z · sigmoid(swish_scale · z), where z is `group_norm` of the other arguments.

    Raises:
        InvalidArgumentError: The groups do not divide the channels, or the shapes disagree.

    Example:
        >>> import jax.numpy as jnp
        >>> group_norm_swish(jnp.ones((2, 32, 32, 64)), 8, jnp.ones(64), jnp.zeros(64)).shape
        (2, 32, 32, 64)
    """
    options = num_groups, epsilon, swish_scale, True
    result: jax.Array = either(_by_kernels, _own, (x, scale, bias), *options)
    return result
