"""The autograd kernel of a registered operator.

`torch.library.register_autograd` does not take keyword-only tensors such as `conv3d`'s bias, and
drops forward-mode tangents without a word.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from gradkernels.torch import _internals


class Step(NamedTuple):
    """One call of an operator. A derivative's `forward` takes the call's tensors, then this."""

    run: Callable[[], Any]
    attributes: dict[str, Any]
    """The arguments other than tensors, by name and with their defaults."""


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _unsupported(operator: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"torch.ops.{operator} does not support {what}. The functions of gradkernels.torch do, "
        "by handing such calls to PyTorch"
    )


def kernel(operator: Any, derivative: Any) -> Callable[..., Any]:
    """What the dispatcher calls to run `operator` and record `derivative` as its history."""
    schema = _internals.arguments_of(operator)
    names = [argument.name for argument in schema]
    defaults = {argument.name: argument.default_value for argument in schema}
    tensor_names = [argument.name for argument in schema if "Tensor" in str(argument.type)]

    def differentiate(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with _internals.below_autograd():
                return operator(*args, **kwargs)

        attributes = defaults | dict(zip(names, args, strict=False)) | kwargs
        tensors = [attributes.pop(name) for name in tensor_names]
        given = [tensor for tensor in tensors if tensor is not None]
        if _internals.in_forward_mode() and any(map(_has_tangent, given)):
            raise _unsupported(operator, "forward-mode differentiation")
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)):
            return run()
        if _internals.in_function_transform():
            raise _unsupported(operator, "differentiation by torch.func")
        return derivative.apply(*tensors, Step(run, attributes))

    return differentiate
