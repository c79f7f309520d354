"""The back end's chains of elementwise steps, their sums, and the views within a stretch."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradkernels.torch as gkt
from gradkernels._core.recording import Recorder
from gradkernels.torch._devices.cpu import Cpu
from tests.support.checks import threads
from tests.torch.compiled import check, check_model, compiled, leaves, noted_graphs

both_jobs = pytest.mark.parametrize("trains", [False, True], ids=["infer", "train"])


@pytest.fixture
def graphs(no_rules, monkeypatch):
    return noted_graphs(monkeypatch, opens_chains=False)


UNARY = [
    *(torch.neg, torch.abs, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.exp, torch.tanh),
    *(torch.relu, torch.sigmoid, F.silu, F.gelu, F.relu6, F.hardsigmoid, F.hardswish, F.hardtanh),
    *(lambda x, n=n: x**n for n in (2, 3, -1, -2, 0.5)),
    lambda x: F.leaky_relu(x, 0.3),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-1, 2),
    lambda x: x.clamp(max=math.nan),
    lambda x: torch.maximum(x, x.flip(0)),
    lambda x: torch.minimum(x, x.flip(0)),
    lambda x: torch.add(x, x.flip(0), alpha=0.5),
    lambda x: torch.sub(x, 3, alpha=2),
    lambda x: torch.rsub(x, 3, alpha=2),
    lambda x: x.half().float(),
    lambda x: 1 / (x * 0.0),
    lambda x: 1 / (x * -0.0),
]


def test_each_function_is_right_from_tiny_to_huge_values(graphs):
    sizes = [0, 1e-30, 1e-6, 0.17, 0.18, 1, 3, 6, 9.5, 30, 80, 88.5, 100, 1e10, math.nan]
    x = torch.tensor([*sizes, *(-it for it in sizes), *torch.randn(70).mul(3).tolist()])
    results = compiled(lambda x: [function(x) for function in UNARY])(x)
    assert set(graphs[0]) == {"elementwise", "flip"}
    for function, found in zip(UNARY, results, strict=True):
        wanted = function(x.double()).float()
        cancels = (
            function is F.gelu or "gelu" in getattr(function, "__code__", F.relu.__code__).co_names
        )
        torch.testing.assert_close(
            found, wanted, rtol=3e-6, atol=5e-7 if cancels else 1e-34, equal_nan=True
        )


def test_exp_and_tanh_take_infinities():
    x = torch.tensor([-math.inf, math.inf])
    assert compiled(lambda x: torch.cat([x.exp(), x.tanh()]))(x).tolist() == [0, math.inf, -1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_roots_of_negative_zero_and_infinity_are_as_in_eager_mode(graphs, dtype):
    def roots(x):
        return torch.cat([1 / x**0.5, 2 * x**-0.5, 2 * x.rsqrt()])

    x = torch.tensor([-math.inf, -0.0], dtype=dtype)
    torch.testing.assert_close(compiled(roots)(x), roots(x), rtol=0, atol=0, equal_nan=True)


def test_the_activations_gradients_are_chains(graphs):
    functions = UNARY[5:15] + UNARY[20:22]
    check(lambda x: tuple(it(x * 3) for it in functions), *leaves((5, 37)), trains=True)
    assert {name for graph in graphs for name in graph} <= {"elementwise", "detach"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_step_rounds_as_in_eager_mode(graphs, dtype):
    def function(x, y, z):
        return ((x * y + x) / y).relu() * 3 + z

    tensors = torch.randn(9, 33).to(dtype), torch.randn(33).to(dtype), torch.randn(9, 1)
    assert torch.equal(compiled(function)(*tensors), function(*tensors))
    assert graphs == [["elementwise"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scalars_round_as_in_eager_mode(graphs, dtype):
    def function(x, s):
        numbers = x + 0.1, x - 0.1, 0.1 - x, 1e5 - x, x * 0.1, x / 0.3, 0.3 / x, x.clamp(min=0.1)
        return *numbers, x + s, s - x, x * s, s * x, x / s, s / x, x.add(x.flip(0), alpha=0.1)

    x, s = torch.randn(512).to(dtype), torch.tensor(0.1)
    x[:2] = torch.tensor([0.1, 6e4])
    for index, pair in enumerate(zip(compiled(function)(x, s), function(x, s), strict=True)):
        assert torch.equal(*pair), index
    assert set(graphs[0]) == {"elementwise", "flip"}


def drawn(seed):
    """Operands that broadcast, in any order of axes and some with gaps, and the axes of a sum."""
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 7, 17]) for _ in range(draw.randint(0, 3))]
    shape.insert(draw.randint(0, len(shape)), draw.choice([1, 19, 300, 2100]))
    order = draw.sample(range(len(shape)), len(shape))

    def tensor(sizes):
        laid = order if draw.random() < 0.9 else order[::-1]
        whole = torch.empty_permuted([it + draw.choice([0, 0, 2]) for it in sizes], laid).normal_()
        return whole[tuple(slice(-it, None) for it in sizes)]

    others = [tensor([draw.choice([1, it]) for it in shape]) for _ in range(2)]
    axes = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    return [tensor(shape), *others], axes, draw.random() < 0.5


@pytest.mark.parametrize("seed", range(16))
def test_any_broadcast_and_any_sum(graphs, seed):
    tensors, axes, keepdim = drawn(seed)

    def function(x, scale, shift):
        y = x * scale + shift + 4
        return y, y.sum(axes, keepdim)[None], (y * y).mean(axes, not keepdim)[None]

    check(function, *tensors)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_long_sums_have_the_same_bits_on_any_thread_count(graphs, layout):
    x = (torch.randn(3, 20, 70, 71) + 1).contiguous(memory_format=layout)
    function = compiled(lambda x: (x.mean((2, 3)), (x * x).sum((0, 2, 3)), x.mean()[None]))
    check(function._torchdynamo_orig_callable, x)
    found = []
    for count in 1, 2, 16:
        with threads(count):
            found.append(torch.cat([it.flatten() for it in function(x)]))
    assert set(graphs[0]) == {"elementwise"}
    assert all(torch.equal(found[0], it) for it in found[1:])


def changed_meanwhile(x, y):
    doubled = x * 2
    x.add_(1)
    return doubled + x * y


TRAPS = {
    "a value that is read between": lambda x, y: (a := x + y) * a.cumsum(0) + a,
    "a sum that its own chain reads": lambda x, y: (a := x * y) - a.mean(1, keepdim=True),
    "an input that changes": changed_meanwhile,
    "layouts that differ": lambda x, y: (x.t() + 1) * (y - 1),
    "more arrays than a kernel takes": lambda x, y: sum(x.roll(n) * y.roll(-n) for n in range(9)),
    "a rounded quotient": lambda x, y: torch.div(x * 0 + 7, 2, rounding_mode="floor") + y,
    "a mask": lambda x, y: (x > 0) * y + x,
    "a copy that changes the layout": lambda x, y: (x + y).t().contiguous() * 2,
    "views of one result": lambda x, y: ((a := x + y).t(), (a.view(-1) * 2).view(12, 12), a),
}


@pytest.mark.parametrize("name", TRAPS)
def test_traps(graphs, name):
    check(TRAPS[name], *leaves((12, 12), (12, 12)), trains=name != "an input that changes")


def test_sizes_that_vary_may_be_numbers(graphs):
    function = compiled(lambda x: (x / x.shape[0] + 1).sum(1), dynamic=True)
    for rows in 9, 9, 9, 9, 10, 11:
        x = torch.randn(rows, 2 * rows)
        torch.testing.assert_close(function(x), (x / rows + 1).sum(1))
    assert graphs == [["elementwise"]]


class Excited(nn.Module):
    """A convolution with squeeze-and-excitation, between two others."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 24, 3), nn.Conv2d(24, 1, 1)
        self.gate = nn.Sequential(
            nn.Conv2d(24, 8, 1), nn.SiLU(), nn.Conv2d(8, 24, 1), nn.Hardsigmoid()
        )

    def forward(self, x):
        x = F.silu(self.first(x))
        return self.last(x * self.gate(x.mean((2, 3), keepdim=True)))


@both_jobs
def test_squeeze_and_excitation_leaves_pytorch_nothing(graphs, trains):
    check_model(Excited(), torch.randn(2, 3, 9, 10), trains)
    names = {name for graph in graphs for name in graph}
    assert names <= {"convolution", "convolution_backward", "elementwise"}
    assert gkt.report().count("elementwise") >= 3


@pytest.fixture
def routes(monkeypatch):
    """The number of kernels in each route that is made."""
    counts, route = [], Recorder._own_route
    monkeypatch.setattr(
        Recorder, "_own_route", lambda it, y: counts.append(it.call_count) or route(it, y)
    )
    return counts


def test_a_node_that_goes_to_pytorch_cuts_its_stretch_in_two(graphs, routes):
    def function(x):
        y = ((x + 1).view(4, 1, 5, 6) * 2).view(1, 4, 5, 6)
        y = F.avg_pool2d(y, 2)
        return ((y - 1).view(-1) * 3).view(2, -1) + 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "few_rows", lambda *_: "a reason")
        check(function, torch.randn(4, 30), runs=9)
    assert sorted(it for it in routes if it > 1) == [2, 3]


def test_a_lazily_negated_input_after_plain_ones():
    function, x = compiled(lambda x: x * 2 + 1), torch.randn(9)
    for given in x, x, x, x, x._neg_view(), x:
        assert torch.equal(function(given), given * 2 + 1)


def test_views_do_not_cut_a_stretch(graphs, routes):
    check(lambda x: ((x + 1).t() * 2).t().view(-1) - 3, torch.randn(6, 7), runs=5)
    assert max(routes) == 3
