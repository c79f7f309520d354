"""Running an operator's float64 formula: validation, and converting its arrays in and out."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from gradkernels._core import hifloat8, signature, workspace
from gradkernels._core.arrays import Array, NumpyArray, Operand
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import invalid
from gradkernels._core.operator import Formula, operator_of
from gradkernels._core.optional import loaded_torch
from gradkernels._core.problem import Port

P = ParamSpec("P")
R = TypeVar("R")

_DOCSTRING = """`gradkernels.{name}` in float64, with the same arguments and shapes.

Inputs may have any float type, float64 and HiFloat8 included. Results are float64, unless `out`
has another type; indices are int64. `implementation` is ignored.

Raises:
    InvalidArgumentError: An argument is out of range, or the shapes disagree.

"""


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """The float64 reference of an operator's function, with the same signature."""
    operator = operator_of(function)

    def reference(*args: P.args, **kwargs: P.kwargs) -> R:
        results: R = operator.serve(lambda call: by_formula(call, operator.reference), args, kwargs)
        return results

    reference.__module__ = "gradkernels.reference"
    reference.__name__ = reference.__qualname__ = function.__name__
    _, heading, example = (inspect.getdoc(function) or "").partition("Example:")
    example = heading + example.replace("gk.", "gk.reference.")
    reference.__doc__ = _DOCSTRING.format(name=function.__name__) + example
    vars(reference)["__signature__"] = inspect.signature(function)
    return reference


def by_formula(call: Call[R], formula: Formula) -> R:
    """A call's results by `formula`, laid out like the operator's. Empty inputs give zeros."""
    problem = call.problem
    forms, out_forms = call.forms()
    signature.check_shapes(problem, forms, out_forms)
    for index, form in enumerate(out_forms):
        if form and form.dtype is DType.HIFLOAT8:
            allowed = "be float64, float32, float16 or bfloat16"
            raise invalid(signature.out_name(problem, index), form.dtype, allowed)
    call.addresses()  # Refuses overlaps, and tensors without memory.

    given = signature.given(problem.inputs, forms)
    for port in [port for port, _ in given if port.read] + list(filter(None, problem.results)):
        workspace.check_fits(f"{port.name} of shape {port.shape}", 8 * math.prod(port.shape))
    channels_last = signature.is_channels_last(problem, forms)
    dense = [_zeros(port, channels_last) if port else None for port in problem.results]
    inputs = [
        _canonical(port, _widened(array)) if array else None
        for port, array in zip(problem.inputs, call.inputs, strict=True)
        if port.read
    ]
    with np.errstate(all="ignore"):  # NaN and infinity are results, not accidents.
        if all(array is None or array.size for array in inputs):
            computed = formula(problem, *inputs)
            for wanted, result, values in zip(problem.results, dense, computed, strict=True):
                if wanted and result is not None:
                    _canonical(wanted, result)[...] = values
        device = given[0][1].device
        results = [
            None if result is None else _delivered(result, out, device)
            for result, out in zip(dense, call.outs, strict=True)
        ]
    return cast("R", results[0] if len(results) == 1 else tuple(results))


def _zeros(port: Port, channels_last: bool) -> NumpyArray:
    order = port.order(channels_last)
    dtype = np.int64 if port.holds_indices else np.float64
    return np.zeros([port.shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def _canonical(port: Port, array: NumpyArray) -> NumpyArray:
    """A view of `array` as formulas take it: activations channels-first, with a batch axis."""
    view = array.transpose(port.order(channels_last=False))
    return view if port.batch_axes else view[np.newaxis]


def _widened(operand: Operand) -> NumpyArray:
    array, encoded = operand.array, operand.form.dtype is DType.HIFLOAT8
    if operand.form.dtype is DType.INT64:
        return np.asarray(array if operand.form.device is None else array.cpu().numpy(), np.int64)
    if operand.form.device is not None:
        tensor = array.detach().cpu()
        array = (tensor if encoded else tensor.double()).numpy()
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        return np.asarray(hifloat8.VALUES[array.view(np.uint8)] if encoded else array, np.float64)


def _delivered(values: NumpyArray, out: Operand | None, device: str | None) -> Array:
    """`values` as the caller's kind of array, in `out` if there is one."""
    if out and out.form.dtype.size == 2:
        values = _rounded_to_odd(values)
    result: Any = values if device is None else loaded_torch().from_numpy(values).to(device)
    if out is None:
        return result
    out.array[...] = result
    return out.array


def _rounded_to_odd(values: NumpyArray) -> NumpyArray:
    """float32 values that round to a half type as the float64 ones would in a single step.

    ml_dtypes and torch narrow by way of float32, where rounding to nearest can create a tie.
    """
    narrow = values.astype(np.float32)
    inexact = np.isfinite(narrow) & (narrow != values)
    too_large = inexact & (np.abs(narrow) > np.abs(values))
    bits = narrow.view(np.uint32)
    bits -= too_large
    bits |= inexact
    return narrow
