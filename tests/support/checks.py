"""The accuracy rule, and the other assertions that the operators' tests share."""

import contextlib
import re

import ml_dtypes
import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import settings
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, to_numpy, widened

TOLERANCE = {FLOAT32: 1e-5, FLOAT16: 6e-4, BFLOAT16: 4.5e-3, FLOAT64: 1e-12}
"""‖error‖ / ‖result‖ by the result's type. The first three are the library's promise."""


def _norm(values):
    return np.linalg.norm(values.ravel())


def assert_accurate(result, expected, *, further=0.0, terms=None, context=""):
    """`result` is finite where `expected` is and nowhere else, and within its type's tolerance.

    `terms` is what a result that cancels to zero is judged against.
    """
    dtype = to_numpy(result).dtype.newbyteorder("=")
    if dtype == np.int64:
        return assert_equal_values(result, expected, context)
    result, expected = widened(result), widened(expected)
    assert result.shape == expected.shape, context
    finite = np.isfinite(expected)
    misplaced = np.argwhere(np.isfinite(result) != finite)
    assert not len(misplaced), f"finiteness differs at {misplaced[:5].tolist()}\n{context}"
    if not finite.all():
        result, expected = result[finite], expected[finite]
    error, limits = np.abs(result - expected), ml_dtypes.finfo(dtype)
    subnormal = np.abs(expected) < float(limits.smallest_normal)
    error[subnormal & (error <= float(limits.smallest_subnormal) / 2)] = 0
    scale = _norm(expected if terms is None else widened(terms))
    assert _norm(error) <= (TOLERANCE[dtype] + further) * scale, (
        f"error {_norm(error):.3g} against {scale:.3g} in {dtype}\n{context}"
    )
    return None


def assert_all_accurate(results, expected, **options):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is None:
            assert result is None
        else:
            context = f"result {index}\n{options.get('context', '')}"
            assert_accurate(result, wanted, **options | {"context": context})


def check(case):
    """Run every implementation between guard bands, and compare with the float64 reference."""
    expected = case.reference()
    for planned in case.plans():
        assert_all_accurate(planned.run_guarded(), expected, context=summary(planned))


def summary(case):
    """What a failure needs to say for the call to be repeated."""
    arrays = case.arrays
    shown = {
        name: f"{getattr(value, 'dtype', 'hifloat8')}{tuple(value.shape)}"
        if name in arrays
        else value
        for name, value in case.arguments.items()
    }
    return f"{case.function.__name__} {shown}\n{case.explain()}"


def assert_equal_values(result, expected, context=""):
    """Equal as numbers, with NaN equal to NaN."""
    np.testing.assert_array_equal(widened(result), widened(expected), context, strict=True)


def same_bits(results, others):
    def bits(arrays):
        return [None if array is None else to_numpy(array).tobytes() for array in arrays]

    return bits(results) == bits(others)


def assert_adjoint(x, forward_of_x, y, gradient_of_y):
    """⟨forward(x), y⟩ = ⟨x, gradient(y)⟩, as far as both sides' tolerance implies."""
    tolerance = TOLERANCE[forward_of_x.dtype]
    x, forward_of_x, y, gradient_of_y = map(widened, (x, forward_of_x, y, gradient_of_y))
    terms = _norm(forward_of_x * y) + _norm(x * gradient_of_y)
    assert abs(np.vdot(forward_of_x, y) - np.vdot(x, gradient_of_y)) <= tolerance * terms


def refuses(name, *mentions):
    """Expect an error whose message starts with the argument's name, and has each of `mentions`."""
    found = "".join(f"(?=.*{re.escape(str(text))})" for text in mentions)
    return pytest.raises(gk.InvalidArgumentError, match=rf"^{found}{re.escape(name)}(?!\w)")


def assert_refused(case, name, *mentions):
    """The operator, `explain` and the reference all refuse the call in the same words."""
    for attempt in (case.reference, case.explain, case.run):
        with refuses(name, *mentions):
            attempt()


@contextlib.contextmanager
def threads(count):
    """Set the thread count for a while."""
    chosen = settings.chosen["threads"]
    gk.set_num_threads(count)
    try:
        yield
    finally:
        settings.chosen["threads"] = chosen
