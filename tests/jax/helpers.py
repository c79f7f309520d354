import jax
import numpy as np


def random(*shapes, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    return [jax.device_put(generator.standard_normal(it).astype(dtype)) for it in shapes]


def runs_kernels(function, *arrays):
    return "buffer_python_cpu_callback" in jax.jit(function).lower(*arrays).as_text()


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def with_gradients(function):
    def both(*arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(random(y.shape, dtype=y.dtype, seed=1)[0])

    return jax.jit(both)


def assert_same(ours, theirs, arrays, by_kernels=True):
    assert runs_kernels(ours, *arrays) == by_kernels
    assert_close(with_gradients(ours)(*arrays), with_gradients(theirs)(*arrays))
