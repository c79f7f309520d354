"""The drivers with a real clock, real graphs and real streams. These tests need a card."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels.torch import _trials
from tests.support.checks import assert_all_accurate, same_bits
from tests.torch.card import deterministic, scripted
from tests.torch.helpers import in_float64, last, run_python, step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _wished_for(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADKERNELS_GPU", "1")
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    _trials.forget()


def network():
    return nn.Sequential(
        *(nn.Conv3d(16, 16, 1), nn.InstanceNorm3d(16, affine=True), nn.SiLU()),
        *(nn.Upsample(scale_factor=2, mode="trilinear"), nn.GroupNorm(4, 16), nn.SiLU()),
        *(nn.AvgPool3d(2), nn.BatchNorm3d(16), nn.GELU(), nn.LayerNorm(32)),
    ).cuda()


def volume(device="cuda"):
    return torch.randn(2, 16, 16, 16, 32, device=device, requires_grad=True)


def outcome(model, x, dtype=None):
    with torch.autocast("cuda", dtype, dtype is not None):
        y = model(x)
    (dx,) = torch.autograd.grad(y.float().sin().sum(), x)
    return y.detach(), dx, *model.buffers()


def assert_alike(found, expected, tolerance=1e-3):
    assert (found[0].dtype, found[0].stride()) == (expected[0].dtype, expected[0].stride())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()


def assert_only_speed_counted():
    rows = gkt.report().rows
    assert rows
    assert {row.reason for row in rows} <= {"", "slower in its trial"}, gkt.report()


@pytest.mark.parametrize("way", ["enable", "fuse"])
@pytest.mark.parametrize(("dtype", "is_last"), [(None, False), (torch.bfloat16, True)])
def test_every_trial_agrees_and_leaves_a_verdict(way, dtype, is_last, tmp_path):
    stock, x = network(), last(volume()) if is_last else volume()
    model = copy.deepcopy(stock)
    expected = outcome(stock, x, dtype)
    gkt.enable() if way == "enable" else gkt.fuse(model)
    assert_alike(outcome(model, x, dtype), expected, 0.05 if dtype else 1e-3)
    assert_only_speed_counted()
    assert list(tmp_path.glob("*.verdict"))


def test_the_back_end_ends_in_inductor():
    torch.compiler.reset()
    stock, x = network()[3:6], volume()
    model = torch.compile(copy.deepcopy(stock), backend="gradkernels", fullgraph=True)
    assert_alike(outcome(model, x), outcome(stock, x))
    assert_only_speed_counted()


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_replays_whichever_side_it_captured(is_warm, tmp_path):
    model, x, side = gkt.fuse(network()[3:7]), volume().detach(), torch.cuda.Stream()
    with torch.no_grad(), scripted(tmp_path), gkt.enable():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model(x if is_warm else x[:1])
        torch.cuda.synchronize()
        before = gkt.report().count()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        assert gkt.report().count() - before == 3 * is_warm, gkt.report()
        x.normal_()
        graph.replay()
    with torch.no_grad():
        assert_alike([y], [network()[3:7](x)])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_trial_runs_on_its_tensors_card(tmp_path):
    model, x = network().to("cuda:1"), volume("cuda:1")
    expected = outcome(copy.deepcopy(model), x)
    with scripted(tmp_path), gkt.enable():
        assert_alike(outcome(gkt.fuse(model), x), expected)
    assert (torch.cuda.current_device(), gkt.report().count(ran_on="PyTorch")) == (0, 0)


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("resize_grad", lambda x: functional.interpolate(x, None, 1.5, "trilinear")),
        ("resize_grad", lambda x: functional.interpolate(x[0], (9, 11), mode="bilinear")),
        ("avg_pool3d_backward", lambda x: functional.avg_pool3d(x, 3, 2)),
    ],
)
def test_deterministic_mode_gives_the_same_bits(operator, function):
    x = torch.randn(2, 16, 5, 7, 9, requires_grad=True)
    with gkt.enable(), deterministic():
        first, second = (step(lambda x: function(x.cuda()).cpu(), [x]) for _ in range(2))
    assert (same_bits(first, second), gkt.report().count(operator)) == (True, 2)
    assert_all_accurate(first, step(function, in_float64([x])))


def test_the_launcher_reaches_the_card_but_does_not_wake_it():
    program = """if True:
        import torch, gradkernels.torch as gkt
        assert not torch.cuda.is_initialized()
        torch.use_deterministic_algorithms(True)
        x = torch.ones(1, 2, 4, 4, 4, device="cuda", requires_grad=True)
        torch.nn.functional.avg_pool3d(x, 2).sum().backward()
        print(gkt.report().count("avg_pool3d_backward"))"""
    hook = "import _gradkernels_hook, os; os.environ['GRADKERNELS_ENABLE'] = '1'"
    assert run_python("-c", f"{hook}; _gradkernels_hook.start()\n{program}").split() == ["1"]
