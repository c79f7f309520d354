"""What rounding can do to a float32 sum, and to a result as it is stored."""

from typing import Any

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

UNIT = 2.0**-24
"""The largest relative error of one rounding to float32."""

_LONGEST_DRIFT = 1 << 18
"""The most terms whose errors are taken to add up. A wider bound would let an error of 3% pass."""

_LEAST_SCATTER, _MOST_SCATTER = 40 * UNIT, 0.002
"""Caps on the scatter in `sum_error`, as shares of the terms' magnitudes and of the typical sum."""

_FORMATS = {DType.FLOAT32: (24, -126), DType.FLOAT16: (11, -14), DType.BFLOAT16: (8, -126)}
"""The bits of precision, and the exponent of the smallest normal number."""


def sum_error(terms: Any, magnitude: Any, total: Any) -> Any:
    """The error of a sum of so many `terms`, in any order, whose magnitudes add up to `magnitude`.

    The scatter is for errors that fall either way. Only a long chain of terms sorted by sign comes
    near it, so it stops growing before it could hide a wrong result. The drift is for equal terms,
    whose errors all fall the same way.
    """
    widest = np.maximum(_LEAST_SCATTER * magnitude, _MOST_SCATTER * typical(total))
    scatter = np.minimum(UNIT * (8 + 2 * np.sqrt(terms)) * magnitude, widest)
    return scatter + UNIT * np.minimum(terms, _LONGEST_DRIFT) / 2 * np.abs(total)


def typical(values: NumpyArray) -> float:
    """The root mean square of the finite `values`."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def half_step(values: NumpyArray, dtype: DType) -> NumpyArray:
    """Half the distance between the type's numbers around each value."""
    if dtype not in _FORMATS:
        return np.zeros(values.shape)
    bits, smallest = _FORMATS[dtype]
    exponent = np.frexp(np.where(np.isfinite(values), values, 0))[1]
    steps: NumpyArray = np.ldexp(0.5, exponent - bits) * (values != 0)
    return steps.clip(min=2.0 ** (smallest - bits))


def rounded(values: NumpyArray, dtype: DType) -> NumpyArray:
    """`values` rounded to `dtype`, and held in float64."""
    with np.errstate(all="ignore"):
        return values.astype(dtype.numpy).astype(np.float64)
