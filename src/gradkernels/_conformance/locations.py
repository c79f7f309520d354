"""Saying where in an output the wrong elements lie."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._core.problem import Port

_WORDS = {"D": "depth", "H": "height", "W": "width"}
_WIDEST_BORDER = 3
"""The widest band of cells, at the ends of the spatial axes, that is called a border."""
_FEWEST_FOR_A_PATTERN = 4

_CHANCE = 0.2
"""A range of indices is not named if scattered errors would keep to one with this probability."""


def spatial_names(count: int) -> list[str]:
    """A word for each of so many spatial axes."""
    numbered = [f"spatial axis {n}" for n in range(count)]
    return list(_WORDS.values())[3 - count :] if count <= 3 else numbered


def axis_names(problem: Any, port: Port) -> list[str]:
    """A word for each axis of an input or output."""
    rank = len(port.shape)
    if port.channel_axis is not None:
        words = [*["sample"] * port.batch_axes, "channel", *spatial_names(len(port.spatial))]
        return [words[port.order(channels_last=False).index(axis)] for axis in range(rank)]
    if len(letters := getattr(problem, "filter_format", "")) == rank:
        return [(_WORDS | {"N": "output channel", "C": "input channel"})[it] for it in letters]
    over = problem.statistics.over if port.name in ("mean", "rstd") else "batch"
    if over != "batch" and rank > 1:
        return ["sample", *(["group"] if over == "group" else spatial_names(rank - 1))]
    return ["channel"] if rank == 1 else [f"axis {axis}" for axis in range(rank)]


def _ranges(wrong: NumpyArray, names: list[str]) -> Iterator[str]:
    """Words for the wrong elements' indices, along each axis where they keep to a part of it."""
    for axis, (name, size) in enumerate(zip(names, wrong.shape, strict=True)):
        indices = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(axis=1))
        first, last = indices[[0, -1]]
        by_chance = (len(indices) / size) ** int(wrong.sum()) * size
        if by_chance > _CHANCE or (len(indices) <= last - first and name in _WORDS.values()):
            continue
        if len(indices) <= last - first:
            yield f"{len(indices)} of the {size} {name}s"
        elif name == "sample" and first == last:
            yield f"one sample, number {first}"
        else:
            span = f"{name} {first}" if first == last else f"{name} {first} to {last}"
            is_tail = name.endswith("channel") and last == size - 1
            yield f"the channel tail, {span}" if is_tail else f"{span} of {size}"


def _border(wrong: NumpyArray, names: list[str]) -> str | None:
    """Words for the narrowest border that holds all wrong elements and leaves an inside."""
    axes = [axis for axis, name in enumerate(names) if name in _WORDS.values()]
    for width in range(1, _WIDEST_BORDER + 1):
        cut = [axis for axis in axes if wrong.shape[axis] > 2 * width]
        inside = [slice(width, -width) if it in cut else slice(None) for it in range(wrong.ndim)]
        if cut and not wrong[*inside].any():
            which = " or ".join(names[it] for it in cut)
            return f"on the border, within {width} of an end of the {which}"
    return None


def where(wrong: NumpyArray, names: list[str]) -> str:
    """Where the wrong elements lie, in words. There must be at least one."""
    if wrong.sum() == 1:
        return "one element: " + ", ".join(map("{} {}".format, names, np.argwhere(wrong)[0]))
    if wrong.sum() < _FEWEST_FOR_A_PATTERN:
        return "a few elements: " + ", ".join(map(str, np.argwhere(wrong).tolist()))
    found = [*filter(None, [_border(wrong, names)]), *_ranges(wrong, names)]
    return "; ".join(found) or ("throughout" if wrong.mean() > 0.5 else "scattered")
