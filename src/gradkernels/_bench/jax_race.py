"""Racing `gradkernels.jax` against the functions of JAX and Flax that it stands in for."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from flax import linen
from jax import numpy as jnp

import gradkernels.jax as ours
from gradkernels._bench import timing
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Conditions
from gradkernels._bench.jax_suites import Job
from gradkernels._bench.results import Result, relative_error
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.dtypes import DType

_TOLERANCES = {DType.FLOAT32: 1e-3, DType.FLOAT16: 0.1, DType.BFLOAT16: 0.3}
"""Relative errors allowed against JAX's result in the same type. They catch only a wrong one."""


def _group_norm(x: Array, groups: int, scale: Array, bias: Array) -> Array:
    return linen.GroupNorm(groups, parent=None).apply({"params": {"scale": scale, "bias": bias}}, x)


_STOCK = SimpleNamespace(
    conv_general_dilated=jax.lax.conv_general_dilated,
    resize=jax.image.resize,
    avg_pool=linen.avg_pool,
    max_pool=linen.max_pool,
    group_norm=_group_norm,
    group_norm_swish=lambda *given: jax.nn.swish(_group_norm(*given)),
)
"""The functions of JAX and Flax, under the names that `gradkernels.jax` has."""


def _unet(library: Any, dtype: Any) -> Any:
    """A Flax U-Net: three levels of two convolutions, each with GroupNorm and Swish."""
    conv = functools.partial(
        linen.Conv, conv_general_dilated=library.conv_general_dilated, param_dtype=dtype
    )

    class Block(linen.Module):
        width: int

        @linen.compact
        def __call__(self, x: Array) -> Array:
            for n in range(2):
                scale = self.param(f"scale{n}", linen.initializers.ones, self.width, dtype)
                bias = self.param(f"bias{n}", linen.initializers.zeros, self.width, dtype)
                x = library.group_norm_swish(conv(self.width, (3, 3, 3))(x), 8, scale, bias)
            return x

    class UNet(linen.Module):
        @linen.compact
        def __call__(self, x: Array) -> Array:
            skips = []
            for width in 16, 32:
                skips.append(Block(width)(x))
                x = library.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
            x = Block(64)(x)
            for skip in reversed(skips):
                x = library.resize(x, (*skip.shape[:-1], x.shape[-1]), "linear")
                x = Block(skip.shape[-1])(jnp.concatenate([x, skip], -1))
            return conv(2, (1, 1, 1))(x)

    return UNet()


def _step(job: Job, library: Any, dtype: Any) -> Callable[[], Any]:
    """A jitted call that gives a job's result y, and the gradients of ‖y‖² / (2·√size)."""
    random = np.random.default_rng(0)
    arrays = [jnp.asarray(random.standard_normal(it), dtype) for it in job.shapes]
    function: Callable[..., Any]
    if job.function:
        function = functools.partial(job.function, library)
    else:
        model, (x,) = _unet(library, dtype), arrays
        function = functools.partial(model.apply, x=x)
        arrays = [jax.jit(model.init)(jax.random.key(0), x)]

    @jax.jit
    def step(*given: Array) -> Any:
        y, pullback = jax.vjp(function, *given)
        return y, pullback(y / y.size**0.5)

    return lambda: [it.block_until_ready() for it in jax.tree.leaves(step(*arrays))]


def _joined(arrays: list[Array]) -> NumpyArray:
    return np.concatenate([np.asarray(it, np.float64).ravel() for it in arrays])


def race(case: Case[Job], conditions: Conditions) -> Iterator[Result]:
    """Check a job against JAX's own functions, and time both."""
    job, dtype = case.subject, case.dtype
    conditions.progress.begin(f"{case.name}, {dtype}")
    with jax.default_device(jax.devices("cpu")[0]):
        steps = {"ours": _step(job, ours, dtype.numpy), "jax": _step(job, _STOCK, dtype.numpy)}
        (y, *gradients), (stock_y, *stock_gradients) = (step() for step in steps.values())
        seconds = timing.interleaved({who: timing.wall_clock(it) for who, it in steps.items()})
    pairs = ([y], [stock_y]), (gradients, stock_gradients)
    error = float(np.max([relative_error(*map(_joined, pair)) for pair in pairs]))
    yield Result(*case.labels("last"), seconds.pop("ours"), seconds, error, _TOLERANCES[dtype])
