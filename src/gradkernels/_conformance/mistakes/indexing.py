"""Mistakes with indices: a wrong layout, a forgotten or narrow offset, a loop that ends early."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkernels._conformance.case import Case
from gradkernels._conformance.locations import axis_names
from gradkernels._conformance.mistakes.making import Mistake, input_ports, operands
from gradkernels._conformance.sampler import LARGE
from gradkernels._conformance.settings import settings_of
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.problem import Port

_TILES = 2, 4, 8, 16, 32

_PAIRS = {name: " and ".join(it) for it in [("mean", "rstd"), ("gamma", "beta")] for name in it}
"""Words for the inputs that a kernel reads with one index, so that one mistake spoils both."""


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


def wrong_layouts(case: Case) -> Iterator[Mistake]:
    """One array whose axes are taken in another order, and all in the other `data_format`."""
    arrays = [(name, port, _written_as, "written") for name, port in case._ports.items()]
    arrays += [(port.name, port, _read_as, "read") for port in input_ports(case)]
    in_the_other = {}
    for name, port, change, verb in arrays:
        for order in _orders(case._problem, port):
            description = f"a wrong layout: {name} is {verb} in the order {order}"
            yield Mistake(description, {name: functools.partial(change, order)})
        other = port.order(channels_last=port.channel_axis == port.batch_axes)
        in_the_other[name] = functools.partial(change, other)
    if all(np.ndim(case.inputs.get(name, 0)) == 2 for name in ("mean", "rstd")):
        both = dict.fromkeys(["mean", "rstd"], functools.partial(_read_as, (1, 0)))
        yield Mistake("a wrong layout: mean and rstd are read in the order (1, 0)", both)
    yield Mistake("a wrong layout: data_format is taken for the other one", in_the_other)


def _wrapped(period: int, array: NumpyArray) -> NumpyArray:
    return np.resize(array.ravel()[:period], array.shape)


def narrow_offsets(case: Case) -> Iterator[Mistake]:
    """Inputs that are read through 16-bit offsets."""
    names = [it.name for it in input_ports(case) if math.prod(it.shape) > LARGE and not case._huge]
    wrap = functools.partial(_wrapped, LARGE)
    for name in names:
        yield Mistake(f"{name}: offsets wrap round at 16 bits", {name: wrap})
    if len(names) > 1:
        yield Mistake("the inputs' offsets wrap round at 16 bits", dict.fromkeys(names, wrap))


def _repeating(axis: int, period: int, array: NumpyArray) -> NumpyArray:
    return array.take(np.arange(array.shape[axis]) % period, axis)


def forgotten_offsets(case: Case) -> Iterator[Mistake]:
    """An input of which the first sample, channel, row or group is read in place of every one."""
    groups, together = settings_of(case).get("groups", 1), dict[str, dict[str, Any]]()
    for port in input_ports(case):
        words = axis_names(case._problem, port)
        for axis, (word, size) in enumerate(zip(words, port.shape, strict=True)):
            periods = {word: 1}
            if word in ("channel", "output channel") and size % groups == 0:
                periods["group"] = size // groups
            for what, period in periods.items():
                if period < size:
                    change = {port.name: functools.partial(_repeating, axis, period)}
                    yield Mistake(f"{port.name}: the {what}'s offset is forgotten", change)
                    if pair := _PAIRS.get(port.name):
                        together.setdefault(f"{pair}: the {what}'s offset", {}).update(change)
    for words_of_pair, changes in together.items():
        if len(changes) > 1:
            yield Mistake(f"{words_of_pair} is forgotten", changes)


def _keeping(axis: int, kept: slice, array: NumpyArray) -> NumpyArray:
    part, index = np.zeros_like(array), (*[slice(None)] * axis, kept)
    part[index] = array[index]
    return part


def short_loops(case: Case) -> Iterator[Mistake]:
    """A part of an input that is left out along one axis, as by a wrong bound or a reset sum."""
    ports = sorted(operands(case), key=lambda it: it.name == "x")  # Loops seldom run over x.
    for port in ports:
        words = axis_names(case._problem, port)
        for axis, (word, size) in enumerate(zip(words, port.shape, strict=True)):
            is_counted = word.endswith(("sample", "channel"))
            if port.name == "x" and len(ports) > 1 and word == "sample":
                continue
            unit = word if is_counted else f"index along the {word}"
            parts = {
                f"only the last {unit} counts": slice(-1, None),
                f"only the first {unit} counts": slice(1),
                f"the last {unit} is left out": slice(-1),
                f"the first {unit} is left out": slice(1, None),
            }
            for tile in _TILES if word == "width" or word.endswith("channel") else ():
                if size % tile:
                    tail = f"the {word} axis's tail past a multiple of {tile} is left out"
                    parts[tail] = slice(size - size % tile)
            for description, kept in parts.items():
                if len(range(size)[kept]) < size:
                    change = functools.partial(_keeping, axis, kept)
                    yield Mistake(f"{port.name}: {description}", {port.name: change})
