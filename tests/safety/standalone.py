"""Every operator on NumPy arrays against float64, with nothing but the package's own dependencies.

The tests import it in fresh processes, and .ci/wheel runs it as a script in clean environments.
"""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

import gradkernels as gk
from gradkernels._core import dispatch

TOLERANCE = {"float32": 1e-5, "float16": 6e-4, "bfloat16": 4.5e-3}
TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def normal(*shape, dtype=np.float32, last=False):
    """Seeded values with channels-first axes, whichever way they lie in memory."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if last else values


def check(name, *arguments, **options):
    """Run an operator, and fail unless its results are as accurate as promised."""
    results, expected = (getattr(m, name)(*arguments, **options) for m in (gk, gk.reference))
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, wanted in zip(results, expected, strict=True):
        if result is None or result.dtype.kind == "i":
            assert np.array_equal(result, wanted), (name, options)
            continue
        error = np.sqrt(np.sum((result.astype(np.float64) - wanted) ** 2) / np.sum(wanted**2))
        assert error <= TOLERANCE[result.dtype.name], (name, options, result.dtype, error)
    return results


def check_pooling(side=96):
    """The call that compiles fastest. It is large enough for four threads."""
    return check("avg_pool2d_grad", normal(2, 16, side // 2, side // 2), (2, 16, side, side), 2)


def check_every_operator(dtype=np.float32, last=False):
    def array(*shape):
        return normal(*shape, dtype=dtype, last=last)

    x, dy, w = array(2, 18, 6, 7, 19), array(2, 21, 6, 7, 19), array(21, 18, 3, 3, 3)
    window = (1,) * 5, (1,) * 6, (1,) * 5, 1, "NCDHW"
    for name in "winograd", "thin", "direct":
        check("conv3d", x, w, *window, implementation=name)
        check("conv3d_backprop_input", x.shape, w, dy, *window, implementation=name)
        check("conv3d_backprop_filter", x, w.shape, dy, *window, implementation=name)
    codes = gk.hifloat8.encode(x), gk.hifloat8.encode(dy)
    check("conv3d_backprop_filter", codes[0], w.shape, codes[1], *window)

    for window in (2, 2, 0), (3, 2, 1):
        (pooled,) = check("avg_pool3d", x, *window)
        check("avg_pool3d_grad", pooled, x.shape, *window)

    image = array(2, 18, 9, 21)
    (resized,) = check("resize_bicubic", image, (14, 17), antialias=True)
    check("resize_bicubic_grad", resized, image.shape)

    gamma, beta = normal(2, 18, dtype=dtype)
    _, mean, rstd = check("group_norm_swish", x + dtype(2), gamma, beta, 3)
    check("group_norm_swish_grad", x[::-1], mean, rstd, x + dtype(2), gamma, beta, 3)

    for kind, activation in ("instance", "leaky_relu"), ("batch", "relu"), ("rms", "gelu"):
        _, mean, rstd, *_ = check("norm", x, gamma, beta, kind, activation=activation)
        check("norm_grad", x[::-1], mean, rstd, x, gamma, beta, kind, activation=activation)

    for mode, size in ("nearest", (12, 14, 38)), ("linear", (9, 5, 30)):
        (resized,) = check("resize", x, size, mode)
        check("resize_grad", resized, x.shape, mode)
    (pooled,) = check("adaptive_avg_pool", x, (4, 2, 5))
    check("adaptive_avg_pool_grad", pooled, x.shape)
    for window in (2, 2, 0), (3, 2, 1):
        pooled, indices = check("max_pool", x, *window, return_indices=True)
        check("max_pool_grad", pooled, indices, x.shape, *window)


def check_repeated_calls():
    """Callers on several threads repeat calls, which native code replays on the library's pool."""
    x, w, window = normal(2, 18, 40, 40), normal(21, 18, 3, 3), ((1,) * 4, (1,) * 4)
    formats = {"data_format": "NCHW", "filter_format": "NCHW"}

    def results(_=None):
        return gk.conv2d(x[..., ::-1], w, *window, **formats), gk.avg_pool2d(x, 3, 1, 1)

    gk.set_num_threads(1)
    check("conv2d", x[..., ::-1], w, *window, **formats), check("avg_pool2d", x, 3, 1, 1)
    expected = results()
    gk.set_num_threads(4)
    results()
    in_python, dispatch.Binding.run = dispatch.Binding.run, None  # Only a replay can do without.
    try:
        with ThreadPoolExecutor(3) as callers:
            for found in callers.map(results, range(30)):
                assert all(map(np.array_equal, found, expected))
    finally:
        dispatch.Binding.run = in_python
    assert sum(thread.name == "gradkernels" for thread in threading.enumerate()) >= 3


if __name__ == "__main__":
    check_repeated_calls()
    print("repeated calls on several threads: the same bits")
    for label, last in itertools.product(sys.argv[1:] or TYPES, (False, True)):
        check_every_operator(TYPES[label], last)
        print(f"{label}, channels {'last' if last else 'first'}: as accurate as promised")
