"""Differentiable functions like `torch.nn.functional`'s, on the registered operators."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from gradkernels._core.arguments import Shape, flag, integer, per_axis, real
from gradkernels._core.errors import InvalidArgumentError, UnavailableError, invalid, renaming
from gradkernels._cpu import target
from gradkernels._ops.convolution.windows import Window, same_pads, transposition, window
from gradkernels.torch import _internals, _report
from gradkernels.torch._filters import as_filter

ops = torch.ops.gradkernels

Sizes: TypeAlias = int | Sequence[int]

_report.operators.update(["conv_transpose3d", "group_norm"])

_NAMES = {
    **dict.fromkeys(["x", "image", "out_backprop", "input_size"], "input"),
    **dict.fromkeys(["filter", "gamma"], "weight"),
    "beta": "bias",
    "strides": "stride",
    "pads": "padding",
    "dilations": "dilation",
    "scales": "scale_factor",
    "y": "the result",
    "dx": "the result",
}
"""torch's names for the operators' arguments."""


def _left_to_pytorch(name: str, input: Tensor, *parameters: Any, eps: float = 0) -> bool:
    """Whether this is a call that PyTorch takes and the kernels do not. `report` says why."""
    if not isinstance(input, Tensor):
        raise invalid("input", type(input).__name__, "be a torch tensor")
    is_compiling = torch.compiler.is_compiling()
    if input.dtype == torch.float64:
        reason = "float64"
    elif input.is_quantized:
        reason = "quantised"
    elif not (input.is_cpu or input.is_cuda or input.is_meta):
        reason = "no kernel for the device"
    elif _internals.in_function_transform() or _internals.in_forward_mode():
        reason = "torch.func or forward-mode differentiation"
    elif _internals.in_jit_trace():
        reason = "torch.jit.trace"
    elif is_compiling and _internals.in_onnx_export():
        reason = "ONNX export"
    elif any(map(_internals.is_expanded_weight, parameters)):
        reason = "per-sample gradients"
    elif isinstance(eps, (int, float)) and eps < 0:
        reason = "a negative eps"
    elif is_compiling or not input.is_cpu or not (reason := _obstacle()):
        return False
    if not is_compiling:
        _report.record(name, reason)
    return True


def _obstacle() -> str:
    """Why this process has never been able to load a kernel; empty if it has."""
    try:
        target.current()
    except UnavailableError as error:
        return str(error.args[0])
    return ""


def _in_its_format(input: Tensor) -> Tensor:
    """A batch whose channels lie last is made contiguous unless PyTorch calls it channels-last.

    PyTorch's result would be contiguous, and the layers that follow may count on that.
    """
    if input.ndim < 3 or input.layout != torch.strided or input.stride(1) >= input.stride(-1):
        return input
    return input if _internals.suggests_channels_last(input) else input.contiguous()


def _autocast_type(input: Tensor) -> torch.dtype | None:
    device = input.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else None


def _check_parameter(name: str, value: Tensor | None) -> None:
    if value is None:
        return
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "be None or a torch tensor")
    if not value.is_floating_point() or value.layout != torch.strided:
        raise invalid(name, (value.dtype, value.layout), "be a strided tensor of floats")


def _convolution_inputs(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """With a batch axis, and in autocast's type. The kernels add a float32 bias as it is."""
    if input.ndim not in (4, 5):
        raise invalid("input", tuple(input.shape), "be (N, C, D, H, W) or (C, D, H, W)")
    if not isinstance(weight, Tensor) or weight.ndim != 5:
        raise invalid("weight", getattr(weight, "shape", weight), "be a tensor with 5 axes")
    _check_parameter("bias", bias)
    if (dtype := _autocast_type(input)) is not None and input.is_floating_point():
        input, weight = input.to(dtype), weight.to(dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.float()
    return _in_its_format(input if input.ndim == 5 else input.unsqueeze(0)), weight, bias


def _named_window(name: str, taps: Sequence[int], stride: Sizes, dilation: Sizes) -> Window:
    unpadded = window(3, stride, 0, dilation)
    if name == "valid":
        return unpadded
    if name != "same":
        raise invalid("padding", name, 'be "valid", "same" or integers')
    if max(unpadded.strides) != 1:
        raise invalid("stride", stride, 'be 1 when padding is "same"')
    pads = same_pads((1, 1, 1), tuple(taps), (1, 1, 1), unpadded.dilations[2:])
    return Window(unpadded.strides, pads, unpadded.dilations)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`. On a GPU only the weight gradient is the library's own.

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
    if _left_to_pytorch("conv3d", input, weight, bias):
        return functional.conv3d(input, weight, bias, stride, padding, dilation, groups)
    x, weight, bias = _convolution_inputs(input, weight, bias)
    if isinstance(padding, str):
        geometry = _named_window(padding, weight.shape[2:], stride, dilation)
    else:
        geometry = window(3, stride, padding, dilation)
    filter, order = as_filter(weight)
    groups = integer("groups", groups, 1)
    with renaming(_NAMES):
        y: Tensor = ops.conv3d(
            x, filter, *geometry, groups, "NCDHW", bias=bias, filter_format=order
        )
    return y if input.ndim == 5 else y.squeeze(0)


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
    """As `torch.nn.functional.conv_transpose3d`. On a GPU only the weight gradient is our own.

    `input` is (N, Cin, D, H, W), with or without N; `weight` is (Cin, Cout / groups, kD, kH, kW)
    and `bias` is (Cout,). The result has `input`'s memory format.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> conv_transpose3d(torch.ones(1, 2, 4, 4, 4), torch.ones(2, 5, 2, 2, 2), stride=2).shape
        torch.Size([1, 5, 8, 8, 8])
    """
    if _left_to_pytorch("conv_transpose3d", input, weight, bias):
        attributes = stride, padding, output_padding, groups, dilation
        return functional.conv_transpose3d(input, weight, bias, *attributes)
    x, weight, bias = _convolution_inputs(input, weight, bias)
    if x.shape[1] != weight.shape[0]:
        raise invalid("weight", tuple(weight.shape), f"start with input's {x.shape[1]} channels")
    plain = window(3, stride, padding, dilation)
    geometry, size, covered = transposition(3, x.shape[2:], weight.shape[2:], plain, output_padding)
    filter, order = as_filter(weight)
    groups = integer("groups", groups, 1)
    shape = x.shape[0], weight.shape[1] * groups, *covered
    with renaming(_NAMES):
        y: Tensor = ops._conv_transpose3d(
            shape, filter, x, *geometry, groups, "NCDHW", bias=bias, filter_format=order
        )
    if covered != size:  # Beyond what the input reaches, the result is only the bias.
        y = functional.pad(y, [pad for i in (2, 1, 0) for pad in (0, size[i] - covered[i])])
        if bias is not None:
            reached = torch.zeros(size, dtype=torch.bool, device=y.device)
            reached[: covered[0], : covered[1], : covered[2]] = True
            y = y.add_(ops._broadcast(bias, y.shape, y.dtype).masked_fill(reached, 0))
    return y if input.ndim == 5 else y.squeeze(0)


def _pooling_window(
    axes: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes
) -> tuple[Shape, Shape, Shape]:
    """As lists, so that a wrong one meets the library's error and not the schema's."""
    kernel = per_axis("kernel_size", kernel_size, axes, 1)
    unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    steps = kernel if unset else per_axis("stride", stride, axes, 1)
    return kernel, steps, per_axis("padding", padding, axes, 0)


def _divisor(
    ceil_mode: bool, count_pad: bool, override: int | None
) -> tuple[bool, bool, int | None]:
    if override is not None:
        override = integer("divisor_override", override, -(2**63), 2**63 - 1)
        if override == 0:  # To the operators it would mean None, but PyTorch refuses it.
            raise invalid("divisor_override", 0, "be None or an integer other than 0")
    return flag("ceil_mode", ceil_mode), flag("count_include_pad", count_pad), override


def _pool(pool: Any, input: Tensor, kernel: Shape, *attributes: Any) -> Tensor:
    is_batch = input.ndim == len(kernel) + 2
    with renaming(_NAMES):
        y: Tensor = pool(_in_its_format(input) if is_batch else input, kernel, *attributes)
    return y


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`, on (N, C, H, W) with or without N. It saves no tensor.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> avg_pool2d(torch.arange(4.0).reshape(1, 2, 2), 2).item()
        1.5
    """
    pool = functional.avg_pool2d if _left_to_pytorch("avg_pool2d", input) else ops.avg_pool2d
    geometry = _pooling_window(2, kernel_size, stride, padding)
    return _pool(pool, input, *geometry, *_divisor(ceil_mode, count_include_pad, divisor_override))


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool3d`, on (N, C, D, H, W) with or without N.

    It saves no tensor and takes half types. Under CPU autocast it gives float32, as PyTorch does.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> avg_pool3d(torch.arange(8.0).reshape(1, 2, 2, 2), 2).item()
        3.5
    """
    if _left_to_pytorch("avg_pool3d", input):
        pool = functional.avg_pool3d
    else:
        pool = ops.avg_pool3d
        if input.is_cpu and input.is_floating_point() and _autocast_type(input) is not None:
            input = input.float()
    geometry = _pooling_window(3, kernel_size, stride, padding)
    return _pool(pool, input, *geometry, *_divisor(ceil_mode, count_include_pad, divisor_override))


def _scale_factors(scale_factor: Any) -> list[float]:
    given = scale_factor if isinstance(scale_factor, (tuple, list)) else (scale_factor,) * 2
    if len(given) != 2:
        raise invalid("scale_factor", scale_factor, "be one number or two")
    return [real("scale_factor", factor, 0) for factor in given]


def interpolate_bicubic(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    align_corners: bool | None = False,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate(mode="bicubic")`, on (N, C, H, W). It saves no tensor.

    Its gradient is deterministic, and always the transpose of the forward.

    Raises:
        InvalidArgumentError: Not exactly one of `size` and `scale_factor` is given, an argument is
            out of range, or `input` has the wrong rank or type.

    Example:
        >>> interpolate_bicubic(torch.ones(1, 3, 4, 4), scale_factor=1.5).shape
        torch.Size([1, 3, 6, 6])
    """
    if _left_to_pytorch("resize_bicubic", input):
        options = "bicubic", align_corners, recompute_scale_factor, antialias
        stock: Tensor = functional.interpolate(input, size, scale_factor, *options)
        return stock
    if input.ndim != 4:
        raise invalid("input", tuple(input.shape), "be (N, C, H, W)")
    if (size is None) == (scale_factor is None):
        raise InvalidArgumentError("size or scale_factor must be given, and only one of them")
    aligned = align_corners is not None and flag("align_corners", align_corners)
    scales = None
    if size is None:
        factors = _scale_factors(scale_factor)
        size = [torch.sym_int(input.shape[2 + i] * factors[i]) for i in range(2)]  # type: ignore[no-untyped-call]
        if size[0] < 1 or size[1] < 1:
            raise invalid("scale_factor", scale_factor, "leave at least one row and column")
        scales = None if recompute_scale_factor else factors
    elif recompute_scale_factor:
        raise invalid("recompute_scale_factor", True, "be None or False when size is given")
    arguments = _in_its_format(input), per_axis("size", size, 2, 1), aligned, scales
    with renaming(_NAMES):
        y: Tensor = ops.resize_bicubic(*arguments, antialias=flag("antialias", antialias))
    return y


def _normalised(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, **swish: Any
) -> Tensor:
    _check_parameter("weight", weight)
    _check_parameter("bias", bias)
    if _autocast_type(input) is not None:  # A half-precision model then meets other types too.
        weight, bias = (
            p if p is None or p.dtype == input.dtype else p.float() for p in (weight, bias)
        )
    attributes = integer("num_groups", groups, 1), "NCHW", real("eps", eps, 0)
    with renaming(_NAMES):
        results = ops.group_norm_swish(_in_its_format(input), weight, bias, *attributes, **swish)
    y: Tensor = results[0]
    return y


def _quantised_like(input: Tensor, y: Tensor) -> Tensor:
    """Between quantised layers, the result takes its own range, in the 7 bits that x86's need."""
    if not input.is_quantized:
        return y
    return torch.quantize_per_tensor_dynamic(y.detach(), input.dtype, reduce_range=True)


def _stock_group_norm(input: Tensor, *arguments: Any) -> Tensor:
    input = input.dequantize() if input.is_quantized else input
    # PyTorch's channels-last gradient crashes the process if the input needs none.
    is_safe = input.requires_grad and not _internals.in_jit_trace()  # A trace meets other inputs.
    return functional.group_norm(input if is_safe else input.contiguous(), *arguments)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, on (N, C, ...) with up to 8 axes.

    `weight` and `bias` are (C,), in `input`'s type or float32.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, eps=0).tolist()
        [[-1.0, 1.0]]
    """
    if _left_to_pytorch("group_norm", input, weight, bias, eps=eps):
        return _quantised_like(input, _stock_group_norm(input, num_groups, weight, bias, eps))
    return _normalised(input, num_groups, weight, bias, eps, activate=False)


def group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    """z * sigmoid(swish_scale * z), where z is `group_norm` of the other arguments.

    For its gradient it saves the input, the parameters and two numbers for each group.

    Raises:
        InvalidArgumentError: An argument is out of range, or the shapes or types disagree.

    Example:
        >>> group_norm_swish(torch.tensor([[1.0, 3.0]]), 1).round(decimals=3)
        tensor([[-0.2690,  0.7310]])
    """
    if _left_to_pytorch("group_norm_swish", input, weight, bias, eps=eps):
        z = _stock_group_norm(input, num_groups, weight, bias, eps)
        y = functional.silu(z) if swish_scale == 1 else z * torch.sigmoid(swish_scale * z)
        return _quantised_like(input, y)
    scale = real("swish_scale", swish_scale)
    return _normalised(input, num_groups, weight, bias, eps, swish_scale=scale)
