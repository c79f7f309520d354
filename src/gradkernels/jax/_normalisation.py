"""GroupNorm with or without Swish, and LayerNorm with any activation."""

import math
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

import gradkernels
from gradkernels._core.arguments import choice, integer
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.errors import invalid, renaming
from gradkernels._core.operator import describer
from gradkernels._core.signature import check_shapes
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.array_primitives import ON_ARRAYS
from gradkernels.jax._choice import check_worth, either
from gradkernels.jax._primitives import apply

_LEAST_FOR_GROUPS, _LEAST_FOR_LAYERS = 250_000, 500_000
"""The fewest elements of x at which the kernels make a value and gradient faster than Flax's."""


def _call(arrays: Any, axis: int, attributes: Any) -> tuple[Any, dict[str, Any]]:
    """The operator and its arguments. A LayerNorm gets x with three axes, and `axis` second."""
    x, gamma, beta = arrays
    arguments = dict(attributes, x=x, gamma=gamma, beta=beta)
    if "num_groups" in arguments:
        return gradkernels.group_norm_swish, arguments | {"data_format": "NHWC"}
    if x.ndim == 0:
        raise invalid("x", x.shape, "have at least 1 axis")
    axis = integer("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    arguments |= {"x": x.reshape(shape), "kind": "layer"}
    return gradkernels.norm, arguments | {"running_mean": None}  # `norm`'s derivative looks for it.


def _float32_zeros(array: Any) -> NumpyArray:
    """Zeros of an array's shape that take no memory. A symbolic size counts as 1."""
    return np.broadcast_to(np.float32(0), [n if isinstance(n, int) else 1 for n in np.shape(array)])


def _own(x: Array, scale: Any, bias: Any, axis: int, attributes: Any) -> Array:
    """The norm in JAX's own operations, once the operator has checked the arguments."""
    given = dict(attributes)
    traced = {
        it: 0.0 for it in ("eps", "swish_scale", "slope") if isinstance(given.get(it), jax.Array)
    }
    operator, arguments = _call(
        jax.tree.map(_float32_zeros, (x, scale, bias)), axis, given | traced
    )
    with renaming({"gamma": "scale", "beta": "bias", "eps": "epsilon"}):
        call: Any = describer(operator)(**arguments)
        check_shapes(call.problem, *call.forms())
    shape, axes, activation = x.shape, (axis,), call.problem.activation
    if groups := given.get("num_groups"):
        shape, axes = (*shape[:-1], groups, shape[-1] // groups), (*range(1, x.ndim - 1), x.ndim)
    slope = next((given[it] for it in traced if it != "eps"), activation.slope)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        dtype, later = jnp.result_type(x, float), range(1, x.ndim - axis % x.ndim)
        wide = jnp.asarray(x, jnp.promote_types(dtype, np.float32)).reshape(shape)
        centred = wide - wide.mean(axes, keepdims=True)
        rstd = jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + given["eps"])
        z = (centred * rstd).reshape(x.shape)
        z = z if scale is None else z * jnp.expand_dims(scale, later)
        z = z if bias is None else z + jnp.expand_dims(bias, later)
        return activation.function.value(ON_ARRAYS, z, slope).astype(dtype)


def _by_kernels(_: Any, x: Array, scale: Any, bias: Any, *options: Any) -> Array:
    parameters = jax.tree.map(lambda it: it.astype(np.float32), (scale, bias))
    operator, arguments = _call((x, *parameters), *options)
    check_worth(x.size, _LEAST_FOR_LAYERS if operator is gradkernels.norm else _LEAST_FOR_GROUPS)
    return apply(operator, **arguments)[0].reshape(x.shape)


def _normalised(x: Any, scale: Any, bias: Any, axis: int = -1, **attributes: Any) -> jax.Array:
    """x, normalised by the operator that takes these `attributes`, or by JAX."""
    return either(_by_kernels, _own, (x, scale, bias), axis, tuple(attributes.items()))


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
    return _normalised(x, scale, bias, num_groups=num_groups, eps=epsilon, activate=False)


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
    return _normalised(x, scale, bias, num_groups=num_groups, eps=epsilon, swish_scale=swish_scale)


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    epsilon: float = 1e-6,
    *,
    axis: int = -1,
    activation: str | None = None,
    slope: float | None = None,
) -> jax.Array:
    """Normalise along one axis, as Flax's `LayerNorm` does along the last, and then activate.

    `scale` and `bias` have a value for each index of `axis`, and the result has the type of `x`.
    `activation` and `slope` are those of `gradkernels.norm`, but for "prelu".

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes disagree.

    Example:
        >>> import jax.numpy as jnp
        >>> layer_norm(jnp.array([[1.0, 7.0]]), epsilon=0, activation="relu").round(3).tolist()
        [[0.0, 1.0]]
    """
    if activation is not None:
        choice("activation", activation, [n for n, it in FUNCTIONS.items() if not it.learns_slopes])
    return _normalised(x, scale, bias, axis, eps=epsilon, activation=activation, slope=slope)
