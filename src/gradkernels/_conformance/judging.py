"""Whether an answer is within a case's bounds, element by element and overall."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradkernels._conformance.bounds import bounds
from gradkernels._conformance.case import Case
from gradkernels._conformance.rounding import half_step, rounded, typical
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

_OVERALL = 0.25
"""Of the elements' bounds, in the root mean square. Honest errors are seldom near their bound."""


def _size(values: NumpyArray) -> float:
    """The Euclidean norm of those that are finite."""
    return math.hypot(0, np.linalg.norm(values[np.isfinite(values)]))


@dataclass(frozen=True)
class Standard:
    """What one output should be."""

    expected: NumpyArray
    bound: NumpyArray
    """On the arithmetic. Rounding to `dtype` comes on top."""
    dtype: DType

    def excess(self, actual: NumpyArray) -> NumpyArray:
        """Each element's error beyond that rounding; infinite if it is not even of the right kind.

        Infinity may arrive as NaN, and anything is right where the bound itself is not finite.
        """
        expected, bound = self.expected.astype(np.float64), self.bound
        with np.errstate(all="ignore"):
            step = half_step(np.abs(expected) + bound, self.dtype)
            excess = np.maximum(np.abs(actual - expected) - step, 0)
            overflows = np.isinf(actual) & (
                actual == rounded(expected + np.sign(expected) * bound, self.dtype)
            )
        is_alike = (actual == expected) | np.isnan(actual) | (np.isnan(expected) & np.isinf(actual))
        excess = np.where(np.isnan(excess), np.inf, excess)
        excess = np.where(overflows | ~np.isfinite(bound), 0, excess)
        return np.where(np.isfinite(expected), excess, np.where(is_alike, 0, np.inf))

    def wrong(self, actual: NumpyArray) -> NumpyArray:
        """Which elements are past their bounds."""
        excess = self.excess(actual)
        return np.isinf(excess) | (excess > self.bound)

    def overall(self, actual: NumpyArray) -> float:
        """The size of all excesses as a share of what is allowed. Few elements are allowed more."""
        if not (excess := _size(self.excess(actual))):
            return 0.0
        largest = np.max(self.bound, where=np.isfinite(self.bound), initial=1e-300)
        effective = (_size(self.bound) / largest) ** 2
        allowed = _size(self.bound) * (_OVERALL + (1 - _OVERALL) / math.sqrt(max(effective, 1)))
        return excess / allowed if allowed else math.inf

    def admits(self, actual: NumpyArray) -> bool:
        return not self.wrong(actual).any() and self.overall(actual) <= 1

    def relative_error(self, actual: NumpyArray) -> float:
        """‖actual − expected‖ / ‖expected‖, over the elements where both are finite."""
        with np.errstate(all="ignore"):
            return _size(actual - self.expected) / (_size(self.expected) or 1)


def standards(case: Case, has_own_statistics: bool = False) -> dict[str, Standard]:
    """What each output of a case should be, by name."""
    each = zip(case._outputs.items(), bounds(case, has_own_statistics), strict=True)
    return {name: Standard(case.expected[name], bound, form.dtype) for (name, form), bound in each}


def _signs_of_telling(standard: Standard) -> Iterator[bool]:
    expected, finite = standard.expected, np.isfinite(standard.expected)
    yield bool(finite.any() and (np.isfinite(rounded(expected, standard.dtype)) == finite).all())
    yield bool(np.isfinite(standard.bound[finite]).all())
    yield bool((standard.bound < 0.01 * (typical(expected) + np.abs(expected)))[finite].all())
    yield not standard.admits(rounded(expected * 1.02, standard.dtype))


def is_telling(case: Case) -> bool:
    """Whether each output fits its type, and would show a wrong scale or one wrong element."""
    floats = (it for it in standards(case).values() if it.dtype is not DType.INT64)
    return all(all(_signs_of_telling(standard)) for standard in floats)
