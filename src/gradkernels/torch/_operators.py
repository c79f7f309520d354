"""`torch.ops.gradkernels`: each operator's schema, kernel, and shape and type inference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gradkernels._core import signature
from gradkernels._core.arrays import Form
from gradkernels._core.call import Call, describer
from gradkernels._ops.avg_pool import api as pooling
from gradkernels._ops.channel_sum.api import channel_sum
from gradkernels._ops.conv3d import api as convolution
from gradkernels._ops.group_norm_swish import api as normalisation
from gradkernels._ops.resize_bicubic import api as resizing
from gradkernels.torch import _autograd, _derivatives, _gpu, _internals, _report

_CONVOLUTION = """int[] strides, int[] pads, int[] dilations=[1, 1, 1, 1, 1], int groups=1,
    str data_format="NDHWC", *"""
_POOLING = """int[{0}] kernel_size, int[{0}]? stride=None, int[{0}] padding=0, bool ceil_mode=False,
    bool count_include_pad=True, int? divisor_override=None, str data_format="{1}\""""
_POOLING_2D, _POOLING_3D = _POOLING.format(2, "NCHW"), _POOLING.format(3, "NCDHW")
_RESIZING = """bool align_corners=False, float[]? scales=None, str data_format="NCHW", *,
    bool antialias=False"""
_NORMALISATION = 'Tensor x, Tensor? gamma, Tensor? beta, int num_groups, str? data_format="NCHW"'


class Operator(NamedTuple):
    """`describe` has the schema's defaults, since the dispatcher leaves those arguments out."""

    schema: str
    describe: Callable[..., Call[Any]]
    derivative: type[torch.autograd.Function]
    on_gpu: Callable[[Call[Any]], Tensor] | None = None
    """PyTorch's way to the result, where the library has no GPU kernel."""
    counted_as: str | None = None
    """Its name in `report`, if that is not its own."""


_OPERATORS = {
    "conv3d": Operator(
        f"""(Tensor x, Tensor filter, {_CONVOLUTION}, Tensor? bias=None, str? filter_format=None)
        -> Tensor""",
        describer(convolution.conv3d),
        _derivatives.Convolution,
        _gpu.convolution,
    ),
    "conv3d_backprop_input": Operator(
        f"""(SymInt[] input_size, Tensor filter, Tensor out_backprop, {_CONVOLUTION},
        str? filter_format=None) -> Tensor""",
        describer(convolution.conv3d_backprop_input),
        _derivatives.InputGradient,
        _gpu.input_gradient,
    ),
    "_conv_transpose3d": Operator(
        f"""(SymInt[] input_size, Tensor filter, Tensor out_backprop, {_CONVOLUTION},
        Tensor? bias=None, str? filter_format=None) -> Tensor""",
        convolution.transposed_convolution,
        _derivatives.InputGradient,
        _gpu.input_gradient,
        counted_as="conv3d_backprop_input",
    ),
    "conv3d_backprop_filter": Operator(
        f"""(Tensor x, SymInt[] filter_size, Tensor out_backprop, {_CONVOLUTION},
        str? filter_format=None) -> Tensor""",
        convolution.unlimited_filter_gradient,
        _derivatives.FilterGradient,
    ),
    "_channel_sum": Operator(
        '(Tensor dy, str data_format="NCDHW") -> Tensor',
        describer(channel_sum),
        _derivatives.ChannelSum,
        _gpu.channel_sum,
    ),
    "avg_pool2d": Operator(
        f"(Tensor x, {_POOLING_2D}) -> Tensor", describer(pooling.avg_pool2d), _derivatives.Pooling
    ),
    "avg_pool3d": Operator(
        f"(Tensor x, {_POOLING_3D}) -> Tensor", describer(pooling.avg_pool3d), _derivatives.Pooling
    ),
    "avg_pool2d_grad": Operator(
        f"(Tensor grad_output, Tensor x, {_POOLING_2D}) -> Tensor",
        describer(pooling.avg_pool2d_grad),
        _derivatives.PoolingGradient,
    ),
    "avg_pool3d_grad": Operator(
        f"(Tensor grad_output, Tensor x, {_POOLING_3D}) -> Tensor",
        describer(pooling.avg_pool3d_grad),
        _derivatives.PoolingGradient,
    ),
    "resize_bicubic": Operator(
        f"(Tensor image, SymInt[] size, {_RESIZING}) -> Tensor",
        describer(resizing.resize_bicubic),
        _derivatives.Resizing,
    ),
    "resize_bicubic_grad": Operator(
        f"(Tensor grads, Tensor original_image, {_RESIZING}) -> Tensor",
        describer(resizing.resize_bicubic_grad),
        _derivatives.ResizingGradient,
    ),
    "group_norm_swish": Operator(
        f"""({_NORMALISATION}, float eps=1e-05, float swish_scale=1.0, *, bool activate=True)
        -> (Tensor, Tensor, Tensor)""",
        describer(normalisation.group_norm_swish),
        _derivatives.Normalisation,
    ),
    "group_norm_swish_grad": Operator(
        f"""(Tensor dy, Tensor mean, Tensor rstd, {_NORMALISATION}, float swish_scale=1.0,
        bool dgamma_is_require=True, bool dbeta_is_require=True, *, bool activate=True)
        -> (Tensor, Tensor, Tensor)""",
        describer(normalisation.group_norm_swish_grad),
        _derivatives.NormalisationGradient,
    ),
}

_library = torch.library.Library("gradkernels", "DEF")  # type: ignore[no-untyped-call]


def _returned(results: Any) -> Any:
    """A schema has no optional results: one that was not asked for is an empty tensor."""
    if isinstance(results, Tensor):
        return results
    filled = [results[0].new_empty(0) if result is None else result for result in results]
    return filled[0] if len(filled) == 1 else tuple(filled)


def _empty(form: Form) -> Tensor:
    strides = [stride // form.dtype.size for stride in form.strides]
    dtype = getattr(torch, form.dtype.label)
    return torch.empty_strided(form.shape, strides, dtype=dtype, device=form.device)


def _inferred(call: Call[Any]) -> Any:
    """Validate a call without looking at memory, and make its results, uninitialised."""
    inputs, outs = call.forms()
    signature.check_shapes(call.problem, inputs, outs)
    signature.check_types(call.problem, inputs, outs)
    forms = signature.result_forms(call.problem, inputs)
    return _returned([form and _empty(form) for form in forms])


def borrowed(operator: Operator, call: Call[Any]) -> Tensor:
    """The result of `operator.on_gpu`, in the form that inference promises."""
    assert operator.on_gpu is not None
    promised: Tensor = _inferred(call)
    with torch.autocast(promised.device.type, enabled=False):
        result = operator.on_gpu(call)
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _register(name: str, operator: Operator) -> None:
    counted_as = operator.counted_as or name
    _report.operators.add(counted_as)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        results = operator.describe(*args, **kwargs).run()
        _report.record(counted_as)
        return _returned(results)

    def gpu_kernel(*args: Any, **kwargs: Any) -> Tensor:
        result = borrowed(operator, operator.describe(*args, **kwargs))
        _report.record(counted_as, "no GPU kernel")
        return result

    def fake(*args: Any, **kwargs: Any) -> Any:
        return _inferred(operator.describe(*args, **kwargs))

    def flops(*args: Any, out_val: Any, **kwargs: Any) -> int:
        return operator.describe(*args, **kwargs).problem.flops

    on_devices = {"CUDA": gpu_kernel} if operator.on_gpu else {}
    _define(name, operator.schema, operator.derivative, kernel, fake, **on_devices)
    if "conv" in name:  # PyTorch counts only matrix products and convolutions.
        register_flop_formula(getattr(torch.ops.gradkernels, name), get_raw=True)(flops)


def _broadcast(bias: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, because a strict `torch.export` drops a plain autograd function's gradient."""
    return bias.to(dtype, copy=True).reshape(-1, 1, 1, 1).expand(size)


def _define(
    name: str,
    schema: str,
    derivative: type[torch.autograd.Function],
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    **on_devices: Callable[..., Any],
) -> None:
    qualified, tags = f"gradkernels::{name}", (torch.Tag.pt2_compliant_tag,)
    torch.library.define(qualified, " ".join(schema.split()), lib=_library, tags=tags)
    autograd = _autograd.kernel(getattr(torch.ops.gradkernels, name).default, derivative)
    kernels = {"CompositeExplicitAutograd": kernel, "Autograd": autograd, **on_devices}
    for key, function in kernels.items():
        torch.library.impl(qualified, key, _internals.untraced(function), lib=_library)
    torch.library.register_fake(qualified, fake, lib=_library)


def register() -> None:
    """Define the operators, unless that has been done."""
    if hasattr(torch.ops.gradkernels, "_broadcast"):
        return
    for name, operator in _OPERATORS.items():
        _register(name, operator)
    schema = "(Tensor bias, SymInt[] size, ScalarType dtype) -> Tensor"
    _define("_broadcast", schema, _derivatives.Broadcast, _broadcast, _broadcast)
