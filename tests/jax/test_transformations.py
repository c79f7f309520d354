"""Each function under JAX's transformations, in half types, and on other devices."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax import numpy as jnp
from jax.test_util import check_grads

import gradkernels.jax as gkj
from tests.jax.helpers import assert_close, random, runs_kernels, with_gradients

X = 2, 5, 6, 4
LAST = "NHWC", "HWIO", "NHWC"


def _norm(x, scale, bias):
    layer = linen.GroupNorm(2, use_fast_variance=False)
    return jax.nn.swish(layer.apply({"params": {"scale": scale, "bias": bias}}, x))


def _both(ours, theirs, *options):
    return [lambda *arrays, f=f: f(*arrays, *options) for f in (ours, theirs)]


def _resized(resize):
    return lambda x: resize(x, (x.shape[0], 8, 4, 4), "cubic")


CONVOLUTION = gkj.conv_general_dilated, lax.conv_general_dilated
FUNCTIONS = {
    "conv": (*_both(*CONVOLUTION, (1, 2), "SAME", None, None, LAST), [X, (3, 3, 4, 3)]),
    "resize": (_resized(gkj.resize), _resized(jax.image.resize), [X]),
    "avg_pool": (*_both(gkj.avg_pool, linen.avg_pool, (2, 3), (1, 2)), [X]),
    "max_pool": (*_both(gkj.max_pool, linen.max_pool, (2, 2), (2, 2)), [X]),
    "norm": (lambda x, *rest: gkj.group_norm_swish(x, 2, *rest), _norm, [X, (4,), (4,)]),
}


def loss_of(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def gradient(function):
    return lambda *arrays: jax.grad(loss_of(function), range(len(arrays)))(*arrays)


def thrice(array):
    return jnp.stack([array, 2 * array, -array])


def scanned(function):
    def total(x, *rest):
        return lax.scan(lambda sum, it: (sum + loss_of(function)(it, *rest), None), 0.0, thrice(x))[
            0
        ]

    return gradient(total)


def over_samples(function):
    return lambda x, *rest: jax.vmap(lambda it: function(it, *rest), 1)(thrice(x).swapaxes(0, 1))


TRANSFORMATIONS = {
    "second grad": lambda f: gradient(lambda *arrays: gradient(f)(*arrays)[0]),
    "jvp": lambda f: lambda *arrays: jax.jvp(f, arrays, tuple(map(jnp.cos, arrays))),
    "jvp of grad": lambda f: lambda *arrays: jax.jvp(gradient(f), arrays, arrays),
    "grad of vmap": lambda f: gradient(over_samples(f)),
    "vmap of grad": lambda f: over_samples(gradient(f)),
    "vmap of all": lambda f: gradient(lambda *arrays: jax.vmap(f)(*map(thrice, arrays))),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": scanned,
    # Unscaled, its sine costs JAX's own float32 four digits; unshifted, a norm's terms cancel.
    "second grad of scan": lambda f: gradient(
        lambda x, *rest: jnp.cos(x) + scanned(f)(x, *rest)[0] / 32
    ),
}

every_function = pytest.mark.parametrize(
    ("ours", "theirs", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS
)


@every_function
@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_a_transformation(transform, ours, theirs, shapes):
    arrays, lowered = random(*shapes), jax.jit(transform(ours)).lower(*random(*shapes))
    assert "buffer_python_cpu_callback" in lowered.as_text()
    assert_close(lowered.compile()(*arrays), jax.jit(transform(theirs))(*arrays), 1e-4)


@every_function
def test_finite_differences_without_jit(ours, theirs, shapes):
    check_grads(ours, random(*shapes), 1, atol=1e-2, rtol=1e-2, eps=1e-3)


@every_function
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (jnp.bfloat16, 8e-3)])
def test_half_types(ours, theirs, shapes, dtype, tolerance):
    arrays = random(*shapes, dtype=dtype)
    wide = with_gradients(
        lambda *given: theirs(*(it.astype(np.float32) for it in given)).astype(dtype)
    )
    assert runs_kernels(ours, *arrays)
    assert_close(with_gradients(ours)(*arrays), wide(*arrays), tolerance)


@every_function
def test_other_devices_get_jaxs_own(ours, theirs, shapes):
    traced = jax.jit(gradient(ours)).trace(*random(*shapes))
    assert "callback" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@every_function
def test_strict_promotion_and_a_symbolic_batch(ours, theirs, shapes):
    arrays = random(*shapes)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = ours(*arrays)
    assert_close(found, theirs(*arrays))
    symbolic = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *X[1:]), np.float32)
    assert_close(jax.export.export(jax.jit(ours))(symbolic, *arrays[1:]).call(*arrays), found)


def test_epsilon_may_be_traced():
    (x,) = random(X)
    assert_close(
        jax.jit(lambda it: gkj.group_norm(x, 2, epsilon=it))(0.5), gkj.group_norm(x, 2, epsilon=0.5)
    )


def test_float64_goes_to_jax():
    ours, theirs, shapes = FUNCTIONS["norm"]
    with jax.enable_x64():
        arrays = random(*shapes, dtype=np.float64)
        assert_close(gradient(ours)(*arrays), gradient(theirs)(*arrays), 1e-12)


def on_two_devices():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    for ours, theirs, shapes in FUNCTIONS.values():
        arrays, specs = random(*shapes), (jax.P("batch"), *[jax.P()] * (len(shapes) - 1))
        expected = jax.jit(gradient(theirs))(*arrays)
        mapped = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=specs[0])
        assert runs_kernels(mapped, *arrays)
        assert_close(jax.jit(gradient(mapped))(*arrays), expected)
        twice = TRANSFORMATIONS["second grad"]
        if len(shapes) == 1:
            inside = jax.shard_map(twice(ours), mesh=mesh, in_specs=specs, out_specs=specs)
            assert_close(jax.jit(inside)(*arrays), jax.jit(twice(theirs))(*arrays), 1e-4)
        with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
            explicit = [jax.device_put(*it) for it in zip(arrays, specs, strict=True)]
            if len(shapes) == 3:
                assert_close(jax.jit(gradient(ours))(*explicit), expected)
        arrays[0] = jax.device_put(arrays[0], jax.NamedSharding(mesh, specs[0]))
        assert_close(jax.jit(gradient(ours))(*arrays), expected)


def test_shard_map_and_sharded_arrays_with_no_torch():
    code = f"""import sys; sys.modules["torch"] = None
import gradkernels.jax as gkj
for module in gkj._convolution, gkj._normalisation, gkj._pooling, gkj._resizing:
    module.check_worth = lambda *_: None
from tests.jax.{Path(__file__).stem} import on_two_devices; on_two_devices()"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, check=True, timeout=300)
