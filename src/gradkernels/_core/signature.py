"""Matching a call's arrays to a problem's ports, and inferring the forms of its results."""

from collections.abc import Sequence
from typing import TypeAlias

from gradkernels._core import layouts
from gradkernels._core.arrays import Form, conversion_advice
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.errors import invalid, named
from gradkernels._core.problem import Port, Problem

Forms: TypeAlias = tuple[Form | None, ...]


def given(ports: Sequence[Port | None], forms: Forms) -> list[tuple[Port, Form]]:
    """The ports that have an array, each with its form."""
    return [(port, form) for port, form in zip(ports, forms, strict=True) if port and form]


def out_name(problem: Problem, index: int) -> str:
    """How an error refers to the `out` array of one result."""
    return "out" if len(problem.results) == 1 else f"out[{index}]"


def _kind(form: Form) -> str:
    return "a NumPy array" if form.device is None else f"a torch tensor on {form.device}"


def check_shapes(problem: Problem, inputs: Forms, outs: Forms) -> None:
    """Refuse arrays of the wrong shape, or not of the first input's kind and device."""
    arrays = [(port.name, port, form) for port, form in given(problem.inputs, inputs)]
    for index, (port, form) in enumerate(zip(problem.results, outs, strict=True)):
        if form is None:
            continue
        name = out_name(problem, index)
        if port is None:
            raise invalid(name, _kind(form), "be None, since that result was not asked for")
        if layouts.may_overlap_itself(form):
            raise invalid(f"{named(name)}'s strides", form.strides, "keep its elements apart")
        arrays.append((name, port, form))
    first_name, _, first = arrays[0]
    for name, port, form in arrays:
        if form.device != first.device:
            raise invalid(name, _kind(form), f"be {_kind(first)}, like {named(first_name)}")
        if form.shape != port.shape:
            why = f" ({port.why})" if port.why else ""
            raise invalid(name, form.shape, f"have shape {port.shape}{why}")


def check(problem: Problem, inputs: Forms, outs: Forms) -> None:
    """`check_shapes`, and refuse types that kernels do not take. `operand` checks indices' type."""
    check_shapes(problem, inputs, outs)
    arrays = [pair for pair in given(problem.inputs, inputs) if not pair[0].holds_indices]
    first_port, first = arrays[0]
    for port, form in arrays:
        if form.dtype is not DType.HIFLOAT8 or not problem.takes_hifloat8:
            _check_kernel_type(port.name, form)
        if form.dtype not in (first.dtype, port.other_type):
            other = f", or {port.other_type}" if port.other_type not in (None, first.dtype) else ""
            allowed = f"be {first.dtype}, like {named(first_port.name)}{other}"
            raise invalid(port.name, form.dtype, allowed)
    for index, (result, out) in enumerate(zip(problem.results, outs, strict=True)):
        if out is not None and not (result and result.holds_indices):
            _check_kernel_type(out_name(problem, index), out)


def _check_kernel_type(name: str, form: Form) -> None:
    if form.dtype not in KERNEL_TYPES:
        advice = (
            f"{conversion_advice(form.device)}, or use gradkernels.reference for float64"
            if form.dtype is DType.FLOAT64
            else "HiFloat8 is for the inputs of conv3d_backprop_filter, or conv2d's, with groups=1"
        )
        raise invalid(name, form.dtype, "be float32, float16 or bfloat16", advice)


def is_channels_last(problem: Problem, inputs: Forms) -> bool:
    """The call's layout: that of the first activation whose strides tell, else `data_format`'s."""
    arrays = given(problem.inputs, inputs)
    activations = [(port, form) for port, form in arrays if port.channel_axis is not None]
    for port, form in activations:
        last = layouts.follows(form, port.order(channels_last=True))
        if last != layouts.follows(form, port.order(channels_last=False)):
            return last
    port, _ = activations[0]
    return port.channel_axis != port.batch_axes


def result_forms(problem: Problem, inputs: Forms) -> Forms:
    """The forms of the results that the library allocates."""
    by_name = {port.name: form for port, form in given(problem.inputs, inputs)}
    first = next(iter(by_name.values()))
    channels_last = is_channels_last(problem, inputs)

    def form_of(port: Port) -> Form:
        dtype = port.other_type or by_name.get(port.typed_like or "", first).dtype
        dtype = DType.INT64 if port.holds_indices else dtype
        return layouts.dense_form(port.shape, port.order(channels_last), dtype, first.device)

    return tuple(form_of(port) if port else None for port in problem.results)
