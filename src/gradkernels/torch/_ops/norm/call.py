"""One call of a normalisation, as every way into the library holds it.

The public functions, fused modules and compiled graphs each make a `Norm` of their arguments. So a
kind states once what it checks, what PyTorch would do, and how the kernels do the same.
"""

import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import real
from gradkernels._core.errors import DeclinedError, InvalidArgumentError, invalid, renaming
from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals, _report, _route, _tensors, _trials
from gradkernels.torch._devices import device_of
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.norm.direct import Direct
from gradkernels.torch._ops.spellings import (
    FUNCTIONS,
    KEEPING_LAYOUT,
    MODULES,
    NAMES,
    NO_GAIN,
    Fusable,
    Originals,
    ops,
)

MOST_AXES = 8
"""The highest rank of an input that the kernels normalise."""

KINDS: dict[str, type["Norm"]] = {}
"""The kinds of norm that `torch.nn.functional` has, by its name for them."""

Terms = Sequence[tuple[str, Any]]
"""Steps after a norm, in order: "mul" or "add", each with a number or a value for each channel."""


class Norm:
    """A call of a normalisation. A subclass is a dataclass of its function's arguments."""

    name: ClassVar[str]
    """The name of the function, in the library and in `torch.nn.functional`."""
    arguments: ClassVar[list[str]]
    """The names of the function's arguments after the input."""
    family: ClassVar[str]
    """Under this name, a device knows the size from which fusing pays."""
    takes_residual: ClassVar[bool] = False
    """Whether the kind's kernels can add a residual. It then has what `direct.py` reads, too."""
    settings: ClassVar[tuple[str, ...]] = ()
    """For such a kind, what `of_module` reads of a module, besides its parameters and buffers."""

    input: Tensor
    weight: Any
    bias: Any
    eps: Any
    axis: Any
    """The axis of the channels. None where no further `Terms` can join the weight and the bias."""
    residual: Any = None
    """A tensor like the norm's result, which is added to that before the activation."""
    is_asked_for = False
    """Whether the program has called the library's own function, and that needs no trial."""

    @classmethod
    def spell(
        cls,
        *modules: Any,
        also_skipped: Sequence[str] = (),
        is_worth_alone: bool = False,
        gains_last: bool = False,
    ) -> None:
        """Enter the kind as a function of `torch.nn.functional`, and as the modules around it."""
        KINDS[cls.name] = cls
        _, *parameters = inspect.signature(
            function := getattr(functional, cls.name)
        ).parameters.values()
        cls.arguments, defaults = [it.name for it in parameters], [it.default for it in parameters]
        _report.operators.add(cls.name)
        called = Originals(cls.name, f"nn.functional.{cls.name}")

        def of_function(bound: Any, input: Tensor) -> Norm | None:
            named = cls.arguments[len(bound.arguments) :]
            if len(bound.arguments) > len(defaults) or any(it not in named for it in bound.options):
                return None
            rest = map(bound.options.get, named, defaults[len(bound.arguments) :])
            given = [*bound.arguments, *rest]
            if any(it is inspect.Parameter.empty for it in given):
                return None
            call = cls(input, *given)  # type: ignore[call-arg]
            return call if call.has_plain_types() else None

        def fusable(method: Any, call_of: Any, skipped: Originals, settings: Any) -> Fusable:
            def run(layer: Any, activation: Activation, input: Tensor) -> Tensor | None:
                call = None if _route.unreadable(input) else call_of(layer, input)
                return None if call is None else call.fused(activation)

            gain = (lambda _: "alone") if is_worth_alone else NO_GAIN
            direct = Direct(call_of, settings, gains_last) if cls.takes_residual else None
            return Fusable(method, run, skipped, True, gain, direct=direct)

        FUNCTIONS[function] = fusable(function, of_function, called, None)
        for kind in modules:
            skipped = [f"nn.{kind.__name__}.{it}" for it in ("forward", *also_skipped)]
            originals = Originals(*skipped, *called.paths)
            MODULES[kind] = fusable(kind.forward, cls.of_module, originals, cls.settings)

    @classmethod
    def of_module(cls, module: Any, input: Tensor) -> "Norm | None":
        """The call that a module makes; None if it would raise or warn first."""
        return cls(input, *[getattr(module, name) for name in cls.arguments])  # type: ignore[call-arg]

    def has_plain_types(self) -> bool:
        """Whether a function's arguments are of the types that a module would pass."""
        return all(it is None or isinstance(it, Tensor) for it in self.vectors)

    def stock(self) -> Any:
        """The result by PyTorch's own function."""
        given = [getattr(self, name) for name in self.arguments]
        return getattr(functional, self.name)(self.input, *given)

    def run(self, activation: Activation) -> Tensor:
        """The activated result by the kernels, with PyTorch's type and strides."""
        raise NotImplementedError

    def fault(self) -> InvalidArgumentError | None:
        """What is wrong with the arguments, beyond what the declared operator would find."""
        is_taken = 2 <= self.input.ndim <= MOST_AXES
        allowed = f"have 2 to {MOST_AXES} axes"
        return None if is_taken else invalid("input", tuple(self.input.shape), allowed)

    def operator(self, activation: Activation) -> str:
        """The name of the declared operator that `run` calls."""
        return "norm"

    @property
    def vectors(self) -> list[Any]:
        """The arguments that have `vector_shape`, or are None."""
        return [self.weight, self.bias]

    @property
    def vector_shape(self) -> tuple[int, ...]:
        return (self.input.shape[self.axis or 0],)

    @property
    def moves_statistics(self) -> bool:
        return False

    @property
    def is_affine(self) -> bool:
        """Whether its statistics are given, so that it only scales and shifts each channel."""
        return False

    def _odd_eps(self) -> str | None:
        is_negative = isinstance(self.eps, (int, float)) and self.eps < 0
        return "a negative eps" if is_negative else None

    def is_regular(self) -> bool:
        """Whether the kernels take the arguments, and PyTorch would neither raise nor broadcast."""
        has_eps = self.eps is None or (isinstance(self.eps, (int, float)) and self.eps < 1e30)
        if not has_eps or self._odd_eps() or self.fault() is not None:
            return False
        given = [it for it in self.vectors if it is not None]
        return all(it.shape == self.vector_shape and it.device == self.input.device for it in given)

    def applied(self, activation: Activation, name: str = "", is_implicit: bool = False) -> Tensor:
        """The result for one of the library's functions, which runs the kernels at any size."""
        input, operator = self.input, self.operator(activation)
        is_left = _route.left_to_pytorch(
            name or self.name,
            input,
            *self.vectors,
            activation.slope,
            operator=operator,
            is_implicit=is_implicit,
            names_faults=operator != "norm",
            otherwise=self._odd_eps(),
        )
        is_asked_for = not (is_implicit or device_of(input).needs_trial(operator))
        if is_left or (not is_asked_for and self.loses(activation)):
            self.input = input.dequantize() if input.is_quantized else input
            y: Tensor = activations.stock(activation, self.stock())
            if input.is_quantized:  # By its own range, in the 7 bits that x86 needs.
                return torch.quantize_per_tensor_dynamic(y.detach(), input.dtype, reduce_range=True)
            return y
        for key, vector in zip(
            ("weight", "bias", "running_mean", "running_var"), self.vectors, strict=False
        ):
            _tensors.check_parameter(key, vector)
        if (error := self.fault()) is not None:
            raise error
        self.is_asked_for = is_asked_for
        return self.run(activation)

    def overriding(self) -> Tensor:
        """The result for an override above autograd. It may raise `DeclinedError`."""
        if _internals.in_checkpoint():  # Its second run may come after `disable`.
            raise DeclinedError(_route.Passing("checkpointing"))
        if error := self.fault():
            raise error
        _route.decline_for(self._objection(Activation()))
        return self.run(Activation())

    def for_trial(self) -> "Norm":
        """The call whose trial stands for this one's."""
        return self

    def _objection(self, activation: Activation, terms: Any = None) -> str | None:
        if not device_of(self.input).is_gpu:
            return None
        call: Any = self.for_trial()
        input, *given = [getattr(call, it.name) for it in fields(call)]
        arguments = input, given, self.residual, terms, *activation
        ours, stock = (functools.partial(_in_trial, type(self), it) for it in (True, False))
        name = type(self).__name__
        return _trials.objection(
            _trials.Contest(name, ours, stock, arguments, trains=torch.is_grad_enabled())
        )

    def loses(self, activation: Activation, terms: Terms | None = None) -> bool:
        """Whether the call is on a GPU, and has not won its trial. `report` says why."""
        reason = self._objection(activation, terms)
        return bool(reason) and _route.handed_over(self.operator(activation), reason)

    def is_too_small(self, activation: Activation) -> bool:
        """Whether PyTorch's layers would be through sooner than the fused kernel."""
        families = self.family, *["costly activation"] * activation.function.is_costly
        few_elements = device_of(self.input).few_elements
        return all(few_elements(it, self.input) for it in families)

    def suits(self, slopes: Tensor | None, dtype: torch.dtype) -> bool:
        """Whether the weight of a PReLU, if there is one, fits a result of this type."""
        input = self.input
        return slopes is None or (
            (slopes.dtype == dtype or _tensors.autocast_type(input) is not None)
            and slopes.device == input.device
            and slopes.shape in ((1,), input.shape[1:2])
            and (self.axis in (1, None) or slopes.numel() == 1)
        )

    def is_worth_fusing(self, activation: Activation) -> bool:
        """Whether a fused module should give a readable input to the kernels."""
        if (not _internals.is_tracing() and self.is_too_small(activation)) or not self.is_regular():
            return False
        return not _route.left_to_pytorch(self.operator(activation), self.input, is_implicit=True)

    def has_kernel_types(self) -> bool:
        """Whether the vectors are all of the input's type, or all float32."""
        dtype, types = self.input.dtype, [it.dtype for it in self.vectors if it is not None]
        return any(all(it == wanted for it in types) for wanted in (dtype, torch.float32))

    def fused(self, activation: Activation) -> Tensor | None:
        """The result for a fused module; None if its layers should run themselves."""
        if not self.has_kernel_types():
            return None
        is_suited = self.suits(activations.weight_of(activation), self.input.dtype)
        is_taken = is_suited and self.is_worth_fusing(activation) and not self.loses(activation)
        return self.run(activation) if is_taken else None

    def takes(self, operand: Any) -> bool:
        """Whether a factor or an addend is one number, or has one for each channel."""
        if self.axis is None or not isinstance(operand, Tensor):
            is_symbol = isinstance(operand, (torch.SymFloat, torch.SymInt))
            return self.axis is not None and (is_symbol or is_number(operand))
        ones, rank = [1] * self.input.ndim, operand.ndim
        along = [*ones[: self.axis], self.input.shape[self.axis], *ones[self.axis + 1 :]]
        is_readable = operand.device == self.input.device and not _route.unreadable(operand)
        return is_readable and [*ones[rank:], *operand.shape] in (ones, along)

    def absorb(self, terms: Terms, dtype: torch.dtype) -> None:
        """Let the weight and the bias also do the steps that follow, whose result is of `dtype`."""
        x = self.input = self.input.to(torch.promote_types(self.input.dtype, dtype))
        if self.axis is None:
            return
        learnt = [it for _, it in terms if isinstance(it, Tensor)]
        if _tensors.records(*learnt) and not _tensors.records(x, self.weight, self.bias):
            self.input = x.clone()  # PyTorch records only the later steps, and so does not save x.
        count, factor, weight, bias = x.shape[self.axis], 1.0, None, None

        def vector(operand: Any) -> Tensor:
            if not isinstance(operand, Tensor):
                return x.new_ones(count, dtype=torch.float32).mul(operand)
            flat = operand.float().flatten()
            return flat if flat.shape[0] == count else flat.expand(count)

        for step, operand in ("mul", self.weight), ("add", self.bias), *terms:
            if operand is None or (step == "add" and is_number(operand) and operand == 0):
                continue
            if step == "add":
                bias = vector(operand) if bias is None else bias + vector(operand)
            elif is_number(operand):
                factor, bias = factor * operand, None if bias is None else bias * operand
            else:  # A product saves its factors, and PyTorch's own would not have saved these.
                weight = vector(operand) if weight is None else weight.clone() * vector(operand)
                bias = None if bias is None else bias.clone() * vector(operand)
        if not math.isclose(factor, 1, rel_tol=1e-12):
            weight = vector(factor) if weight is None else weight * factor
        self.weight, self.bias = weight, bias


def _in_trial(
    kind: Any, is_ours: bool, input: Tensor, given: Any, residual: Any, terms: Any, *spelled: Any
) -> Any:
    """One side's result in a norm's trial. Only a formula that is written out has `terms`."""
    call, activation = kind(input, *given), Activation(*spelled)
    if is_ours:
        call.residual = residual
        if terms is not None:
            call.absorb(terms, promoted(input, terms))
        return call.run(activation)
    z = call.stock() if terms is None else call.as_written()
    for step, operand in terms or ():
        z = getattr(z, step)(operand)
    return activations.stock(activation, z if residual is None else z + residual)


def promoted(x: Tensor, terms: Terms) -> torch.dtype:
    """The type that these steps give to x."""
    dtype = x.dtype
    for operand in [it for _, it in terms if isinstance(it, Tensor) and it.ndim]:
        dtype = torch.promote_types(dtype, operand.dtype)
    return dtype


def is_number(operand: Any) -> bool:
    """Whether it is a constant of moderate size."""
    return type(operand) in (int, float) and abs(operand) < 1e15


def parameter_type(input: Tensor, *vectors: Tensor | None) -> torch.dtype:
    """ATen's type for the statistics and the parameters' gradients."""
    types = {it.dtype for it in vectors if it is not None} or {input.dtype}
    if len(types) > 1 or not types <= {input.dtype, torch.float32}:
        raise DeclinedError("parameters of different types")
    return types.pop()


def as_saved(input: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    """A norm's vectors as the kernels take them.

    The gradient needs them all, so autograd gets copies: PyTorch saves no bias, and a program may
    change one before the backward pass.
    """
    given = list(vectors)
    if _tensors.autocast_type(input) is not None:  # A half-precision model then meets other types.
        given = [it if it is None or it.dtype == input.dtype else it.float() for it in given]
    if not _tensors.records(input, *given):
        return given
    return [None if it is None else _tensors.copied(it) for it in given]


def normalised(
    x: Tensor,
    parameters: tuple[Any, Any],
    kind: str,
    eps: float,
    activation: Activation,
    running: tuple[Any, Any] = (None, None),
    groups: int | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The declared operator `norm` on x, which is (N, C, ...): y, the mean and the variance."""
    name, slope, slopes = None if activation.is_identity else activation.name, None, None
    if activation.function.learns_slopes:
        slopes = activation.slope.float()  # One weight's gradient is then added up in float32.
        slopes = slopes.reshape(1).repeat(x.shape[1]) if slopes.numel() == 1 else slopes
        if _tensors.records(slopes) and not _tensors.records(x, *parameters):
            x = _tensors.copied(x)  # PyTorch would record the PReLU alone, and not save x.
    elif activation.function.default_slope is not None:
        slope = activation.slope
    weight, bias, *further = as_saved(x, *parameters, slopes, *running)
    attributes = kind, "NCHW", real("eps", eps, 0), name
    operator, options = ops.norm.default, {"slope": slope, "num_groups": groups}
    if residual is not None:
        operator = ops._residual_norm.default
        options |= {
            "residual": residual,
            "trains": _tensors.records(x, weight, bias, slopes, residual),
        }
    with renaming(NAMES):
        y, mean, _, variance, *_ = operator(x, weight, bias, *attributes, *further, **options)
    narrow = None if slopes is None else _tensors.autocast_type(y)  # As autocast does a PReLU's.
    return y if narrow is None else y.to(narrow), mean, variance


KEEPING_LAYOUT.update([ops.norm, ops.norm_grad, ops.group_norm_swish, ops.group_norm_swish_grad])
KEEPING_LAYOUT.update([ops._residual_norm, ops._residual_norm_grad])
