"""Finding the likely cause of a wrong answer, by making each known mistake with the formula."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gradkernels._conformance.case import Case, computed, widened
from gradkernels._conformance.judging import Standard
from gradkernels._conformance.rounding import half_step, rounded
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._core.problem import Port
from gradkernels._core.reference import by_formula
from gradkernels._ops.resampling.problem import Mode
from gradkernels._ops.resampling.reference import resample, terms_of

Attempt = tuple[str, Callable[[], NumpyArray]]
"""A mistake's description, and what makes the output that it would give."""

_SWITCHES = "align_corners", "count_include_pad", "antialias", "activate"
_IGNORED = {"scales": None, "divisor_override": None, "swish_scale": 1.0, "slope": None}
_NEUTRAL = {"bias": 0, "gamma": 1, "beta": 0}
"""What an array would have to hold to have no effect."""
_NEAREST = {"nearest": "nearest-exact", "nearest-exact": "nearest"}

_LOOSER = 8
"""A mistaken implementation rounds too, and its sums differ from those that the bounds are for."""

_HALF_PRECISION = 0.05
"""The largest relative error that is put down to it, unless the values themselves show it."""


def _orders(problem: Any, port: Port) -> list[tuple[int, ...]]:
    """The other orders in which an array's axes are commonly stored."""
    rank = len(port.shape)
    if port.channel_axis is not None:
        orders = [port.order(False), port.order(True)]
    elif len(own := getattr(problem, "filter_format", "")) == rank:
        taps = own.replace("N", "").replace("C", "")
        formats = f"NC{taps}", f"N{taps}C", f"{taps}CN", f"CN{taps}"
        orders = [tuple(map(own.index, letters)) for letters in formats]
    else:
        orders = []
    return [
        it for it in dict.fromkeys([*orders, tuple(range(rank))[::-1]]) if it != tuple(range(rank))
    ]


def _written_as(array: NumpyArray, order: tuple[int, ...]) -> NumpyArray:
    return array.transpose(order).reshape(array.shape)


def _read_as(array: NumpyArray, order: tuple[int, ...]) -> NumpyArray:
    return array.reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))


class _Mistakes:
    """Those that can be made in one output of a case."""

    def __init__(self, case: Case, name: str) -> None:
        self._case, self._problem, self._name = case, case._problem, name
        self._port, self._expected = case._ports[name], case.expected[name]
        self._inputs = {key: widened(it) for key, it in case.inputs.items()}

    def _with(self, **changes: Any) -> NumpyArray:
        results = computed(self._case.operator, self._inputs | self._case.attributes | changes)
        return results[list(self._case.expected).index(self._name)]

    def _changing(self, description: str, **changes: Any) -> Attempt:
        return description, functools.partial(self._with, **changes)

    def of_attributes(self) -> Iterator[Attempt]:
        given = self._case._arguments
        parameters = self._case._defaults | given
        for key in filter(parameters.__contains__, _SWITCHES):
            other = not parameters[key]
            yield self._changing(f"the other {key}: it fits {key}={other}", **{key: other})
        for key, neutral in _IGNORED.items():
            if given.get(key) is not None:
                yield self._changing(f"{key} is ignored", **{key: neutral})
        for key in filter(self._inputs.__contains__, _NEUTRAL):
            without = np.full_like(self._inputs[key], _NEUTRAL[key])
            yield self._changing(f"{key} is ignored", **{key: without})
        if (mode := _NEAREST.get(str(given.get("mode")))) is not None:
            yield self._changing(f"the other nearest mode: it fits {mode}", mode=mode)
        if pads := given.get("pads"):
            ends = [pads[index ^ 1] for index in range(len(pads))]
            yield self._changing("swapped pads: before and after", pads=ends)
            yield self._changing("swapped pads: the last axis first", pads=ends[::-1])

    def of_the_filter(self) -> Iterator[Attempt]:
        letters = getattr(self._problem, "filter_format", "")
        taps = tuple(axis for axis, letter in enumerate(letters) if letter in "DHW")
        description = "a flipped filter: a convolution, where the operator is a correlation"
        if "filter" in self._inputs:
            yield self._changing(description, filter=np.flip(self._inputs["filter"], taps))
        elif taps:
            yield description, lambda: np.flip(self._expected, taps)

    def of_the_cubic(self) -> Iterator[Attempt]:
        axis = next(iter(getattr(self._problem, "axes", ())), None)
        if axis is not None and getattr(axis, "mode", None) is Mode.CUBIC:
            terms = functools.partial(terms_of, cubics=(-0.5, -0.75))
            description = (
                f"the other cubic coefficient: it fits a = {-0.75 if axis.antialias else -0.5}"
            )
            yield (
                description,
                lambda: by_formula(self._case._call(), functools.partial(resample, terms=terms)),
            )

    def of_layout(self) -> Iterator[Attempt]:
        outputs = _orders(self._problem, self._port)
        for order in outputs:
            yield (
                f"a wrong layout: the output has its axes in the order {order}",
                functools.partial(_written_as, self._expected, order),
            )
        ports = [it for it in self._problem.inputs if it.name in self._inputs and it.read]
        for port in ports:
            for order in _orders(self._problem, port):
                misread = {port.name: _read_as(self._inputs[port.name], order)}
                yield self._changing(
                    f"a wrong layout: {port.name} is read in the order {order}", **misread
                )
        activations = [it for it in ports if it.channel_axis is not None]
        if activations:
            yield (
                "a wrong layout: data_format is taken for the other one",
                functools.partial(self._in_the_other_format, activations),
            )

    def _in_the_other_format(self, activations: list[Port]) -> NumpyArray:
        def other(port: Port) -> tuple[int, ...]:
            return port.order(channels_last=port.channel_axis == port.batch_axes)

        misread = {it.name: _read_as(self._inputs[it.name], other(it)) for it in activations}
        result = self._with(**misread)
        return result if self._port.channel_axis is None else _written_as(result, other(self._port))

    def every(self) -> Iterator[Attempt]:
        for name in self._case.expected.keys() - {self._name}:
            yield f"swapped outputs: this is {name}", self._case.expected[name].copy
        yield from self.of_attributes()
        yield from self.of_the_filter()
        yield from self.of_the_cubic()
        yield from self.of_layout()


def _fits(standard: Standard, mistaken: NumpyArray, actual: NumpyArray) -> bool:
    if mistaken.shape != actual.shape:
        return False
    finite = standard.bound[np.isfinite(standard.bound)]
    bound = np.full(actual.shape, _LOOSER * finite.max(initial=0)) + 1e-6 * np.abs(mistaken)
    theirs = replace(standard, expected=mistaken, bound=bound)
    is_nearer = 4 * theirs.relative_error(actual) < standard.relative_error(actual)
    return is_nearer and not theirs.wrong(actual).any()


def _never_written(standard: Standard, actual: NumpyArray) -> str | None:
    """The wrong elements all hold one value, as fresh memory would."""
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
    """Right values, whose bytes were written in another way."""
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
    scaled = replace(
        standard,
        bound=standard.bound * abs(factor)
        + 2**-7 * abs(factor - 1) * np.abs(standard.expected) / _LOOSER,
    )
    if (
        np.count_nonzero(expected) > 1
        and factor
        and _fits(scaled, standard.expected * factor, actual)
    ):
        return f"a constant factor of {factor:.{5 if standard.dtype is DType.FLOAT32 else 3}g}"
    return None


def _half_precision(standard: Standard, actual: NumpyArray) -> str | None:
    """Small errors everywhere; or float32 results that a half type could hold."""
    is_spread = (standard.excess(actual) > standard.bound / 4).mean() > 0.05 and actual.size > 1
    is_small = standard.relative_error(actual) < _HALF_PRECISION and np.isfinite(actual).all()
    is_narrow = standard.dtype is DType.FLOAT32 and any(
        (rounded(actual, half) == actual).all() for half in (DType.FLOAT16, DType.BFLOAT16)
    )
    falls_short = is_narrow and (np.abs(actual) <= np.abs(standard.expected)).all()
    if is_spread and (is_small or falls_short) and standard.dtype is not DType.INT64:
        return "half-precision accumulation, or operands cut to fewer bits, as in TF32"
    return None


def slips(case: Case, name: str, standard: Standard, actual: NumpyArray) -> list[str]:
    """The known mistakes that would give this output, the likeliest first."""
    with np.errstate(all="ignore"):
        found = [_never_written(standard, actual)]
        if found[0] and " there" not in found[0]:
            return [found[0]]
        for description, attempt in _Mistakes(case, name).every():
            with contextlib.suppress(InvalidArgumentError):
                if _fits(standard, attempt(), actual):
                    found.insert(-1, description)
        whole = _constant_factor(standard, actual), _constant_offset(standard, actual)
        found[-1:-1] = *_misstored(standard, actual), *whole
        return list(filter(None, found)) or list(filter(None, [_half_precision(standard, actual)]))
