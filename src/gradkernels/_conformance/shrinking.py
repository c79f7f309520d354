"""Smaller neighbours of a case, among which a second run finds the smallest that still fails."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gradkernels._conformance.case import MOST_ELEMENTS, TYPES, Case
from gradkernels._conformance.generating import MOST_CASES, drawn
from gradkernels._conformance.sampler import Sampler
from gradkernels._conformance.settings import LEAST, Settings, plainest, settings_of, size_of
from gradkernels._core.arguments import Shape, integer
from gradkernels._core.errors import InvalidArgumentError

Key = tuple[str, int | None]
"""A setting's name, and the spatial axis if it has a value for each."""

Changes = dict[Key, Any]

_TRIES = 10
"""Draws for each neighbour that is asked for. A small case has fewer neighbours than that."""


def _smaller_values(case: Case) -> dict[Key, list[Any]]:
    """For each setting that can shrink, its `plainest` value, and then some in between."""
    plain, found = plainest(case), {}
    for name, setting in settings_of(case).items():
        values = enumerate(setting) if isinstance(setting, list) else [(None, setting)]
        for axis, value in values:
            if value != (least := plain.get(name, value)):
                between = {least + 1, (least + value) // 2, value - 1} if name in LEAST else set()
                found[name, axis] = [least, *sorted(between - {least, value})]
    return found


def _changes(smaller: dict[Key, list[Any]], seed: int) -> Iterator[Changes]:
    """Ways to shrink a case: first by rule, and then without end at random.

    The rules make plain all settings, all but one, one alone, and all but one axis's. A random way
    shrinks some share of the settings, most often to their plainest value.
    """
    least = {key: values[0] for key, values in smaller.items()}
    yield least
    for key, values in smaller.items():
        yield {other: it for other, it in least.items() if other != key}
        yield from (least | {key: it} for it in values[1:2])
        yield {key: values[0]}
    for axis in dict.fromkeys(axis for _, axis in smaller):
        yield {key: it for key, it in least.items() if key[1] != axis}
    draw = random.Random(seed).random
    for share in itertools.cycle([0.9, 0.75, 0.9, 0.6, 0.3]):
        yield {
            key: values[int(draw() ** 2 * len(values))]
            for key, values in smaller.items()
            if draw() < share
        }


def _changed(settings: Settings, changes: Changes) -> Settings:
    """The settings after `changes`, with inputs lengthened and padding cut to suit the windows."""
    new = {name: list(it) if isinstance(it, list) else it for name, it in settings.items()}
    for (name, axis), value in changes.items():
        if axis is None:
            new[name] = value
        else:
            new[name][axis] = value
    for axis, taps in enumerate(new.get("kernel_size", [])):
        if "padding" in new:
            new["padding"][axis] = min(new["padding"][axis], taps // 2)
        pads = [(new.get(it) or new["padding"])[axis] for it in ("pad before", "pad after")]
        reach = (taps - 1) * (new["dilation"][axis] if "dilation" in new else 1) + 1
        new["input"][axis] = max(new["input"][axis], reach - sum(pads))
    if isinstance(new.get("scales"), tuple) and all(new["scales"]):
        new["size"] = [
            max(math.floor(n * it), 1) for n, it in zip(new["input"], new["scales"], strict=False)
        ]
    return new


def _shape(settings: Settings) -> Shape:
    channels = settings.get("groups", 1) * settings["group channels"]
    return settings["batch"], channels, *settings["input"]


def with_settings(case: Case, settings: Settings, seed: int) -> Case:
    """A case with other settings, whose values are drawn from those of `case`.

    So a large mean or an infinity stays. Raises `InvalidArgumentError` if no valid case has them.
    """
    chosen = {name: list(it) if isinstance(it, tuple) else it for name, it in settings.items()}
    choices = TYPES[settings["dtype"]], settings["layout"], _shape(settings)
    sampler = Sampler(
        f"{seed} {settings}", "random", *choices, {}, settings=chosen, sources=case.inputs
    )
    with np.errstate(all="ignore"):
        return drawn(case.operator, case.name, sampler)


def neighbours(case: Case, count: int, seed: int) -> list[Case]:
    """Up to `count` cases, from small to large: `case` itself, and smaller or plainer ones.

    To bound the memory, together they have at most about `MOST_ELEMENTS` elements.
    """
    count, seed = integer("count", count, 1, MOST_CASES), integer("seed", seed, 0)
    if not all(math.prod(it.shape) for it in case._specs.values()):
        raise InvalidArgumentError(f"{case.name} has an empty array, so it cannot be smaller")
    own, own_size, room = settings_of(case), size_of(case), MOST_ELEMENTS
    found, seen = [case], set()
    for changes in itertools.islice(_changes(_smaller_values(case), seed), _TRIES * count):
        if len(found) == count:
            break
        new = _changed(own, changes)
        if repr(new) in seen or 4 * math.prod(_shape(new)) > room:
            continue
        seen.add(repr(new))
        with contextlib.suppress(InvalidArgumentError):
            if (size := size_of(neighbour := with_settings(case, new, seed))) < own_size:
                found.append(neighbour)
                room -= size[0]
    return [
        replace(it, name=f"{case.operator}-{number:04}-{'same' if it is case else 'smaller'}")
        for number, it in enumerate(sorted(found, key=size_of))
    ]
