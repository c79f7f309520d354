"""The differentiable functions, under each of PyTorch's ways to run them."""

import pytest
import torch
from torch import nn

import gradkernels as gk
import gradkernels.torch as gkt
from tests.support.checks import assert_accurate, refuses
from tests.torch.helpers import assert_matches_float64, cotangent, step
from tests.torch.layers import LAYERS, Layer


def test_third_derivative_of_group_norm_swish():
    def third(function, tensors):
        value = function(*tensors).square().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(value, tensors, create_graph=True)
            value = sum(gradient.square().mean() for gradient in gradients).sqrt()
        return gradients

    layer = LAYERS["group_norm_swish"]
    tensors = layer.tensors()
    assert_matches_float64(third(layer.ours, tensors), layer, tensors, third)


def saved_by(function, *tensors):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*tensors)
    return saved


def test_a_frozen_weight_costs_neither_a_saved_input_nor_a_gradient():
    x, weight = torch.randn(1, 2, 4, 4, 4, requires_grad=True), torch.randn(2, 2, 3, 3, 3)
    assert [tensor.shape for tensor in saved_by(gkt.conv3d, x, weight)] == [weight.shape]
    gkt.conv3d(x, weight).sum().backward()
    assert gkt.report().count("conv3d_backprop_filter") == 0


def test_group_norm_swish_saves_only_its_input_and_statistics():
    x = torch.randn(2, 8, 9, 9, requires_grad=True)
    saved = saved_by(gkt.GroupNormSwish(4, 8), x)
    assert sorted(tensor.numel() for tensor in saved) == [8, 8, 8, 8, x.numel()]
    assert x.data_ptr() in [tensor.data_ptr() for tensor in saved]


def test_group_norm_swish_has_group_norms_state():
    stock, fused = nn.GroupNorm(2, 6, 1e-3), gkt.GroupNormSwish(2, 6, 1e-3, swish_scale=2)
    nn.init.normal_(stock.weight), nn.init.normal_(stock.bias)
    fused.load_state_dict(stock.state_dict())
    x = torch.randn(3, 6, 5)
    z = stock.double()(x.double())
    assert_accurate(fused(x), z * torch.sigmoid(2 * z))
    assert not gkt.GroupNormSwish(2, 6, affine=False).state_dict()
    assert gkt.GroupNormSwish(2, 6, dtype=torch.bfloat16).bias.dtype == torch.bfloat16


@pytest.mark.parametrize("name", [it for it in LAYERS if it != "instance_norm"])
def test_an_empty_batch(name):
    """PyTorch has no instance norm of one."""
    layer = LAYERS[name]
    x, *parameters = layer.tensors()
    y, dx, *gradients = step(layer.ours, [x[:0], *parameters])
    assert (y.shape[1:], dx.shape) == (layer.stock(x, *parameters).shape[1:], x[:0].shape)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["conv3d", "avg_pool2d", "group_norm_swish"])
def test_batched_gradients(name):
    def jacobian_rows(function, tensors):
        y = function(*tensors)
        rows = torch.stack([cotangent(y), torch.ones_like(y)])
        return torch.autograd.grad(y, tensors, rows, is_grads_batched=True)

    layer = LAYERS[name]
    tensors = layer.tensors()
    assert_matches_float64(jacobian_rows(layer.ours, tensors), layer, tensors, jacobian_rows)


def test_output_padding_beyond_the_stride():
    layer = Layer(
        lambda f, x, w, b: f.conv_transpose3d(
            x, w, b, (1, 2, 1), (0, 1, 0), (2, 3, 0), 1, (3, 4, 1)
        ),
        ((2, 2, 3, 4, 5), (2, 3, 2, 2, 2), (3,)),
    )
    tensors = layer.tensors()
    assert_matches_float64(step(layer.ours, tensors), layer, tensors)


@pytest.mark.parametrize("rank", [1, 2])
def test_output_padding_beyond_the_stride_on_fewer_axes(rank):
    layer = Layer(
        lambda f, x, w, b: getattr(f, f"conv_transpose{rank}d")(x, w, b, 1, 0, 2, 1, 3),
        ((2, 2, *[4] * rank), (2, 3, *[2] * rank), (3,)),
    )
    tensors = layer.tensors()
    assert_matches_float64(step(layer.ours, tensors), layer, tensors)


X, W = torch.ones(1, 2, 4, 4, 4), torch.ones(2, 2, 3, 3, 3)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("input", lambda: gkt.conv3d(X.numpy(), W)),
        ("input", lambda: gkt.conv3d(X[0, 0], W)),
        ("weight", lambda: gkt.conv3d(X, W[0])),
        ("bias", lambda: gkt.conv3d(X, W, torch.ones(3))),
        ("weight", lambda: gkt.conv3d(X, W.half())),
        ("padding", lambda: gkt.conv3d(X, W, padding="full")),
        ("stride", lambda: gkt.conv3d(X, W, stride=2, padding="same")),
        ("stride", lambda: gkt.conv3d(X, W, stride=1.0)),
        ("weight", lambda: gkt.conv_transpose3d(X, W[:1])),
        ("bias", lambda: gkt.conv_transpose3d(X, W, torch.ones(1))),
        ("output_padding", lambda: gkt.conv_transpose3d(X, W, output_padding=1)),
        ("padding", lambda: gkt.conv_transpose3d(X, W, padding=3)),
        ("input", lambda: gkt.conv2d(X, W[0])),
        ("weight", lambda: gkt.conv2d(X[0], W)),
        ("stride", lambda: gkt.conv1d(X[0, 0], torch.ones(2, 4, 3), stride=(1, 1))),
        ("weight", lambda: gkt.conv1d(X[0, 0], torch.ones(2, 4, 5))),
        ("kernel_size", lambda: gkt.avg_pool3d(X, (2, 2))),
        ("input", lambda: gkt.avg_pool2d(X[0].long(), 2)),
        ("size", lambda: gkt.interpolate_bicubic(X[0])),
        ("scale_factor", lambda: gkt.interpolate_bicubic(X[0], scale_factor=0.1)),
        ("recompute_scale_factor", lambda: gkt.interpolate_bicubic(X[0], 3, None, False, True)),
        ("num_groups", lambda: gkt.group_norm(X, 3)),
        ("num_groups", lambda: gkt.GroupNormSwish(3, 8)),
        ("weight", lambda: gkt.GroupNormSwish(1, 8)(X)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with refuses(name):
        call()


@pytest.mark.parametrize("name", ["avg_pool2d", "avg_pool3d"])
def test_a_divisor_of_zero_is_refused_as_in_pytorch(name):
    with refuses("divisor_override"):
        getattr(gkt, name)(torch.ones(2, 4, 4, 4), 2, divisor_override=0)


@pytest.mark.parametrize("name", ["group_norm", "group_norm_swish"])
def test_under_autocast_half_parameters_take_a_float32_input(name):
    """As on a GPU, where autocast gives a half-precision model float32 activations."""
    layer = LAYERS[name]
    tensors = [layer.tensors()[0], *layer.tensors(torch.bfloat16)[1:]]
    with torch.autocast("cpu", torch.bfloat16):
        results = step(layer.ours, tensors)
    assert_matches_float64(results, layer, tensors)


_ON_A_VOLUME = {
    "conv3d": lambda x: gkt.conv3d(x, torch.ones(3, 3, 1, 1, 1)),
    "conv_transpose3d": lambda x: gkt.conv_transpose3d(x, torch.ones(3, 3, 1, 1, 1)),
    "avg_pool3d": lambda x: gkt.avg_pool3d(x, 1),
    "group_norm": lambda x: gkt.group_norm(x, 1),
    "batch_norm": lambda x: gkt.batch_norm(x, None, None, training=True),
    "instance_norm": gkt.instance_norm,
    "rms_norm": lambda x: gkt.rms_norm(x, [2]),
    "rms_norm's weight": lambda x: gkt.rms_norm(x, x.shape, x),
    "channel_rms_norm": lambda x: gkt.channel_rms_norm(x, torch.ones(3)),
}


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d", "avg_pool3d", "group_norm"])
def test_a_sparse_input_is_refused_by_name(name):
    with refuses("input", "sparse"):
        _ON_A_VOLUME[name](torch.ones(1, 3, 2, 2, 2).to_sparse())


@pytest.mark.parametrize("name", _ON_A_VOLUME)
@pytest.mark.parametrize("kind", [torch.as_tensor, nn.Parameter])
def test_a_vast_expanded_input_is_refused_before_it_is_copied(name, kind):
    dtype = torch.float16 if name == "channel_rms_norm" else torch.float32
    vast = kind(torch.ones(2, dtype=dtype).expand(2**40, 3, 2, 2, 2))
    with pytest.raises(gk.InvalidArgumentError, match="memory"):
        _ON_A_VOLUME[name](vast)


@pytest.mark.parametrize("training", [False, True])
def test_so_are_vast_running_statistics(training):
    with refuses("running_mean", "(3,)"):
        vast = torch.ones(1).expand(2**40)
        gkt.batch_norm(torch.ones(2, 3, 2), vast, torch.ones(3), training=training)
