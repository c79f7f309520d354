"""`layer_norm` beside Flax's `LayerNorm`, in float32 and in float64."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from jax import numpy as jnp

import gradkernels.jax as gkj
from gradkernels._ops.activations import FUNCTIONS
from tests.jax.helpers import assert_close, assert_same, random, runs_kernels, with_gradients
from tests.support.checks import refuses

X = 3, 5, 7, 20
ACTIVATIONS = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "swish": jax.nn.swish,
    "relu6": jax.nn.relu6,
    "hardswish": jax.nn.hard_swish,
    "sigmoid": jax.nn.sigmoid,
}
SLOPED = {"leaky_relu": jax.nn.leaky_relu, "swish": lambda z, slope: z * jax.nn.sigmoid(slope * z)}


def flaxs(x, scale=None, bias=None, axis=-1, epsilon=1e-6):
    present = {"use_scale": scale is not None, "use_bias": bias is not None}
    axes = {"reduction_axes": axis, "feature_axes": axis}
    layer = linen.LayerNorm(epsilon, use_fast_variance=False, **present, **axes)
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


def arrays_for(shape, axis=-1, dtype=np.float32):
    return random(shape, (shape[axis],), (shape[axis],), dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "axis"), [((20,), -1), ((3, 20), 1), (X, -1), (X, 1), (X, -2), (X, 0)], ids=str
)
def test_any_axis(shape, axis):
    functions = (partial(it, axis=axis, epsilon=0.01) for it in (gkj.layer_norm, flaxs))
    assert_same(*functions, arrays_for(shape, axis))


@pytest.mark.parametrize("names", [[], ["scale"], ["bias"]], ids=str)
def test_parameters_may_be_absent(names):
    def called(function):
        return lambda x, *rest: function(x, **dict(zip(names, rest, strict=True)))

    assert_same(called(gkj.layer_norm), called(flaxs), arrays_for(X)[: 1 + len(names)])


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"prelu"}))
def test_each_activation_on_the_kernels_and_in_float64(name):
    def theirs(*given):
        return ACTIVATIONS[name](flaxs(*given))

    ours, (x, scale, bias) = partial(gkj.layer_norm, activation=name), arrays_for(X)
    arrays = x + 30, 3 * scale, bias
    assert runs_kernels(ours, *arrays)
    found = with_gradients(ours)(*arrays)
    with jax.enable_x64():
        wide = [it.astype(np.float64) for it in arrays]
        expected = with_gradients(theirs)(*wide)
        assert_close(with_gradients(ours)(*wide), expected, 1e-12)
    assert_close(found, jax.tree.map(partial(np.asarray, dtype=np.float32), expected), 1e-5)


@pytest.mark.parametrize("name", ["relu", "relu6", "hardswish"])
def test_the_slope_at_a_kink_is_the_same_by_every_route(name):
    """A constant row, as padding is, leaves the bias. A traced epsilon keeps a call with JAX."""
    x, bias = jnp.ones((1, 5)), jnp.array([0.0, 6.0, 3.0, -3.0, 1.0])
    expected = jax.jacrev(ACTIVATIONS[name])(bias)[None]
    for epsilon in 0.5, jnp.float32(0.5):
        ours = partial(gkj.layer_norm, x, None, epsilon=epsilon, activation=name)
        assert_close(jax.jacrev(ours)(bias), expected)
        assert_close(jax.jacfwd(ours)(bias), expected)


@pytest.mark.parametrize("name", SLOPED)
def test_slope_and_epsilon_may_be_given_or_traced(name):
    def ours(x, slope=0.25, epsilon=0.5):
        return gkj.layer_norm(x, epsilon=epsilon, activation=name, slope=slope)

    def theirs(x, slope=0.25, epsilon=0.5):
        return SLOPED[name](flaxs(x, epsilon=epsilon), slope)

    assert_same(ours, theirs, random(X))
    assert_same(ours, theirs, [*random(X), 0.25, 0.5], by_kernels=False)


def test_numpys_arrays_and_eager_calls():
    arrays = arrays_for(X)
    assert_close(gkj.layer_norm(*map(np.asarray, arrays)), flaxs(*arrays))


def test_the_result_has_the_type_of_x():
    x, scale, bias = arrays_for(X)
    half = x.astype(jnp.bfloat16)
    assert runs_kernels(gkj.layer_norm, half, scale, bias)
    expected = flaxs(half, scale, bias).astype(jnp.bfloat16)
    assert_close(gkj.layer_norm(half, scale, bias), expected, 4.5e-3)
    assert_close(gkj.layer_norm(jnp.arange(6)), flaxs(jnp.arange(6.0)))


def test_an_empty_batch():
    assert gkj.layer_norm(*arrays_for((0, 20))).shape == (0, 20)


@pytest.mark.parametrize("in_axes", [(1, None, None), (None, 1, None), (1, 1, 1)], ids=str)
def test_vmap_along_another_axis(in_axes):
    arrays = [
        it if axis is None else jnp.stack([it, -2 * it], axis)
        for it, axis in zip(arrays_for(X, 1), in_axes, strict=True)
    ]
    assert_same(*(jax.vmap(partial(f, axis=1), in_axes) for f in (gkj.layer_norm, flaxs)), arrays)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"axis": 4}, "axis"),
        ({"axis": -5}, "axis"),
        ({"axis": (1, 2)}, "axis"),
        ({"epsilon": -1.0}, "epsilon"),
        ({"activation": "tanh"}, "activation"),
        ({"activation": "prelu"}, "activation"),
        ({"activation": "relu", "slope": 0.1}, "slope"),
        ({"scale": np.ones(7, np.float32)}, "scale"),
        ({"bias": np.ones((1, 20), np.float32)}, "bias"),
        ({"x": np.float32(1)}, "x"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_bad_arguments_are_refused_by_name(arguments, name):
    for function in gkj.layer_norm, lambda **given: jax.jit(lambda: gkj.layer_norm(**given))():
        with refuses(name):
            function(**{"x": np.ones(X, np.float32)} | arguments)
