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
    Case,
    Form,
    described,
    form_of,
    operator_named,
    results_of,
    widened,
)
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError

FORMAT_VERSION = 1

_MOST_JSON_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
"""Of an array. It becomes a file's name, and so can lead nowhere else."""

_TYPES_OF_SIZE = {1: "hifloat8", 2: "float16 or bfloat16", 4: "float32", 8: "float64 or int64"}


class UnreadableError(Exception):
    """A file of a case is not what it should be. The message names it and the cause."""


def _write_raw(path: Path, array: Any) -> None:
    values = hifloat8.to_bits(array) if isinstance(array, hifloat8.Array) else array
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(values.view(f"u{values.itemsize}").astype(f"<u{values.itemsize}").tobytes())


def _listed(forms: dict[str, Form]) -> dict[str, Any]:
    return {name: {"shape": list(it.shape), "dtype": it.dtype.label} for name, it in forms.items()}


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
        "inputs": _listed({name: form_of(it) for name, it in case.inputs.items()}),
        "outputs": _listed(case._outputs),
    }
    text = re.sub(
        r"\[[^]]*\]", lambda it: json.dumps(json.loads(it[0])), json.dumps(description, indent=2)
    )
    (folder / "case.json").write_bytes(f"{text}\n".encode())


def _wrong_length(size: int, form: Form) -> str:
    """What is wrong with a file's length, with the type and the shapes that would fit it."""
    count, each = math.prod(form.shape), form.dtype.size
    said = f"has {size} bytes, but {form.dtype} of shape {list(form.shape)} takes {count * each}"
    types = [name for bytes_, name in _TYPES_OF_SIZE.items() if count and bytes_ * count == size]
    shapes = [
        [*form.shape[:axis], size // line, *form.shape[axis + 1 :]]
        for axis, length in enumerate(form.shape)
        if size and count and size % (line := each * count // length) == 0
    ]
    fitting = [*types, *(f"the shape {shape}" for shape in shapes[:3])]
    if fitting:
        return f"{said}. It would fit {', or '.join(fitting)}"
    fault = "cut short" if size < count * each else "too long"
    return f"{said}. No type or shape fits: it is {fault}"


def _raw(path: Path, form: Form) -> NumpyArray:
    if (size := path.stat().st_size) != math.prod(form.shape) * form.dtype.size:
        raise ValueError(_wrong_length(size, form))
    bits = np.fromfile(path, f"<u{form.dtype.size}").astype(f"u{form.dtype.size}", copy=False)
    return bits.view(form.dtype.numpy).reshape(form.shape)


def _from_npy(path: Path, form: Form) -> NumpyArray:
    """The array in a .npy file. Mapping it reads only the header, and never unpickles."""
    try:
        stored = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A damaged header raises whatever Python's parser does.
        raise ValueError(f"is not a whole .npy file of plain numbers: {error}") from None
    if stored.shape not in (form.shape, (math.prod(form.shape),)):
        is_turned = sorted(stored.shape) == sorted(form.shape)
        advice = ": its axes seem to be in another layout" if is_turned else ""
        raise ValueError(f"has the shape {list(stored.shape)}, not {list(form.shape)}{advice}")
    array = np.array(stored, order="C").reshape(form.shape)
    is_bits = (
        array.dtype.kind in "Vui" and not array.dtype.names and array.itemsize == form.dtype.size
    )
    if is_bits and form.dtype in (DType.BFLOAT16, DType.HIFLOAT8):  # NumPy has no name for these.
        bits = array.astype(array.dtype.newbyteorder("=")) if array.dtype.kind != "V" else array
        return bits.view(form.dtype.numpy)
    if (
        array.dtype.kind not in ("fiu" if form.dtype is DType.INT64 else "f")
        or form.dtype is DType.HIFLOAT8
    ):
        raise ValueError(f"holds {array.dtype.name}, which cannot stand for {form.dtype}")
    return array


def _read(folder: Path, part: str, name: str, form: Form) -> NumpyArray | None:
    """The array in `part/name.bin` or `.npy`, in the file's own type; None if it is absent."""
    paths = [
        path for suffix in ("bin", "npy") if (path := folder / part / f"{name}.{suffix}").exists()
    ]
    if len(paths) > 1:
        raise UnreadableError(f"{part} has both {name}.bin and {name}.npy: remove one")
    for path in paths:
        try:
            if not path.is_file():
                raise ValueError("is not a regular file")
            return (_raw if path.suffix == ".bin" else _from_npy)(path, form)
        except ValueError as error:
            raise UnreadableError(f"{part}/{path.name} {error}") from None
        except OSError as error:
            raise UnreadableError(f"{part}/{path.name}: {error.strerror}") from None
    return None


def _forms(description: dict[str, Any], key: str) -> dict[str, Form]:
    listed, forms = description.get(key), {}
    if not (isinstance(listed, dict) and listed):
        raise ValueError(f'"{key}" must map each name to its "shape" and "dtype"')
    for name, entry in listed.items():
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"the name {name[:80]!r} in {key} must be letters, digits and underscores"
            )
        shape, dtype = (
            entry.get(it) if isinstance(entry, dict) else None for it in ("shape", "dtype")
        )
        if not (
            isinstance(shape, list)
            and len(shape) <= 8
            and all(type(n) is int and n >= 0 for n in shape)
        ):
            raise ValueError(
                f'the "shape" of {name} must be a list of up to 8 sizes, got {shape!r:.80}'
            )
        if not (isinstance(dtype, str) and dtype in TYPES):
            raise ValueError(
                f'the "dtype" of {name} must be one of {", ".join(TYPES)}, got {dtype!r:.80}'
            )
        forms[name] = Form(tuple(shape), TYPES[dtype])
    return forms


def _check_outputs(listed: dict[str, Form], own: dict[str, Form]) -> None:
    """Refuse outputs that are not the call's. Names and float types are the writer's choice."""
    if len(listed) != len(own):
        raise ValueError(f'"outputs" must have {len(own)}, in the order {", ".join(own)}')
    for (name, form), wanted in zip(listed.items(), own.values(), strict=True):
        if form.shape != wanted.shape:
            raise ValueError(
                f"the shape of {name} must be {list(wanted.shape)}, got {list(form.shape)}"
            )
        is_of_its_kind = (form.dtype is DType.INT64) == (wanted.dtype is DType.INT64)
        if form.dtype is DType.HIFLOAT8 or not is_of_its_kind:
            raise ValueError(
                f"the dtype of {name} cannot be {form.dtype}: the library's is {wanted.dtype}"
            )


def _description(path: Path) -> tuple[str, dict[str, Any], dict[str, Form], dict[str, Form]]:
    """The operator, its attributes, its inputs and its outputs, all checked."""
    if not path.is_file():
        raise ValueError("is missing")
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"may have at most {_MOST_JSON_BYTES:,} bytes")
    description = json.loads(path.read_bytes())
    if not isinstance(description, dict):
        raise ValueError("must hold an object")
    if (version := description.get("format_version")) != FORMAT_VERSION or version is True:
        raise ValueError(
            f'"format_version" must be {FORMAT_VERSION} for this release, got {version!r:.80}'
        )
    operator = operator_named(description.get("operator"))
    attributes, reserved = description.get("attributes", {}), {"out", "implementation"}
    if not isinstance(attributes, dict) or reserved & {*attributes, *_forms(description, "inputs")}:
        raise ValueError(
            '"attributes" must map the operator\'s arguments, but for out and implementation'
        )
    inputs, outputs = _forms(description, "inputs"), _forms(description, "outputs")
    for name in inputs.keys() & {"filter_size", "input_size"}:
        raise ValueError(f'{name} belongs in "attributes", as a list of sizes')
    _check_outputs(outputs, results_of(described(operator, attributes, inputs)))
    return operator, attributes, inputs, outputs


def _input(folder: Path, name: str, form: Form) -> Any:
    array = _read(folder, "input", name, form)
    if array is None:
        raise UnreadableError(f"input/{name}.bin is missing")
    with np.errstate(all="ignore"):
        typed = array.astype(form.dtype.numpy)
        if not np.array_equal(typed.astype(np.float64), array.astype(np.float64), equal_nan=True):
            raise UnreadableError(f"input/{name}.npy has values that {form.dtype} cannot hold")
    return hifloat8.from_bits(typed) if form.dtype is DType.HIFLOAT8 else typed


def read(folder: Path) -> Case:
    """The case in a folder. Its size is checked before any array is read."""
    try:
        operator, attributes, forms, outputs = _description(folder / "case.json")
    except (ValueError, RecursionError, OverflowError) as error:
        raise UnreadableError(f"case.json: {error}") from None
    except OSError as error:
        raise UnreadableError(f"case.json: {error.strerror}") from None
    inputs = {name: _input(folder, name, form) for name, form in forms.items()}
    case = Case(folder.name, operator, attributes, inputs, outputs)
    try:
        case.expected  # noqa: B018
    except InvalidArgumentError as error:
        raise UnreadableError(f"input: {error}") from None
    return case


def arrays(folder: Path, part: str, case: Case) -> dict[str, NumpyArray | None]:
    """Each output in the folder "actual" or "expected", in float64; None where it is absent."""
    found = {}
    for name, form in case._outputs.items():
        stored = form._replace(dtype=DType.FLOAT64) if part == "expected" else form
        array = _read(folder, part, name, stored)
        found[name] = None if array is None else widened(array).astype(np.float64, copy=False)
    return found
