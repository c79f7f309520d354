"""Whether an answer is within a case's bounds, element by element and overall."""

import math
from dataclasses import dataclass

import numpy as np

from gradkernels._conformance.bounds import bounds
from gradkernels._conformance.case import Case
from gradkernels._conformance.rounding import half_step, rounded, typical
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

_OVERALL = 0.25
"""The errors' largest root mean square, as a share of the bounds'. Few errors near their bound."""


def _norm(values: NumpyArray) -> float:
    """The Euclidean norm of the finite `values`."""
    return float(np.linalg.norm(values[np.isfinite(values)]))


@dataclass(frozen=True)
class Standard:
    """What one output should be: its expected values, and how far each may be off."""

    expected: NumpyArray
    bound: NumpyArray
    """The largest error of each element's arithmetic. Rounding to `dtype` comes on top."""
    dtype: DType

    def excess(self, actual: NumpyArray) -> NumpyArray:
        """Each element's error beyond rounding to `dtype`; infinite for a wrong NaN or infinity.

        Infinity may arrive as NaN, and anything is right where the bound itself is not finite.
        """
        expected, bound = self.expected.astype(np.float64), self.bound
        with np.errstate(all="ignore"):
            step = half_step(np.abs(expected) + bound, self.dtype)
            excess = np.maximum(np.abs(actual - expected) - step, 0)
            furthest = rounded(expected + np.sign(expected) * bound, self.dtype)
            overflows = np.isinf(actual) & (actual == furthest)
        is_alike = (actual == expected) | np.isnan(actual) | (np.isnan(expected) & np.isinf(actual))
        excess = np.where(np.isnan(excess), np.inf, excess)
        excess = np.where(overflows | ~np.isfinite(bound), 0, excess)
        return np.where(np.isfinite(expected), excess, np.where(is_alike, 0, np.inf))

    def wrong(self, actual: NumpyArray) -> NumpyArray:
        """Which elements are past their bounds."""
        excess = self.excess(actual)
        return np.isinf(excess) | (excess > self.bound)

    def admits(self, actual: NumpyArray) -> bool:
        """Whether each element is within its bound, and all together within `_OVERALL` of theirs.

        That share rises to 1 as the elements that count become fewer.
        """
        largest = np.max(self.bound, where=np.isfinite(self.bound), initial=1e-300)
        counting = max((_norm(self.bound) / largest) ** 2, 1)
        allowed = _norm(self.bound) * (_OVERALL + (1 - _OVERALL) / math.sqrt(counting))
        return not self.wrong(actual).any() and _norm(self.excess(actual)) <= allowed

    def distance(self, actual: NumpyArray, beyond_rounding: bool = False) -> float:
        """‖actual − expected‖, or the norm of the `excess`, over its finite elements."""
        with np.errstate(all="ignore"):
            return _norm(self.excess(actual) if beyond_rounding else actual - self.expected)

    def relative_error(self, actual: NumpyArray) -> float:
        """‖actual − expected‖ / ‖expected‖, over the elements where both are finite."""
        return self.distance(actual) / (_norm(self.expected) or 1)


def standards(case: Case, has_own_statistics: bool = False) -> dict[str, Standard]:
    """What each output of a case should be, by name."""
    each = zip(case._outputs.items(), bounds(case, has_own_statistics), strict=True)
    return {name: Standard(case.expected[name], bound, spec.dtype) for (name, spec), bound in each}


def is_sensitive(standard: Standard) -> bool:
    """Whether an output fits its type, and its bounds would show a wrong scale or element."""
    expected, finite = standard.expected, np.isfinite(standard.expected)
    return standard.dtype is DType.INT64 or bool(
        finite.any()
        and (np.isfinite(rounded(expected, standard.dtype)) == finite).all()
        and (standard.bound < 0.01 * (typical(expected) + np.abs(expected)))[finite].all()
        and not standard.admits(rounded(expected * 1.02, standard.dtype))
    )
