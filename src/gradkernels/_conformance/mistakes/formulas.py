"""Mistakes in the formulas of pooling, of resizing and of a normalisation's gradient.

Pooling and resizing work axis by axis from a list of `Term`s, each of which adds some input cells
with a weight to one output cell. A mistake in them is another list.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradkernels._conformance.case import Case
from gradkernels._conformance.mistakes.making import Mistake
from gradkernels._core.arrays import Array
from gradkernels._ops.activations import Swish
from gradkernels._ops.normalisation import reference as normalisation
from gradkernels._ops.normalisation.problem import NormGradient
from gradkernels._ops.resampling.problem import Axis, Mode, PoolingAxis, Resampling, SamplingAxis
from gradkernels._ops.resampling.reference import Term, resample, terms_of


def _with_terms(description: str, terms: Callable[..., Iterable[Term]], **options: Any) -> Mistake:
    formula = functools.partial(resample, terms=functools.partial(terms, **options))
    return Mistake(description, formula=formula)


def _last_terms(axis: Axis) -> Iterable[Term]:
    """For each input cell only its last term, as if each window overwrote the earlier ones."""
    cells = ((i, term) for term in terms_of(axis) for i in range(axis.input)[term.inputs])
    return [term._replace(inputs=slice(i, i + 1)) for i, term in dict(cells).items()]


def _whole_windows(axis: PoolingAxis) -> Iterable[Term]:
    """The terms that there would be without `ceil_mode`."""
    count = (axis.input + 2 * axis.padding - axis.kernel) // axis.stride + 1
    return [term for term in terms_of(axis) if term.output < count]


def _uncounted_end(axis: PoolingAxis) -> Iterator[Term]:
    """The terms as if the divisor did not count the padding after the input."""
    for term in terms_of(axis):
        start = term.output * axis.stride - axis.padding
        count = term.inputs.stop - (start if axis.count_include_pad else term.inputs.start)
        yield term._replace(weight=term.divisor / max(count, 1))


def _cubic_terms(
    axis: SamplingAxis,
    half: float = 0.5,
    divide: Callable[[int, int], float] = operator.truediv,
    floor: Callable[[float], int] = math.floor,
    corners: int = 1,
    offsets: Sequence[int] = (-1, 0, 1, 2),
    border: Any = "edge",
    widens: bool = True,
    normalises: bool = True,
) -> Iterator[Term]:
    """A cubic axis's terms. The defaults give the right ones, and any other value a mistake."""
    size, count, _, align_corners, scale, antialias = axis
    ratio = 1 / scale if scale else divide(size, count)
    ratio = (
        (divide(size - corners, count - corners) if count > 1 else 0) if align_corners else ratio
    )
    a, width = (-0.5, max(ratio * widens, 1)) if antialias else (-0.75, 1)
    margin = math.ceil(ratio * count) + 2
    cells = np.pad(np.arange(1, size + 1), margin, border) - 1  # What each tap reads; -1 is none.
    for j in range(count):
        u = ratio * j if align_corners and not antialias else ratio * (j + half) - half
        taps = np.arange(size) if antialias else np.array(offsets) + floor(u)
        t = np.abs(taps - u) / width
        near, far = np.polyval([a + 2, -a - 3, 0, 1], t), a * np.polyval([1, -5, 8, -4], t)
        weights = np.where(t <= 1, near, far * (t < 2))
        if antialias:
            weights /= (weights.sum() or 1) if normalises else 1
        for i, weight in zip(cells[taps + margin], weights, strict=True):
            if weight and i >= 0:
                yield Term(j, slice(i, i + 1), weight)


def _of_resampling(problem: Resampling) -> Iterator[Mistake]:
    axis = problem.axes[0]
    if problem.backward:
        yield _with_terms("each window overwrites the cells that it should add to", _last_terms)
    if isinstance(axis, PoolingAxis):
        yield _with_terms("ceil_mode's further windows are left out", _whole_windows)
    if isinstance(axis, PoolingAxis) and not axis.divisor:
        axes = tuple(
            it._replace(divisor=it.kernel) for it in problem.axes if isinstance(it, PoolingAxis)
        )
        yield Mistake("the divisor is always the kernel's size", problem={"axes": axes})
        yield _with_terms("the padding after the input is not counted", _uncounted_end)
        yield Mistake("the division is left out", attributes={"divisor_override": 1})
    if not (isinstance(axis, SamplingAxis) and axis.mode is Mode.CUBIC):
        return
    cause = f"the other cubic coefficient: it fits a = {-0.75 if axis.antialias else -0.5}"
    yield _with_terms(cause, terms_of, cubics=(-0.5, -0.75))
    wrong: dict[str, dict[str, Any]] = {
        "the half-pixel offset is missing": {"half": 0},
        "the ratio of the sizes is an integer division": {"divide": operator.floordiv},
    }
    if axis.align_corners:
        wrong["the ratio is in / out, although align_corners is set"] = {"corners": 0}
    if axis.antialias:
        wrong["the filter is not widened for downsampling"] = {"widens": False}
        wrong["the weights are not divided by their sum"] = {"normalises": False}
    else:
        wrong["a coordinate is rounded towards zero, not down"] = {"floor": math.trunc}
        wrong["a coordinate is rounded to the nearest, not down"] = {"floor": round}
        wrong["taps past the border are dropped, not clamped"] = {"border": "constant"}
        wrong["taps past the border are reflected, not clamped"] = {"border": "reflect"}
        wrong["taps past the border wrap round, and are not clamped"] = {"border": "wrap"}
        wrong["the first tap is left out"] = {"offsets": (0, 1, 2)}
        wrong["the last tap is left out"] = {"offsets": (-1, 0, 1)}
    yield from (_with_terms(words, _cubic_terms, **options) for words, options in wrong.items())


def _weighted_terms(
    plain: float, along: float, problem: NormGradient, *arrays: Array
) -> Sequence[Array]:
    """A norm's gradients, with factors on dx's terms avg(gamma·g) and x̂·avg(gamma·g·x̂)."""

    def dx_with(**changes: Any) -> Array:
        other = replace(problem, statistics=problem.statistics._replace(**changes))
        return normalisation.gradient(other, *arrays)[0]

    dx, *sums = normalisation.gradient(problem, *arrays)
    without_plain, without_both = dx_with(is_centred=False), dx_with(is_given=True)
    terms = plain * (dx - without_plain) + along * (without_plain - without_both)
    return without_both + terms, *sums


_SWISH_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "is taken for the sigmoid alone": lambda z, sigmoid, scale: sigmoid,
    "is taken for Swish itself": lambda z, sigmoid, scale: z * sigmoid,
    "has the sigmoid of the other sign": lambda z, s, scale: (1 - s) * (1 + scale * z * s),
    "lacks the factor swish_scale": lambda z, sigmoid, scale: sigmoid * (1 + z * (1 - sigmoid)),
}


def _swish_with(derivative: Callable[..., Any], scale: float) -> Any:
    """A stand-in for the `Activation` Swish, with another derivative."""

    def gradient(_: Any, dy: Array, z: Array, scale: float) -> Array:
        return dy * derivative(z, 1 / (1 + np.exp(-scale * z)), scale)

    return SimpleNamespace(function=SimpleNamespace(gradient=gradient), slope=scale)


def _of_norm_gradient(problem: NormGradient) -> Iterator[Mistake]:
    count = problem.channels // problem.groups * problem.positions
    factors: dict[str, tuple[float, float]] = {
        "dx lacks the term avg(gamma·g)": (0, 1),
        "dx lacks the term x̂·avg(gamma·g·x̂)": (1, 0),
        "dx lacks both averages, as if the statistics were constants": (0, 0),
        "dx adds the term avg(gamma·g) that it should subtract": (-1, 1),
        "dx adds the term x̂·avg(gamma·g·x̂) that it should subtract": (1, -1),
    }
    divisors = {"the positions alone": problem.positions, "one less than their count": count - 1}
    divisors |= {"the elements of all groups": count * problem.groups, "one": 1}
    for words, divisor in divisors.items() if problem.statistics.over == "group" else ():
        factors[f"the averages are divided by {words}"] = (count / max(divisor, 1),) * 2
    for description, pair in factors.items() if not problem.statistics.is_given else ():
        yield Mistake(description, formula=functools.partial(_weighted_terms, *pair))
    yield Mistake("rstd is taken for its reciprocal", {"rstd": np.reciprocal})
    if problem.activation.function is not Swish:
        return
    for words, derivative in _SWISH_DERIVATIVES.items():
        activation = _swish_with(derivative, problem.activation.slope)
        yield Mistake(f"Swish's derivative {words}", problem={"activation": activation})


def miswritten(case: Case) -> Iterator[Mistake]:
    """A term, weight or divisor of the formula that is wrong or missing."""
    if isinstance(case._problem, Resampling):
        yield from _of_resampling(case._problem)
    if isinstance(case._problem, NormGradient):
        yield from _of_norm_gradient(case._problem)
