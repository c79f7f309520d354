"""How far each element of a result may be from the formula's, before it is rounded to its type.

The bounds are those of float32 arithmetic in any order. docs/conformance.md states them.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradkernels._conformance import norm_bounds
from gradkernels._conformance.case import Case, computed, widened
from gradkernels._conformance.rounding import UNIT, sum_error, typical
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.reference import by_formula
from gradkernels._ops.convolution.problem import Convolution
from gradkernels._ops.normalisation.problem import Normalisation, NormForward
from gradkernels._ops.resampling.maxima.problem import Gradient, Maxima
from gradkernels._ops.resampling.problem import Axis, PoolingAxis, Resampling, SamplingAxis
from gradkernels._ops.resampling.reference import Term, resample, terms_of

_TRANSFORMS = 1e-4
"""The share of a convolution's typical result allowed for Winograd's and Fourier's transforms."""

_EXACT_BELOW = 2.0**24
"""The magnitude up to which float32 holds every whole number."""


def _with_inputs(case: Case, change: Any) -> NumpyArray:
    """The magnitude of the first result, once `change` is applied to each float input."""
    wide = {name: widened(it) for name, it in case.inputs.items()}
    changed = {name: it if it.dtype == np.int64 else change(it) for name, it in wide.items()}
    return np.abs(computed(case.operator, changed | case.attributes)[0])


def _is_whole(case: Case, magnitude: NumpyArray) -> bool:
    """Whether the inputs are whole numbers, and sums of that `magnitude` exact in float32."""
    inputs = map(widened, case.inputs.values())
    return bool(np.all(magnitude < _EXACT_BELOW)) and all((it == it.round()).all() for it in inputs)


def _sum_bound(case: Case, expected: NumpyArray) -> Any:
    """The bound for an operator that only multiplies its inputs and adds."""
    magnitude = _with_inputs(case, np.abs)
    if _is_whole(case, magnitude):
        return np.zeros_like(magnitude)
    bound = sum_error(_with_inputs(case, np.ones_like), magnitude, expected)
    return bound + _TRANSFORMS * typical(expected) * isinstance(case._problem, Convolution)


def _interpolates(axis: Axis) -> bool:
    return isinstance(axis, SamplingAxis) and axis.mode.interpolates


def _has_exact_weights(axis: Axis) -> bool:
    if isinstance(axis, PoolingAxis):
        return bool(axis.divisor) and math.log2(abs(axis.divisor or 1)).is_integer()
    return isinstance(axis, SamplingAxis) and not axis.mode.interpolates


def _absolute(axis: Axis) -> Iterable[Term]:
    return (term._replace(weight=abs(term.weight)) for term in terms_of(axis))


def _counting(axis: Axis) -> Iterable[Term]:
    return (term._replace(weight=1.0) for term in terms_of(axis))


def _blurred(axis: Axis) -> Iterator[Term]:
    """An axis's terms, plus what a coordinate rounded to float32 can add to nearby weights."""
    for term in _absolute(axis):
        yield term
        if _interpolates(axis):
            around = slice(max(term.inputs.start - 1, 0), term.inputs.stop + 1)
            yield term._replace(inputs=around, weight=2 * UNIT * (term.inputs.stop + 4))


def _resampling_bound(case: Case, expected: NumpyArray) -> Any:
    def applied(terms: Any, change: Any = np.abs, divides: bool = True) -> Any:
        def formula(problem: Resampling, array: NumpyArray) -> Any:
            return resample(problem, change(array), terms, divides)

        return np.abs(by_formula(case._call(), formula))

    magnitude, axes = applied(_absolute), case._problem.axes
    if all(map(_has_exact_weights, axes)) and _is_whole(case, applied(_absolute, divides=False)):
        return np.zeros_like(magnitude)
    bound = sum_error(applied(_counting, np.ones_like, divides=False), magnitude, expected)
    return bound + (applied(_blurred) - magnitude) if any(map(_interpolates, axes)) else bound


def bounds(case: Case, has_own_statistics: bool = False) -> list[NumpyArray]:
    """Each output's bound. A gradient `has_own_statistics` if its forward was computed anew."""
    problem, expected = case._problem, list(case.expected.values())
    with np.errstate(all="ignore"):
        if isinstance(problem, Maxima):
            return [np.zeros(it.shape) for it in expected]
        if isinstance(problem, (Convolution, Gradient)):
            return [_sum_bound(case, expected[0])]
        if isinstance(problem, Resampling):
            return [_resampling_bound(case, expected[0])]
        if isinstance(problem, Normalisation):
            gradient = functools.partial(norm_bounds.gradient, has_own_statistics)
            formula = norm_bounds.forward if isinstance(problem, NormForward) else gradient
            return [it for it in by_formula(case._call(), formula) if it is not None]
        return [_TRANSFORMS * (np.abs(it) + typical(it)) for it in expected]
