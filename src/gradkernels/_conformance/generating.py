"""Series of cases that cover an operator's types, layouts and kinds of trouble."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradkernels._conformance import drawing
from gradkernels._conformance.case import (
    MOST_ELEMENTS,
    Case,
    described,
    form_of,
    operator_named,
    results_of,
)
from gradkernels._conformance.dice import KINDS, LAYOUTS, Dice, Wish
from gradkernels._conformance.judging import is_telling
from gradkernels._core.arguments import integer, integers
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid

MOST_CASES = 100_000

_USUAL_ELEMENTS, _USUAL_FLOPS = 150_000, 30_000_000
"""Of a case whose shape is drawn. A slow simulator of a chip gets through that."""

_TRIES, _TRIES_OF_A_SHAPE = 400, 40


def _among(name: str, chosen: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    if chosen is None:
        return list(known)
    listed = [chosen] if isinstance(chosen, str) else chosen
    if not (isinstance(listed, (list, tuple)) and listed and all(it in known for it in listed)):
        raise invalid(name, chosen, f"list some of {', '.join(known)}")
    return [it for it in known if it in listed]


def _drawn(operator: str, name: str, dice: Dice) -> Case:
    arguments = drawing.draw(operator, dice)
    inputs = {key: it for key, it in arguments.items() if hasattr(it, "shape")}
    attributes = {key: it for key, it in arguments.items() if key not in inputs}
    for key, wanted in dice.attributes.items():
        if key not in attributes or attributes[key] != wanted:
            raise InvalidArgumentError(f"{key} was {attributes.get(key, 'no attribute')}")
    forms = {key: form_of(it) for key, it in inputs.items()}
    call = described(operator, attributes, forms).within_limits()
    case = Case(name, operator, attributes, inputs, results_of(call))
    elements = sum(math.prod(form.shape) for form in (*forms.values(), *case._outputs.values()))
    if not dice.shape and (elements > _USUAL_ELEMENTS or call.problem.flops > _USUAL_FLOPS):
        raise InvalidArgumentError("it is larger than usual")
    if not is_telling(case):
        raise InvalidArgumentError("its result could not tell right from wrong")
    return case


def _case(operator: str, seed: int, number: int, wish: Wish) -> Case:
    name = f"{operator}-{number:04}-{wish.kind}-{wish.dtype}-{wish.layout}"
    dice, last = Dice(f"{operator} {seed} {number}", wish), ""
    for _ in range(_TRIES_OF_A_SHAPE if wish.shape else _TRIES):
        try:
            with np.errstate(all="ignore"):
                return _drawn(operator, name, dice)
        except InvalidArgumentError as error:
            last = str(error)
    what, given = ("attributes", wish.attributes) if wish.attributes else ("shape", wish.shape)
    raise invalid(
        what, given, f"allow a {wish.kind} case of {operator}", f"In the last try, {last}"
    )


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
    known = {
        it.label: it for it in (*KERNEL_TYPES, *[DType.HIFLOAT8] * operator.endswith("_filter"))
    }
    types = [known[it] for it in _among("dtypes", dtypes, list(known))]
    sides, sorts = _among("layouts", layouts, LAYOUTS), _among("kinds", kinds, KINDS)
    ranks = tuple(rank + 2 for rank in drawing.RANKS.get(drawing.forward_of(operator), [1, 2, 3]))
    sizes = None if shape is None else integers("shape", shape, ranks, 1)
    if sizes and math.prod(sizes) > MOST_ELEMENTS:
        raise invalid("shape", sizes, f"have at most {MOST_ELEMENTS:,} elements")

    if not isinstance(fixed := attributes or {}, Mapping):
        raise invalid("attributes", attributes, "map names to values")

    def wish(n: int) -> Wish:
        """Kind, type and layout change from case to case, and every combination has its turn."""
        turn, kind = divmod(n, len(sorts))
        side, dtype = divmod(turn + kind, len(types))
        return Wish(sorts[kind], types[dtype], sides[(side + dtype) % len(sides)], sizes, fixed)

    return (_case(operator, seed, number, wish(number)) for number in range(count))
