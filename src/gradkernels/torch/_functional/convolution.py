"""Convolutions of ranks 1 to 3 and their transposes, as `torch.nn.functional` has them.

On a GPU only the weight gradient is the library's own.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape, integer
from gradkernels._core.errors import invalid, renaming
from gradkernels._ops.convolution.problem import data_formats
from gradkernels._ops.convolution.windows import named_window, transposition, window
from gradkernels.torch import _report
from gradkernels.torch._filters import as_filter
from gradkernels.torch._functional.common import (
    NAMES,
    Sizes,
    autocast_type,
    check_parameter,
    in_its_format,
    left_to_pytorch,
    ops,
)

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


def _plain(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    if left_to_pytorch(name := f"conv{rank}d", input, weight, bias):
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


def _transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    if left_to_pytorch(name := f"conv_transpose{rank}d", input, weight, bias):
        stock: Callable[..., Tensor] = getattr(functional, name)
        return stock(input, weight, bias, stride, padding, output_padding, groups, dilation)
    x, weight, bias = convolution_inputs(rank, input, weight, bias)
    if x.shape[1] != weight.shape[0]:
        raise invalid("weight", tuple(weight.shape), f"start with input's {x.shape[1]} channels")
    plain = window(rank, stride, padding, dilation)
    geometry, size, covered = transposition(x.shape[2:], weight.shape[2:], plain, output_padding)
    filter, order = as_filter(weight)
    groups = integer("groups", groups, 1)
    shape = x.shape[0], weight.shape[1] * groups, *covered
    attributes = *geometry, groups, data_formats(rank)[1]
    operator = ops._conv_transpose3d if rank == 3 else ops._convolution_backprop_input
    with renaming(NAMES):
        y: Tensor = operator(shape, filter, x, *attributes, bias=bias, filter_format=order)
    if covered != size:
        y = _extended(y, size, bias)
    return y if input.ndim == x.ndim else y.squeeze(0)


def _extended(y: Tensor, size: Shape, bias: Tensor | None) -> Tensor:
    """Beyond what the input reaches, a transposed convolution's result is only the bias."""
    covered = y.shape[2:]
    y = functional.pad(
        y, [pad for i in range(len(size))[::-1] for pad in (0, size[i] - covered[i])]
    )
    if bias is None:
        return y
    reached = torch.zeros(size, dtype=torch.bool, device=y.device)
    reached[tuple([slice(end) for end in covered])] = True
    return y.add_(ops._broadcast(bias, y.shape, y.dtype).masked_fill(reached, 0))


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv1d` does.

    `input` is (N, Cin, L), with or without N; `weight` is (Cout, Cin / groups, kL)
    and `bias` is (Cout,). The result is contiguous.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> weight = torch.ones(5, 2, 3, requires_grad=True)
        >>> conv1d(torch.ones(1, 2, 4), weight).sum().backward()
        >>> round(weight.grad.mean().item(), 3)
        2.0
    """
    return _plain(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv2d` does.

    `input` is (N, Cin, H, W), with or without N; `weight` is (Cout, Cin / groups, kH, kW)
    and `bias` is (Cout,). The result has `input`'s memory format.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> weight = torch.ones(5, 2, 3, 3, requires_grad=True)
        >>> conv2d(torch.ones(1, 2, 4, 4), weight).sum().backward()
        >>> round(weight.grad.mean().item(), 3)
        4.0
    """
    return _plain(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv3d` does.

    `input` is (N, Cin, D, H, W), with or without N; `weight` is (Cout, Cin / groups, kD, kH, kW)
    and `bias` is (Cout,). The result has `input`'s memory format.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> weight = torch.ones(5, 2, 3, 3, 3, requires_grad=True)
        >>> conv3d(torch.ones(1, 2, 4, 4, 4), weight).sum().backward()
        >>> round(weight.grad.mean().item(), 3)
        8.0
    """
    return _plain(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv_transpose1d` does.

    `input` is (N, Cin, L), with or without N; `weight` is (Cin, Cout / groups, kL)
    and `bias` is (Cout,). The result is contiguous.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> conv_transpose1d(torch.ones(1, 2, 4), torch.ones(2, 5, 2), stride=2).shape
        torch.Size([1, 5, 8])
    """
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv_transpose2d` does.

    `input` is (N, Cin, H, W), with or without N; `weight` is (Cin, Cout / groups, kH, kW)
    and `bias` is (Cout,). The result has `input`'s memory format.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> conv_transpose2d(torch.ones(1, 2, 4, 4), torch.ones(2, 5, 2, 2), stride=2).shape
        torch.Size([1, 5, 8, 8])
    """
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Convolve as `torch.nn.functional.conv_transpose3d` does.

    `input` is (N, Cin, D, H, W), with or without N; `weight` is (Cin, Cout / groups, kD, kH, kW)
    and `bias` is (Cout,). The result has `input`'s memory format.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> conv_transpose3d(torch.ones(1, 2, 4, 4, 4), torch.ones(2, 5, 2, 2, 2), stride=2).shape
        torch.Size([1, 5, 8, 8, 8])
    """
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
