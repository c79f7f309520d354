"""Convolutions whose padding is not zeros: their derivatives, and the modules that `fuse` marks."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels._core.operator import describer
from gradkernels._ops.convolution.any_rank import _convolution, _convolution_backprop_input
from gradkernels.torch._registered import borrowed
from tests.support.checks import assert_accurate, assert_all_accurate, same_bits
from tests.torch.helpers import last, step

ops = torch.ops.gradkernels

WINDOW = [1] * 4, [2, 0, 1, 1], [1] * 4, 1, "NCHW"


def ours(x, w, bias):
    return ops._convolution(x, w, *WINDOW, bias=bias, padding_modes=["replicate", "reflect"])


def stock(x, w, bias):
    x = functional.pad(functional.pad(x, [0, 0, 2, 0], "replicate"), [1, 1, 0, 0], "reflect")
    return functional.conv2d(x, w, bias)


def tensors(dtype=torch.float32):
    shapes = (2, 6, 9, 11), (10, 6, 3, 3), (10,)
    return [(0.4 * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]


def doubles(given):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in given]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients(dtype):
    given = tensors(dtype)
    assert_all_accurate(step(ours, given), step(stock, doubles(given)))


def test_second_derivatives():
    def penalty_gradients(function, given):
        gradients = torch.autograd.grad(function(*given).square().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(it.square().sum() for it in gradients), given)

    given = tensors()
    assert_all_accurate(penalty_gradients(ours, given), penalty_gradients(stock, doubles(given)))


def test_a_result_may_change_in_place():
    def rectified(function):
        return lambda *inputs: function(*inputs).relu_()

    given = tensors()
    assert_all_accurate(step(rectified(ours), given), step(rectified(stock), doubles(given)))


@pytest.mark.parametrize("modes", [["replicate", "reflect"], ["zeros", "circular"]])
def test_a_gpus_stand_ins_pad_in_every_mode(modes):
    x, w, _ = (it.detach() for it in tensors())
    dy = torch.randn(2, 10, 9, 11)
    for function, inputs in (_convolution, (x, w)), (_convolution_backprop_input, (x.shape, w, dy)):
        call = describer(function)(*inputs, *WINDOW, padding_modes=modes)
        assert_accurate(borrowed(call), function(*inputs, *WINDOW, padding_modes=modes).double())


def module_step(module, x):
    return step(lambda x, *_: module(x), [x.detach().requires_grad_(), *module.parameters()])


def on_kernels():
    return sum(row.calls for row in gkt.report().rows if row.ran_on == "gradkernels")


MODULES = {
    "1d": (lambda mode: nn.Conv1d(4, 6, 4, padding="same", padding_mode=mode), (2, 4, 9)),
    "2d": (lambda mode: nn.Conv2d(4, 6, 3, (2, 1), (1, 2), 1, 2, False, mode), (2, 4, 7, 8)),
    "3d": (lambda mode: nn.Conv3d(4, 6, 3, 1, (0, 1, 2), 2, padding_mode=mode), (2, 4, 5, 6, 7)),
    "no batch": (lambda mode: nn.Conv2d(4, 6, 3, padding=1, padding_mode=mode), (4, 7, 8)),
}


@pytest.mark.usefixtures("no_rules")
@pytest.mark.parametrize("mode", ["replicate", "reflect", "circular"])
@pytest.mark.parametrize("name", MODULES)
def test_a_fused_module_is_the_same_from_outside(name, mode):
    build, shape = MODULES[name]
    stock, x = build(mode), torch.randn(shape)
    fused = copy.deepcopy(stock)
    parameters = list(fused.parameters())
    assert gkt.fuse(gkt.fuse(fused)) is fused
    assert type(fused) is type(stock)
    assert all(a is b for a, b in zip(fused.parameters(), parameters, strict=True))
    assert list(fused.state_dict()) == list(stock.state_dict())
    results = module_step(fused, x)
    assert on_kernels() >= 3
    assert_all_accurate(results, module_step(stock.double(), x.double()))
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert same_bits(module_step(twin, x), results)


@pytest.fixture
def pair(no_rules):
    """A layer, its fused copy, and an input."""
    stock = nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect")
    return stock, gkt.fuse(copy.deepcopy(stock)), torch.randn(2, 4, 7, 8)


@pytest.mark.parametrize("mode", ["replicate", "reflect", "circular"])
@pytest.mark.parametrize("input_last", [False, True])
@pytest.mark.parametrize("weight_last", [False, True])
def test_the_result_has_pytorchs_strides(pair, mode, input_last, weight_last):
    *modules, x = pair
    for module in modules:
        module.padding_mode = mode
        module.to(memory_format=torch.channels_last if weight_last else torch.contiguous_format)
    expected, y = (module(last(x) if input_last else x) for module in modules)
    assert y.stride() == expected.stride()
    assert on_kernels() == (input_last == weight_last)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager")(x),
        lambda module, x: torch.export.export(module, (x,)).module()(x),
        lambda module, x: torch.fx.symbolic_trace(module)(x),
        lambda module, x: torch.jit.script(module)(x),
        lambda module, x: torch.jit.trace(module, x)(x),
        lambda module, x: torch.vmap(module)(x),
    ],
    ids=["compile", "export", "fx", "script", "trace", "vmap"],
)
def test_tools(pair, tool):
    stock, fused, x = pair
    assert_accurate(tool(fused, x), stock.double()(x.double()))


def test_autocast(pair):
    stock, fused, x = pair
    with torch.autocast("cpu"):
        y = fused(x)
    stock.weight.data = stock.weight.data.bfloat16()
    assert y.dtype == torch.bfloat16
    assert_accurate(y, stock.double()(x.bfloat16().double()))


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_types_go_to_pytorch(pair, dtype):
    stock, fused, x = (it.to(dtype) for it in pair)
    assert torch.equal(fused(x), stock(x))
    assert not on_kernels()


def test_a_gpu_tensor_goes_to_pytorch(pair):
    """A meta tensor takes the same way, and needs no GPU."""
    _, fused, x = (it.to("meta") for it in pair)
    assert fused(x).shape == (2, 6, 7, 8)
    assert [row.reason for row in gkt.report().rows] == ["no kernel for the device"]


@pytest.mark.filterwarnings("ignore")
def test_eager_static_quantisation(pair):
    (stock, fused, x), quantization = pair, torch.ao.quantization
    model = quantization.QuantWrapper(fused).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(x)
    y, expected = quantization.convert(model)(x), stock(x)
    assert (y - expected).norm() < 0.1 * expected.norm()


def test_a_small_call_goes_to_pytorch():
    gkt.fuse(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"))(torch.randn(1, 2, 8))
    assert not on_kernels()


def test_a_reflection_that_is_too_long_gets_pytorchs_error(pair):
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        pair[1](torch.randn(2, 4, 1, 8))


@pytest.mark.parametrize("mode", ["replicate", "reflect", "circular"])
@pytest.mark.parametrize("shape", [(1, 4, 5, 5, 5), (2, 4, 5, 5, 5), (2, 1, 5, 6), (1, 4, 2, 2)])
def test_channels_last_results_have_pytorchs_strides(no_rules, mode, shape):
    stock = getattr(nn, f"Conv{len(shape) - 2}d")(shape[1], 6, 3, padding=1, padding_mode=mode)
    stock.weight.data, x = last(stock.weight.data), last(torch.randn(shape))
    assert gkt.fuse(copy.deepcopy(stock))(x).stride() == stock(x).stride()


class Scaled(nn.Conv1d):
    def _conv_forward(self, *arguments):
        return 2 * super()._conv_forward(*arguments)


def test_hooks_subclasses_and_patches_keep_their_effect(no_rules):
    def layer(kind=nn.Conv1d):
        return kind(2, 2, 3, padding=1, padding_mode="circular")

    model = nn.Sequential(layer(Scaled), layer(), layer())
    fused, x = gkt.fuse(copy.deepcopy(model)), torch.randn(2, 2, 9)
    for _, watched, patched in model, fused:
        watched.register_forward_hook(lambda *it: it[2] + 1)
        patched._conv_forward = lambda x, *_: -x
    assert_accurate(fused(x), model.double()(x.double()))
    assert on_kernels() == 2
