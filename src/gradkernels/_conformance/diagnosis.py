"""Finding the likely cause of a wrong answer: a known mistake, or a pattern in its errors."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from gradkernels._conformance import locations, mistakes
from gradkernels._conformance.case import Case
from gradkernels._conformance.judging import Standard
from gradkernels._conformance.mistakes import Mistake
from gradkernels._conformance.rounding import half_step, rounded, typical
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

_LOOSER = 8
"""The factor on the bounds for matching a mistake, whose sums and rounding differ from ours."""

_SEARCH_SECONDS, _FEWEST_TRIED = 1.0, 12
"""Mistakes are tried on a case for about this long by `_seconds`, but at least so many."""

_HALF_PRECISION, _HALF_PRECISION_WORST = 0.05, 0.25
"""The largest relative errors that are put down to half precision: overall, and of one element."""

_RELATED = 0.4
"""Errors that correlate so much with their neighbours' or with the result are no rounding noise."""

_MANY = 16
"""Elements that are enough to show a pattern."""

_LAST_COUNTED = 256, 2048
"""The sums of ones to which bfloat16 and float16 can add no further one."""


def _fits(standard: Standard, mistaken: NumpyArray, actual: NumpyArray) -> bool:
    """Whether `actual` matches a `mistaken` output, and far better than it does the right one."""
    if mistaken.shape != actual.shape:
        return False
    theirs = replace(standard, expected=mistaken)
    if not theirs.distance(actual) < standard.distance(actual):  # This rules most out cheaply.
        return False
    if not 4 * theirs.distance(actual, True) < standard.distance(actual, True):
        return False
    finite = standard.bound[np.isfinite(standard.bound)]
    bound = _LOOSER * finite.max(initial=0) + 1e-6 * np.abs(mistaken)
    return not replace(theirs, bound=bound).wrong(actual).any()


def _holds_one_value(values: NumpyArray) -> bool:
    return bool(np.isnan(values).all() or (values == values.flat[0]).all())


def _stalls(standard: Standard, actual: NumpyArray) -> bool:
    """Whether each wrong element is a sum that a half type has stopped counting."""
    wrong = standard.wrong(actual)
    is_stuck = np.isin(np.abs(actual), _LAST_COUNTED) & (actual / standard.expected < 1)
    return bool(wrong.any() and is_stuck[wrong].all())


def _shown(value: float) -> str:
    """The one value that blank elements hold, with the other ways in which it could get there."""
    if np.isnan(value):
        return "nan. Or they were not cleared before adding, or the arithmetic gives NaN"
    return f"{value:g}" if value else "0. Or a factor is zero, or a loop skips them"


def _blank(standard: Standard, actual: NumpyArray) -> str | None:
    """The cause, if the whole output holds one value, as fresh memory would."""
    value, is_varied = actual.flat[0], actual.size > 2 and np.ptp(standard.expected) > 0
    if not (_holds_one_value(actual) and (is_varied or np.isnan(value) or not value)):
        return None
    return f"a blank output, perhaps never written: its elements are all {_shown(value)}"


def _partly_blank(standard: Standard, actual: NumpyArray, names: list[str]) -> str | None:
    """The cause, if the wrong elements all hold one value. It names an axis whose end they fill."""
    held = actual[wrong := standard.wrong(actual)]
    if held.size < 2 or not _holds_one_value(held):
        return None
    if held[0] and not np.isnan(held[0]) and not np.ptp(standard.expected[wrong]) > 0:
        return None
    place = ""
    for name, indices, axis in zip(names, np.nonzero(wrong), itertools.count(), strict=False):
        slabs = np.moveaxis(actual, axis, 0)
        for end, part in ("start", slabs[: indices.max() + 1]), ("end", slabs[indices.min() :]):
            if _holds_one_value(part):
                place = f", at the {end} of the {name} axis"
    return (
        f"a blank part, perhaps never written there{place}: its elements are all {_shown(held[0])}"
    )


def _misstored(standard: Standard, actual: NumpyArray) -> Iterator[str]:
    """The causes, if the values are right but for their byte order, type or rounding."""
    stored = actual.astype(standard.dtype.numpy)
    bits, readings = stored.view(f"u{stored.itemsize}"), {}
    readings["the bytes are big-endian"] = bits.byteswap().view(stored.dtype), standard.dtype
    for half in (DType.FLOAT16, DType.BFLOAT16) if stored.itemsize == 2 else ():
        readings[f"the bytes are those of {half}"] = bits.view(half.numpy), half
    for description, (values, dtype) in readings.items():
        # A NaN's own bytes are lost when it is widened, so a few are taken on trust.
        is_lost = np.isnan(actual) & (np.isnan(actual).mean() < 0.1)
        read = np.where(is_lost, standard.expected, values.astype(np.float64))
        if replace(standard, dtype=dtype).admits(read) and (read != actual)[~is_lost].any():
            yield description
    outwards = actual + np.sign(standard.expected) * half_step(standard.expected, standard.dtype)
    if stored.itemsize == 2 and standard.admits(outwards):
        yield f"the result is truncated to {standard.dtype}, not rounded to the nearest"


def _constant_offset(standard: Standard, actual: NumpyArray) -> str | None:
    offset = float(np.mean(actual - standard.expected))
    fits = actual.size > 2 and _fits(standard, standard.expected + offset, actual)
    return f"a constant offset of {offset:.3g}" if fits else None


def _constant_factor(standard: Standard, actual: NumpyArray) -> str | None:
    both = np.isfinite(actual) & np.isfinite(standard.expected)
    expected = standard.expected[both].astype(np.float64)
    factor = float(actual[both] @ expected / (expected @ expected or 1))
    slack = 2**-7 * abs(factor - 1) * np.abs(standard.expected) / _LOOSER
    scaled = replace(standard, bound=standard.bound * abs(factor) + slack)
    is_plausible = factor and np.count_nonzero(expected) > 1
    if is_plausible and _fits(scaled, standard.expected * factor, actual):
        return f"a constant factor of {factor:.{5 if standard.dtype is DType.FLOAT32 else 3}g}"
    return None


def _correlation(one: NumpyArray, other: NumpyArray) -> float:
    return abs(float(np.sum(one * other) / (np.linalg.norm(one) * np.linalg.norm(other) or 1)))


def _spares_a_slice(standard: Standard, is_off: NumpyArray) -> bool:
    """Whether one index of some axis has no errors, although its sums are as large as others'."""
    is_exposed = (standard.bound > np.median(standard.bound) / 2) & (standard.expected != 0)
    for axis in range(is_off.ndim):
        others = tuple(it for it in range(is_off.ndim) if it != axis)
        due = is_exposed.sum(others) * is_off.mean()
        if (~is_off.any(others) & (due > 4 * _MANY)).any():
            return True
    return False


def _is_rounding_noise(standard: Standard, actual: NumpyArray) -> bool:
    """Whether the errors are as small, widespread and unrelated as those of sums in a half type.

    If no half type could hold the result, its last step was in float32, and most must be wrong.
    """
    expected, excess = np.nan_to_num(standard.expected, posinf=0, neginf=0), standard.excess(actual)
    is_gross = excess > _HALF_PRECISION_WORST * (np.abs(expected) + typical(expected))
    if is_gross.any() or standard.relative_error(actual) > _HALF_PRECISION:
        return False
    is_narrow = any((rounded(actual, it) == actual).all() for it in (DType.FLOAT16, DType.BFLOAT16))
    is_off = excess > standard.bound / 4
    is_widespread = is_off.sum() > max((0.05 if is_narrow else 0.5) * actual.size, _MANY)
    if not is_widespread or _spares_a_slice(standard, is_off):
        return False
    errors = np.copysign(excess, actual - expected)
    lines = [np.moveaxis(errors, axis, 0) for axis, size in enumerate(errors.shape) if size > 1]
    pairs = [(errors, expected), *((it[1:], it[:-1]) for it in lines)]
    return standard.dtype is not DType.INT64 and all(_correlation(*it) < _RELATED for it in pairs)


def _by_its_look(standard: Standard, actual: NumpyArray, names: list[str]) -> Iterator[str | None]:
    """The causes that show in the values alone, without making a mistake in the formula."""
    yield from _misstored(standard, actual)
    yield _constant_factor(standard, actual)
    yield _constant_offset(standard, actual)
    yield _partly_blank(standard, actual, names)


def _seconds(case: Case) -> float:
    """An estimate of the formula's time. It is no measurement, so that verdicts can be repeated."""
    problem, elements = case._problem, sum(math.prod(it.shape) for it in case._specs.values())
    loops = getattr(problem, "taps", 0) * getattr(problem, "batch", 1)
    return float(5e-4 + 4e-8 * elements + 2e-10 * problem.flops + 2e-5 * loops)


def _is_one_of_many(wrong: NumpyArray) -> bool:
    """Whether a single element of many is wrong. The known mistakes spoil more."""
    return bool(wrong.sum() == 1 and wrong.size > _MANY)


def _fitting(
    case: Case,
    tried: Iterable[Mistake],
    failed: Mapping[str, Standard],
    answer: Mapping[str, NumpyArray],
) -> dict[str, list[str]]:
    """For each `failed` output, the descriptions of the `tried` mistakes that would give it."""
    found: dict[str, list[str]] = {name: [] for name in failed}
    for mistake in tried if failed else ():
        for name, mistaken in mistakes.outputs(case, mistake).items():
            if name in failed and _fits(failed[name], mistaken, answer[name]):
                found[name].append(mistake.description)
    return found


def likely_causes(
    case: Case,
    failed: Mapping[str, Standard],
    answer: Mapping[str, NumpyArray],
    suspects: Collection[str] = (),
) -> dict[str, list[str]]:
    """For each `failed` output, the causes that would give its `answer`, the likeliest first.

    `suspects` are the causes found in earlier cases. If one fits, no other mistake is tried.
    """
    with np.errstate(all="ignore"):
        known = mistakes.known(case)
        found = _fitting(case, [it for it in known if it.description in suspects], failed, answer)
        for name, standard in failed.items():
            if _stalls(standard, answer[name]):
                found[name] = ["half-precision accumulation: the sums stop at 256 or 2048"]
            elif blank := _blank(standard, answer[name]):  # Then many mistakes would fit.
                found[name].append(blank)
        unexplained = {
            name: it
            for name, it in failed.items()
            if not found[name] and not _is_one_of_many(it.wrong(answer[name]))
        }
        tried = known[: max(int(_SEARCH_SECONDS / _seconds(case)), _FEWEST_TRIED)]
        found |= _fitting(case, tried, unexplained, answer)
        for name, standard in failed.items():
            actual, others = answer[name], [it for it in case.expected.items() if it[0] != name]
            found[name] += [
                f"swapped outputs: this is {other}"
                for other, values in others
                if _fits(standard, values, actual)
            ]
            if not _holds_one_value(actual) or not found[name]:
                names = locations.axis_names(case._problem, case._ports[name])
                found[name] += filter(None, _by_its_look(standard, actual, names))
        is_noise = (_is_rounding_noise(it, answer[name]) for name, it in failed.items())
        if not any(found.values()) and all(is_noise):
            guess = "half-precision accumulation: a guess from the size of the errors"
            return {name: [guess] for name in failed}
        return {name: list(dict.fromkeys(it)) for name, it in found.items()}
