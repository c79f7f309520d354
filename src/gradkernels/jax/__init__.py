"""The kernels for JAX and Flax: functions with their signatures and their values.

They work under every transformation. A call that the kernels do not support or would run slower,
and any call on another device than the CPU, goes to JAX's own function. See docs/jax.md.
"""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        'gradkernels.jax needs JAX: in a checkout, run `pip install ".[jax]"`', name=_error.name
    ) from _error

from gradkernels.jax._convolution import conv_general_dilated
from gradkernels.jax._normalisation import group_norm, group_norm_swish, layer_norm
from gradkernels.jax._pooling import avg_pool, max_pool
from gradkernels.jax._resizing import resize

__all__ = [
    "avg_pool",
    "conv_general_dilated",
    "group_norm",
    "group_norm_swish",
    "layer_norm",
    "max_pool",
    "resize",
]
