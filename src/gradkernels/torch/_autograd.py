"""A declared derivative as the autograd kernel of a registered operator.

`torch.library.register_autograd` does not take keyword-only tensors such as `conv3d`'s bias, and
drops forward-mode tangents without a word.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradkernels._core.arguments import Shape
from gradkernels._core.derivative import by_rules, wanted_rules
from gradkernels._core.operator import Operator, operator_of
from gradkernels._core.problem import Port
from gradkernels.torch import _internals, _tensors


def _registered(operator: Operator) -> Any:
    return getattr(torch.ops.gradkernels, operator.name).default


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class _Tape:
    """The `Tape` of one call. `tensors` and `further_results` are there only during `backward`."""

    def __init__(self, attributes: dict[str, Any], inputs: dict[str, Tensor]) -> None:
        self.attributes = attributes
        self.tensors: dict[str, Tensor] = {}
        self.further_results: Sequence[Tensor] = ()
        self.needed = [name for name, tensor in inputs.items() if tensor.requires_grad]
        self._forms = {name: (tensor.shape, tensor.stride()) for name, tensor in inputs.items()}

    def shape(self, name: str) -> Shape:
        return self._forms[name][0]

    def needs(self, name: str) -> bool:
        return name in self.needed

    def stored_like(self, name: str, array: Tensor) -> Tensor:
        if array.stride() == (strides := self._forms[name][1]):
            return array
        order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
        back = [order.index(axis) for axis in range(array.ndim)]
        return _tensors.contiguous(array.permute(order)).permute(back)

    def repeated(self, name: str, array: Tensor) -> Tensor:
        return array.expand(self.shape(name))

    def apply(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        registered, known = _registered(operator_of(function)), self.attributes | self.tensors
        some_tensor = next(it for it in (known | arguments).values() if _is_float(it))
        for name, (is_tensor, default) in _internals.arguments_of(registered).items():
            value = arguments.setdefault(name, known.get(name, default))
            if is_tensor and isinstance(value, tuple):  # A schema takes a shape only as a tensor's.
                arguments[name] = some_tensor.new_empty(()).expand(value)
        return registered(**arguments)


def _as_formulas_take_it(port: Port, tensor: Tensor) -> Tensor:
    view = tensor.float().permute(port.order(channels_last=False))
    return view if port.batch_axes else view.unsqueeze(0)


def _by_formula(operator: Operator, tape: _Tape, gradients: Sequence[Any]) -> dict[str, Tensor]:
    """The gradients that have no kernel, such as second derivatives, from the reference formula."""
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases make these partial derivatives, though one input may depend on another.
        aliases = {name: tensor.view_as(tensor) for name, tensor in tape.tensors.items()}
        call = operator.describe(**tape.attributes, **aliases)
        ports = zip(call.problem.inputs, call.inputs, strict=True)
        inputs = [it and _as_formulas_take_it(port, it.array) for port, it in ports if port.read]
        results = zip(call.problem.results, operator.reference(call.problem, *inputs), strict=True)
        products = [
            (result * _as_formulas_take_it(port, gradient).reshape(result.shape)).sum()
            for (port, result), gradient in zip(results, gradients, strict=True)
            if port and gradient is not None and result.requires_grad
        ]
    if not products:
        return {}
    leaves = [aliases[name] for name in tape.needed]
    found = torch.autograd.grad(products, leaves, create_graph=goes_on, allow_unused=True)
    return {name: it for name, it in zip(tape.needed, found, strict=True) if it is not None}


def _by_tape(
    operator: Operator, tape: _Tape, dy: Any, further: Sequence[Any], has_formula: bool = True
) -> dict[str, Tensor]:
    """The inputs' gradients, given those of the first result and of the `further` ones."""
    found, first = {}, dy
    needs_formula = has_formula and dy is not None and _is_transformed(dy)
    if operator.derivative and dy is not None and not needs_formula:
        found, first = by_rules(operator.derivative, tape, dy), None
    if any(gradient is not None for gradient in (first, *further)):
        for name, part in _by_formula(operator, tape, (first, *further)).items():
            found[name] = found[name] + part if name in found else part
    return {  # One that is broadcast, or passes straight through, is not worth a copy.
        name: it if it is dy or 0 in it.stride() else tape.stored_like(name, it)
        for name, it in found.items()
        if tape.needs(name)
    }


def _taped(arguments: dict[str, Any]) -> tuple[_Tape, dict[str, Tensor]]:
    """The tape of a call with these arguments, and the tensors among them."""
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    attributes = {name: value for name, value in arguments.items() if name not in inputs}
    return _Tape(attributes, inputs), inputs


def gradients_of(
    function: Any, arguments: dict[str, Any], further_results: Sequence[Any], *gradients: Any
) -> dict[str, Tensor]:
    """The backward pass of a call that ran outside the dispatcher, from its results' gradients."""
    tape, inputs = _taped(arguments)
    tape.tensors, tape.further_results = inputs, further_results
    return _by_tape(operator_of(function), tape, gradients[0], gradients[1:])


def _spare(input: Tensor) -> Tensor:
    """What to save of an input that only the formula reads, such as a norm's residual.

    A tracer gets a copy, so that its program may change the input. It drops one that is not read.
    """
    with torch.enable_grad():
        return input.clone() if _internals.is_tracing() else input


class _Derivative(torch.autograd.Function):
    """An operator's node in autograd. It saves only what the wanted gradients read."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, compute: Any, arguments: dict[str, Any], *tensors: Tensor
    ) -> Any:
        results = compute()
        ctx.tape, inputs = _taped(arguments)
        ctx.operator, ctx.names = operator, list(inputs)
        further = () if isinstance(results, Tensor) else results[1:]
        rules = wanted_rules(operator.derivative, ctx.tape)
        read = {name for rule in rules for name in rule.reads}
        further = (*further, results[0]) if any(it.reads_result for it in rules) else further
        ctx.has_formula = any(map(_is_float, further)) or not operator.derivative
        ctx.kept = [name for name in inputs if name in read or ctx.has_formula]
        kept = (inputs[it] if it in read or not rules else _spare(inputs[it]) for it in ctx.kept)
        ctx.save_for_backward(*kept, *further)
        ctx.set_materialize_grads(False)
        ctx.dtype = tensors[0].dtype
        return results

    @staticmethod
    @_internals.untraced
    def backward(ctx: Any, first: Tensor | None, *further: Tensor | None) -> Any:
        operator, tape, saved = ctx.operator, copy.copy(ctx.tape), ctx.saved_tensors
        tape.tensors = dict(zip(ctx.kept, saved, strict=False))
        tape.further_results = saved[len(ctx.kept) :]
        dy = first.to(ctx.dtype) if operator.derivative and first is not None else first
        wanted = _by_tape(operator, tape, dy, further, ctx.has_formula)
        return None, None, None, *map(wanted.get, ctx.names)


def _is_transformed(tensor: Tensor) -> bool:
    """Whether the tensor has a forward-mode tangent, or `torch.func` differentiates by it."""
    if _internals.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        return True
    return _internals.in_function_transform() and _tensors.records(tensor)


def kernel(
    operator: Operator, direct: Callable[..., Any], stand_ins: Mapping[Any, Any]
) -> Callable[..., Any]:
    """What the dispatcher calls to run `operator` and record its derivative as history.

    Where nothing lies between it and `direct`, it saves the second way through the dispatcher.
    """
    derivative: Any = type(operator.name, (_Derivative,), {})  # Histories then show the name.
    registered, or_gpu = _registered(operator), bool(operator.back_ends.gpu)
    defaults = {name: default for name, (_, default) in _internals.arguments_of(registered).items()}

    def by_stand_in(*args: Any, **kwargs: Any) -> Any:
        call = operator.describe(*args, **kwargs)
        if type(call.problem) not in stand_ins:
            raise NotImplementedError(
                f"torch.ops.{registered} does not support forward-mode differentiation or "
                "torch.func. The functions of gradkernels.torch do, by handing calls to PyTorch"
            )
        return stand_ins[type(call.problem)](call.problem, *(it and it.array for it in call.inputs))

    def differentiate(keys: Any, *args: Any, **kwargs: Any) -> Any:
        def compute() -> Any:
            if is_eager:
                return direct(*args, **kwargs)
            with _internals.below_autograd():
                return registered(*args, **kwargs)

        if (is_eager := _internals.is_eager(keys, or_gpu)) and not torch.is_grad_enabled():
            return compute()
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        if not is_eager and any(map(_is_transformed, tensors)):
            return by_stand_in(*args, **kwargs)
        if not _tensors.records(*tensors):
            return compute()
        return derivative.apply(operator, compute, arguments, *tensors)

    return differentiate
