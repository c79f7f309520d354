"""Mistakes with an operator's arguments: ignored, taken the other way, or for the wrong axis."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance.case import Case
from gradkernels._conformance.locations import spatial_names
from gradkernels._conformance.mistakes.making import Mistake, input_ports
from gradkernels._conformance.settings import axes_of, settings_of
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._ops.convolution.problem import Convolution, Padding

_SWITCHES = "align_corners", "count_include_pad", "antialias", "activate"
_IGNORED = {"scales": None, "divisor_override": None, "swish_scale": 1.0, "slope": None}
"""The value with which each of these attributes has no effect."""
_NEUTRAL = {"bias": 0.0, "gamma": 1.0, "beta": 0.0, "mean": 0.0, "rstd": 1.0}
"""The value that each of these arrays would have to hold to have no effect."""
_NEAREST = {"nearest": "nearest-exact", "nearest-exact": "nearest"}

_FIELDS = {
    "stride": ("stride", 1),
    "dilation": ("dilation", 1),
    "before": ("padding", 0),
    "padding": ("padding", 0),
    "kernel": ("kernel", 1),
    "scale": ("scale", None),
}
"""For fields of a problem's axes: a word, and the value with which the field has no effect."""

_OTHER_PADDING = {Padding.REPLICATE: "repeats the border", Padding.CIRCULAR: "wraps round"}


def misunderstood(case: Case) -> Iterator[Mistake]:
    """A switch that is taken the other way, an argument that is ignored, and a flipped filter."""
    given = settings_of(case)
    for key in filter(given.__contains__, _SWITCHES):
        other = not given[key]
        yield Mistake(f"the other {key}: it fits {key}={other}", attributes={key: other})
    for key, neutral in _IGNORED.items():
        if given.get(key) is not None:
            yield Mistake(f"{key} is ignored", attributes={key: neutral})
    for key in filter(case.inputs.__contains__, _NEUTRAL):
        neutral_array = functools.partial(np.full_like, fill_value=_NEUTRAL[key])
        yield Mistake(f"{key} is ignored", {key: neutral_array})
    if mode := _NEAREST.get(str(given.get("mode"))):
        yield Mistake(f"the other nearest mode: it fits {mode}", attributes={"mode": mode})
    if letters := given.get("filter_format"):
        name = "filter" if "filter" in case.inputs else next(iter(case.expected))
        flip = functools.partial(np.flip, axis=[n for n, it in enumerate(letters) if it in "DHW"])
        description = "a flipped filter: a convolution, where the operator is a correlation"
        yield Mistake(description, {name: flip})


def _settings_by_axis(axes: Sequence[Any]) -> Iterator[tuple[str, str, Mapping[int, Any]]]:
    """Each mistake with the axes' fields: its description, the field, and its values by axis."""
    names, every = spatial_names(len(axes)), range(len(axes))
    places = [("", every)] * (len(axes) > 1) + [(f" along the {names[n]}", [n]) for n in every]
    for field, (word, neutral) in _FIELDS.items():
        if not hasattr(axes[0], field) or isinstance(getattr(axes[0], field), Padding):
            continue
        values = [getattr(axis, field) for axis in axes]
        if field == "before":
            for place, which in places:
                ends = {n: axes[n].after for n in which}
                yield f"swapped pads: before and after{place}", field, ends
            for mode, (place, which) in itertools.product(_OTHER_PADDING, places):
                modes = {n: mode for n in which if axes[n].before or axes[n].after}
                yield f"the padding{place} {_OTHER_PADDING[mode]}", "padding", modes
        for place, which in places:
            yield f"the {word}{place} is ignored", field, dict.fromkeys(which, neutral)
        for n, m in itertools.permutations(every, 2):
            if n < m:
                swapped = {n: values[m], m: values[n]}
                yield f"the {names[n]} and the {names[m]} swap their {word}s", field, swapped
            yield f"the {names[n]} takes the {names[m]}'s {word}", field, {n: values[m]}
        for n in every if len(axes) > 2 else ():
            yield (
                f"every axis takes the {names[n]}'s {word}",
                field,
                dict.fromkeys(every, values[n]),
            )
        for (place, which), step in itertools.product(places if field == "before" else (), (1, -1)):
            shifted = {n: values[n] + step for n in which}
            yield f"windows start one cell {'early' if step > 0 else 'late'}{place}", field, shifted


def mixed_up_axes(case: Case) -> Iterator[Mistake]:
    """A stride, dilation, pad, kernel or scale that is ignored, or taken from another axis."""
    problem = case._problem
    if not (axes := axes_of(problem)) or hasattr(problem, "cells"):  # Indices tie a maximum's axes.
        return
    absent = problem.axes[: -len(axes)] if isinstance(problem, Convolution) else ()
    for description, field, values in _settings_by_axis(axes):
        changed = [
            it._replace(**{field: values[n]}) if n in values else it for n, it in enumerate(axes)
        ]
        if tuple(changed) != axes:
            yield Mistake(description, problem={"axes": (*absent, *changed)})


def _shortened(bits: int, rounding: Any, array: NumpyArray) -> NumpyArray:
    fraction, exponent = np.frexp(array)
    short: NumpyArray = np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits)
    return short


def short_operands(case: Case) -> Iterator[Mistake]:
    """float32 inputs that lose bits before they are used."""
    ports = [it for it in input_ports(case) if it.channel_axis is not None or it.name == "filter"]
    if names := [it.name for it in ports if case._specs[it.name].dtype is DType.FLOAT32]:
        for bits, kind in (11, "TF32 or float16"), (8, "bfloat16"):
            for rounding, verb in (np.rint, "rounded"), (np.trunc, "cut"):
                changes = dict.fromkeys(names, functools.partial(_shortened, bits, rounding))
                yield Mistake(
                    f"low precision: operands are {verb} to {bits} bits, as in {kind}", changes
                )
