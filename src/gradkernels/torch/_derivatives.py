"""The registered operators' derivatives, in terms of each other, and so of any order.

Each saves only what the gradients that are needed read, and gives an input's gradient the input's
memory format. Autograd casts a gradient to its input's type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradkernels.torch import _group_norm_formulas as formulas
from gradkernels.torch._autograd import Step

ops = torch.ops.gradkernels

Gradients = tuple[Tensor | None, ...]


def _stored_like(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """`tensor` with its axes in the memory order of `strides`: a copy only if they are not."""
    if tensor.stride() == strides:
        return tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return tensor.permute(order).contiguous().permute([order.index(i) for i in range(len(order))])


def _keep_factors(ctx: Any, first: Tensor, second: Tensor) -> None:
    """In a product, each factor's gradient reads the other factor."""
    needs_first, needs_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None)


def _without(attributes: dict[str, Any], left_out: str) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != left_out}


class Convolution(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filter: Tensor, bias: Tensor | None, step: Step) -> Any:
        _keep_factors(ctx, x, filter)
        ctx.input_size, ctx.input_strides, ctx.filter_size = x.shape, x.stride(), filter.shape
        ctx.attributes = step.attributes
        return step.run()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, filter = ctx.saved_tensors
        dx = dw = db = None
        if x is not None:
            dw = ops.conv3d_backprop_filter(x, ctx.filter_size, dy, **ctx.attributes)
        if ctx.needs_input_grad[2]:
            db = ops._channel_sum(dy, ctx.attributes["data_format"].upper())
        if filter is not None:
            dx = ops.conv3d_backprop_input(ctx.input_size, filter, dy, **ctx.attributes)
            dx = _stored_like(dx, ctx.input_strides)
        return dx, dw, db, None


class InputGradient(Function):
    """With or without a bias after its two tensors."""

    @staticmethod
    def forward(ctx: Any, filter: Tensor, dy: Tensor, *rest: Any) -> Any:
        step = rest[-1]
        _keep_factors(ctx, filter, dy)
        ctx.filter_size, ctx.dy_strides = filter.shape, dy.stride()
        ctx.attributes = _without(step.attributes, "input_size")
        return step.run()

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Gradients:
        filter, dy = ctx.saved_tensors
        dw = ddy = None
        if dy is not None:
            dw = ops.conv3d_backprop_filter(ddx, ctx.filter_size, dy, **ctx.attributes)
        if filter is not None:
            ddy = _stored_like(ops.conv3d(ddx, filter, **ctx.attributes), ctx.dy_strides)
        db = None
        if ctx.needs_input_grad[2]:
            db = ops._channel_sum(ddx, ctx.attributes["data_format"].upper())
        return dw, ddy, db, None


class FilterGradient(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dy: Tensor, step: Step) -> Any:
        _keep_factors(ctx, x, dy)
        ctx.input_size, ctx.dtype = x.shape, x.dtype
        ctx.attributes = _without(step.attributes, "filter_size")
        return step.run()

    @staticmethod
    def backward(ctx: Any, ddw: Tensor) -> Gradients:
        x, dy = ctx.saved_tensors
        ddw = ddw.to(ctx.dtype)
        dx = ddy = None
        if dy is not None:
            dx = ops.conv3d_backprop_input(ctx.input_size, ddw, dy, **ctx.attributes)
        if x is not None:
            ddy = ops.conv3d(x, ddw, **ctx.attributes)
        return dx, ddy, None


class ChannelSum(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, step: Step) -> Any:
        ctx.shape, ctx.data_format = dy.shape, step.attributes["data_format"]
        return step.run()

    @staticmethod
    def backward(ctx: Any, ddb: Tensor) -> Gradients:
        return formulas.per_channel(ddb, len(ctx.shape), ctx.data_format).expand(ctx.shape), None


class Broadcast(Function):
    """A bias at every position. Its gradient is the kernels' sum, in float32 and in fixed order."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, step: Step) -> Any:
        return step.run()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return ops._channel_sum(dy), None


def _spread(gradient: Any, ctx: Any, dy: Tensor) -> Gradients:
    """Run a gradient operator that wants the forward's input only for its shape."""
    stand_in = dy.new_empty(()).expand(ctx.shape)
    dx = gradient(_stored_like(dy, ctx.strides), stand_in, **ctx.attributes)
    return _stored_like(dx, ctx.strides), None


def _pools_three_axes(attributes: dict[str, Any]) -> bool:
    return "D" in attributes["data_format"].upper()


class Pooling(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Step) -> Any:
        ctx.shape, ctx.strides, ctx.attributes = x.shape, x.stride(), step.attributes
        return step.run()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        gradient = ops.avg_pool3d_grad if _pools_three_axes(ctx.attributes) else ops.avg_pool2d_grad
        return _spread(gradient, ctx, dy)


class PoolingGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, step: Step) -> Any:
        ctx.attributes = step.attributes
        return step.run()

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Gradients:
        pool = ops.avg_pool3d if _pools_three_axes(ctx.attributes) else ops.avg_pool2d
        return pool(ddx, **ctx.attributes) if ctx.needs_input_grad[0] else None, None, None


class Resizing(Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, step: Step) -> Any:
        ctx.shape, ctx.strides = image.shape, image.stride()
        ctx.attributes = _without(step.attributes, "size")
        return step.run()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return _spread(ops.resize_bicubic_grad, ctx, dy)


class ResizingGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, image: Tensor, step: Step) -> Any:
        ctx.shape, ctx.attributes = dy.shape, step.attributes
        return step.run()

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Gradients:
        if not ctx.needs_input_grad[0]:
            return None, None, None
        height = ctx.attributes["data_format"].upper().index("H")
        return ops.resize_bicubic(ddx, ctx.shape[height : height + 2], **ctx.attributes), None, None


class Normalisation(Function):
    """`mean` and `rstd` get gradients only in a second derivative, from `NormalisationGradient`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor | None, beta: Tensor | None, step: Step) -> Any:
        y, mean, rstd = step.run()
        ctx.save_for_backward(mean, rstd, x, gamma, beta)
        ctx.set_materialize_grads(False)
        ctx.attributes = _without(step.attributes, "eps")
        return y, mean, rstd

    @staticmethod
    def backward(
        ctx: Any, dy: Tensor | None, dmean: Tensor | None, drstd: Tensor | None
    ) -> Gradients:
        mean, rstd, x, gamma, beta = ctx.saved_tensors
        needs_dx, needs_dgamma, needs_dbeta = ctx.needs_input_grad[:3]
        dx = dgamma = dbeta = None
        if dy is not None:
            dx, dgamma, dbeta = ops.group_norm_swish_grad(
                *(_stored_like(dy, x.stride()), mean, rstd, x, gamma, beta),
                dgamma_is_require=needs_dgamma,
                dbeta_is_require=needs_dbeta,
                **ctx.attributes,
            )
        if needs_dx and (dmean is not None or drstd is not None):
            data_format = ctx.attributes["data_format"]
            further = formulas.statistics_gradient(dmean, drstd, mean, rstd, x, data_format)
            dx = further if dx is None else dx + further
        return dx, dgamma if needs_dgamma else None, dbeta if needs_dbeta else None, None


class NormalisationGradient(Function):
    """Has no kernel for its derivative: autograd differentiates the formula."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, step = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.attributes = step.attributes
        return step.run()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        goes_on = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases make these partial derivatives, though mean and rstd depend on x.
            inputs: list[Any] = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
            results = formulas.gradients(*inputs, **ctx.attributes)
        pairs = [
            (result, cotangent)
            for result, cotangent in zip(results, cotangents, strict=True)
            if result is not None and result.requires_grad and cotangent is not None
        ]
        needed = [index for index, needs in enumerate(ctx.needs_input_grad) if needs]
        found: dict[int, Tensor | None] = {}
        if pairs:
            outputs, weights = zip(*pairs, strict=True)
            leaves = [inputs[index] for index in needed]
            values = torch.autograd.grad(
                outputs, leaves, weights, create_graph=goes_on, allow_unused=True
            )
            found = dict(zip(needed, values, strict=True))
        return tuple(found.get(index) for index in range(len(ctx.needs_input_grad)))
