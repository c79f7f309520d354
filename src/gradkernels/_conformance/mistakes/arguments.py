"""Mistakes with an operator's arguments: ignored, taken the other way, or for the wrong axis."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance.case import Case
from gradkernels._conformance.locations import spatial_names
from gradkernels._conformance.mistakes.making import Mistake, operands
from gradkernels._conformance.settings import axes_of, settings_of
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._ops.convolution.problem import Axis, Convolution, Padding
from gradkernels._ops.resampling.problem import Resampling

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
    if given.get("scales") and all(np.ravel(given["scales"])):
        inverted = [1 / it for it in np.ravel(given["scales"]).tolist()]
        yield Mistake("each scale is taken for its reciprocal", attributes={"scales": inverted})
    if mode := _NEAREST.get(str(given.get("mode"))):
        yield Mistake(f"the other nearest mode: it fits {mode}", attributes={"mode": mode})
    if letters := given.get("filter_format"):
        name = "filter" if "filter" in case.inputs else next(iter(case.expected))
        flip = functools.partial(np.flip, axis=[n for n, it in enumerate(letters) if it in "DHW"])
        description = "a flipped filter: a convolution, where the operator is a correlation"
        yield Mistake(description, {name: flip})


Changes = dict[int, dict[str, Any]]
"""For some of a problem's axes, other values of their fields."""


def _places(count: int) -> list[tuple[str, Sequence[int]]]:
    """Words for all axes together and for each alone, with those axes."""
    each = [(f" along the {name}", [n]) for n, name in enumerate(spatial_names(count))]
    return [("", range(count)), *each] if count > 1 else [("", [0])]


def _of_a_convolution(axes: Sequence[Axis]) -> Iterator[tuple[str, Changes]]:
    """The mistakes with a convolution's pads and dilations."""
    for place, which in _places(len(axes)):
        chosen = [(n, axes[n]) for n in which]
        yield (
            f"swapped pads: before and after{place}",
            {n: {"before": it.after} for n, it in chosen},
        )
        swapped = {n: {"stride": it.dilation, "dilation": it.stride} for n, it in chosen}
        yield f"stride and dilation change places{place}", swapped
        for mode, words in _OTHER_PADDING.items():
            modes = {n: {"padding": mode} for n, it in chosen if it.before or it.after}
            yield f"the padding{place} {words}", modes
        for step, word in (1, "early"), (-1, "late"):
            shifted = {n: {"before": it.before + step} for n, it in chosen}
            yield f"windows start one cell {word}{place}", shifted


def _of_a_field(axes: Sequence[Any], field: str) -> Iterator[tuple[str, Changes]]:
    """The mistakes in which one of `_FIELDS` is ignored, or taken from another axis."""
    names, every, (word, neutral) = spatial_names(len(axes)), range(len(axes)), _FIELDS[field]
    own = [{field: getattr(axis, field)} for axis in axes]
    for place, which in _places(len(axes)):
        yield f"the {word}{place} is ignored", {n: {field: neutral} for n in which}
    for n, m in itertools.permutations(every, 2):
        if n < m:
            yield f"the {names[n]} and the {names[m]} swap their {word}s", {n: own[m], m: own[n]}
        yield f"the {names[n]} takes the {names[m]}'s {word}", {n: own[m]}
    for n in every if len(axes) > 2 else ():
        yield f"every axis takes the {names[n]}'s {word}", dict.fromkeys(every, own[n])


def mixed_up_axes(case: Case) -> Iterator[Mistake]:
    """A stride, dilation, pad, kernel or scale that is ignored, or taken from another axis."""
    problem = case._problem
    if not isinstance(problem, (Convolution, Resampling)):
        return
    axes = axes_of(problem)
    fields = [it for it in _FIELDS if hasattr(axes[0], it)]
    fields = [it for it in fields if not isinstance(getattr(axes[0], it), Padding)]  # No number.
    found = [it for field in fields for it in _of_a_field(axes, field)]
    found += _of_a_convolution(axes) if isinstance(problem, Convolution) else []
    absent = problem.axes[: -len(axes)]  # A 2D convolution has a depth of one cell.
    for description, changes in found:
        changed = [axis._replace(**changes.get(n, {})) for n, axis in enumerate(axes)]
        if tuple(changed) != axes:
            yield Mistake(description, problem={"axes": (*absent, *changed)})


def _shortened(bits: int, rounding: Any, array: NumpyArray) -> NumpyArray:
    """The values with only so many significant `bits`."""
    fraction, exponent = np.frexp(array)
    short: NumpyArray = np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits)
    return short


def short_operands(case: Case) -> Iterator[Mistake]:
    """float32 inputs that lose bits before they are used."""
    if names := [it.name for it in operands(case) if case._specs[it.name].dtype is DType.FLOAT32]:
        for bits, kind in (11, "TF32 or float16"), (8, "bfloat16"):
            for rounding, verb in (np.rint, "rounded"), (np.trunc, "cut"):
                changes = dict.fromkeys(names, functools.partial(_shortened, bits, rounding))
                yield Mistake(
                    f"low precision: operands are {verb} to {bits} bits, as in {kind}", changes
                )
