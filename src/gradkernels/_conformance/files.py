"""A case as a folder. docs/conformance.md defines the format, which every release has to read."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from gradkernels import hifloat8
from gradkernels._conformance import huge
from gradkernels._conformance.case import (
    TYPES,
    ArraySpec,
    Case,
    HugeBatch,
    Specs,
    described,
    operator_named,
    results_of,
    type_label,
    widened,
)
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid

FORMAT_VERSIONS = 1, 2
"""Only a huge case has version 2, which adds "stored_samples"."""

PARTS = "input", "expected", "actual"
"""The folders in a case's folder."""

_MOST_JSON_BYTES, _MOST_STRAYS = 1 << 20, 4
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
"""A valid name for an array. It becomes a file's name, so it must not lead out of the folder."""

_TYPES_OF_SIZE = {1: "hifloat8", 2: "float16 or bfloat16", 4: "float32", 8: "float64 or int64"}


class UnreadableError(Exception):
    """A file of a case is not what it should be. The message names it and the cause."""


def _write_raw(path: Path, array: Any) -> None:
    values = hifloat8.to_bits(array) if isinstance(array, hifloat8.Array) else array
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(values.view(f"u{values.itemsize}").astype(f"<u{values.itemsize}").tobytes())


def _as_json(case: Case, names: Collection[str]) -> dict[str, Any]:
    """The entries of some inputs or outputs in `case.json`."""
    entries: dict[str, Any] = {}
    for name in names:
        entries[name] = {"shape": huge.shape_of(case, name), "dtype": case._specs[name].dtype.label}
        if case._huge and name in huge.batched(case):
            entries[name]["stored_samples"] = case._huge.stored
    return entries


def write(case: Case, folder: Path) -> None:
    """Write a case into a new folder. `case.json` comes last, so a case that has it is whole."""
    folder.mkdir()
    for name, array in case.inputs.items():
        _write_raw(folder / "input" / f"{name}.bin", array)
    for name, array in case.expected.items():
        _write_raw(folder / "expected" / f"{name}.bin", array.astype(np.float64))
    (folder / "actual").mkdir()
    description = {
        "format_version": 2 if case._huge else 1,
        "operator": case.operator,
        "attributes": huge.attributes_of(case),
        "inputs": _as_json(case, case.inputs),
        "outputs": _as_json(case, case._outputs),
    }
    text = json.dumps(description, indent=2)
    text = re.sub(r"\[[^]]*\]", lambda it: json.dumps(json.loads(it[0])), text)  # A line per list.
    (folder / "case.json").write_bytes(f"{text}\n".encode())


def _wrong_length(size: int, spec: ArraySpec) -> str:
    """What is wrong with a file's length, with the type and the shapes that would fit it."""
    count, each = math.prod(spec.shape), spec.dtype.size
    said = f"has {size} bytes, but {spec.dtype} of shape {list(spec.shape)} takes {count * each}"
    if spec.dtype is DType.INT64 and size == 4 * count:
        return f"{said}. It would fit int32: write indices as int64"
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
    with path.open("rb") as file:
        if file.read(len(magic := np.lib.format.MAGIC_PREFIX)) == magic:
            raise ValueError(f"is a .npy file: name it {path.stem}.npy, or write it with tofile")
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
    sizes, wanted = ([n for n in it.shape if n != 1] for it in (stored, spec))
    if sizes not in (wanted, [math.prod(wanted)]):
        is_permuted = sorted(sizes) == sorted(wanted)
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


def absence(folder: Path, part: str, name: str, names: Collection[str]) -> str:
    """The message for an array without a file. It lists stray files: those of none of `names`."""
    known = {f"{it}.{end}" for it in names for end in ("bin", "npy")}
    strays = sorted(
        it.relative_to(folder).as_posix()
        for it in itertools.chain(folder.glob("*"), folder.glob("*/*"))
        if it.is_file() and it.name != "case.json" and not it.name.startswith(".")
        if not (it.parent in (folder / own for own in PARTS) and it.name in known)
    )
    strays.sort(key=lambda it: name.lower() not in it.lower())
    named = ", ".join(strays[:_MOST_STRAYS]) + ", ..." * (len(strays) > _MOST_STRAYS)
    return f"there is no {part}/{name}.bin or .npy" + f", but there is {named}" * bool(strays)


def parsed(text: str | bytes) -> Any:
    """The value of a text in JSON. A whole number is an `int`, even if it is spelled `3.0`."""

    def number(word: str) -> float:
        value = float(word)
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise ValueError(f'the key "{key}" is given twice')
        return dict(pairs)

    return json.loads(text, parse_float=number, object_pairs_hook=mapping)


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
        if not (isinstance(dtype, str) and (dtype := type_label(dtype)) in TYPES):
            raise invalid(f'the "dtype" of {name}', dtype, f"be one of {', '.join(TYPES)}")
        specs[name] = ArraySpec(tuple(shape), TYPES[dtype])
    return specs


def _take_huge_batch(description: Any, inputs: Specs, outputs: Specs) -> HugeBatch | None:
    """The huge batch in a `case.json`, if any. The specs are cut down to its stored samples."""
    batches = set()
    for specs, entries in (inputs, description["inputs"]), (outputs, description["outputs"]):
        for name, spec in specs.items():
            if (stored := entries[name].get("stored_samples")) is None:
                continue
            size, *rest = spec.shape or (0,)
            is_list = isinstance(stored, list) and all(type(it) is int for it in stored)
            if not (is_list and stored and stored == sorted({n for n in stored if 0 <= n < size})):
                raise invalid(f'"stored_samples" of {name}', stored, f"rise, and be below {size}")
            specs[name] = spec._replace(shape=(len(stored), *rest))
            batches.add(HugeBatch(size, tuple(stored)))
    if len(batches) > 1:
        raise ValueError('all arrays must have the same batch and "stored_samples"')
    return next(iter(batches), None)


def _in_order(listed: Specs, own: Specs) -> Specs:
    """The `listed` outputs, checked against the call's `own` and put in their order.

    Names and float types are the writer's choice. So an output is known by our name for it, else
    by its shape and whether it holds indices, and only then by its place in the list.
    """
    if len(listed) != len(own):
        raise ValueError(f'"outputs" must have {len(own)}: {", ".join(own)}')
    others, ordered = [name for name in listed if name not in own], {}
    for name, wanted in own.items():
        if name not in listed:
            traits = wanted.shape, wanted.dtype is DType.INT64
            alike = (
                n for n in others if (listed[n].shape, listed[n].dtype is DType.INT64) == traits
            )
            others.remove(name := next(alike, others[0]))
        spec = ordered[name] = listed[name]
        if spec.shape != wanted.shape:
            raise invalid(f"the shape of {name}", list(spec.shape), f"be {list(wanted.shape)}")
        allowed = [DType.INT64] if wanted.dtype is DType.INT64 else KERNEL_TYPES
        if spec.dtype not in allowed:
            raise invalid(
                f"the dtype of {name}", spec.dtype, f"be {' or '.join(map(str, allowed))}"
            )
    return ordered


def _description(path: Path) -> tuple[str, dict[str, Any], Specs, Specs, HugeBatch | None]:
    """The operator, attributes, inputs, outputs and huge batch in a `case.json`, all checked."""
    if not path.is_file():
        raise ValueError("is missing")
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"may have at most {_MOST_JSON_BYTES:,} bytes")
    description = parsed(path.read_bytes())
    if not isinstance(description, dict):
        raise ValueError("must hold an object")
    if (version := description.get("format_version")) not in FORMAT_VERSIONS or version is True:
        raise invalid('"format_version"', version, "be 1 or 2 for this release")
    operator = operator_named(description.get("operator"))
    inputs, outputs = _specs(description, "inputs"), _specs(description, "outputs")
    attributes = description.get("attributes", {})
    if not isinstance(attributes, dict) or {"out", "implementation"} & {*attributes, *inputs}:
        allowed = "map the operator's arguments, but for out and implementation"
        raise ValueError(f'"attributes" must {allowed}')
    for name in inputs.keys() & {"filter_size", "input_size"}:
        raise ValueError(f'{name} belongs in "attributes", as a list of sizes')
    if batch := _take_huge_batch(description, inputs, outputs):
        attributes = huge.with_batch(attributes, len(batch.stored))
    call = described(operator, attributes, inputs)
    if batch:
        huge.check_independent(call.problem)
    return operator, attributes, inputs, _in_order(outputs, results_of(call)), batch


def _input(folder: Path, name: str, spec: ArraySpec, names: Collection[str]) -> Any:
    array = _read(folder, "input", name, spec)
    if array is None:
        raise UnreadableError(absence(folder, "input", name, names))
    with np.errstate(all="ignore"):
        typed = array.astype(spec.dtype.numpy)
        if not np.array_equal(typed.astype(np.float64), array.astype(np.float64), equal_nan=True):
            raise UnreadableError(f"input/{name}.npy has values that {spec.dtype} cannot hold")
    return hifloat8.from_bits(typed) if spec.dtype is DType.HIFLOAT8 else typed


def read(folder: Path) -> Case:
    """The case in a folder. Its size is checked before any array is read."""
    try:
        operator, attributes, specs, outputs, batch = _description(folder / "case.json")
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, at {error.doc[error.pos :][:20]!r}"
        rules = "JSON has no comments, single quotes, trailing commas, True or None"
        raise UnreadableError(f"case.json: {error.msg} in {place}. {rules}") from None
    except (ValueError, RecursionError, OverflowError) as error:
        raise UnreadableError(f"case.json: {error}") from None
    except OSError as error:
        raise UnreadableError(f"case.json: {error.strerror}") from None
    inputs = {name: _input(folder, name, it, specs | outputs) for name, it in specs.items()}
    case = Case(folder.name, operator, attributes, inputs, outputs, batch)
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
