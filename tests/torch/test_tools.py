"""PyTorch's other tools, on a fused model and on the library's functions."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradkernels.torch as gkt
from tests.support.checks import assert_accurate, assert_all_accurate
from tests.torch.helpers import step
from tests.torch.layers import LAYERS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(0.2)

    def forward(self, x):
        x = self.norm(x)
        return self.activation(x)


@pytest.fixture
def stock():
    first = nn.Conv3d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()
    return nn.Sequential(*first, Block(), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv3d(8, 4, 1))


@pytest.fixture
def fused(stock, no_rules):
    """With the module `GroupNormSwish` too."""
    model = gkt.fuse(copy.deepcopy(stock))
    model[1], model[2] = gkt.GroupNormSwish(2, 8), nn.Identity()
    return model


X = torch.randn(3, 3, 6, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(stock, fused, dynamo, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(fused.eval(), (X,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    (y,) = reference.ReferenceEvaluator(path).run(None, {"x": X.numpy()})
    assert_accurate(y, stock.double()(X.double()))


def test_per_sample_gradients_by_expanded_weights(stock, fused):
    call_for_per_sample_grads(fused)(X).square().sum().backward()
    stock.double()
    for n, sample in enumerate(X.double()):
        expected = torch.autograd.grad(stock(sample[None]).square().sum(), list(stock.parameters()))
        assert_all_accurate([p.grad_sample[n] for p in fused.parameters()], expected)


def test_eager_static_quantisation(stock, fused):
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(fused).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(X)
    y, expected = quantization.convert(model)(X), stock(X)
    assert (y - expected).norm() < 0.1 * expected.norm()


def with_batch_norm():
    stock = nn.Sequential(nn.Conv3d(3, 8, 1, bias=False), nn.BatchNorm3d(8), nn.ReLU(), Block())
    return stock, gkt.fuse(copy.deepcopy(stock))


TOOLS = {
    "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module(),
    "checkpoint": lambda model: functools.partial(checkpoint, model, use_reentrant=False),
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_tool_takes_layers_that_are_fused_where_they_are_called(no_rules, tool):
    def results(model):
        y, dx = step(TOOLS[tool](model), [X.clone().requires_grad_()])
        return y, dx, model[1].running_mean, model[1].running_var

    stock, fused = with_batch_norm()
    assert_all_accurate(results(fused), results(stock))
    assert fused[1].num_batches_tracked == stock[1].num_batches_tracked
    fused_calls = {"checkpoint": 0, "fx": 1, "script": 0, "trace": 0}.get(tool, 2)
    assert gkt.report().count("norm_grad") == fused_calls


def test_a_batch_norm_can_still_be_folded_into_its_convolution(no_rules):
    stock, fused = (model.eval() for model in with_batch_norm())
    assert_accurate(torch.ao.quantization.fuse_modules(fused, ["0", "1", "2"])(X), stock(X))


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_the_flop_counter_counts_a_convolution(name):
    x, w = torch.randn(2, 4, 5, 6, 7, requires_grad=True), torch.randn(4, 4, 3, 2, 3)

    def counted(module):
        with FlopCounterMode(display=False) as counter:
            step(getattr(module, name), [x, w.requires_grad_()])
        return counter.get_total_flops()

    assert counted(gkt) == counted(functional) > 0


@pytest.mark.parametrize("name", [name for name in LAYERS if "conv" not in name])
def test_a_view_with_its_channels_last_gives_pytorchs_strides(name):
    layer = LAYERS[name]
    _, *parameters = layer.tensors()
    _, channels, *spatial = layer.shapes[0]
    tokens = torch.randn(1, torch.Size(spatial).numel(), channels)
    x = tokens.transpose(1, 2).reshape(1, channels, *spatial)
    y, expected = layer.ours(x, *parameters), layer.stock(x, *parameters)
    assert y.is_contiguous() == expected.is_contiguous()
    assert y.stride()[1:] == expected.stride()[1:]


@pytest.mark.parametrize("enabled", [False, True])
def test_a_transposed_convolution_adds_its_bias_before_it_rounds(no_rules, enabled):
    x, w = torch.rand(2, 16, 5, 5, 5).bfloat16(), torch.rand(16, 4, 2, 2, 2).bfloat16()
    bias = -functional.conv_transpose3d(x.double(), w.double(), stride=2).mean((0, 2, 3, 4))
    bias = bias.bfloat16()
    expected = functional.conv_transpose3d(x.double(), w.double(), bias.double(), 2)
    with gkt.enable():
        y = (functional if enabled else gkt).conv_transpose3d(x, w, bias, 2)
    assert_accurate(y, expected)


@pytest.mark.parametrize("axes", [2, 3])
def test_pooling_into_a_strided_view_writes_only_there(axes):
    pool, x = getattr(functional, f"avg_pool{axes}d"), torch.randn(2, 3, *[8] * axes)
    whole = torch.full((2, 3, *[4] * (axes - 1), 8), 7.0)
    with gkt.enable():
        pool(x, 2, out=whole[..., ::2])
        resized = pool(x, 2, out=torch.empty(0))
    assert (whole[..., 1::2] == 7).all()
    for result in whole[..., ::2], resized:
        assert_accurate(result, pool(x.double(), 2))
