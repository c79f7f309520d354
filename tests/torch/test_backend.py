"""`torch.compile(backend="gradkernels")` with whole models, and with PyTorch's other features."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradkernels.torch as gkt
from gradkernels._core.arrays import operand
from gradkernels._ops.convolution.cpu import plans
from gradkernels.torch import _pool
from gradkernels.torch._compile import binding
from tests.support.checks import assert_accurate, assert_all_accurate
from tests.torch.compiled import check, check_model, compiled, form, leaves
from tests.torch.helpers import both_formats, last, run_python

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(2))


class Net(nn.Module):
    """A U-Net in small, with something of each kind."""

    def __init__(self, between=lambda block, x: block(x)):
        super().__init__()
        self.between = between
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.inner = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1, padding_mode="replicate"),
            nn.InstanceNorm2d(16, affine=True),
            nn.LeakyReLU(inplace=True),
            nn.ConvTranspose2d(16, 8, 2, 2),
        )
        self.last = nn.Conv2d(16, 8, 1)

    def forward(self, x):
        skip = self.first(x)
        up = self.between(self.inner, skip)
        odd = 0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]
        return self.last(torch.cat([skip, functional.pad(up, odd, "replicate")], 1)) + skip


@both_formats
@pytest.mark.parametrize("trains", [False, True])
def test_a_network(graphs, trains, channels_last):
    model, x = Net(), last(X) if channels_last else X
    check_model(model, x, trains, fullgraph=True)
    assert gkt.report().count(ran_on="PyTorch") == 0
    assert gkt.report().count("convolution") == 4
    if not (trains or channels_last):  # There PyTorch's instance norm copies its input.
        assert graphs == [
            ["convolution", "max_pool2d", "convolution", "norm", *["convolution"] * 2]
        ]


def test_activations_between_convolutions_are_channels_last(graphs, monkeypatch):
    layouts, attempting = [], binding._attempted

    def noting(name, stock):
        layouts.extend([stock.channels_last] if name == "convolution" else [])
        return attempting(name, stock)

    monkeypatch.setattr(binding, "_attempted", noting)
    with torch.inference_mode():
        assert compiled(Net().eval())(X).is_contiguous()
    assert layouts == [True, True, True, False]


@pytest.mark.parametrize("trains", [False, True])
def test_one_graph_serves_all_sizes(graphs, trains):
    """But for PyTorch's own guards, which tell even sizes from odd ones."""
    shapes = (2, 3, 8, 10), (4, 3, 9, 13), (5, 3, 12, 7), (3, 3, 14, 6)
    model, inputs = Net().train(trains), list(map(torch.randn, shapes))
    stock = CompileCounterWithBackend("aot_eager")
    for x in inputs:
        for axis in 0, 2, 3:
            torch._dynamo.maybe_mark_dynamic(x, axis)
        with torch.set_grad_enabled(trains):
            torch.compile(model, backend=stock)(x)
    torch.compiler.reset()
    for x in inputs:
        check_model(model, x, trains)
    assert len(graphs) / (1 + trains) <= stock.frame_count < len(shapes)


def broken(block, x):
    torch._dynamo.graph_break()
    return block(x)


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def test_a_graph_break(graphs):
    check_model(Net(broken), X, True)
    assert len(graphs) > 2


def test_checkpointing_recomputes_with_the_kernels(graphs):
    check_model(Net(checkpointed), X, True, fullgraph=True)
    assert (graphs[0].count("norm"), graphs[1].count("norm")) == (2, 1)


@pytest.mark.parametrize("trains", [False, True])
def test_autocast(graphs, trains):
    model = Net().train(trains)
    with torch.autocast("cpu"), torch.set_grad_enabled(trains):
        y, expected = compiled(model)(X), model(X)
    assert form(y) == form(expected)
    assert (y - expected).norm() < 2e-2 * expected.norm()
    if trains:
        found, wanted = (
            torch.autograd.grad(it.sum(), model.last.weight)[0] for it in (y, expected)
        )
        assert (found - wanted).norm() < 2e-2 * wanted.norm()


def test_a_fused_model_under_enable(graphs):
    with gkt.enable():
        check_model(gkt.fuse(Net()), X, True, fullgraph=True)


@pytest.mark.parametrize("kind", [torch.float64, "meta"])
def test_other_tensors_stay_with_pytorch(graphs, kind):
    model = Net().to(kind)
    assert form(compiled(model)(X.to(kind))) == form(model(X.to(kind)))
    assert gkt.report().count() == 0


@pytest.fixture
def reusing(monkeypatch):
    monkeypatch.setattr(_pool, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(plans, "_KEPT_SHARE", 0)


def test_inference_follows_every_change_of_the_weights(graphs, reusing):
    model, results = Net().eval(), []
    ours = compiled(model)
    for tensor in [X[:0]] * 4 + [
        it for it in model.state_dict().values() if it.is_floating_point()
    ]:
        tensor.numpy()[...] *= 1.5  # Neither its version nor its address tells.
        with torch.inference_mode():
            results.append((ours(X), copy.deepcopy(model).double()(X.double())))
    for found, wanted in results:  # Earlier results have not been written over.
        assert_accurate(found, wanted)
    assert len(graphs) == 1


def test_threads_and_models_that_share_a_graph_do_not_meet(graphs, reusing):
    models = [compiled(Net().eval()) for _ in range(4)]

    @torch.no_grad()
    def predict(model):
        return model(X)

    expected = list(map(predict, models))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(predict, models * 20), expected * 20))


def test_a_pool_reuses_what_is_idle_and_holds_no_more_than_the_peak():
    def allocate(count):
        made = pool.allocate(_pool.Allocator(operand("x", torch.empty(count << 18)).form), False)
        return made, made.data_ptr()

    pool = _pool.Pool()
    view, address = allocate(1)
    view = view[5:]
    assert allocate(1)[1] != address
    del view
    assert address in (allocate(1)[1], *(it.data_ptr() for it in pool._storages))
    assert len(pool._storages) == 2
    kept, _ = allocate(2)
    assert _pool._bytes(pool._storages) == 2 << 20
    pool.settle()
    assert (pool._storages, kept.numel()) == ([], 2 << 18)


def updating(x, cache, w):
    y = functional.conv2d(torch.cat([cache, x.cos()], 2), w)
    with torch.no_grad():
        cache.copy_(x[:, :, -2:])
    return y


@pytest.mark.parametrize("trains", [False, True])
def test_an_input_that_the_graph_overwrites_is_read_first(graphs, trains):
    x, cache, w = leaves((2, 8, 5, 6), (2, 8, 2, 6), (8, 8, 3, 3))
    check(updating, x, cache.detach(), w, trains=trains)


def test_the_caller_may_change_inputs_and_results_before_the_backward_pass(graphs):
    def function(x, w):
        y = functional.conv2d(functional.pad(x, (1, 1)), w)
        return y, functional.conv2d(y.clone(), w), x.clone()

    x, w = torch.randn(2, 8, 7, 6), *leaves((8, 8, 3, 3))
    gradients = []
    for side in function, compiled(function):
        own = x.clone()
        y, z, twin = side(own, w)
        y.detach().zero_(), own.zero_()
        assert torch.equal(twin, x)
        gradients += torch.autograd.grad(z.sum(), w)
    assert_accurate(*gradients)


def test_a_bias_that_is_scaled_may_change_before_the_backward_pass(graphs):
    def function(x, bias, scale):
        return functional.silu(functional.group_norm(x, 2, scale, bias) * scale[:, None])

    tensors, gradients = leaves((2, 8, 5), (8,), (8,)), []
    for side in function, compiled(function):
        x, bias, scale = (it.clone() for it in tensors)
        y = side(x, bias, scale)
        bias.detach().zero_()
        gradients.append(torch.autograd.grad(y.sum(), tensors))
    assert_all_accurate(*gradients)


def keeping(x, state):
    y = x - state
    state.data = x.clone()
    return y


def keeping_a_result(x, state):
    state.data = (y := x - state).clone()
    return y.relu_()


def swapping(x, state):
    torch.mul(x, 1.0, out=state)
    return x.add_(1) * 1


@pytest.mark.parametrize("function", [keeping, keeping_a_result, swapping])
def test_a_copy_that_outlives_the_call_is_kept(graphs, reusing, function):
    seen = []
    for side in function, compiled(function):
        frame, state = torch.zeros(4), torch.zeros(4)
        for value in 1, 3, -2:
            seen += side(frame.fill_(value), state).add_(5).tolist(), frame.tolist(), state.tolist()
    assert seen[:9] == seen[9:]


def folding(x, w, b):
    """Its graph has each kind of node, and all that they can take in."""
    y = functional.conv2d(functional.pad(x.sin(), (1, 1, 2, 0), "reflect"), w, b).add(x).relu()
    y = functional.conv2d(torch.cat([y, y.cos()], 2), w, padding=(0, 1), stride=(2, 1))
    y = functional.silu(functional.group_norm(y, 2, b))
    return functional.conv_transpose2d(y, w, b, 2, 1, 1).sin()


def by_compiled_autograd(y, leaves):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: y.sum().backward(), backend="eager")()
    return [it.grad for it in leaves]


def traced(y, leaves):
    backward = functools.partial(torch.autograd.grad, y, leaves)
    return make_fx(lambda dy: backward(dy))(torch.zeros_like(y))(torch.ones_like(y))


BACKWARD = {
    "compiled autograd": by_compiled_autograd,
    "a tensor of zeros without memory": lambda y, leaves: torch.autograd.grad(
        y.sgn().sum(), leaves
    ),
    "a negated view": lambda y, leaves: torch.autograd.grad(y, leaves, torch._neg_view(y.detach())),
    "a batch of gradients": lambda y, leaves: torch.autograd.grad(
        y, leaves, torch.stack([y, y.cos()]).detach(), is_grads_batched=True
    ),
    "traced": traced,
}


@pytest.mark.parametrize("name", BACKWARD)
def test_other_ways_to_run_the_backward_pass(graphs, name):
    tensors = [
        it.detach().div(4).requires_grad_() for it in leaves((2, 8, 6, 7), (8, 8, 3, 3), (8,))
    ]
    exact = [it.detach().double().requires_grad_() for it in tensors]
    expected = BACKWARD[name](folding(*exact), exact)
    assert_all_accurate(BACKWARD[name](compiled(folding)(*tensors), tensors), expected)


def test_zeros_without_memory_within_a_graph(graphs):
    check(
        lambda x, w: functional.conv2d(x, w).sgn() * 2 + x[..., 2:, 2:],
        *leaves((2, 8, 6, 7), (8, 8, 3, 3)),
        trains=True,
    )


@pytest.mark.parametrize("trains", [False, True])
def test_a_nested_region_runs_on_the_kernels(graphs, trains):
    block = torch.compiler.nested_compile_region(
        lambda x, w: functional.conv2d(x.sin(), w / 9).relu()
    )
    check(
        lambda x, w: block(block(x, w), w),
        *leaves((2, 8, 7, 8), (8, 8, 3, 3)),
        trains=trains,
        runs=1,
    )
    assert gkt.report().count("convolution") == 2


def test_options_are_refused_by_name():
    with pytest.raises(Exception, match="options must be None"):
        compiled(torch.sin, options={"freezing": True})(X)


def test_a_new_process_finds_the_back_end_and_needs_no_compiler():
    code = """import os, torch
os.environ.update(PATH="", CXX="none")
model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.GroupNorm(2, 16), torch.nn.SiLU())
torch.compile(model, backend="gradkernels")(torch.randn(2, 16, 32, 32)).sum().backward()
from gradkernels.torch import report
print(report().count("convolution"), report().count("group_norm_swish_grad"))"""
    assert run_python("-c", code).split() == ["1", "1"]
