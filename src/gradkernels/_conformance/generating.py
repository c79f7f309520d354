"""Series of cases that cover an operator's types, layouts and kinds of case."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance import drawing, huge
from gradkernels._conformance.case import (
    MOST_ELEMENTS,
    TYPES,
    Case,
    described,
    operator_named,
    results_of,
    spec_of,
    type_label,
)
from gradkernels._conformance.judging import is_sensitive, standards
from gradkernels._conformance.sampler import KINDS, LAYOUTS, Sampler
from gradkernels._core.arguments import integer, integers
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid

MOST_CASES = 100_000

_USUAL_ELEMENTS, _USUAL_FLOPS = 150_000, 30_000_000
"""The largest size of a case whose shape is drawn. A slow simulator of a chip gets through that."""

_LARGER = 6
"""The factor on those for a "large" case. What a "huge" one stores may be twice as much."""

_TRIES, _TRIES_OF_A_SHAPE = 400, 40
"""Draws before a case is given up: fewer if the user gave the shape, which may be large."""


def _among(name: str, chosen: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """Check the argument `name`, which chooses some of the `known` words, or with None all."""
    if chosen is None:
        return list(known)
    listed = [chosen] if isinstance(chosen, str) else chosen
    if name == "dtypes" and isinstance(listed, (list, tuple)):
        listed = [type_label(str(it)) for it in listed]
    if not (isinstance(listed, (list, tuple)) and listed and all(it in known for it in listed)):
        raise invalid(name, chosen, f"list some of {', '.join(known)}")
    return [it for it in known if it in listed]


def drawn(operator: str, name: str, sampler: Sampler) -> Case:
    """One draw. Raises `InvalidArgumentError` if it is invalid, unwanted, or would hide faults."""
    arguments = drawing.family_of(operator).draw(operator, sampler)
    inputs = {key: it for key, it in arguments.items() if hasattr(it, "shape")}
    attributes = {key: it for key, it in arguments.items() if key not in inputs}
    for key, wanted in sampler.attributes.items():
        if key not in attributes or attributes[key] != wanted:
            raise InvalidArgumentError(f"{key} was {attributes.get(key, 'no attribute')}")
    specs = {key: spec_of(it) for key, it in inputs.items()}
    call = described(operator, attributes, specs).within_limits()
    case = Case(name, operator, attributes, inputs, results_of(call))
    elements = sum(math.prod(spec.shape) for spec in case._specs.values())
    size = max(elements / _USUAL_ELEMENTS, call.problem.flops / _USUAL_FLOPS)
    if not sampler.shape and size > {"large": _LARGER, "huge": 2 * _LARGER}.get(sampler.kind, 1):
        raise InvalidArgumentError("it is larger than usual")
    if sampler.kind == "huge":
        case = huge.enlarged(case)
    if not all(map(is_sensitive, standards(case).values())):
        raise InvalidArgumentError("its result could not tell right from wrong")
    return case


def _case(operator: str, number: int, sampler: Sampler) -> Case:
    kind, shape, attributes, last = sampler.kind, sampler.shape, sampler.attributes, ""
    name = f"{operator}-{number:04}-{kind}-{sampler.dtype}-{sampler.layout}"
    for _ in range(_TRIES_OF_A_SHAPE if shape else _TRIES):
        try:
            with np.errstate(all="ignore"):
                return drawn(operator, name, sampler)
        except InvalidArgumentError as error:
            last, sampler.refusals = str(error), sampler.refusals + 1
    what, given = ("attributes", attributes) if attributes else ("shape", shape)
    raise invalid(what, given, f"allow a {kind} case of {operator}", f"In the last try, {last}")


def generate(
    operator: str,
    count: int,
    seed: int,
    dtypes: Sequence[str] | None = None,
    layouts: Sequence[str] | None = None,
    kinds: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Iterator[Case]:
    """A series of cases. The arguments are checked at once, and each case is made on demand."""
    operator = operator_named(operator)
    count, seed = integer("count", count, 1, MOST_CASES), integer("seed", seed, 0)
    encoded = [DType.HIFLOAT8] if operator.endswith("_filter") else []
    labels = _among("dtypes", dtypes, [it.label for it in (*KERNEL_TYPES, *encoded)])
    if kinds is None:  # A given shape leaves nothing to enlarge.
        kinds = KINDS[: KINDS.index("huge" if shape is None else "large")]
    layouts, kinds = _among("layouts", layouts, LAYOUTS), _among("kinds", kinds, KINDS)
    ranks = [rank + 2 for rank in drawing.family_of(operator).ranks]
    sizes = None if shape is None else integers("shape", shape, ranks, 1)
    if sizes and math.prod(sizes) > MOST_ELEMENTS:
        raise invalid("shape", sizes, f"have at most {MOST_ELEMENTS:,} elements")
    if not isinstance(fixed := attributes or {}, Mapping):
        raise invalid("attributes", attributes, "map names to values")

    def sampler(number: int) -> Sampler:
        """Kind, type and layout change from case to case, and every combination has its turn."""
        cycle, kind = divmod(number, len(kinds))
        shift, label = divmod(cycle + kind, len(labels))
        dtype, layout = TYPES[labels[label]], layouts[(shift + label) % len(layouts)]
        own_seed = f"{operator} {seed} {number}"
        return Sampler(own_seed, kinds[kind], dtype, layout, sizes, fixed, turn=cycle)

    return (_case(operator, number, sampler(number)) for number in range(count))
