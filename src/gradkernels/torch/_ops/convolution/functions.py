"""Convolutions of ranks 1 to 3 and their transposes, as `torch.nn.functional` has them.

On a GPU only the weight gradient is the library's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape, integer
from gradkernels._core.errors import invalid, renaming
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.convolution.windows import named_window, transposition, window
from gradkernels.torch import _report
from gradkernels.torch._ops.convolution.stock import as_filter
from gradkernels.torch._ops.spellings import NAMES, Sizes, for_rank, ops
from gradkernels.torch._route import left_to_pytorch
from gradkernels.torch._tensors import autocast_type, check_parameter, in_its_format

_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}

_report.operators.update(f"conv_transpose{rank}d" for rank in _AXES)


def convolution_inputs(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give the tensors a batch axis and autocast's type. A float32 bias is added as it is."""
    if input.ndim not in (rank + 1, rank + 2):
        allowed = f"be (N, C, {_AXES[rank]}) or (C, {_AXES[rank]})"
        raise invalid("input", tuple(input.shape), allowed)
    if not isinstance(weight, Tensor) or weight.ndim != rank + 2:
        allowed = f"be a tensor with {rank + 2} axes"
        raise invalid("weight", getattr(weight, "shape", weight), allowed)
    check_parameter("bias", bias)
    if (dtype := autocast_type(input)) is not None and input.is_floating_point():
        input, weight = input.to(dtype), weight.to(dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.float()
    return in_its_format(input if input.ndim == rank + 2 else input.unsqueeze(0)), weight, bias


def _is_for_pytorch(name: str, *tensors: Any) -> bool:
    return left_to_pytorch(
        name, *tensors, operator="_convolution_backprop_filter", names_faults=True
    )


def _plain(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    @for_rank(name, rank)
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve as `torch.nn.functional.{name}` does.

        `input` is (N, Cin, {axes}), with or without N. `weight` is (Cout, Cin / groups) and the
        filter's sizes, and `bias` is (Cout,). The result has `input`'s memory format.

        Raises:
            InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

        Example:
            >>> {name}(torch.ones(1, 2, {fours}), torch.ones(5, 2, {fours})).flatten(2).shape
            torch.Size([1, 5, 1])
        """
        if _is_for_pytorch(name, input, weight, bias):
            stock: Callable[..., Tensor] = getattr(functional, name)
            return stock(input, weight, bias, stride, padding, dilation, groups)
        x, weight, bias = convolution_inputs(rank, input, weight, bias)
        if isinstance(padding, str):
            geometry = named_window(tuple(weight.shape[2:]), stride, padding, dilation)
        else:
            geometry = window(rank, stride, padding, dilation)
        filter, order = as_filter(weight)
        attributes = *geometry, integer("groups", groups, 1), data_formats(rank)[1]
        operator = ops._convolution if rank == 1 else getattr(ops, name)
        with renaming(NAMES):
            y: Tensor = operator(x, filter, *attributes, bias=bias, filter_format=order)
        return y if input.ndim == x.ndim else y.squeeze(0)

    return convolve


def _transposed(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    @for_rank(name, rank)
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """Convolve as `torch.nn.functional.{name}` does.

        `input` is (N, Cin, {axes}), with or without N. `weight` is (Cin, Cout / groups) and the
        filter's sizes, and `bias` is (Cout,). The result has `input`'s memory format.

        Raises:
            InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

        Example:
            >>> {name}(torch.ones(1, 2, {fours}), torch.ones(2, 5, {fours}), stride=4).shape[:3]
            torch.Size([1, 5, 16])
        """
        if _is_for_pytorch(name, input, weight, bias):
            stock: Callable[..., Tensor] = getattr(functional, name)
            return stock(input, weight, bias, stride, padding, output_padding, groups, dilation)
        x, weight, bias = convolution_inputs(rank, input, weight, bias)
        if x.shape[1] != weight.shape[0]:
            raise invalid(
                "weight", tuple(weight.shape), f"start with input's {x.shape[1]} channels"
            )
        plain = window(rank, stride, padding, dilation)
        geometry, size, covered = transposition(
            x.shape[2:], weight.shape[2:], plain, output_padding
        )
        (filter, order), groups = as_filter(weight), integer("groups", groups, 1)
        shape = x.shape[0], weight.shape[1] * groups, *covered
        arguments = shape, filter, x, *geometry, groups, data_formats(rank)[1]
        with renaming(NAMES):
            y: Tensor = ops._convolution_backprop_input(*arguments, bias=bias, filter_format=order)
        y = y if covered == size else _extended(y, size, bias)
        return y if input.ndim == x.ndim else y.squeeze(0)

    return convolve


def _extended(y: Tensor, size: Shape, bias: Tensor | None) -> Tensor:
    """Beyond what the input reaches, a transposed convolution's result is only the bias."""
    pads = [pad for i in range(len(size))[::-1] for pad in (0, size[i] - y.shape[2 + i])]
    if bias is None:
        return functional.pad(y, pads)
    beyond = functional.pad(torch.zeros(y.shape[2:], device=y.device), pads, value=1).bool()
    return functional.pad(y, pads).add_(bias.float().view(-1, *[1] * len(size)).where(beyond, 0))


conv1d, conv2d, conv3d = map(_plain, _AXES)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, _AXES)
