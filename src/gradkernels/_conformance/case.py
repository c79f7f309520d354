"""One call of an operator with its inputs, and what the formula makes of it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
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
from gradkernels._core.reference import in_float64

TYPES = {dtype.label: dtype for dtype in (*KERNEL_TYPES, DType.HIFLOAT8, DType.INT64)}

MOST_ELEMENTS = 1 << 25
"""In a case's inputs and outputs together. Judging it takes about 100 bytes for each."""

MOST_OPERATIONS, LONGEST_AXIS, MOST_TAPS = 1 << 37, 1 << 14, 1 << 18
"""These keep the float64 formulas, which loop over an axis's cells and over taps, to minutes."""

_CANN_NAMES = {
    "Conv3DBackpropFilterV2": "conv3d_backprop_filter",
    "AvgPool3dGrad": "avg_pool3d_grad",
    "ResizeBicubicV2Grad": "resize_bicubic_grad",
    "GroupNormSwishGrad": "group_norm_swish_grad",
}
GRADIENTS = tuple(_CANN_NAMES.values())
"""The four that have CANN's interfaces, and that a device is checked on by default."""

_OUTPUTS = {"the resized image": "y", "the gradient": "dx"}
"""For results that the library's messages call by a phrase, which will not do for a file."""


def _functions() -> dict[str, Callable[..., Any]]:
    assert reference  # Importing it has declared every operator.
    return {it.name: function for function, it in OPERATORS.items() if not it.name.startswith("_")}


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def operator_named(name: object) -> str:
    """Our function's name for ours or CANN's, in any case."""
    known = {it: it for it in _functions()} | _CANN_NAMES
    for spelling, ours in known.items():
        if isinstance(name, str) and _folded(name) == _folded(spelling):
            return ours
    raise invalid("operator", name, f"be one of {', '.join(sorted(known))}")


def declaration(name: str) -> Operator:
    return OPERATORS[_functions()[name]]


class Form(NamedTuple):
    """An array's shape and type."""

    shape: Shape
    dtype: DType

    def blank(self) -> Any:
        """Zeros that take no memory."""
        zeros = np.broadcast_to(np.zeros((), self.dtype.numpy), self.shape)
        return hifloat8.from_bits(zeros) if self.dtype is DType.HIFLOAT8 else zeros


def form_of(array: Any) -> Form:
    is_encoded = isinstance(array, hifloat8.Array)
    return Form(array.shape, DType.HIFLOAT8 if is_encoded else TYPES[array.dtype.name])


def widened(array: Any) -> NumpyArray:
    """Its values in float64; indices stay as they are."""
    values: NumpyArray = hifloat8.decode(array) if isinstance(array, hifloat8.Array) else array
    with np.errstate(invalid="ignore"):
        return values if values.dtype == np.int64 else values.astype(np.float64)


def _check_limits(problem: Problem) -> None:
    ports = [port for port in (*problem.inputs, *problem.results) if port and port.read]
    axes = getattr(problem, "axes", ())
    taps = getattr(problem, "taps", 0) * getattr(problem, "batch", 1) if problem.flops else 0
    comparisons = getattr(problem, "comparisons", 0)
    if comparisons:
        taps = math.prod(min(axis.kernel, axis.input) for axis in axes)
    sizes = {
        "elements": (sum(math.prod(port.shape) for port in ports), MOST_ELEMENTS),
        "operations": (problem.flops + 64 * comparisons, MOST_OPERATIONS),
        "cells along an axis": (
            max((max(a.input, a.output) for a in axes), default=0),
            LONGEST_AXIS,
        ),
        "taps over all samples": (taps, MOST_TAPS),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            raise InvalidArgumentError(f"a case may have {most:,} {what}, but this has {size:,}")


def described(
    operator: str, attributes: Mapping[str, Any], inputs: Mapping[str, Form]
) -> Call[Any]:
    """The call, checked against the operator's rules and the kit's limits. It allocates nothing."""
    for name, form in inputs.items():
        if (size := math.prod(max(n, 1) for n in form.shape)) > MOST_ELEMENTS:
            raise InvalidArgumentError(
                f"a case may have {MOST_ELEMENTS:,} elements, but {name} has {size:,}"
            )
    blanks = {name: form.blank() for name, form in inputs.items()}
    try:
        call = declaration(operator).describe(**blanks, **attributes)
    except TypeError as error:  # An argument is missing, unknown or given twice.
        raise InvalidArgumentError(str(error)) from None
    signature.check(call.problem, *call.forms())
    _check_limits(call.problem)
    return call


def results_of(call: Call[Any]) -> dict[str, Form]:
    """The outputs that the library gives, under its names for them."""
    forms = signature.result_forms(call.problem, call.forms()[0])
    given = signature.given(call.problem.results, forms)
    return {_OUTPUTS.get(port.name, port.name): Form(it.shape, it.dtype) for port, it in given}


def computed(operator: str, arguments: Mapping[str, Any]) -> list[NumpyArray]:
    """The outputs by the formula, in float64, but for those that are None."""
    results = in_float64(_functions()[operator])(**arguments)
    return [it for it in (results if isinstance(results, tuple) else [results]) if it is not None]


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One call of an operator: `function(**case.inputs, **case.attributes)`."""

    __module__ = "gradkernels.testing"

    name: str
    operator: str
    """The name of the function in `gradkernels`."""
    attributes: dict[str, Any]
    """Its arguments other than arrays, as JSON would hold them."""
    inputs: dict[str, Any]
    """Read-only NumPy arrays in C order, or `hifloat8.Array`s."""
    _outputs: dict[str, Form]

    @functools.cached_property
    def expected(self) -> dict[str, NumpyArray]:
        """Each output by the formula, in float64 and in the order returned. Indices are int64."""
        return dict(zip(self._outputs, computed(self.operator, self._arguments), strict=True))

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.inputs | self.attributes

    @property
    def _defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(declaration(self.operator).check).parameters
        return {name: it.default for name, it in parameters.items()}

    def _call(self) -> Call[Any]:
        return declaration(self.operator).describe(**self._arguments)

    @functools.cached_property
    def _problem(self) -> Any:
        return self._call().problem

    @property
    def _ports(self) -> dict[str, Port]:
        """Of the outputs."""
        return dict(zip(self._outputs, filter(None, self._problem.results), strict=True))

    def __repr__(self) -> str:
        return self.name
