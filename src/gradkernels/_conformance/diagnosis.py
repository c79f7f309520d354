"""Finding the likely cause of a wrong answer, by making each known mistake with the formula."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradkernels._conformance.case import Case, computed, operators, widened
from gradkernels._conformance.judging import Standard
from gradkernels._conformance.rounding import half_step, rounded
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._core.problem import Port
from gradkernels._core.reference import by_formula
from gradkernels._ops.resampling.problem import Mode
from gradkernels._ops.resampling.reference import resample, terms_of

_SWITCHES = "align_corners", "count_include_pad", "antialias", "activate"
_IGNORED = {"scales": None, "divisor_override": None, "swish_scale": 1.0, "slope": None}
"""The value with which each of these attributes has no effect."""
_NEUTRAL = {"bias": 0.0, "gamma": 1.0, "beta": 0.0}
"""The value that each of these arrays would have to hold to have no effect."""
_NEAREST = {"nearest": "nearest-exact", "nearest-exact": "nearest"}

_LOOSER = 8
"""The factor on the bounds for matching a mistake, whose sums and rounding differ from ours."""

_HALF_PRECISION = 0.05
"""The largest relative error that is put down to half precision without further evidence."""


class Mistake(NamedTuple):
    """A known mistake: the reference with some `arguments` changed, and its output rearranged."""

    description: str
    arguments: dict[str, Any]
    afterwards: Callable[[NumpyArray], NumpyArray] = np.asarray


def _orders(problem: Any, port: Port) -> list[tuple[int, ...]]:
    """The other orders in which an array's axes are commonly stored."""
    usual, orders = tuple(range(len(port.shape))), []
    if port.channel_axis is not None:
        orders = [port.order(False), port.order(True)]
    elif len(own := getattr(problem, "filter_format", "")) == len(usual):
        taps = own.replace("N", "").replace("C", "")
        formats = f"NC{taps}", f"N{taps}C", f"{taps}CN", f"CN{taps}"
        orders = [tuple(map(own.index, letters)) for letters in formats]
    return [it for it in dict.fromkeys([*orders, usual[::-1]]) if it != usual]


def _written_as(order: tuple[int, ...], array: NumpyArray) -> NumpyArray:
    return array.transpose(order).reshape(array.shape)


def _read_as(order: tuple[int, ...], array: NumpyArray) -> NumpyArray:
    return array.reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))


def _wrong_attributes(case: Case) -> Iterator[Mistake]:
    """A switch that is taken the other way, an argument that is ignored, and swapped pads."""
    given = case.attributes
    parameters = inspect.signature(operators()[case.operator].check).parameters
    for key in filter(parameters.__contains__, _SWITCHES):
        other = not given.get(key, parameters[key].default)
        yield Mistake(f"the other {key}: it fits {key}={other}", {key: other})
    for key, neutral in _IGNORED.items():
        if given.get(key) is not None:
            yield Mistake(f"{key} is ignored", {key: neutral})
    for key in filter(case.inputs.__contains__, _NEUTRAL):
        yield Mistake(f"{key} is ignored", {key: np.full(case.inputs[key].shape, _NEUTRAL[key])})
    if mode := _NEAREST.get(str(given.get("mode"))):
        yield Mistake(f"the other nearest mode: it fits {mode}", {"mode": mode})
    if pads := given.get("pads"):
        ends = [pads[index ^ 1] for index in range(len(pads))]
        yield Mistake("swapped pads: before and after", {"pads": ends})
        yield Mistake("swapped pads: the last axis first", {"pads": ends[::-1]})


def _flipped_filter(problem: Any, inputs: dict[str, NumpyArray]) -> Iterator[Mistake]:
    letters = getattr(problem, "filter_format", "")
    flip = functools.partial(np.flip, axis=[n for n, it in enumerate(letters) if it in "DHW"])
    description = "a flipped filter: a convolution, where the operator is a correlation"
    if "filter" in inputs:
        yield Mistake(description, {"filter": flip(inputs["filter"])})
    elif letters:  # The output is the filter's gradient.
        yield Mistake(description, {}, flip)


def _wrong_layouts(problem: Any, inputs: dict[str, NumpyArray], output: Port) -> Iterator[Mistake]:
    """One array whose axes are taken in another order, and all in the other `data_format`."""
    for order in _orders(problem, output):
        description = f"a wrong layout: the output has its axes in the order {order}"
        yield Mistake(description, {}, functools.partial(_written_as, order))
    ports = [it for it in problem.inputs if it.name in inputs and it.read]
    for port in ports:
        for order in _orders(problem, port):
            misread = {port.name: _read_as(order, inputs[port.name])}
            yield Mistake(f"a wrong layout: {port.name} is read in the order {order}", misread)

    def other(port: Port) -> tuple[int, ...]:
        return port.order(channels_last=port.channel_axis == port.batch_axes)

    activations = [it for it in ports if it.channel_axis is not None]
    misread = {it.name: _read_as(other(it), inputs[it.name]) for it in activations}
    description = "a wrong layout: data_format is taken for the other one"
    yield Mistake(description, misread, functools.partial(_written_as, other(output)))


def _mistaken_outputs(case: Case, name: str) -> Iterator[tuple[str, NumpyArray]]:
    """Each known mistake's description, with what it would make of the output `name`."""
    problem, inputs = case._problem, {key: widened(it) for key, it in case.inputs.items()}
    for other in case.expected.keys() - {name}:
        yield f"swapped outputs: this is {other}", case.expected[other]
    layouts = _wrong_layouts(problem, inputs, case._ports[name])
    for it in itertools.chain(_wrong_attributes(case), _flipped_filter(problem, inputs), layouts):
        with contextlib.suppress(InvalidArgumentError):
            outputs = list(case.expected.values())
            if it.arguments:
                outputs = computed(case.operator, inputs | case.attributes | it.arguments)
            yield it.description, it.afterwards(outputs[list(case.expected).index(name)])
    axis: Any = next(iter(getattr(problem, "axes", ())), None)
    if getattr(axis, "mode", None) is Mode.CUBIC:
        terms = functools.partial(terms_of, cubics=(-0.5, -0.75))
        cause = f"the other cubic coefficient: it fits a = {-0.75 if axis.antialias else -0.5}"
        yield cause, by_formula(case._call(), functools.partial(resample, terms=terms))


def _fits(standard: Standard, mistaken: NumpyArray, actual: NumpyArray) -> bool:
    """Whether `actual` matches a `mistaken` output, and far better than it does the right one."""
    if mistaken.shape != actual.shape:
        return False
    finite = standard.bound[np.isfinite(standard.bound)]
    bound = np.full(actual.shape, _LOOSER * finite.max(initial=0)) + 1e-6 * np.abs(mistaken)
    theirs = replace(standard, expected=mistaken, bound=bound)
    is_nearer = 4 * theirs.relative_error(actual) < standard.relative_error(actual)
    return is_nearer and not theirs.wrong(actual).any()


def _never_written(standard: Standard, actual: NumpyArray) -> str | None:
    """The cause, if the wrong elements all hold one value, as fresh memory would."""
    held = actual[wrong := standard.wrong(actual)]
    is_one_value = held.size and (np.isnan(held).all() or (held == held[0]).all())
    is_blank = is_one_value and (np.isnan(held[0]) or not held[0])
    is_varied = actual.size > 2 and np.ptp(standard.expected) > 0
    if (is_blank or is_varied) and (np.isnan(actual).all() or (actual == actual.flat[0]).all()):
        return f"the output was never written: it is all {actual.flat[0]:g}"
    if held.size > 1 and (is_blank or (is_one_value and np.ptp(standard.expected[wrong]) > 0)):
        return f"the output was never written there: those elements are all {held[0]:g}"
    return None


def _misstored(standard: Standard, actual: NumpyArray) -> Iterator[str]:
    """The causes, if the values are right but for their byte order, type or rounding."""
    stored = actual.astype(standard.dtype.numpy)
    bits, readings = stored.view(f"u{stored.itemsize}"), {}
    readings["the bytes are big-endian"] = bits.byteswap().view(stored.dtype), standard.dtype
    for half in (DType.FLOAT16, DType.BFLOAT16) if stored.itemsize == 2 else ():
        readings[f"the bytes are those of {half}"] = bits.view(half.numpy), half
    for description, (values, dtype) in readings.items():
        if replace(standard, dtype=dtype).admits(values.astype(np.float64)):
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


def _half_precision(standard: Standard, actual: NumpyArray) -> str | None:
    """The cause, if errors are small and everywhere, or a half type could hold float32 results."""
    is_spread = (standard.excess(actual) > standard.bound / 4).mean() > 0.05 and actual.size > 1
    is_small = standard.relative_error(actual) < _HALF_PRECISION and np.isfinite(actual).all()
    is_narrow = standard.dtype is DType.FLOAT32 and any(
        (rounded(actual, half) == actual).all() for half in (DType.FLOAT16, DType.BFLOAT16)
    )
    falls_short = is_narrow and (np.abs(actual) <= np.abs(standard.expected)).all()
    if is_spread and (is_small or falls_short) and standard.dtype is not DType.INT64:
        return "half-precision accumulation, or operands cut to fewer bits, as in TF32"
    return None


def likely_causes(case: Case, name: str, standard: Standard, actual: NumpyArray) -> list[str]:
    """The known mistakes that would give `actual` for the output `name`, the likeliest first."""
    with np.errstate(all="ignore"):
        unwritten = _never_written(standard, actual)
        if unwritten and " there" not in unwritten:  # That leaves nothing to explain.
            return [unwritten]
        found = [why for why, it in _mistaken_outputs(case, name) if _fits(standard, it, actual)]
        found += _misstored(standard, actual)
        others = _constant_factor(standard, actual), _constant_offset(standard, actual), unwritten
        found += filter(None, others)
        return found or list(filter(None, [_half_precision(standard, actual)]))
