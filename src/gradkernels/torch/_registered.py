"""Importing this module registers every declared operator as `torch.ops.gradkernels.<name>`."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from gradkernels._core import ledger, signature
from gradkernels._core.arguments import Integers, Pair, PerAxis, Sizes, Triple
from gradkernels._core.arrays import Array, ArrayOrShape, Form
from gradkernels._core.call import Call
from gradkernels._core.operator import OPERATORS, Operator, run_recorded
from gradkernels._core.recording import Recorder
from gradkernels._ops import contiguous  # noqa: F401
from gradkernels._ops.convolution import any_rank  # noqa: F401
from gradkernels._ops.normalisation import residual  # noqa: F401
from gradkernels.torch import _autograd, _flops, _internals, _report, _route
from gradkernels.torch._ops.spellings import STAND_INS

_TYPES: dict[object, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    Array: "Tensor",
    ArrayOrShape: "Tensor",
    Integers: "int[]",
    Sizes: "SymInt[]",
    Pair: "int[2]",
    Triple: "int[3]",
    PerAxis: "int[1]",
    Sequence[float | None]: "float[]",
    Sequence[str]: "str[]",
}
"""A schema's word for each annotation that a declaration may use."""
_TYPES |= {kind | None: f"{word}?" for kind, word in _TYPES.items()}  # type: ignore[operator]

_COUNTED_AS = {
    "_residual_norm": "norm",
    "_residual_norm_grad": "norm_grad",
    "_convolution": "conv{}d",
    "_convolution_backprop_filter": "conv{}d_backprop_filter",
    "_convolution_backprop_input": "conv{}d_backprop_input",
}
"""The names under which `report` shows private operators, given a call's rank."""

RECORDED: dict[object, Callable[..., Any]] = {}
"""Each registered operator's kernel as a function of a `Recorder` and its arguments."""

_library: Any = torch.library.Library("gradkernels", "DEF")  # type: ignore[no-untyped-call]


def _schema(function: Callable[..., Any]) -> str:
    declared, words = inspect.signature(function), []
    for name, parameter in declared.parameters.items():
        if name in ("out", "implementation"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(f"{_TYPES[parameter.annotation]} {name}")
        if (default := parameter.default) is not parameter.empty:
            words[-1] += f"={json.dumps(default) if isinstance(default, (str, tuple)) else default}"
    results = ["Tensor"] * max(len(get_args(declared.return_annotation)), 1)
    return f"({', '.join(words)}) -> ({', '.join(results)})"


def _returned(results: Any) -> Any:
    """The results with an empty tensor for each None, since a schema has no optional results."""
    if isinstance(results, Tensor):
        return results
    filled = [results[0].new_empty(0) if result is None else result for result in results]
    return filled[0] if len(filled) == 1 else tuple(filled)


def _empty(form: Form) -> Tensor:
    strides = [stride // form.dtype.size for stride in form.strides]
    return torch.empty_strided(form.shape, strides, dtype=form.dtype.torch, device=form.device)


def _inferred(call: Call[Any]) -> Any:
    """Validate a call without looking at memory, and make its results, uninitialised."""
    inputs, outs = call.forms()
    signature.check(call.problem, inputs, outs)
    forms = signature.result_forms(call.problem, inputs)
    return _returned([form and _empty(form) for form in forms])


def borrowed(call: Call[Any]) -> Tensor:
    """The result of PyTorch's stand-in for a GPU kernel, in the form that inference promises."""
    promised: Tensor = _inferred(call)
    inputs = [given and given.array for given in call.inputs]
    with torch.autocast(promised.device.type, enabled=False):
        result = STAND_INS[type(call.problem)](call.problem, *inputs)
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, _internals.untraced(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gradkernels::{name}", fake, lib=_library)


def _register(function: Callable[..., Any], operator: Operator) -> None:
    counted_as = _COUNTED_AS.get(operator.name, operator.name)
    _report.operators.update(map(counted_as.format, (1, 2, 3)))
    has_several_results = len(get_args(inspect.signature(function).return_annotation)) > 1

    def completed(results: Any) -> Any:
        """The results, with empty indices where the function gives those only on request."""
        is_short = isinstance(results, Tensor) and has_several_results
        return (results, results.new_empty(0, dtype=torch.int64)) if is_short else results

    def counted(call: Call[Any]) -> str:
        first = next(filter(None, call.problem.results))
        return counted_as.format(len(first.shape) - 2)

    def recorded(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        start, call = ledger.now(), operator.describe(*args, **kwargs)
        recorder.count_as(ledger.Account(counted(call), ledger.OURS))
        results = _returned(run_recorded(recorder, args, kwargs, call))
        _report.record(counted(call), None, start)
        return completed(results)

    replayed = _route.replayer(recorded)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not operator.back_ends.gpu:
            first = (call := operator.describe(*args, **kwargs)).inputs[0]
            if type(call.problem) in STAND_INS and first and not first.array.is_cpu:
                results = borrowed(call)
                _report.record(counted(call), "no GPU kernel")
                return completed(results)
        return replayed(*args, **kwargs)

    def fake(*args: Any, **kwargs: Any) -> Any:
        return completed(_inferred(operator.describe(*args, **kwargs)))

    def flops(*args: Any, out_val: Any, **kwargs: Any) -> int:
        return operator.describe(*args, **kwargs).problem.flops

    _define(operator.name, _schema(function), kernel, fake)
    _library.impl(operator.name, replayed, "CPU")
    RECORDED[getattr(torch.ops.gradkernels, operator.name).default] = recorded
    autograd = _internals.untraced(_autograd.kernel(operator, replayed, STAND_INS))
    _library.impl(operator.name, autograd, "Autograd", with_keyset=True)
    if "conv" in operator.name:  # PyTorch counts only matrix products and convolutions.
        _flops.register(getattr(torch.ops.gradkernels, operator.name), flops)


for _declared in OPERATORS.items():
    _register(*_declared)
