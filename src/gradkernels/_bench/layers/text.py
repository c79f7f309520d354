"""Layers as they are written on the command line: `bicubic x=4,64,64,64 size=128`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from gradkernels._bench.layers import KINDS, Layer
from gradkernels._bench.usage import UsageError
from gradkernels._core import workspace

_BYTES_PER_ELEMENT = 24
"""Bytes for each element of x or y, roughly: in our arrays, a peer's and the float64 result."""


def synopsis(kind: type[Layer]) -> str:
    """An operator and its keys, the optional ones in brackets."""
    keys = [f"{f.name}=" if _is_required(f) else f"[{f.name}=]" for f in dataclasses.fields(kind)]
    return " ".join([kind.operator, *keys])


def spell(layer: Layer) -> str:
    """The words that `parse` turns into `layer`."""
    words = [layer.operator]
    for field in dataclasses.fields(layer):
        if (value := getattr(layer, field.name)) != field.default:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
            words.append(f"{field.name}={text}")
    return " ".join(words)


def parse(words: Sequence[str]) -> Layer:
    """The layer written as an operator followed by key=value words."""
    operator, *settings = words
    if operator not in KINDS:
        raise UsageError(f"a layer must start with one of {', '.join(KINDS)}, got {operator!r}")
    kind = KINDS[operator]
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        if key not in fields or key in values:
            raise UsageError(f"unexpected {setting!r}; the form is: {synopsis(kind)}")
        values[key] = _value(fields[key], text)
    if missing := [key for key in fields if _is_required(fields[key]) and key not in values]:
        raise UsageError(f"missing {', '.join(missing)}; the form is: {synopsis(kind)}")
    layer = kind(**values)
    _check(layer, values)
    return layer


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING


def _value(field: dataclasses.Field[Any], text: str) -> Any:
    """The value of a layer's field, from the text after its `=`."""
    if field.type is bool:
        if text.lower() not in ("true", "false"):
            raise UsageError(f"{field.name} must be true or false, got {text!r}")
        return text.lower() == "true"
    if get_origin(field.type) is Literal:
        if text.lower() not in (names := get_args(field.type)):
            raise UsageError(f"{field.name} must be one of {', '.join(names)}, got {text!r}")
        return text.lower()
    least, parts = int(field.name != "padding"), text.split(",")
    valid = all(part.isdecimal() and len(part) < 10 and int(part) >= least for part in parts)
    if not valid or (field.type is int and len(parts) > 1):
        what = "an integer" if field.type is int else "comma-separated integers"
        raise UsageError(f"{field.name} must be {what} from {least} to 999999999, got {text!r}")
    return int(text) if field.type is int else tuple(map(int, parts))


def _check(layer: Layer, values: dict[str, Any]) -> None:
    """Refuse a layer whose numbers do not go together, or whose arrays exceed the memory."""
    rank, ranks = len(layer.x), layer.ranks
    if rank not in ranks:
        allowed = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
        raise UsageError(f"x must have {allowed} axes, channels second, got {rank}")
    for key, value in values.items():
        if key != "x" and isinstance(value, tuple) and len(value) not in (1, rank - 2):
            raise UsageError(f"{key} must have 1 or {rank - 2} numbers, got {len(value)}")
    if layer.x[1] % values.get("groups", 1):
        raise UsageError(f"groups must divide x's {layer.x[1]} channels, got {values['groups']}")
    for name, shape in layer.operands.items():
        workspace.check_fits(f"the copies of {name}", _BYTES_PER_ELEMENT * math.prod(shape))
    workspace.check_fits("the copies of the result", _BYTES_PER_ELEMENT * math.prod(layer.y))
