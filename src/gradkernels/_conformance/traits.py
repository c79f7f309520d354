"""The traits of a case: statements such as "groups > 1", by which failing cases are told apart."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance import huge
from gradkernels._conformance.case import Case, widened
from gradkernels._conformance.locations import spatial_names
from gradkernels._conformance.sampler import LARGE
from gradkernels._conformance.settings import LEAST, OPTIONAL_INPUTS, Settings, axes_of, settings_of

USUAL, UNUSUAL = 60, 600
"""The odds against a trait being the one that a given bug needs. Most need a feature to be in use;
few need its absence, or a size past some limit."""

Trait = tuple[str, int]
"""Words that can follow "these cases have", and the odds against them."""

_TILES = 2, 4, 8, 16, 32, 64, 128, 256
_OFFSETS = LARGE, LARGE // 2, huge.HUGE, 256
"""The elements that offsets of 16 bits, of 32 bits with a sign and of 8 bits can reach."""


def _along(yes: str, no: str, holds: Sequence[bool], odds: int = USUAL) -> Iterator[Trait]:
    """The traits that say along which spatial axes something `holds`: `yes` if so, else `no`."""
    if any(holds):
        yield f"{yes} along some axis", odds
    if holds and len(set(holds)) == 1:
        yield f"{yes if holds[0] else no} along every axis", UNUSUAL
    for name, it in zip(spatial_names(len(holds)), holds, strict=True):
        yield f"{yes if it else no} along the {name}", odds if it else UNUSUAL


def _differing(name: str, values: Sequence[Any], odds: int = USUAL) -> Iterator[Trait]:
    """The traits that say between which spatial axes a setting's `values` differ."""
    if len(set(values)) > 1 and len(values) > 2:
        yield f"{name} that differs between axes", odds
    named = zip(spatial_names(len(values)), values, strict=True)
    for (one, first), (other, second) in itertools.combinations(named, 2):
        if first != second:
            yield f"{name} that differs between {one} and {other}", odds


def _of_a_count(name: str, count: int) -> Iterator[Trait]:
    """The traits that compare a count with the usual sizes of vectors, tiles and buffers."""
    yield (f"{name} > 1", USUAL) if count > 1 else (f"{name} = 1", UNUSUAL)
    limits = *_TILES, 512, 1024, 2048, 4096
    yield from ((f"{name} > {it}", UNUSUAL) for it in reversed(limits) if count > it)
    yield from ((f"{name} <= {it}", UNUSUAL) for it in _TILES if count <= it)
    for tile in _TILES:
        yield f"{name} {'not ' * bool(count % tile)}a multiple of {tile}", UNUSUAL


def _of_attributes(settings: Settings) -> Iterator[Trait]:
    yield f"channels {settings['layout']}", USUAL
    yield settings["dtype"], USUAL
    if settings["dtype"] in ("float16", "bfloat16"):
        yield "a half type", USUAL
    for name, value in settings.items():
        if name in OPTIONAL_INPUTS:
            yield f"{name} given" if value else f"no {name}", USUAL
        elif name == "float32 parameters":
            yield "float32 parameters beside a half type" if value else "half parameters", USUAL
        elif name not in (*LEAST, "layout", "dtype"):
            if isinstance(value, (tuple, int, float)) and not isinstance(value, bool):
                if name in ("scales", "divisor_override", "slope"):
                    yield f"{name} given", USUAL
                if not isinstance(value, tuple):
                    yield from [(f"{name} other than 1", USUAL)] * (value != 1)
                    yield from [(f"{name} < 0", USUAL)] * (value < 0)
            yield f"{name}={value if isinstance(value, str) else json.dumps(value)}", USUAL


def _of_windows(settings: Settings, axes: Sequence[Any]) -> Iterator[Trait]:
    """The traits of a convolution's or a pooling's windows."""
    before = settings.get("pad before") or settings["padding"]
    after = settings.get("pad after") or before
    values = {"kernel": settings["kernel_size"], "stride": settings["stride"]}
    values |= {"dilation": settings.get("dilation", [1] * len(axes))}
    for name, along in (values | {"padding": list(map(max, before, after))}).items():
        least = LEAST.get(name, 1)
        yield from _along(f"{name} > {least}", f"{name} = {least}", [it > least for it in along])
        yield from _differing(name, before if name == "padding" else along)
        for limit in 2, 3, 127:
            holds = [it > limit for it in along]
            yield from _along(f"{name} > {limit}", f"{name} <= {limit}", holds, UNUSUAL)
    kernel, stride, dilation = map(np.array, values.values())
    first, last = np.array(before), np.array(after)
    inputs, outputs = np.array([(axis.input, axis.output) for axis in axes]).T
    reach = (kernel - 1) * dilation + 1
    past = (outputs - 1) * stride + reach - first - inputs
    statements = {
        ("pad before > 0", "pad before = 0"): first > 0,
        ("uneven pads", "even pads"): first != last,
        ("overlapping windows", "no overlap"): (reach > stride) & (outputs > 1),
        ("gaps between windows", "no gaps"): (reach < stride) & (outputs > 1),
        ("a window past the padding", "no window past the padding"): past > last,
        ("a window past the input's end", "no window past the input's end"): past > 0,
        ("cells after the last window", "no cells after the last window"): past < 0,
        ("a kernel larger than the input", "a kernel within the input"): reach > inputs,
        ("an even kernel", "an odd kernel"): kernel % 2 == 0,
    }
    for words, found in statements.items():
        yield from _along(*words, found.tolist())


def _of_axes(settings: Settings, axes: Sequence[Any]) -> Iterator[Trait]:
    if "kernel_size" in settings:
        yield from _of_windows(settings, axes)
    elif axes:
        yield from _along("upsampling", "no upsampling", [it.output > it.input for it in axes])
        yield from _along("downsampling", "no downsampling", [it.output < it.input for it in axes])
        yield from _along("an unchanged size", "a new size", [it.output == it.input for it in axes])
        yield from _differing("scale", [getattr(it, "scale", None) for it in axes])
    yield from _along("one output cell", "several output cells", [it.output == 1 for it in axes])
    yield from _along(
        "one input cell", "several input cells", [n == 1 for n in settings["input"]] * bool(axes)
    )
    yield from _differing("an input size", settings["input"], UNUSUAL)
    yield from _differing("an output size", [it.output for it in axes], UNUSUAL)


def _of_sizes(case: Case, settings: Settings) -> Iterator[Trait]:
    groups, channels = settings.get("groups", 1), settings["group channels"]
    counts = {"batch": settings["batch"], "groups": groups, "channels": groups * channels}
    counts["channels in a group"] = channels  # Without groups, "channels" comes first and wins.
    if outputs := settings.get("group outputs"):
        counts |= {"output channels": groups * outputs, "output channels in a group": outputs}
        if outputs != channels:
            yield f"{'more' if outputs > channels else 'fewer'} output channels than inputs", USUAL
    sizes = {name: math.prod(huge.shape_of(case, name)) for name in case._specs}
    for limit in _OFFSETS:
        for name, size in ({"an array": max(sizes.values())} | sizes).items():
            if size > limit:
                odds = USUAL if limit in (LARGE, huge.HUGE) else UNUSUAL
                yield f"more than {limit:,} elements in {name}", odds
    counts["positions"] = math.prod(settings["input"])
    counts |= zip(spatial_names(len(settings["input"])), settings["input"], strict=True)
    for axis in axes_of(case._problem)[-1:]:
        counts["output width"] = axis.output
    for name, count in counts.items():
        yield from _of_a_count(name, count)
    yield f"{len(settings['input'])} spatial axes", UNUSUAL


def _of_values(case: Case) -> Iterator[Trait]:
    for name, array in case.inputs.items():
        values = widened(array)
        if not np.isfinite(values).all():
            yield f"an infinity or NaN in {name}", USUAL
        elif values.size > 1:
            if abs(values.mean()) > 10 * values.std() > 0:
                yield f"a large mean in {name}", USUAL
            if np.abs(values).max() > 1000:
                yield f"values past 1,000 in {name}", UNUSUAL
            if not values.all():
                yield f"zeros in {name}", UNUSUAL
            if (values != values.round()).any():
                yield f"fractions in {name}", UNUSUAL
            if values.min() < 0:
                yield f"negative values in {name}", UNUSUAL


def traits_of(case: Case) -> dict[str, int]:
    """A case's traits with their odds. Of two that fit as well, the earlier is to be preferred."""
    settings = settings_of(case)
    geometry = _of_axes(settings, axes_of(case._problem))
    return dict(
        [*_of_attributes(settings), *_of_sizes(case, settings), *geometry, *_of_values(case)]
    )
