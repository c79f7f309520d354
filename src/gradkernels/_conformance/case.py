"""A test case: one call of an operator, with its inputs and the float64 reference's outputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradkernels import hifloat8, reference
from gradkernels._core import signature
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.call import Call
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import InvalidArgumentError, invalid
from gradkernels._core.operator import OPERATORS, Operator
from gradkernels._core.problem import Port, Problem

TYPES = {dtype.label: dtype for dtype in (*KERNEL_TYPES, DType.HIFLOAT8, DType.INT64)}

MOST_ELEMENTS = 1 << 25
"""The most elements in a case's inputs and outputs. Judging takes about 100 bytes for each."""

MOST_OPERATIONS, LONGEST_AXIS, MOST_TAPS = 1 << 37, 1 << 14, 1 << 18
"""Limits that keep the float64 reference, which loops over an axis's cells and taps, to minutes."""

_CANN_NAMES = {
    "Conv3DBackpropFilterV2": "conv3d_backprop_filter",
    "AvgPool3dGrad": "avg_pool3d_grad",
    "ResizeBicubicV2Grad": "resize_bicubic_grad",
    "GroupNormSwishGrad": "group_norm_swish_grad",
}
GRADIENTS = tuple(_CANN_NAMES.values())
"""The four operators that have CANN's interfaces. A device is checked on them by default."""

_SHORT_TYPES = {
    **dict.fromkeys(["fp32", "f32"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
    "hif8": "hifloat8",
}

_OUTPUTS = {"the resized image": "y", "the gradient": "dx"}
"""File names for the results that the library's messages call by a phrase."""


def operators() -> dict[str, Operator]:
    """The public operators' declarations, by name."""
    return {it.name: it for it in OPERATORS.values() if not it.name.startswith("_")}


def operator_named(name: object) -> str:
    """Our function's name, given that or CANN's name. Case and underscores do not count."""
    known = {it: it for it in operators()} | _CANN_NAMES
    wanted = isinstance(name, str) and name.lower().replace("_", "")
    for spelling, ours in known.items():
        if spelling.lower().replace("_", "") == wanted:
            return ours
    raise invalid("operator", name, f"be one of {', '.join(sorted(known))}")


def type_label(word: str) -> str:
    """Our name for a type that is spelled as in `fp32`, `BF16` or `torch.float16`."""
    plain = word.strip().lower().rpartition(".")[2]
    return _SHORT_TYPES.get(plain, plain if plain in TYPES else word)


class ArraySpec(NamedTuple):
    """An array's shape and type."""

    shape: Shape
    dtype: DType

    def blank(self) -> Any:
        """An array of zeros with this shape and type, which takes no memory."""
        zeros = np.broadcast_to(np.zeros((), self.dtype.numpy), self.shape)
        return hifloat8.from_bits(zeros) if self.dtype is DType.HIFLOAT8 else zeros


Specs = dict[str, ArraySpec]


def spec_of(array: Any) -> ArraySpec:
    is_encoded = isinstance(array, hifloat8.Array)
    return ArraySpec(array.shape, DType.HIFLOAT8 if is_encoded else TYPES[array.dtype.name])


def widened(array: Any) -> NumpyArray:
    """An array's values in float64. Indices stay int64."""
    values: NumpyArray = hifloat8.decode(array) if isinstance(array, hifloat8.Array) else array
    with np.errstate(invalid="ignore"):
        return values if values.dtype == np.int64 else values.astype(np.float64)


def _check_limit(what: str, size: int, most: int, holder: str = "this") -> None:
    if size > most:
        raise InvalidArgumentError(f"a case may have {most:,} {what}, but {holder} has {size:,}")


def _check_limits(problem: Problem) -> None:
    ports = [port for port in (*problem.inputs, *problem.results) if port and port.read]
    axes = getattr(problem, "axes", ())
    taps = getattr(problem, "taps", 0) * getattr(problem, "batch", 1) if problem.flops else 0
    comparisons = getattr(problem, "comparisons", 0)
    if comparisons:
        taps = math.prod(min(axis.kernel, axis.input) for axis in axes)
    longest = max((max(axis.input, axis.output) for axis in axes), default=0)
    _check_limit("elements", sum(math.prod(port.shape) for port in ports), MOST_ELEMENTS)
    _check_limit("operations", problem.flops + 64 * comparisons, MOST_OPERATIONS)
    _check_limit("cells along an axis", longest, LONGEST_AXIS)
    _check_limit("taps over all samples", taps, MOST_TAPS)


def described(operator: str, attributes: Mapping[str, Any], inputs: Specs) -> Call[Any]:
    """The call, checked against the operator's rules and the kit's limits. It allocates nothing."""
    for name, spec in inputs.items():
        _check_limit("elements", math.prod(max(n, 1) for n in spec.shape), MOST_ELEMENTS, name)
    blanks = {name: spec.blank() for name, spec in inputs.items()}
    try:
        call = operators()[operator].describe(**blanks, **attributes)
    except TypeError as error:  # An argument is missing, unknown or given twice.
        raise InvalidArgumentError(str(error)) from None
    signature.check(call.problem, *call.forms())
    _check_limits(call.problem)
    return call


def results_of(call: Call[Any]) -> Specs:
    """The name, shape and type of each output that the library gives for a call."""
    specs = signature.result_forms(call.problem, call.forms()[0])
    given = signature.given(call.problem.results, specs)
    return {_OUTPUTS.get(port.name, port.name): ArraySpec(it.shape, it.dtype) for port, it in given}


def computed(operator: str, arguments: Mapping[str, Any]) -> list[NumpyArray]:
    """The float64 reference's outputs for a call, leaving out any that is None."""
    results = getattr(reference, operator)(**arguments)
    return [it for it in (results if isinstance(results, tuple) else [results]) if it is not None]


class HugeBatch(NamedTuple):
    """A batch of `size` samples, of which a case holds only the `stored`. The others are zeros."""

    size: int
    stored: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One call of an operator: `function(**case.inputs, **case.attributes)`.

    A case of the kind "huge" holds only the samples that are not zero. `check` adds the others.
    """

    __module__ = "gradkernels.testing"

    name: str
    operator: str
    """The name of the function in `gradkernels`."""
    attributes: dict[str, Any]
    """The arguments other than arrays, as JSON would hold them."""
    inputs: dict[str, Any]
    """The array arguments: read-only NumPy arrays in C order, or `hifloat8.Array`s."""
    _outputs: Specs
    _huge: HugeBatch | None = None

    @functools.cached_property
    def expected(self) -> dict[str, NumpyArray]:
        """Each output by the formula, in float64 and in the order returned. Indices are int64."""
        return dict(
            zip(self._outputs, computed(self.operator, self.inputs | self.attributes), strict=True)
        )

    def _call(self) -> Call[Any]:
        return operators()[self.operator].describe(**self.inputs | self.attributes)

    @functools.cached_property
    def _problem(self) -> Any:
        return self._call().problem

    @property
    def _ports(self) -> dict[str, Port]:
        """The problem's description of each output, by the output's name."""
        return dict(zip(self._outputs, filter(None, self._problem.results), strict=True))

    @property
    def _specs(self) -> Specs:
        """The shape and type of each input and output."""
        return {name: spec_of(it) for name, it in self.inputs.items()} | self._outputs

    def __repr__(self) -> str:
        return self.name
