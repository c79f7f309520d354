"""Each function under JAX's transformations, in half types, and on other devices."""

import jax
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax import numpy as jnp
from jax.experimental import checkify, jet
from jax.test_util import check_grads

import gradkernels as gk
import gradkernels.jax as gkj
from gradkernels._core import settings
from gradkernels._cpu import teams
from tests.jax.helpers import assert_close, random, runs_kernels, with_gradients

X = 2, 5, 6, 4
LAST = "NHWC", "HWIO", "NHWC"


def _norm(x, scale, bias):
    layer = linen.GroupNorm(2, use_fast_variance=False)
    return jax.nn.swish(layer.apply({"params": {"scale": scale, "bias": bias}}, x))


def _layer_norm(x, scale, bias):
    layer = linen.LayerNorm(use_fast_variance=False)
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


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
    "layer_norm": (gkj.layer_norm, _layer_norm, [X, (4,), (4,)]),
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


_COMPOSED = {"second grad of scan": pytest.mark.stress}
"""Slow compositions of transformations that are each tested alone."""


@every_function
@pytest.mark.parametrize(
    "transform",
    [pytest.param(it, id=key, marks=_COMPOSED.get(key, ())) for key, it in TRANSFORMATIONS.items()],
)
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


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def linearized(function):
    return lambda *arrays: jax.linearize(function, *arrays)[1](*map(jnp.cos, arrays))


EAGER = {
    "grad": gradient,
    "linearize": linearized,
    "disable_jit": lambda f: jax.disable_jit()(gradient(f)),
    **{it: TRANSFORMATIONS[it] for it in ("jvp", "vmap of grad", "second grad", "checkpoint")},
}


@every_function
@pytest.mark.parametrize(
    "name", ["grad", *(pytest.param(it, marks=pytest.mark.stress) for it in [*EAGER][1:])]
)
def test_eager_steps_compile_once(name, ours, theirs, shapes, compilations):
    step, arrays = EAGER[name](ours), random(*shapes)
    assert_close(step(*arrays), jax.jit(EAGER[name](theirs))(*arrays), 1e-4)
    step(*arrays)
    compilations.clear()
    step(*arrays)
    assert not compilations


@every_function
def test_a_compiled_gradient_runs_the_forward_kernel_once(ours, theirs, shapes):
    step = jax.value_and_grad(loss_of(ours))
    assert (
        jax.jit(step).lower(*random(*shapes)).compile().as_text().count("custom_call_target") == 2
    )


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"max_pool"}))  # JAX has no rule for it.
def test_jet_of_a_function_and_its_gradient(name):
    ours, theirs, shapes = FUNCTIONS[name]
    arrays = random(*shapes)
    series = list(zip(random(*shapes, seed=1), random(*shapes, seed=2), strict=True))

    def expanded(f):
        both = lambda *given: (f(*given), gradient(f)(*given)[0])  # noqa: E731
        return jax.jit(lambda *given: jet.jet(both, given, series))(*arrays)

    assert_close(expanded(ours), expanded(theirs), 1e-4)


@every_function
def test_checkify_finds_what_it_finds_in_jaxs_own(ours, theirs, shapes):
    def errors(f):
        def step(x, factor):
            y, pullback = jax.vjp(f, x, *rest)
            return pullback(jnp.full_like(y, factor))

        checked = jax.jit(checkify.checkify(step, checkify.all_checks))
        inputs = (x, 1.0), (x.at[0, 1, 1, 1].set(np.nan), 1.0), (x, np.nan)
        return [checked(*it)[0].get() for it in inputs]

    x, *rest = random(*shapes)
    assert errors(ours) == errors(theirs)


@pytest.mark.parametrize("name", ["conv", pytest.param("resize", marks=pytest.mark.stress)])
def test_debug_nans_names_jaxs_primitive(name):
    ours, _, shapes = FUNCTIONS[name]
    x, *rest = random(*shapes)
    x = x * np.nan
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"\(nan\) encountered in \w+"):
        ours(x, *rest)


@every_function
def test_an_exported_function_and_its_gradient(ours, theirs, shapes):
    arrays = random(*shapes)
    stored = jax.export.export(jax.jit(ours))(*arrays).serialize(vjp_order=1)
    loaded = jax.export.deserialize(stored).call
    assert_close(with_gradients(loaded)(*arrays), with_gradients(theirs)(*arrays))


def test_a_gradient_that_reads_no_mapped_array_is_not_mapped():
    def mapped(f):
        both = jax.grad(lambda *given: f(*given).sum(), (0, 1))
        return jax.jit(jax.vmap(both, (0, None), (None, 0)))(thrice(x), filter)

    ours, theirs, shapes = FUNCTIONS["conv"]
    x, filter = random(*shapes)
    assert_close(mapped(ours), mapped(theirs))


def test_xlas_threads_start_no_openmp_teams(monkeypatch):
    asked = []
    monkeypatch.setitem(settings.chosen, "threads", 3)
    monkeypatch.setattr(teams, "torch_threads", lambda: 3)
    monkeypatch.setattr(teams, "_openmp_team", asked.append)
    (x,) = random((2, 64, 64, 64))
    assert_close(gkj.avg_pool(x, (2, 2)), linen.avg_pool(x, (2, 2)))
    assert not asked
    gk.avg_pool2d(np.asarray(x), 2)
    assert asked
