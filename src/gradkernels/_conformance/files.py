"""A case as a folder. docs/conformance.md defines the format, which every release has to read."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from gradkernels import hifloat8
from gradkernels._conformance.case import (
    TYPES,
    ArraySpec,
    Case,
    Specs,
    described,
    operator_named,
    results_of,
    spec_of,
    widened,
)
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid

FORMAT_VERSION = 1

_MOST_JSON_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
"""A valid name for an array. It becomes a file's name, so it must not lead out of the folder."""

_TYPES_OF_SIZE = {1: "hifloat8", 2: "float16 or bfloat16", 4: "float32", 8: "float64 or int64"}


class UnreadableError(Exception):
    """A file of a case is not what it should be. The message names it and the cause."""


def _write_raw(path: Path, array: Any) -> None:
    values = hifloat8.to_bits(array) if isinstance(array, hifloat8.Array) else array
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(values.view(f"u{values.itemsize}").astype(f"<u{values.itemsize}").tobytes())


def _as_json(specs: Specs) -> dict[str, Any]:
    return {name: {"shape": list(it.shape), "dtype": it.dtype.label} for name, it in specs.items()}


def write(case: Case, folder: Path) -> None:
    """Write a case into a new folder. `case.json` comes last, so a case that has it is whole."""
    folder.mkdir()
    for name, array in case.inputs.items():
        _write_raw(folder / "input" / f"{name}.bin", array)
    for name, array in case.expected.items():
        _write_raw(folder / "expected" / f"{name}.bin", array.astype(np.float64))
    (folder / "actual").mkdir()
    description = {
        "format_version": FORMAT_VERSION,
        "operator": case.operator,
        "attributes": case.attributes,
        "inputs": _as_json({name: spec_of(it) for name, it in case.inputs.items()}),
        "outputs": _as_json(case._outputs),
    }
    text = json.dumps(description, indent=2)
    text = re.sub(r"\[[^]]*\]", lambda it: json.dumps(json.loads(it[0])), text)  # A line per list.
    (folder / "case.json").write_bytes(f"{text}\n".encode())


def _wrong_length(size: int, spec: ArraySpec) -> str:
    """What is wrong with a file's length, with the type and the shapes that would fit it."""
    count, each = math.prod(spec.shape), spec.dtype.size
    said = f"has {size} bytes, but {spec.dtype} of shape {list(spec.shape)} takes {count * each}"
    types = [name for bytes_, name in _TYPES_OF_SIZE.items() if count and bytes_ * count == size]
    shapes = [
        [*spec.shape[:axis], size // line, *spec.shape[axis + 1 :]]
        for axis, length in enumerate(spec.shape)
        if size and count and size % (line := each * count // length) == 0
    ]
    fitting = [*types, *(f"the shape {shape}" for shape in shapes[:3])]
    if fitting:
        return f"{said}. It would fit {', or '.join(fitting)}"
    fault = "cut short" if size < count * each else "too long"
    return f"{said}. No type or shape fits: it is {fault}"


def _from_raw(path: Path, spec: ArraySpec) -> NumpyArray:
    if (size := path.stat().st_size) != math.prod(spec.shape) * spec.dtype.size:
        raise ValueError(_wrong_length(size, spec))
    bits = np.fromfile(path, f"<u{spec.dtype.size}").astype(f"u{spec.dtype.size}", copy=False)
    return bits.view(spec.dtype.numpy).reshape(spec.shape)


def _from_npy(path: Path, spec: ArraySpec) -> NumpyArray:
    """The array in a .npy file. Mapping it reads only the header, and never unpickles."""
    try:
        stored = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A damaged header raises whatever Python's parser does.
        raise ValueError(f"is not a whole .npy file of plain numbers: {error}") from None
    if stored.shape not in (spec.shape, (math.prod(spec.shape),)):
        is_permuted = sorted(stored.shape) == sorted(spec.shape)
        advice = ": its axes seem to be in another layout" if is_permuted else ""
        raise ValueError(f"has the shape {list(stored.shape)}, not {list(spec.shape)}{advice}")
    array = np.array(stored, order="C").reshape(spec.shape)
    kind = array.dtype.kind
    is_bits = kind in "Vui" and not array.dtype.names and array.itemsize == spec.dtype.size
    if is_bits and spec.dtype in (DType.BFLOAT16, DType.HIFLOAT8):  # NumPy has no name for these.
        bits = array.astype(array.dtype.newbyteorder("=")) if kind != "V" else array
        return bits.view(spec.dtype.numpy)
    if kind not in {DType.INT64: "fiu", DType.HIFLOAT8: ""}.get(spec.dtype, "f"):
        raise ValueError(f"holds {array.dtype.name}, which cannot stand for {spec.dtype}")
    return array


def _read(folder: Path, part: str, name: str, spec: ArraySpec) -> NumpyArray | None:
    """The array in `part/name.bin` or `.npy`, in the file's own type; None if it is absent."""
    paths = [it for end in ("bin", "npy") if (it := folder / part / f"{name}.{end}").exists()]
    if len(paths) > 1:
        raise UnreadableError(f"{part} has both {name}.bin and {name}.npy: remove one")
    for path in paths:
        try:
            if not path.is_file():
                raise ValueError("is not a regular file")
            return (_from_raw if path.suffix == ".bin" else _from_npy)(path, spec)
        except ValueError as error:
            raise UnreadableError(f"{part}/{path.name} {error}") from None
        except OSError as error:
            raise UnreadableError(f"{part}/{path.name}: {error.strerror}") from None
    return None


def _specs(description: dict[str, Any], key: str) -> Specs:
    """The checked shapes and types that `case.json` lists under "inputs" or "outputs"."""
    listed, specs = description.get(key), {}
    if not (isinstance(listed, dict) and listed):
        raise ValueError(f'"{key}" must map each name to its "shape" and "dtype"')
    for name, entry in listed.items():
        if not _NAME.fullmatch(name):
            raise invalid(f"a name in {key}", name, "be letters, digits and underscores")
        fields: Any = entry if isinstance(entry, dict) else {}
        shape, dtype = fields.get("shape"), fields.get("dtype")
        is_short = isinstance(shape, list) and len(shape) <= 8
        if not (is_short and all(type(n) is int and n >= 0 for n in shape)):
            raise invalid(f'the "shape" of {name}', shape, "be a list of up to 8 sizes")
        if not (isinstance(dtype, str) and dtype in TYPES):
            raise invalid(f'the "dtype" of {name}', dtype, f"be one of {', '.join(TYPES)}")
        specs[name] = ArraySpec(tuple(shape), TYPES[dtype])
    return specs


def _check_outputs(listed: Specs, own: Specs) -> None:
    """Refuse outputs that are not the call's. Names and float types are the writer's choice."""
    if len(listed) != len(own):
        raise ValueError(f'"outputs" must have {len(own)}, in the order {", ".join(own)}')
    for (name, spec), wanted in zip(listed.items(), own.values(), strict=True):
        if spec.shape != wanted.shape:
            raise invalid(f"the shape of {name}", list(spec.shape), f"be {list(wanted.shape)}")
        allowed = [DType.INT64] if wanted.dtype is DType.INT64 else KERNEL_TYPES
        if spec.dtype not in allowed:
            raise invalid(
                f"the dtype of {name}", spec.dtype, f"be {' or '.join(map(str, allowed))}"
            )


def _description(path: Path) -> tuple[str, dict[str, Any], Specs, Specs]:
    """The operator, attributes, inputs and outputs in a `case.json`, all checked."""
    if not path.is_file():
        raise ValueError("is missing")
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"may have at most {_MOST_JSON_BYTES:,} bytes")
    description = json.loads(path.read_bytes())
    if not isinstance(description, dict):
        raise ValueError("must hold an object")
    if (version := description.get("format_version")) != FORMAT_VERSION or version is True:
        raise invalid('"format_version"', version, f"be {FORMAT_VERSION} for this release")
    operator = operator_named(description.get("operator"))
    inputs, outputs = _specs(description, "inputs"), _specs(description, "outputs")
    attributes = description.get("attributes", {})
    if not isinstance(attributes, dict) or {"out", "implementation"} & {*attributes, *inputs}:
        allowed = "map the operator's arguments, but for out and implementation"
        raise ValueError(f'"attributes" must {allowed}')
    for name in inputs.keys() & {"filter_size", "input_size"}:
        raise ValueError(f'{name} belongs in "attributes", as a list of sizes')
    _check_outputs(outputs, results_of(described(operator, attributes, inputs)))
    return operator, attributes, inputs, outputs


def _input(folder: Path, name: str, spec: ArraySpec) -> Any:
    array = _read(folder, "input", name, spec)
    if array is None:
        raise UnreadableError(f"input/{name}.bin is missing")
    with np.errstate(all="ignore"):
        typed = array.astype(spec.dtype.numpy)
        if not np.array_equal(typed.astype(np.float64), array.astype(np.float64), equal_nan=True):
            raise UnreadableError(f"input/{name}.npy has values that {spec.dtype} cannot hold")
    return hifloat8.from_bits(typed) if spec.dtype is DType.HIFLOAT8 else typed


def read(folder: Path) -> Case:
    """The case in a folder. Its size is checked before any array is read."""
    try:
        operator, attributes, specs, outputs = _description(folder / "case.json")
    except (ValueError, RecursionError, OverflowError) as error:
        raise UnreadableError(f"case.json: {error}") from None
    except OSError as error:
        raise UnreadableError(f"case.json: {error.strerror}") from None
    inputs = {name: _input(folder, name, spec) for name, spec in specs.items()}
    case = Case(folder.name, operator, attributes, inputs, outputs)
    try:
        case.expected  # noqa: B018
    except InvalidArgumentError as error:
        raise UnreadableError(f"input: {error}") from None
    return case


def arrays(folder: Path, part: str, case: Case) -> dict[str, NumpyArray]:
    """The outputs that have a file in the `part` "actual" or "expected", in float64."""
    found = {}
    for name, spec in case._outputs.items():
        stored = spec._replace(dtype=DType.FLOAT64) if part == "expected" else spec
        if (array := _read(folder, part, name, stored)) is not None:
            found[name] = widened(array).astype(np.float64, copy=False)
    return found
