"""The base of norms whose statistics belong to a position: over one axis, or the last ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradkernels._core.errors import InvalidArgumentError, invalid
from gradkernels._ops.activations import Activation
from gradkernels.torch import _internals, _report, _tensors
from gradkernels.torch._graph import formulas
from gradkernels.torch._ops import activation as activations
from gradkernels.torch._ops.norm.call import Norm, Terms, is_number, normalised, promoted
from gradkernels.torch._ops.spellings import FORMULAS
from gradkernels.torch._route import unreadable


def along(
    axis: int,
    input: Tensor,
    parameters: tuple[Any, Any],
    kind: str,
    eps: float,
    activation: Activation,
) -> Tensor:
    """Normalise along one axis. Like an elementwise result, y has its axes in the input's order."""
    order = list(range(input.ndim))
    if axis == 1 and (input.is_contiguous() or input.movedim(1, -1).is_contiguous()):
        return normalised(input, parameters, kind, eps, activation)[0]
    if not input.is_contiguous():
        for end in range(1, input.ndim):  # A sort that Dynamo can follow on symbolic strides.
            for i in range(end, 0, -1):
                if 0 < input.stride(order[i - 1]) < input.stride(order[i]):
                    order[i - 1], order[i] = order[i], order[i - 1]
    stored, place = input.permute(order), order.index(axis)
    outer = math.prod(stored.shape[:place])
    x = _tensors.contiguous(stored).reshape(outer, stored.shape[place], -1)
    y = normalised(x, parameters, kind, eps, activation)[0].reshape(stored.shape)
    return _internals.reshaped(y.permute([order.index(it) for it in range(y.ndim)]), input.shape)


def over_root(deviation: str) -> list[str]:
    """The formulas of an expression in x over the root of eps plus its mean square."""
    squares = f"square({deviation})", f"{deviation} ** 2", f"{deviation} * {deviation}"
    variances = [f"mean({it}, axis, True) + eps" for it in squares]
    return [f"{deviation} {by}sqrt({it})" for it in variances for by in ("/ ", "* r")]


@dataclass
class AlongAxis(Norm):
    """A norm that PyTorch has no function for, and that programs write out in simple steps."""

    family = "channel norm"
    kind: ClassVar[str]
    """The argument `kind` of the declared operator `norm`."""
    saves_input: ClassVar[bool] = True
    """Whether PyTorch's steps save x itself for its gradient, if it is float32 and needs one."""

    input: Tensor
    axis: Any
    eps: Any
    weight: Any = None
    bias: Any = None

    @classmethod
    def write(cls, *texts: str) -> None:
        """Enter the formulas by which programs write the kind out."""
        FORMULAS.extend((formulas.formula(text), cls) for text in texts)
        _report.operators.add(cls.name)

    @classmethod
    def of_formula(cls, x: Tensor, axis: Any, eps: Any) -> "AlongAxis | None":
        """The call for what a formula's variables stand for; None if those are not plain."""
        axis = axis[0] if isinstance(axis, (tuple, list)) and len(axis) == 1 else axis
        is_plain = type(axis) is int and -x.ndim <= axis < x.ndim and is_number(eps)
        return cls(x, axis % x.ndim, eps) if is_plain else None

    @classmethod
    def fused_formula(
        cls, activation: Activation, x: Tensor, axis: Any, eps: Any, terms: Terms
    ) -> Any:
        """The result for a fused module that writes the formula out, and then takes `terms`."""
        call = None if unreadable(x) else cls.of_formula(x, axis, eps)
        if call is None or not call.is_worth_fusing(activation):
            return None
        if not all(call.takes(operand) for _, operand in terms):
            return None
        dtype = promoted(x, terms)
        if dtype != torch.float32 and _tensors.autocast_widens("norm written out", x):
            return None  # Its type then depends on the spelling: `x ** 2` is widened, `x * x` not.
        if not call.suits(activations.weight_of(activation), dtype):
            return None
        if call.loses(activation, terms):
            return None
        call.absorb(terms, dtype)
        return call.run(activation)

    def _odd_eps(self) -> str | None:
        is_odd = isinstance(self.eps, (int, float)) and self.eps and not 1e-30 <= self.eps <= 1e15
        return super()._odd_eps() or ("an eps that float32 cannot divide by" if is_odd else None)

    def standardised(self) -> Tensor:
        """The norm without weight and bias, in PyTorch's operators."""
        raise NotImplementedError

    def as_written(self) -> Tensor:
        """The result of the kind's formulas, in PyTorch's operators."""
        return self.standardised()

    def stock(self) -> Tensor:
        z, shape = self.standardised(), (-1, *[1] * (self.input.ndim - self.axis - 1))
        z = z if self.weight is None else z * self.weight.view(shape)
        return z if self.bias is None else z + self.bias.view(shape)

    def absorb(self, terms: Terms, dtype: torch.dtype) -> None:
        self.weight = self.bias = None
        super().absorb(terms, dtype)
        self._has_type = True

    _has_type = False
    """Whether the input has the result's type already. Else that is the vectors' promoted one."""

    def _kernel_eps(self) -> Any:
        return self.eps

    def run(self, activation: Activation) -> Tensor:
        x, vectors = self.input, self.vectors
        for vector in [] if self._has_type else vectors:
            if vector is not None and vector.dtype != x.dtype:
                _tensors.check_copy(x)
                _tensors.check_copy(vector)
                x = x.to(torch.promote_types(x.dtype, vector.dtype))
        weight, bias = (it if it is None or it.dtype == x.dtype else it.float() for it in vectors)
        x = as_saved_by_steps(x, vectors, self.saves_input)
        return along(self.axis, x, (weight, bias), self.kind, self._kernel_eps(), activation)


def as_saved_by_steps(x: Tensor, vectors: Sequence[Any], saves_input: bool = True) -> Tensor:
    """x, or a copy where PyTorch's simple steps would not save it, so that it may still change."""
    is_saved = saves_input and x.requires_grad and x.dtype == torch.float32
    return _tensors.copied(x) if not is_saved and _tensors.records(x, *vectors) else x


class OverLastAxes(Norm):
    """A norm over `normalized_shape`, which is also the shape of its weight and bias."""

    axis = None
    normalized_shape: Any

    @property
    def vector_shape(self) -> tuple[int, ...]:
        return tuple(self.normalized_shape) if isinstance(self.normalized_shape, Sequence) else ()

    def fault(self) -> InvalidArgumentError | None:
        shape = self.vector_shape
        if not shape or self.input.shape[-len(shape) :] != shape:
            allowed = f"list the last sizes of input's shape {tuple(self.input.shape)}"
            return invalid("normalized_shape", self.normalized_shape, allowed)
        for key, vector in ("weight", self.weight), ("bias", self.bias):
            if vector is not None and vector.shape != shape:
                return invalid(key, tuple(vector.shape), f"have shape {shape}")
        return None

    def _on_rows(self, x: Tensor, eps: float, activation: Activation) -> Tensor:
        """The result for an input that has been laid out as the kind wants it."""

        def flat(vector: Tensor) -> Tensor:
            _tensors.check_copy(vector)
            return vector.flatten() if vector.dtype == x.dtype else vector.flatten().float()

        weight, bias = (None if it is None else flat(it) for it in self.vectors)
        slopes, rows = activations.weight_of(activation), x.flatten(-len(self.vector_shape))
        # A PReLU's slopes go along axis 1, and the kernel's along the normalised elements.
        is_apart = slopes is not None and slopes.numel() > 1 and not x.ndim == rows.ndim == 2
        fused, kind = Activation() if is_apart else activation, self.name.removesuffix("_norm")
        y = along(rows.ndim - 1, rows, (weight, bias), kind, eps, fused)
        y = y if y.ndim == x.ndim else _internals.reshaped(y, x.shape)
        return activations.stock(activation, y) if is_apart else y
