"""Cases past 2³¹ elements: a few samples in a huge batch whose other samples are all zeros.

Such a sample adds nothing to another's result or to a sum over the batch. So the case is stored
and judged as its few samples, and only the kernel under test sees the whole batch.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gradkernels import hifloat8
from gradkernels._conformance.case import Case, HugeBatch
from gradkernels._conformance.sampler import HUGE_SAMPLES
from gradkernels._core.arguments import Shape
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._ops.normalisation.problem import Normalisation

HUGE = 1 << 31

_MOST_ABOVE = 1.5
"""The factor by which the largest array may pass `HUGE` so that a smaller one passes it too."""

_SHAPES = "x", "original_image", "input_size"
"""The attributes that hold the shape of the forward's input."""


def check_independent(problem: Any) -> None:
    """Refuse a problem in which samples of zeros would change the others' results."""
    if isinstance(problem, Normalisation) and problem.statistics.over == "batch":
        raise InvalidArgumentError("batch norm has no huge cases, since it mixes the samples")


def batched(case: Case) -> list[str]:
    """The names of the inputs and outputs whose first axis is the batch."""
    ports = {it.name: it for it in case._problem.inputs if it.name in case.inputs} | case._ports
    has_samples = "mean", "rstd", "variance"
    return [n for n, it in ports.items() if it.channel_axis is not None or it.name in has_samples]


def enlarged(case: Case) -> Case:
    """A huge case from one of three samples.

    They become the batch's first, the one in which offsets reach `HUGE`, and the last.
    """
    check_independent(case._problem)
    shapes = [case._specs[name].shape for name in batched(case)]
    if {shape[0] for shape in shapes} != {HUGE_SAMPLES}:
        raise InvalidArgumentError("its batch cannot be chosen")
    sizes = [math.prod(shape[1:]) for shape in shapes]
    passing = min(it for it in sizes if it * _MOST_ABOVE >= max(sizes))
    last = HUGE // passing + 1
    return replace(case, _huge=HugeBatch(last + 1, (0, HUGE // max(sizes), last)))


def shape_of(case: Case, name: str) -> Shape:
    """The shape of an input or output as the kernel under test sees it."""
    shape = case._specs[name].shape
    return (case._huge.size, *shape[1:]) if case._huge and name in batched(case) else shape


def with_batch(attributes: dict[str, Any], size: int) -> dict[str, Any]:
    """`attributes`, with this many samples in the shape of the forward's input."""
    shapes = [key for key in _SHAPES if isinstance(attributes.get(key), list)]
    return attributes | {key: [size, *attributes[key][1:]] for key in shapes}


def attributes_of(case: Case) -> dict[str, Any]:
    """A case's attributes as the kernel under test sees them."""
    return with_batch(case.attributes, case._huge.size) if case._huge else case.attributes


def arguments(case: Case) -> dict[str, Any]:
    """The keywords to call a function with. On most systems a huge batch's zeros take no memory."""
    if not case._huge:
        return case.inputs | case.attributes
    inputs = dict(case.inputs)
    for name in inputs.keys() & batched(case):
        is_encoded = isinstance(inputs[name], hifloat8.Array)
        whole = np.zeros(shape_of(case, name), case._specs[name].dtype.numpy)
        whole[list(case._huge.stored)] = (
            hifloat8.to_bits(inputs[name]) if is_encoded else inputs[name]
        )
        inputs[name] = hifloat8.from_bits(whole) if is_encoded else whole
    return inputs | attributes_of(case)
